"""Tells a checkout's refusals from its crashes. It has no error types of its own, so the traceback must tell."""

import traceback
from types import FrameType

from ..host import is_deliberate
from .tree import DISPATCHER

_RULE_STEPS = {"preprocess", "infer_layout", "get_expand_impl"}
_WRAPPING = {"wrap_output", "from_local", "from_local_with_layout"}
#: A rule may call these on its local tensors, which are torch's and on the CPU.
_OTHER_FRAMEWORKS = {"mindspore", "torch_npu"}
_NOT_THE_LAYER = {"torch", "numpy", __name__.partition(".")[0]}

#: TypeError too: upstream refuses an argument of the wrong kind with it.
REFUSALS = (ValueError, NotImplementedError, TypeError)


def classify(error: BaseException) -> str:
    frames = _frames(error)
    missing = error.name if isinstance(error, ImportError) and error.name else ""
    if _OTHER_FRAMEWORKS & {missing.partition(".")[0], *map(_package, frames)}:
        return "unavailable"
    if not _is_refusal(error):
        # The dispatcher itself stumbles over an answer of the wrong form: a tuple for one output, say, or None.
        misfit = isinstance(error, AttributeError) or is_deliberate(error)
        return "impossible" if misfit and _in_dispatcher(frames[-1]) else "crashed"
    steps = {frame.f_code.co_name for frame in frames}
    return "impossible" if steps & _WRAPPING and not steps & _RULE_STEPS else "refused"


def came_after_rule(error: BaseException) -> bool:
    """False if it came from one of the rule's own steps, and not from the local kernel."""
    return not _RULE_STEPS & {frame.f_code.co_name for frame in _frames(error)}


def _is_refusal(error: BaseException) -> bool:
    """Raised on purpose, by the layer or a rule. torch raises ValueError too."""
    last = _frames(error)[-1]
    if error.__cause__ is not None and error.__cause__.__traceback__ and _in_dispatcher(last):
        return _is_refusal(error.__cause__)  # a dispatcher that rewords its rules' errors
    return isinstance(error, REFUSALS) and is_deliberate(error) and _package(last) not in _NOT_THE_LAYER


def _in_dispatcher(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).endswith(DISPATCHER)


def _frames(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]

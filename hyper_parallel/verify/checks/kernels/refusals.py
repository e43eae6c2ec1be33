"""In a rank: whether an error is the kernel's own refusal of a call, or an accident."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .... import torch_versions
from ... import sanitizer
from ...hosts.host import is_deliberate
from ...ranks.collective_log import RECORDER
from ...results.errors import Refusal, UsageError, one_line

LOAD, FORWARD, BACKWARD, SECOND_BACKWARD = "load", "forward", "backward", "second backward"

#: How autograd, torch's or MindSpore's, turns down code that was not written for inputs that require grad.
_FORWARD_ONLY = re.compile(
    r"requires? grad|automatic differentiation|is a view and|view was created in|inference tensor", re.IGNORECASE
)
_NOT_IMPLEMENTED = re.compile(
    "You must implement either the backward|no autograd formula was registered|backward function should be customized"
)
#: A ``raise`` may reword one of these, as when a size is missing from a table. It only passes on any other.
_LOOK_UPS = (KeyError, AttributeError, ValueError, ImportError, StopIteration)
_LIBRARIES = (Path(sysconfig.get_path("stdlib")).resolve(), Path(__file__).resolve().parents[3])


class _Loaded:
    source: Path | None = None


def set_source(source: Path | None) -> None:
    _Loaded.source = source


@contextmanager
def refusable(step: str, group: Any, number: int = 0) -> Iterator[None]:
    """An error that is a refusal of this step leaves with a ``Refusal`` attached."""
    before = _traffic(group)
    try:
        yield
    except Exception as error:
        cause = error.__cause__ if step == LOAD and isinstance(error, UsageError) else error
        if isinstance(cause, Exception) and _Loaded.source is not None:
            if _is_users(cause, _Loaded.source) and _traffic(group) == before:
                Refusal(step, number, one_line(cause)).attach_to(cause)
            elif _is_autograds(cause, step, _Loaded.source):
                Refusal(step, number, one_line(cause), by_autograd=True).attach_to(cause)
        raise


def _traffic(group: Any) -> tuple[int, int, int]:
    """Functional collectives pass the recorder by, and a Triton kernel may write to a peer."""
    return len(RECORDER.entries), torch_versions.collectives_made(group), sanitizer.launches()


def _is_users(error: BaseException, source: Path) -> bool:
    """A ``raise`` or an ``assert`` in the file or its helpers."""
    behind = error.__cause__ or error.__context__
    if behind is not None and not isinstance(behind, _LOOK_UPS) and not _is_users(behind, source):
        return False
    if not is_deliberate(error):
        return False
    file = Path(traceback.extract_tb(error.__traceback__)[-1].filename).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    is_library = is_installed or not file.is_file() or any(map(file.is_relative_to, _LIBRARIES))
    return (file.parent == source.resolve().parent and file.is_file()) or not is_library


def _is_autograds(error: Exception, step: str, source: Path) -> bool:
    """Whether autograd has found that the kernel has no backward. That may be after it has communicated."""
    if step == BACKWARD:
        return bool(_NOT_IMPLEMENTED.search(str(error)))
    if step != FORWARD or not isinstance(error, RuntimeError | BufferError) or not _FORWARD_ONLY.search(str(error)):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    if _is_users(error, source) or any(frame.filename.endswith("autograd/function.py") for frame in frames):
        return False
    # Whoever wrote a backward meant the kernel for inputs that require grad.
    backwards = (inspect.unwrap(each.backward) for each in torch.autograd.Function.__subclasses__())
    return all(getattr(getattr(each, "__code__", None), "co_filename", None) != str(source) for each in backwards)

"""What a rank does for any kernel: set itself up, find its group, run a backward, and sum up a trial."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward

from ... import sanitizer
from ...hosts import devices
from ...hosts.kernels import built_in_kernel
from ...loading.rule_files import UserFile
from ...ranks.collective_log import RECORDER
from ...results.errors import UsageError
from ...sanitizer.watch import Hazard
from .declared import Declared
from .messages import Outcome, Returned
from .refusals import BACKWARD, LOAD, SECOND_BACKWARD, refusable, set_source


class _Loaded:
    declares_backward = False
    #: The dtypes in which the kernel has shown a backward of its own.
    with_backward: set[torch.dtype]


def load(prepare: Callable[..., Declared], is_ordinary: bool, spec: Any, source: Path | None, *rest: Any) -> Declared:
    """A file that raises as it loads is bad input. But one that has loaded on ordinary ranks has crashed or refused."""
    set_source(source)
    try:
        declared = prepare(spec, source, *rest)
    except UsageError as error:
        if is_ordinary or error.__cause__ is None:
            raise
        cause = error.__cause__
    else:
        _Loaded.declares_backward, _Loaded.with_backward = bool(declared.backward), set()
        return declared
    raise cause


def namespace_of(source: Path) -> dict[str, Any]:
    with refusable(LOAD, dist.group.WORLD):
        return UserFile(source).namespace


def set_up(source: Path | None, device: str, seed: int) -> str:
    """Returns this rank's device."""
    if device == "cpu":
        sanitizer.install(seed, source)
        # On some CPUs, oneDNN's bf16 matmul turns an infinity at the end of an odd k into NaN. No kernel is at fault.
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    # The bound allows fp32 accumulation and nothing coarser.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    return devices.claim(device, devices.local_rank())


def load_built_in(name: str, backend: str) -> Callable[..., Any]:
    try:
        return built_in_kernel(name, backend)
    except ImportError as error:
        raise UsageError(str(error)) from error


def signature_error(kernel: Callable[..., Any], operands: Sequence[str], keywords: Sequence[str]) -> str | None:
    try:
        inspect.signature(kernel).bind(*operands, **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    except ValueError:  # a compiled function may have no signature to read
        pass
    return None


@cache
def own_group(groups: tuple[tuple[int, ...], ...]) -> Any:
    """Every rank makes every group, its own or not."""
    if groups == (tuple(range(dist.get_world_size())),):
        return dist.group.WORLD
    with sanitizer.unobserved():
        made = {members: dist.new_group(list(members)) for members in groups}
    return next((group for members, group in made.items() if dist.get_rank() in members), None)


def owes_gradients(outputs: Sequence[Any], dtype: torch.dtype) -> bool:
    """Of all a trial's calls. A kernel that has a backward for some calls owes it for all."""
    if _Loaded.declares_backward or _has_own_backward(outputs):
        _Loaded.with_backward.add(dtype)
    return dtype in _Loaded.with_backward


def _has_own_backward(outputs: Sequence[Any]) -> bool:
    """Whether the graph has a node that someone wrote a backward for.

    torch's own nodes alone mean a forward-only kernel: they know nothing of its communication.
    """
    pending = [getattr(output, "grad_fn", None) for output in outputs]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            if isinstance(node, BackwardCFunction) or node.name().startswith("torch::autograd::CppNode"):
                return True
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return False


def run_backward(
    pairs: Sequence[tuple[Tensor, Tensor]], leaves: Iterable[Tensor], twice: bool, group: Any, number: int
) -> None:
    """From each output and its gradient. ``twice`` leaves the gradients of a second pass through the same graph."""
    # torch.autograd.backward would first have each rank import sympy.
    run = partial(_engine_run_backward, allow_unreachable=True, accumulate_grad=True)
    with refusable(BACKWARD, group, number):
        run(*zip(*pairs), twice, False, ())
    if twice:
        for leaf in leaves:
            leaf.grad = None
        with refusable(SECOND_BACKWARD, group, number):
            run(*zip(*pairs), False, False, ())


def outcome_of(returned: list[Returned], hazards: list[Hazard]) -> Outcome:
    return Outcome(returned, hazards, RECORDER.entries, sanitizer.launches(), sanitizer.advice())

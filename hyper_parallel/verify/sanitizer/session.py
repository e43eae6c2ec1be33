"""The calls that a check makes inside a rank. The machinery behind them is built when Triton is first imported."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ..results.errors import UsageError
from .hazards import Hazard
from .requirements import prefer_own

if TYPE_CHECKING:
    import numpy as np
    import torch

    from .emulator import Emulator
    from .shared_state import SharedState


class _Rank:
    installed = False
    seed = 0
    shared: "SharedState | None" = None
    emulator: "Emulator | None" = None
    inside = False
    unobserved = 0
    #: Marked before Triton was imported: the tensor, its name and its poison.
    marks: "list[tuple[weakref.ref[torch.Tensor], str, np.ndarray]]"


_rank = _Rank()
_rank.marks = []


def preload() -> None:
    """Import Triton, as an interpreter, in a process from which ranks are yet to be forked. It may be absent."""
    os.environ["TRITON_INTERPRET"] = "1"
    prefer_own()
    with suppress(ImportError):
        import triton.runtime.interpreter  # noqa: F401


def install(seed: int, source: Path | None = None) -> None:
    """Make this rank able to run Triton and Ascend code. Every rank calls it, before it loads the file ``source``."""
    from . import standins

    _rank.seed = seed
    if _rank.emulator is not None:
        _rank.emulator.seed = seed
    if not _rank.installed:
        _rank.installed = True
        with suppress(ImportError, AttributeError, OSError):  # said when Triton is imported, if it ever is
            from .shared_state import SharedState

            _rank.shared = SharedState()
        standins.install(_start)
    with suppress(OSError):
        text = source.read_bytes() if source else b""
        if b"npu" in text or b"hccl" in text:
            standins.expect_npu()
        if b"cuda" in text and (b"triton" in text or b"symmetric_memory" in text):
            standins.expect_gpu()


def _start() -> None:
    if _rank.shared is None:
        raise UsageError("Triton kernels run on a CPU only on Linux, with all ranks on one machine")
    from .emulator import Emulator

    emulator = _rank.emulator = Emulator(_rank.shared, _rank.seed)
    for reference, name, poison in _rank.marks:
        tensor = reference()
        if tensor is not None:
            emulator.watcher.mark(tensor, name, poison)
    _rank.marks.clear()
    if _rank.inside:
        emulator.begin(on_time=False)
        emulator.observe(not _rank.unobserved)


@contextmanager
def watching() -> Iterator[list[Hazard]]:
    """Watch what runs inside. On exit, by an exception too, the list holds what was found in this rank's memory.

    Every rank of the job enters it. It orders nothing, and history carries over from one watch to the next, unless a
    kernel ran unwatched or a rank raised in between. What runs outside is not seen, collectives included.
    """
    found: list[Hazard] = []
    shared = _rank.shared
    if shared is None or _rank.inside:
        yield found
        return
    shared.entered[shared.rank] += 1
    _rank.inside, completed = True, False
    try:
        if _rank.emulator is not None:
            _rank.emulator.begin(on_time=True)
            _rank.emulator.observe(not _rank.unobserved)
        yield found
        if _rank.emulator is not None:
            _rank.emulator.wait_for_peers()
        completed = True
    finally:
        _rank.inside = False
        if _rank.emulator is not None:
            found.extend(_rank.emulator.end())
        watch = shared.entered[shared.rank]
        if not completed:
            shared.dirty[shared.rank] = watch + 1
        if not completed or _rank.emulator is None:
            shared.stops[shared.rank] += 1
            shared.gone[shared.rank] = shared.finished[shared.rank] = watch


@contextmanager
def unobserved() -> Iterator[None]:
    """For the harness's own collectives and copies: they order nothing, and are no accesses."""
    _rank.unobserved += 1
    try:
        if _rank.emulator is not None:
            _rank.emulator.observe(False)
        yield
    finally:
        _rank.unobserved -= 1
        if _rank.emulator is not None:
            _rank.emulator.observe(_rank.inside and not _rank.unobserved)


def mark_uninitialised(tensor: "torch.Tensor", name: str) -> None:
    """Say that a tensor, just poisoned, holds nothing. Peers must not be writing to it meanwhile."""
    import torch

    if not _rank.installed or not tensor.is_cpu:
        return
    with unobserved():
        width = tensor.element_size()
        contents = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
    elements = contents[: len(contents) // width * width].reshape(-1, width)
    poison = (elements[:1] if (elements == elements[:1]).all() else elements).copy()
    if _rank.emulator is not None:
        _rank.emulator.watcher.mark(tensor, name, poison)
    else:
        _rank.marks = [*(mark for mark in _rank.marks if mark[0]() is not None), (weakref.ref(tensor), name, poison)]


def read_result(tensor: "torch.Tensor") -> "torch.Tensor":
    """A copy of a call's result, read as its caller would: a peer's write that may still be under way is a race."""
    if _rank.emulator is not None:
        _rank.emulator.read_result(tensor)
    with unobserved():
        return tensor.detach().clone()


def launches() -> int:
    """How many Triton kernels this rank has launched."""
    return 0 if _rank.emulator is None else _rank.emulator.watcher.launches


def advice() -> list[str]:
    """Warnings about the kernels watched so far that are not findings, a sentence each."""
    return [] if _rank.emulator is None else sorted(_rank.emulator.watcher.advice.values())

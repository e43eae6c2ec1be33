"""What one case holds: its poisoned buffers, the snapshots from which each launch starts, and its cleanups."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from math import prod
from typing import Any

import torch
from torch import Tensor

from ... import sanitizer
from ...hosts import devices
from ...hosts.shmem import SymmetricHeap
from ...numerics.values import Values
from .declarations import Mistake, RuntimeContext, ShmemConfig
from .file import is_shape

_CLEANUP_SECONDS = 2  # for cleanups after a failure, which may wait for peers that will never come


class CaseResources:
    def __init__(
        self, runtime: RuntimeContext, dtype: torch.dtype, heap: SymmetricHeap | None, shmem: ShmemConfig | None
    ) -> None:
        self._runtime, self._dtype, self._heap = runtime, dtype, heap
        self._cleanups = ExitStack()
        self._room = shmem.local_mem_size if shmem else 0
        #: Each with its version once it was poisoned.
        self._handed_out: list[tuple[Tensor, int]] = []
        self.shares_memory = False

    def empty(self, shape: Any, dtype: Any, symmetric: bool) -> Tensor:
        dtype = self._dtype if dtype is None else dtype
        if not isinstance(dtype, torch.dtype):
            raise Mistake(f"dtype is {dtype!r}; write a torch dtype, such as torch.float16")
        lengths = [shape] if hasattr(shape, "__index__") else shape
        if not is_shape(lengths):
            raise Mistake(f"the shape is {shape!r}; write whole numbers, as (4, 8)")
        name = f"{'shmem_tensor' if symmetric else 'empty'} {len(self._handed_out) + 1}"
        with torch.inference_mode(False):  # or it would have no version
            device = self._runtime.device
            tensor = self._symmetric(lengths, dtype) if symmetric else torch.empty(lengths, dtype=dtype, device=device)
        with sanitizer.unobserved():
            tensor.copy_(poison(dtype, 0))
            sanitizer.mark_uninitialised(tensor, f"{name} ({str(dtype).removeprefix('torch.')}{list(tensor.shape)})")
            if symmetric:  # a peer that wrote here first would have its values poisoned
                self._runtime.synchronize()
                self._runtime.barrier()
        self._handed_out.append((tensor, tensor._version))
        return tensor

    def _symmetric(self, shape: Any, dtype: torch.dtype) -> Tensor:
        if self._heap is None:
            raise Mistake(
                "shmem_tensor needs a heap; write SHMEM = ShmemConfig(engine=ShmemEngine.MTE, local_mem_size=BYTES)"
            )
        needed = prod(shape) * dtype.itemsize
        if needed > self._room:
            raise Mistake(
                f"the heap has {self._room} bytes left, and this needs {needed}: raise local_mem_size in SHMEM"
            )
        self._room -= needed
        try:
            tensor = self._heap.empty(shape, dtype)
        except MemoryError as error:
            raise Mistake(f"{error}: raise local_mem_size in SHMEM") from error
        except ValueError as error:
            raise Mistake(f"shmem_tensor: {error}") from error
        self.shares_memory = True
        self._cleanups.callback(self._heap.free, tensor)
        return tensor

    def may_hold_poison(self, tensor: Tensor) -> bool:
        """A byte has so few values that the plan's own fill may be the poison, so one that it wrote to is its own."""
        for own, version in self._handed_out:
            if own.data_ptr() <= tensor.data_ptr() < own.data_ptr() + own.nbytes:
                return tensor.itemsize > 1 or own._version == version
        return tensor.is_floating_point()

    def workspaces(self) -> list[Tensor]:
        """Those that hold data. Wide integers may be flags, which a first launch is free to set up."""
        return [
            own
            for own, _ in self._handed_out
            if (own.is_floating_point() or own.itemsize == 1 or own.dtype == self._dtype) and self.may_hold_poison(own)
        ]

    def defer(self, callback: Callable[[], Any]) -> None:
        self._cleanups.callback(callback)

    def release(self) -> None:
        """Every cleanup runs, even if one before it raises."""
        self._handed_out.clear()
        self._cleanups.close()

    def release_after_failure(self) -> None:
        def work() -> None:
            with suppress(BaseException):  # the first failure is the one to report
                devices.claim(self._runtime.device.type, self._runtime.local_rank)
                self.release()

        worker = threading.Thread(target=work, daemon=True)
        worker.start()
        worker.join(_CLEANUP_SECONDS)


def poison(dtype: torch.dtype, launch: int) -> Tensor:
    """A value that no result is likely to hold. Launches use two in turn, so no result can hold both."""
    odd = launch % 2
    if dtype == torch.bool:
        return torch.tensor(not odd)
    if dtype.is_floating_point or dtype.is_complex:
        return torch.tensor(-torch.finfo(dtype).max if odd else torch.nan, dtype=torch.float64).to(dtype)
    # All ones is NaN, for bytes that are used as floats.
    byte = 0x5A if odd else 0xFF if dtype.itemsize == 1 else 0xA5
    return torch.full((dtype.itemsize,), byte, dtype=torch.uint8).view(dtype)[0]


def holds_poison(tensor: Tensor, launch: int) -> Tensor:
    """Marks each element."""
    floating = tensor.is_floating_point() or tensor.is_complex()
    if floating and not launch % 2:
        return tensor != tensor
    return tensor == poison(tensor.dtype, launch).to(tensor.device)


class Snapshot:
    """``unwritten`` says whether the elements that hold the first poison are to get a launch's own.

    With ``only_unwritten`` the others are left as they are: a workspace may keep flags or counts from launch to launch.
    """

    def __init__(self, tensor: Tensor, unwritten: bool = False, only_unwritten: bool = False) -> None:
        self._tensor, self._whole = tensor, tensor.detach()
        # An expanded dimension has one element in memory, and torch refuses to write it through more.
        self._memory = self._whole[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        self._values = None if only_unwritten else self._memory.clone()
        self._marks = holds_poison(self._memory, 0) if unwritten else None

    def restore(self, launch: int = 0) -> None:
        if (self._tensor.shape, self._tensor.stride()) != (self._whole.shape, self._whole.stride()):
            self._tensor.data = self._whole  # after t_() and its like
        with torch.inference_mode():  # which may write any tensor
            values = self._memory if self._values is None else self._values
            if self._marks is not None:
                values = torch.where(self._marks, poison(values.dtype, launch).to(values.device), values)
            if not torch.equal(self._memory, values):
                self._memory.copy_(values)

    def write(self, values: Tensor) -> None:
        with torch.inference_mode():
            self._memory.copy_(values[tuple(map(slice, self._memory.shape))])

    def perturb(self, values: Values) -> None:
        """Move each float by up to one rounding."""
        if self._memory.is_floating_point():
            with torch.inference_mode():
                self._memory.copy_(values.perturbed(self._memory, torch.finfo(self._memory.dtype).eps))

    def fill_with_poison(self, launch: int) -> None:
        with torch.inference_mode():
            self._memory.copy_(poison(self._memory.dtype, launch))


def can_be_saved(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0

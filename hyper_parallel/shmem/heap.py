"""The symmetric heap: one allocator, run in step on every rank, over the device's shared memory."""

import operator
from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel import torch_versions
from hyper_parallel.platform.devices import current
from hyper_parallel.shmem import watch
from hyper_parallel.shmem.allocator import ALIGNMENT, Allocation, Allocator, round_up
from hyper_parallel.shmem.cpu import SharedMemory
from hyper_parallel.shmem.cuda import CudaMemory
from hyper_parallel.shmem.memory import Memory, gather
from hyper_parallel.shmem.npu import AclshmemMemory

ENGINES = ("MTE", "UDMA")


class SymmetricHeap:
    """``size`` bytes on each rank of ``group``, which every rank can read and write.

    All ranks of the group make the heap, allocate, free and close in the same order. None of these calls orders
    the ranks' accesses: that takes a barrier or a signal. ``engine`` is aclshmem's, and matters on an NPU only.

    ``rank`` is this rank's place in the group, ``ranks`` are the group's global ranks, and ``bases`` are the
    addresses of their heaps in this process.
    """

    def __init__(
        self, size: int, group: ProcessGroup | None = None, device: str | torch.device = "cpu", engine: str = "MTE"
    ) -> None:
        if isinstance(size, bool) or not hasattr(size, "__index__") or size <= 0:
            raise ValueError(f"the heap's size must be a positive whole number of bytes, not {size!r}")
        if engine not in ENGINES:
            raise ValueError(f"the engine must be one of {', '.join(ENGINES)}, not {engine!r}")
        if not dist.is_initialized():
            raise ValueError("a symmetric heap needs a process group: call torch.distributed.init_process_group first")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, ProcessGroup):
            raise ValueError(f"the group must be a process group that this rank belongs to, not {group!r}")
        self.size, self.group, self.device, self.engine = int(size), group, current(device), engine
        self.rank, self.ranks = group.rank(), tuple(dist.get_process_group_ranks(group))
        self._allocator = Allocator(self.size)
        with watch.bookkeeping():
            asked = gather(f"{self.size} bytes on {self.device.type} with {engine}", group)
            _require_agreement("make the same heap", asked)
            self._memory: Memory | None = self._reserve()
        self.bases = tuple(self._memory.bases)
        watch.announce("open", self)

    def _reserve(self) -> Memory:
        size = round_up(self.size, ALIGNMENT)
        if self.device.type == "npu":
            return AclshmemMemory(size, self.group, self.device, self.engine)
        if self.device.type == "cuda":
            return CudaMemory(size, self.group, self.device)
        return SharedMemory(size, self.group)

    @property
    def allocations(self) -> tuple[Allocation, ...]:
        """The ``offset``, ``size`` in bytes and ``label`` of each live allocation, by offset."""
        return tuple(self._allocator.live)

    def empty(
        self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32, *, label: str | None = None
    ) -> Tensor:
        """An uninitialised tensor at the same offset on every rank. Raises ``MemoryError`` if it does not fit."""
        memory = self._open_memory()
        lengths = [operator.index(each) for each in (shape if isinstance(shape, Sequence) else [shape])]
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
        if min(lengths, default=0) < 0:
            raise ValueError(f"the shape {tuple(lengths)} has a negative length")
        size = prod(lengths) * dtype.itemsize
        label = label or f"{str(dtype).removeprefix('torch.')}{lengths}"
        offset = self._allocator.place(size)
        self._compare_with_peers(size, offset)
        if offset is None:
            live = self._allocator.live
            raise MemoryError(
                f"the symmetric heap is full: {label} needs {size} bytes, and the largest free stretch has "
                f"{max(length for _, length in self._allocator.gaps())}. {len(live)} allocations hold "
                f"{sum(each.size for each in live)} of its {self.size} bytes; free some, or make the heap larger"
            )
        allocation = Allocation(offset, size, label)
        tensor = _elements(memory, self.rank, allocation, dtype)[: prod(lengths)].view(lengths).detach()
        self._allocator.add(allocation)
        watch.announce("allocate", self, allocation)
        return tensor

    def free(self, tensor: Tensor) -> None:
        """Give back a tensor from ``empty``. No rank may use it afterwards."""
        self._open_memory()
        allocation, start = self._locate(tensor)
        if start:
            raise ValueError(f"this is a part of {allocation.label}; free the tensor that empty returned")
        self._allocator.live.remove(allocation)
        watch.announce("free", self, allocation)

    def peer(self, tensor: Tensor, rank: int) -> Tensor:
        """The copy of ``tensor``, or of a view of it, that the group's rank ``rank`` holds."""
        memory = self._open_memory()
        if not 0 <= rank < len(self.ranks):
            raise ValueError(f"the rank must be from 0 to {len(self.ranks) - 1} within the group, not {rank}")
        allocation, start = self._locate(tensor)
        theirs = _elements(memory, rank, allocation, tensor.dtype)
        return theirs.as_strided(tensor.shape, tensor.stride(), theirs.storage_offset() + start // tensor.itemsize)

    def close(self) -> None:
        """Free everything. On a CPU, a tensor that is still held keeps its memory until it goes."""
        if self._memory is None:
            return
        while self._allocator.live:
            watch.announce("free", self, self._allocator.live.pop())
        memory, self._memory = self._memory, None
        watch.announce("close", self)
        memory.close()

    def __enter__(self) -> "SymmetricHeap":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_memory(self) -> Memory:
        if self._memory is None:
            raise ValueError("the symmetric heap is closed")
        return self._memory

    def _locate(self, tensor: Tensor) -> tuple[Allocation, int]:
        """The allocation that holds a tensor, and how many bytes into it the tensor starts."""
        # Not data_ptr(), which is 0 for a tensor with no elements.
        offset = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
        offset -= self.bases[self.rank]
        allocation = self._allocator.holding(offset)
        if allocation is None:
            raise ValueError("the tensor is not in this rank's symmetric heap, or has been freed")
        return allocation, offset - allocation.offset

    def _compare_with_peers(self, size: int, offset: int | None) -> None:
        mine = torch.tensor([min(size, 2**63 - 1), -1 if offset is None else offset], device=self._wire_device())
        everyone = mine.new_empty(2 * len(self.ranks))
        with watch.bookkeeping():
            torch_versions.all_gather_single(everyone, mine, group=self.group)
        sizes, offsets = everyone.view(-1, 2).t().tolist()
        _require_agreement("allocate the same size", [f"{each} bytes" for each in sizes])
        _require_agreement("free the same tensors", [f"offset {each}" if each >= 0 else "no room" for each in offsets])

    def _wire_device(self) -> torch.device:
        return torch.device("cpu") if "gloo" in dist.get_backend_config(self.group) else self.device


def _elements(memory: Memory, rank: int, allocation: Allocation, dtype: torch.dtype) -> Tensor:
    size = round_up(max(allocation.size, 1), dtype.itemsize)
    return memory.window(rank, allocation.offset, size).view(dtype)


def _require_agreement(duty: str, answers: list[str]) -> None:
    for rank, answer in enumerate(answers):
        if answer != answers[0]:
            raise ValueError(f"every rank must {duty}, but rank 0 has {answers[0]} and rank {rank} has {answer}")

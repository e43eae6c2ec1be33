"""PyTorch's symmetric memory, over one symmetric heap for each group."""

import weakref
from collections.abc import Sequence
from functools import cache
from math import prod
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .... import torch_versions
from ...hosts.shmem import SymmetricHeap, bookkeeping
from ..buffers import every_tensor
from ..npu import expect_gpu
from ..supplied import absent

__all__ = ["empty", "enable_symm_mem_for_group", "get_symm_mem_workspace", "rendezvous"]

#: Only the pages that are touched cost memory.
_HEAP_SIZE = 16 << 30
_PAD_SIZE = 9216

_unshared: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()
_handles: dict[int, "Handle"] = {}
_workspaces: dict[Any, "Handle"] = {}


@cache
def heap_for(group: Any) -> SymmetricHeap:
    expect_gpu()
    return SymmetricHeap(_HEAP_SIZE, group)


class Handle:
    multicast_ptr, offset, signal_pad_size = 0, 0, _PAD_SIZE

    def __init__(self, size: int, group: Any) -> None:
        heap = heap_for(group)
        self.rank, self.world_size, self.buffer_size, self._group = heap.rank, len(heap.ranks), size, group
        buffer, pad = (
            heap.empty(size, torch.uint8, label="buffer"),
            heap.empty(_PAD_SIZE, torch.uint8, label="signal pad"),
        )
        pad.zero_()
        dist.barrier(group)
        self._buffers, self._pads = ([heap.peer(own, rank) for rank in range(self.world_size)] for own in (buffer, pad))
        self.buffer_ptrs, self.signal_pad_ptrs = (
            [each.data_ptr() for each in own] for own in (self._buffers, self._pads)
        )
        self._tables = torch.tensor(self.buffer_ptrs), torch.tensor(self.signal_pad_ptrs)
        self.buffer_ptrs_dev, self.signal_pad_ptrs_dev = (table.data_ptr() for table in self._tables)

    def get_buffer(self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0) -> Tensor:
        return _part(self._buffers[rank], sizes, dtype, storage_offset)

    def get_signal_pad(
        self, rank: int, sizes: Sequence[int] = (), dtype: torch.dtype | None = None, storage_offset: int = 0
    ) -> Tensor:
        dtype = dtype or torch.uint32
        return _part(self._pads[rank], sizes or [_PAD_SIZE // dtype.itemsize], dtype, storage_offset)

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        dist.barrier(self._group)
        with bookkeeping():
            dist.all_gather_object(channels := [channel] * self.world_size, channel, self._group)
        if len(set(channels)) > 1:
            raise RuntimeError(f"the ranks wait on the channels {channels}, and on a card would never meet")

    def __getattr__(self, name: str) -> NoReturn:
        raise absent(f"a symmetric memory handle's {name}")


def _part(memory: Tensor, sizes: Sequence[int], dtype: torch.dtype, offset: int) -> Tensor:
    start, stop = offset * dtype.itemsize, (offset + prod(sizes)) * dtype.itemsize
    if stop > len(memory):
        raise RuntimeError(f"{stop} bytes are asked for, and the symmetric buffer has {len(memory)}")
    return memory[start:stop].view(dtype).view(tuple(sizes))


def empty(*size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
    """It names no group, so the tensor is private until its rendezvous."""
    expect_gpu()
    tensor = torch.empty(*size, dtype=dtype)
    _unshared.add(tensor.untyped_storage())
    return tensor


def rendezvous(tensor: Tensor, group: Any) -> Handle | None:
    """None for a tensor that ``empty`` did not make."""
    storage, group = tensor.untyped_storage(), _group(group)
    if storage not in _unshared:
        handle = _handles.get(storage.data_ptr())
        if handle is not None and handle._group is not group:
            raise absent("one symmetric tensor in two groups")
        return handle
    handle = Handle(storage.nbytes(), group)
    own, contents = handle.get_buffer(handle.rank, [storage.nbytes()], torch.uint8), torch.empty(0, dtype=torch.uint8)
    if torch_versions.was_written(tensor):
        own.copy_(contents.set_(storage))
    with bookkeeping(), torch.no_grad():  # the host waits for its peers, which orders nothing on their cards
        own.copy_(contents.set_(storage))
        dist.barrier(group)
        views = {id(each): each for each in (tensor, *every_tensor()) if each.untyped_storage() is storage}
        for view in views.values():
            start = own.storage_offset() // view.itemsize + view.storage_offset()
            view.set_(own.untyped_storage(), start, view.shape, view.stride())
    _handles[own.untyped_storage().data_ptr()] = handle
    return handle


def get_symm_mem_workspace(group_name: Any, min_size: int) -> Handle:
    group = _group(group_name)
    if group not in _workspaces or _workspaces[group].buffer_size < min_size:
        _workspaces[group] = Handle(min_size, group)
    return _workspaces[group]


def enable_symm_mem_for_group(group_name: Any) -> None:
    """Every group has it."""


def _group(given: Any) -> Any:
    return torch_versions.group_named(given) if isinstance(given, str) else given

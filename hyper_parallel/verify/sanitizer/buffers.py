"""Which allocation an address belongs to: a rank's copy of a symmetric one, or one of this rank's own tensors."""

import ctypes
import gc
import weakref
from bisect import bisect_right
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..hosts.shmem import Allocation, SymmetricHeap
from .clocks import Access, Clock
from .flags import Flag
from .shadow import Shadow, Where


class Buffer:
    """``key`` names a symmetric allocation alike on every rank, and is None for a private tensor."""

    def __init__(
        self,
        start: int,
        size: int,
        owner: int,
        label: str = "",
        key: Hashable = None,
        heap: SymmetricHeap | None = None,
    ) -> None:
        self.start, self.size, self.owner, self.label, self.key, self.heap = start, size, owner, label, key, heap
        #: Every rank's copy, by global rank.
        self.copies = {owner: self}
        self.live = True
        self.shadow: Shadow | None = None
        #: By offset and width.
        self.flags: dict[tuple[int, int], Flag] = {}
        #: Reads of a private tensor, which need no shadow unless the launch writes it too.
        self.reads: list[tuple[Access, Clock, Where]] = []
        #: What the elements held when they were declared uninitialised: a row of bytes for each, or one for all.
        self.poison: np.ndarray | None = None
        self.marked = False

    def holds(self, start: int, stop: int) -> bool:
        return self.live and self.start <= start and stop <= self.start + self.size

    def shadowed(self) -> Shadow:
        if self.shadow is None:
            self.shadow = Shadow(self.size)
        return self.shadow

    def notice_unseen_writes(self) -> None:
        """An element that no longer holds its poison was written, though by nothing that the sanitizer watches."""
        if self.poison is None or self.shadow is None or not self.live:
            return
        width = self.poison.shape[1]
        memory = memoryview((ctypes.c_char * (self.size // width * width)).from_address(self.start))
        contents = np.frombuffer(memory, np.uint8)
        changed = (contents.reshape(-1, width) != self.poison).any(1).nonzero()[0]
        if len(changed):
            self.shadow.declare(changed * width, width, unwritten=False)

    def flag(self, offset: int, width: int, value: int) -> Flag:
        """The history of a word that holds ``value``. It starts anew if something that is no atomic has written it."""
        flag = self.flags.get((offset, width))
        if flag is None or flag.history[-1].value != value:
            flag = self.flags[offset, width] = Flag(self.start + offset, width, value)
        return flag

    def forget(self) -> None:
        self.flags, self.reads = {}, []
        if self.shadow is not None and not ((self.poison is not None or self.key) and self.shadow.forget()):
            self.shadow = self.poison = None


class Origin(NamedTuple):
    """What a pointer was derived from, and so may point into."""

    buffer: Buffer
    name: str


class Buffers:
    def __init__(self, rank: int) -> None:
        self._rank = rank
        #: This rank's copy of each symmetric allocation. A freed one stays until its peers' last accesses are in.
        self.symmetric: dict[Hashable, Buffer] = {}
        self.private: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._heaps: dict[SymmetricHeap, Hashable] = {}
        self._counts: Counter[Hashable] = Counter()
        self._starts: list[int] = []
        self._sorted: list[Buffer] = []
        self._searched = False

    def open(self, heap: SymmetricHeap) -> None:
        self._heaps[heap] = self._next(heap.ranks)

    def close(self, heap: SymmetricHeap) -> None:
        del self._counts[self._heaps.pop(heap)]

    def allocate(self, heap: SymmetricHeap, allocation: Allocation) -> Buffer:
        key = self._next(self._heaps[heap])
        copies = {
            rank: Buffer(base + allocation.offset, allocation.size, rank, allocation.label, key, heap)
            for rank, base in zip(heap.ranks, heap.bases)
        }
        for copy in copies.values():
            copy.copies = copies
        self.symmetric[key] = copies[self._rank]
        self._sort()
        return copies[self._rank]

    def is_pending(self, key: Any) -> bool:
        series, number = key
        return series in self._heaps.values() and number > self._counts[series]

    def free(self, heap: SymmetricHeap, allocation: Allocation) -> None:
        for buffer in self.symmetric.values():
            if buffer.heap is heap and buffer.start == heap.bases[heap.rank] + allocation.offset:
                for copy in buffer.copies.values():
                    copy.live = False

    def drop_freed(self) -> None:
        for buffer in [buffer for buffer in self.symmetric.values() if not buffer.live]:
            del self.symmetric[buffer.key]
            buffer.shadow = buffer.poison = None
        self._sort()

    def of(self, tensor: torch.Tensor, create: bool = True) -> Buffer | None:
        storage = tensor.untyped_storage()
        start, size = storage.data_ptr(), storage.nbytes()
        if self._heaps:
            first = start + int(tensor.storage_offset()) * tensor.element_size()
            if shared := self.symmetric_at(first):
                return shared
            if heap := self.heap_at(first):
                freed = Buffer(start, size, self._rank, heap=heap)
                freed.live = False
                return freed
        known = self.private.get(storage)
        if known is not None and (known.start, known.size) == (start, size):
            return known
        if not create:
            return None
        self.private[storage] = Buffer(start, size, self._rank)
        return self.private[storage]

    def symmetric_at(self, address: int) -> Buffer | None:
        place = bisect_right(self._starts, address) - 1
        if place < 0:
            return None
        buffer = self._sorted[place]
        return buffer if buffer.live and address < buffer.start + max(buffer.size, 1) else None

    def heap_at(self, address: int) -> SymmetricHeap | None:
        return next((heap for heap in self._heaps if any(0 <= address - base < heap.size for base in heap.bases)), None)

    def at(self, address: int) -> Buffer | None:
        """The buffer under a pointer that the kernel made from a number."""
        if found := self.symmetric_at(address):
            return found
        if self.heap_at(address):
            return None
        for storage, buffer in self.private.items():
            if buffer.holds(address, address + 1) and storage.data_ptr() == buffer.start:
                return buffer
        if self._searched:
            return None
        self._searched = True
        for tensor in every_tensor():
            self.of(tensor)
        return self.at(address)

    def search_again(self) -> None:
        self._searched = False

    def _next(self, series: Hashable) -> Hashable:
        self._counts[series] += 1
        return series, self._counts[series]

    def _sort(self) -> None:
        live = (copy for buffer in self.symmetric.values() if buffer.live for copy in buffer.copies.values())
        self._sorted = sorted(live, key=lambda buffer: buffer.start)
        self._starts = [buffer.start for buffer in self._sorted]


def bytes_of(tensor: torch.Tensor, buffer: Buffer) -> range | np.ndarray:
    width = tensor.element_size()
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * width - buffer.start
    if tensor.is_contiguous():
        return range(start, start + tensor.numel() * width)
    offsets = np.array([start])
    for length, stride in zip(tensor.shape, tensor.stride()):
        offsets = np.add.outer(offsets, np.arange(length if stride else 1) * (stride * width)).ravel()
    return offsets


def span_of(where: range | np.ndarray, width: int) -> range:
    return where if isinstance(where, range) else range(int(where.min()), int(where.max()) + width)


def is_plain(value: object) -> bool:
    """A dense tensor with memory of its own on the CPU."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout == torch.strided
    )


def every_tensor() -> Iterator[torch.Tensor]:
    """Slow: for addresses that were taken before Triton was imported, or not through ``Tensor.data_ptr``."""
    return (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter) and is_plain(each))

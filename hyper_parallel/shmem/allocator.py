"""First fit over a range of offsets. The same calls give the same offsets, which is what makes a heap symmetric."""

from bisect import bisect_right, insort
from typing import NamedTuple

ALIGNMENT = 512  # what an Ascend core's transfers prefer; a multiple of every GPU's cache line


class Allocation(NamedTuple):
    offset: int
    size: int  # in bytes, as asked for
    label: str

    @property
    def end(self) -> int:
        """Where the next one may start. An empty allocation takes a slot too, so that it has its own address."""
        return self.offset + round_up(max(self.size, 1), ALIGNMENT)


def round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


class Allocator:
    def __init__(self, size: int) -> None:
        self.size = size
        self.live: list[Allocation] = []  # by offset

    def gaps(self) -> list[tuple[int, int]]:
        """The offset and the length of each free stretch."""
        starts = [0, *(each.end for each in self.live)]
        ends = [*(each.offset for each in self.live), self.size]
        return [(start, max(end - start, 0)) for start, end in zip(starts, ends)]

    def place(self, size: int) -> int | None:
        """Where ``size`` bytes would go, or None if nowhere."""
        return next((offset for offset, length in self.gaps() if length >= max(size, 1)), None)

    def add(self, allocation: Allocation) -> None:
        insort(self.live, allocation)

    def holding(self, offset: int) -> Allocation | None:
        index = bisect_right(self.live, offset, key=lambda each: each.offset) - 1
        return self.live[index] if index >= 0 and offset < self.live[index].end else None

"""For each element of a buffer: whether it was ever written, and the accesses that a new one could still race with.

Elements with the same past share one cell, so an access to a tile costs a few array operations and one step for
each distinct cell under it. Nothing is sampled or evicted: an access leaves a cell only when a later one, ordered
after it, would race with everything that it would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .clocks import POLL, READ, SET, UPDATE, WRITE, Access, Clock


class Rows(NamedTuple):
    """Stretches of one length at even steps, as most tiles are. All in bytes."""

    starts: range
    length: int


#: A stretch of bytes, several, or the byte at which each element starts.
Where = range | Rows | np.ndarray

_CONFLICTS = {
    READ: {WRITE, UPDATE, SET},
    WRITE: {READ, WRITE, POLL, UPDATE, SET},
    POLL: {WRITE},
    UPDATE: {READ, WRITE},
    SET: {READ, WRITE},
}
_REPLACES = {
    READ: {READ, POLL},
    WRITE: {READ, WRITE, POLL, UPDATE, SET},
    POLL: {POLL},
    UPDATE: {POLL, UPDATE},
    SET: {POLL, UPDATE, SET},
}
_SPARE_CELLS = 256


class Cell(NamedTuple):
    unwritten: bool
    accesses: tuple[Access, ...] = ()


class Fault(NamedTuple):
    """The access that the new one races with, or None if it reads what nobody wrote; and the bytes in question."""

    other: Access | None
    start: int
    stop: int


class Shadow:
    def __init__(self, size: int) -> None:
        self._size = size
        self._grain = 16  # bytes to an entry; it shrinks to the narrowest access
        #: Only as far as the buffer has been used, which is often a small part. The rest has cell 0.
        self._entries = np.zeros(0, np.int32)
        self._cells = [Cell(False)]
        self._limit = _SPARE_CELLS

    def visit(self, access: Access, clock: Clock, where: Where, firm_clock: Clock | None = None) -> list[Fault]:
        """Record an access. Accesses must come in an order that agrees with happens-before.

        An earlier access that precedes ``clock`` and not ``firm_clock`` is a fault too, for the caller to resolve.
        """
        found: list[tuple[int, Access | None]] = []

        def step(number: int) -> Cell:
            cell, faults = _after(self._cells[number], access, clock)
            if firm_clock is not None:
                faults += _suspected(self._cells[number], access, clock, firm_clock)
            found.extend((number, other) for other in faults)
            return cell

        before = self._replace(where, access.width, step)
        faults = []
        for number, other in found:
            hit = self._places(where, access.width)[before == number]
            faults.append(Fault(other, int(hit.min()) * self._grain, (int(hit.max()) + 1) * self._grain))
        return faults

    def declare(self, where: Where, width: int, unwritten: bool) -> None:
        """Say whether elements hold anything, with no access by anybody."""
        if isinstance(where, range) and len(where) == self._size:
            self._cells = [Cell(unwritten, cell.accesses) for cell in self._cells]
        else:
            self._replace(where, width, lambda number: Cell(unwritten, self._cells[number].accesses))

    def forget(self) -> bool:
        """Drop every access. Returns whether anything is still unwritten."""
        unwritten = [cell.unwritten and all(each.kind != SET for each in cell.accesses) for cell in self._cells]
        rest = unwritten[0]
        self._entries = np.not_equal(unwritten, rest).astype(np.int32).take(self._entries)
        self._cells = [Cell(rest), Cell(not rest)]
        return np.count_nonzero(self._entries) * self._grain < self._size if rest else bool(self._entries.any())

    def _fit(self, where: Where, width: int) -> None:
        if isinstance(where, range):
            boundaries, stop = where.start | where.stop, where.stop
        elif isinstance(where, Rows):
            boundaries, stop = where.starts.start | where.starts.step | where.length, where.starts[-1] + where.length
        else:
            boundaries, stop = width | int(np.bitwise_or.reduce(where)), int(where.max()) + width
        self._refine(boundaries)
        self._extend(stop)

    def _select(self, where: Where, width: int) -> tuple[np.ndarray, Any]:
        """A view of the entries, and the index of those in question."""
        entries, grain, size = self._entries, self._grain, self._entries.itemsize
        if isinstance(where, range):
            return entries[where.start // grain : where.stop // grain], ...
        if isinstance(where, Rows):
            shape, strides = (len(where.starts), where.length // grain), (where.starts.step // grain * size, size)
            return np.ndarray(shape, entries.dtype, entries, where.starts.start // grain * size, strides), ...
        index = where >> (grain.bit_length() - 1)
        return entries, index if width == grain else (index[:, None] + np.arange(width // grain)).ravel()

    def _places(self, where: Where, width: int) -> np.ndarray:
        if isinstance(where, np.ndarray):
            return self._select(where, width)[1]
        starts, length = (where.start, len(where)) if isinstance(where, range) else (np.array(where[0]), where[1])
        return np.add.outer(starts, np.arange(0, length, self._grain)) // self._grain

    def _extend(self, stop: int) -> None:
        have = len(self._entries) * self._grain
        if stop > have:
            self._entries = np.pad(self._entries, (0, -(-(min(max(stop, 2 * have), self._size) - have) // self._grain)))

    def _refine(self, boundaries: int) -> None:
        grain = boundaries & -boundaries
        if grain < self._grain:
            self._entries = self._entries.repeat(self._grain // grain)
            self._grain = grain

    def _replace(self, where: Where, width: int, step: Callable[[int], Cell]) -> np.ndarray:
        """Give the entries their next cells, and return the numbers of those that they had."""
        if len(self._cells) > self._limit:
            self._compact()
        cells = self._cells
        self._fit(where, width)
        entries, index = self._select(where, width)
        before = entries.copy() if index is ... else entries.take(index)
        if before.size == 1 or not np.count_nonzero(before != before.item(0)):
            cells.append(step(before.item(0)))
            entries[index] = len(cells) - 1
            return before
        following = np.zeros(len(cells), np.int32)
        following[before] = 1
        numbers: dict[tuple[int, ...], int] = {}
        for number in following.nonzero()[0].tolist():
            cell = step(number)
            following[number] = numbers.setdefault((cell.unwritten, *map(id, cell.accesses)), len(cells))
            if following[number] == len(cells):
                cells.append(cell)
        entries[index] = following.take(before)
        return before

    def _compact(self) -> None:
        used = np.zeros(len(self._cells), bool)
        used[0] = used[self._entries] = True
        self._entries = (used.cumsum(dtype=np.int32) - 1).take(self._entries)
        self._cells = [self._cells[number] for number in used.nonzero()[0]]
        self._limit = 2 * len(self._cells) + _SPARE_CELLS + len(self._entries) // 4096


def _after(cell: Cell, new: Access, clock: Clock) -> tuple[Cell, list[Access | None]]:
    conflicts, replaces = _CONFLICTS[new.kind], _REPLACES[new.kind]
    kept: list[Access] = []
    faults: list[Access | None] = []
    unwritten = cell.unwritten
    for old in cell.accesses:
        if old.precedes(clock) or (old.other_lane and _other_lane_precedes(old, cell, clock)):
            unwritten &= old.kind != SET
            if old.needs_fence and old.precedes(clock) and old.lacks_fence(new, clock):
                faults.append(old)
            if old.kind in replaces:
                continue
        elif old.kind in conflicts:
            faults.append(old)
        kept.append(old)
    if faults and new.other_lane and new.kind == WRITE and _repeats_other_lane(new, cell, clock):
        faults = []
    if unwritten and not faults and new.kind in (READ, POLL, UPDATE):
        faults = [None]
    return Cell(cell.unwritten and new.kind not in (WRITE, UPDATE), (*kept, new)), faults


def _suspected(cell: Cell, new: Access, clock: Clock, firm_clock: Clock) -> list[Access]:
    return [
        old
        for old in cell.accesses
        if old.kind in _CONFLICTS[new.kind] and old.precedes(clock) and not old.precedes(firm_clock)
        if not (old.other_lane and _other_lane_precedes(old, cell, clock))
    ]


# Both vector lanes of a program run every line that no branch keeps them from. Where both make the same access on
# the same line, the card makes it once: either lane's copy stands for it.


def _other_lane_precedes(old: Access, cell: Cell, clock: Clock) -> bool:
    return old.kind in (READ, WRITE, POLL) and any(
        each.thread == old.other_lane and each.site == old.site and each.kind == old.kind and each.precedes(clock)
        for each in cell.accesses
    )


def _repeats_other_lane(new: Access, cell: Cell, clock: Clock) -> bool:
    same_line = [each for each in cell.accesses if each.site == new.site and each.kind == WRITE]
    return all(each.thread != new.thread for each in same_line) and any(
        each.thread == new.other_lane and not each.precedes(clock) for each in same_line
    )

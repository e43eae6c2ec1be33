"""Finds the layout in which the ranks' pieces make up the one-rank tensor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from math import prod
from typing import NamedTuple

import numpy as np

from .sketch import Sketch, can_join, error, joined, summed

REPLICATED, SUMMED = "replicated", "summed"
#: By rank. None where a rank does not have the tensor.
Pieces = Sequence[Sketch | None]
#: An axis of ranks is replicated, summed, or sharded along a dimension.
Placement = str | int


class Allowance(NamedTuple):
    relative: float
    #: Values below this size are rounding.
    floor: float = 0


@dataclass(frozen=True)
class Layout:
    #: The ranks, on axes of prime lengths. Every mesh is some of them merged.
    grid: np.ndarray
    placements: tuple[Placement, ...]
    whole: Sketch
    #: The whole is so many times the true value.
    factor: float = 1
    error: float = 0
    remark: str = ""

    def ranks(self, placement: Placement) -> list[int]:
        """The first group of ranks over which it has this placement."""
        index = tuple(slice(None) if each == placement else 0 for each in self.placements)
        return sorted(np.ravel(self.grid[index]).tolist())

    @property
    def is_partial(self) -> bool:
        return SUMMED in self.placements

    @property
    def dims(self) -> list[int]:
        return sorted({each for each in self.placements if isinstance(each, int)})

    def __str__(self) -> str:
        parts = [f"Shard({dim}) over {self.ranks(dim)}" for dim in self.dims]
        parts += [f"Partial({'sum' if self.factor == 1 else 'avg'}) over {self.ranks(SUMMED)}"] * self.is_partial
        return ", ".join(filter(None, [*(parts or ["Replicate"]), self.remark]))


def grids_of(size: int, groups: Sequence[Sequence[Sequence[int]]]) -> list[np.ndarray]:
    """``groups`` has each rank's process groups. They matter where the ranks of a mesh are out of order."""
    primes, left = list[int](), size
    for prime in range(2, size + 1):
        while left % prime == 0:
            primes, left = [*primes, prime], left // prime
    orders = [list(range(size))]
    for alike in zip(*groups):
        parts = sorted(set(map(tuple, alike)))
        if sorted(order := [rank for part in parts for rank in part]) == orders[0]:
            orders.append(order)
    grids: dict[frozenset[object], np.ndarray] = {}
    for grid in (np.reshape(order, shape or 1) for order in orders for shape in sorted(set(permutations(primes)))):
        lines = (np.moveaxis(grid, axis, -1).reshape(-1, length).tolist() for axis, length in enumerate(grid.shape))
        grids.setdefault(frozenset(frozenset(line) for own in lines for line in own), grid)
    return list(grids.values())


class Fitter:
    def __init__(self, grids: Sequence[np.ndarray], is_exact: bool) -> None:
        """``is_exact``: rounding is so small that a value can be recognised among others."""
        self._grids, self._is_exact = grids, is_exact

    def fit(
        self, pieces: Pieces, true: Sketch, allowance: Allowance, partial: bool = False, scaled: bool = False
    ) -> Layout | None:
        """The plainest layout that fits. It may be a sum or a mean with ``partial``, and a multiple with ``scaled``."""
        candidates = sorted(self.candidates(pieces, true, allowance, partial), key=lambda each: each.is_partial)
        for in_order in (True, False):
            for layout in candidates:
                goal = true if len(true.sums) == len(layout.whole.sums) and not layout.remark else true.flattened()
                is_padded = layout.whole.shape != goal.shape
                if not in_order and is_padded and not self._is_exact:
                    continue
                for factor in _factors(layout, goal, scaled):
                    unordered = () if in_order else range(len(goal.sums))
                    found = error(layout.whole.scaled(1 / factor), goal, allowance.floor, unordered)
                    if found <= allowance.relative:
                        remark = layout.remark or ("padded" if is_padded else "" if in_order else "in another order")
                        return replace(layout, factor=factor, error=found, remark=remark)
        return None

    def candidates(self, pieces: Pieces, true: Sketch, allowance: Allowance, partial: bool) -> Iterator[Layout]:
        """Each way of joining the pieces that gives the right shape."""
        pieces = [each if each and (each.size or not true.size) else None for each in pieces]
        present = [each for each in pieces if each]
        is_reshaped = any(
            len(each.shape) != len(true.shape) or each.sums[0].shape[1] < each.shape[0]
            for each in present
            if each.shape
        )
        is_reshaped |= any(bool(each.shape) != bool(true.shape) for each in present)
        if is_reshaped:
            pieces, true = [each and each.flattened() for each in pieces], true.flattened()
        for grid in self._grids if present else ():
            for placements, whole in _joinings(
                [pieces[rank] for rank in grid.flat], grid.shape, true, allowance, partial
            ):
                longer = [own > theirs for own, theirs in zip(whole.shape, true.shape) if own != theirs]
                if not longer or (longer == [True] and not is_reshaped and whole.size < 2 * true.size):
                    yield Layout(grid, placements, whole, remark="reshaped" * is_reshaped)


def _joinings(
    pieces: Pieces, lengths: Sequence[int], true: Sketch, allowance: Allowance, partial: bool
) -> Iterator[tuple[tuple[Placement, ...], Sketch]]:
    """Joins the last axis in each way that it can be, and then the others."""
    if not lengths:
        assert pieces[0] is not None
        yield (), pieces[0]
        return
    *outer, length = lengths
    lines = [[each for each in pieces[at : at + length] if each] for at in range(0, len(pieces), length)]
    held = [line for line in lines if line]
    ways: list[Placement] = []
    if all(map(can_join, held)):
        if all(error(each, line[0], allowance.floor) <= allowance.relative for line in held for each in line[1:]):
            ways.append(REPLICATED)
        ways += [SUMMED] * partial
    for dim, whole in enumerate(true.shape):
        if all(can_join(line, dim) and line[0].shape[dim] < whole for line in held):
            ways.append(dim)
    for way in ways:
        merged = [_merged(line, way) if line else None for line in lines]
        for placements, result in _joinings(merged, outer, true, allowance, partial):
            yield (*placements, way), result


def _merged(line: Sequence[Sketch], way: Placement) -> Sketch:
    return joined(line, way) if isinstance(way, int) else summed(line) if way == SUMMED else line[0]


def _factors(layout: Layout, true: Sketch, scaled: bool) -> list[float]:
    if not scaled:
        count = prod(length for length, each in zip(layout.grid.shape, layout.placements) if each == SUMMED)
        return [float(each) for each in range(1, count + 1) if count % each == 0]
    dims = range(len(true.sums))
    dim = next((dim for dim in dims if layout.whole.sums[dim].shape != true.sums[dim].shape), None)
    row = 0 if layout.whole.is_summed else 1
    ours, theirs = (
        np.hstack([each.sums[own][row, : true.sums[own].shape[1]] for own in (dims if dim is None else [dim])])
        for each in (layout.whole, true)
    )
    with np.errstate(all="ignore"):
        size = float(np.linalg.norm(ours) / np.linalg.norm(theirs)) ** (1 / (row + 1))
    return [size, -size] if 1e-30 < size < 1e30 else [1.0]

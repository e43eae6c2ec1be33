"""What is kept of a tensor: for each index of each dimension, three sums over the rest.

Joining shards joins these sums, so no rank has to send a tensor, and none has to know where its shard lies.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from math import inf, prod

import numpy as np

#: The rows of a dimension's sums: of x, of x * x and of x * abs(x).
LINEAR, SQUARES, ROWS = 0, 1, 3
_MIXING = np.random.default_rng(0).uniform(0.5, 1, 64)


@dataclass(frozen=True)
class Sketch:
    shape: tuple[int, ...]
    #: By dimension, (rows, length). A scalar has one, of length 1. Tensors that share a layout may be stacked.
    sums: tuple[np.ndarray, ...]
    #: After a sum over ranks, only the linear rows mean anything.
    is_summed: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def rms(self) -> float:
        return float(np.sqrt(self.sums[0][SQUARES].sum() / max(self.size, 1)))

    @property
    def has_nan(self) -> bool:
        return bool(np.isnan(self.sums[0]).any())

    def scaled(self, factor: float) -> "Sketch":
        factors = np.resize([factor, factor**2, factor * abs(factor)], len(self.sums[0]))[:, None]
        return Sketch(self.shape, tuple(each * factors for each in self.sums), self.is_summed)

    def flattened(self) -> "Sketch":
        """Its totals alone, for a tensor that the two runs shape differently."""
        return Sketch((self.size,), (self.sums[0].sum(1, keepdims=True),), self.is_summed)

    def beside(self, other: "Sketch") -> "Sketch":
        """As one, so that both must fit in one order."""
        return Sketch(self.shape, tuple(map(np.vstack, zip(self.sums, other.sums))))


def can_join(pieces: Sequence[Sketch], dim: int | None = None) -> bool:
    """Along ``dim``, or with none, as a sum."""
    shapes = {tuple(length for axis, length in enumerate(each.shape) if axis != dim) for each in pieces}
    return len(shapes) == 1 and all(dim is None or dim < len(each.shape) for each in pieces)


def joined(pieces: Sequence[Sketch], dim: int) -> Sketch:
    shape = list(pieces[0].shape)
    shape[dim] = sum(each.shape[dim] for each in pieces)
    is_flat = any(each.sums[dim].shape[1] != each.shape[dim] for each in pieces)
    sums = zip(*(each.sums for each in pieces))
    if is_flat:
        return Sketch(tuple(shape), (np.sum([each.flattened().sums[0] for each in pieces], 0),), pieces[0].is_summed)
    parts = (np.hstack(own) if axis == dim else np.sum(own, 0) for axis, own in enumerate(sums))
    return Sketch(tuple(shape), tuple(parts), any(each.is_summed for each in pieces))


def summed(pieces: Sequence[Sketch]) -> Sketch:
    return Sketch(pieces[0].shape, tuple(np.sum(own, 0) for own in zip(*(each.sums for each in pieces))), True)


def error(actual: Sketch, true: Sketch, floor: float, unordered: Collection[int] = ()) -> float:
    """Relative to the true values' size, or to ``floor`` where they are smaller.

    Along ``unordered`` the indices may come in any order. If one dimension is longer, it has padding, and only its
    own sums can be compared.
    """
    padded = [dim for dim, (own, theirs) in enumerate(zip(actual.shape, true.shape)) if own != theirs]
    worst = 0.0
    for dim in (padded or range(len(true.sums))) if true.size else ():
        ours, theirs = _normalised(actual.sums[dim], true.sums[dim], floor, true.size)
        if actual.is_summed:
            ours, theirs = ours[LINEAR::ROWS], theirs[LINEAR::ROWS]
        if dim in unordered:  # a mixture of the rows keeps each index's sums together
            weights = _MIXING[: len(ours)] / len(ours)
            ours, theirs = (np.sort(np.vstack([each, weights @ each])) for each in (ours, theirs))
        if dim in padded and dim in unordered:
            gaps = np.array(list(map(_to_nearest, ours, theirs)))
        else:
            gaps = np.abs(ours[:, : theirs.shape[1]] - theirs)
        worst = max(worst, inf if np.isnan(gaps).any() else float(gaps.max()))
    return worst


def _normalised(actual: np.ndarray, true: np.ndarray, floor: float, size: int) -> Iterable[np.ndarray]:
    squares = np.maximum(true[SQUARES::ROWS].max(1), floor**2 * size / true.shape[1]) + np.finfo(float).tiny
    linear = np.maximum(np.abs(true[LINEAR::ROWS]).max(1), np.sqrt(squares))
    units = np.stack([linear, 2 * squares, 2 * squares], 1).reshape(-1, 1)
    with np.errstate(over="ignore"):
        return np.clip(actual / units, -1e100, 1e100), true / units


def _to_nearest(among: np.ndarray, values: np.ndarray) -> np.ndarray:
    after = np.searchsorted(among, values).clip(1, len(among) - 1)
    return np.minimum(np.abs(among[after] - values), np.abs(among[after - 1] - values))

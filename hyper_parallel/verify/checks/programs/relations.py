"""For a tensor that no layout explains: the relation to the true value that does hold."""

from math import isclose

import numpy as np

from .comparison import Comparison
from .fitting import SUMMED, Layout
from .records import GRADIENT, OUTPUT, WEIGHT, Key
from .sketch import LINEAR, SQUARES, Sketch, error

_TIMES = {0: "never", 2: "twice"}
_CLIPPING = "as when a clipping norm is taken over one rank's shards"


def missing_reduction(layout: Layout) -> str:
    how = "summed" if isclose(layout.factor, 1, rel_tol=0.02) else "averaged"
    return f"right once {how} over ranks {layout.ranks(SUMMED)}: an all-reduce is missing"


def relation(both: Comparison, key: Key) -> str:
    pieces = both.pieces(key)
    if any(each and each.has_nan for each in pieces):
        return "NaN, which one rank does not give"
    if not any(each and each.rms for each in pieces):
        return "zero or absent on every rank"
    if layout := both.fit(key, scaled=True):
        if isclose(layout.factor, 1, rel_tol=both.allowance(key).relative):
            return "the true values, but not where the parameter's own are: shards have changed places"
        return _multiple(layout.factor)
    if key.kind == OUTPUT and (words := _bias(both, key)):
        return words
    if words := _rank_by_rank(both, key):
        return words
    if layout := both.fit(key, partial=True):
        return missing_reduction(layout)
    if layout := both.fit(key, partial=True, scaled=True):
        return f"summed over ranks {layout.ranks(SUMMED)}, it is {_multiple(layout.factor)}"
    true, allowance = both.whole(key), both.allowance(key)
    joinings = [each.whole for each in both.fitter.candidates(pieces, true, allowance, partial=True)]
    errors = [
        error(each, true, allowance.floor)
        for each in joinings
        if len(each.sums) == len(true.sums) and each.shape == true.shape
    ]
    nearest = f"; the nearest is off by {min(errors):.2g} of its size" if errors else ""
    return f"no way of joining the ranks' values gives the true one{nearest}"


def _multiple(factor: float) -> str:
    for value, words in ((2, "twice"), (0.5, "half")):
        if isclose(factor, value, rel_tol=1e-6):
            return f"{words} the true value"
    is_share = isclose(1 / factor, round(1 / factor), rel_tol=1e-6) and 0 < factor < 1
    return f"1/{round(1 / factor)} of the true value" if is_share else f"{factor:.7g} times the true value"


def _bias(both: Comparison, key: Key) -> str | None:
    """A bias that is added once too often moves the sums of the last dimension by itself, once for each row."""
    true, allowance = both.whole(key), both.allowance(key)
    inside = [each for each in both.true.keys(WEIGHT) if each.name.startswith(key.name) and true.shape]
    for bias in (both.whole(each) for each in inside if both.whole(each).shape == true.shape[-1:]):
        for layout in both.fitter.candidates(both.pieces(key), true, allowance, partial=True):
            if layout.whole.shape == true.shape and bias.rms:
                step = bias.sums[0][LINEAR] * true.size / bias.size
                extra = _ratio(layout.whole.sums[-1][LINEAR] - true.sums[-1][LINEAR], step, allowance.relative)
                if extra and round(extra) and isclose(extra, round(extra), abs_tol=0.05):
                    count = round(extra) + 1
                    return (
                        f"the bias is counted {_TIMES.get(count, f'{count} times')}"
                        if count
                        else "the bias is left out"
                    )
    return None


def _rank_by_rank(both: Comparison, key: Key) -> str | None:
    """Whether each rank has a multiple of its own part."""
    true, pieces = both.whole(key), both.pieces(key)
    factors = [each and _factor(each, true, both.allowance(key).relative) for each in pieces]
    right = [rank for rank, own in enumerate(factors) if own and isclose(own, 1, rel_tol=1e-6)]
    if all(factors) and len(right) < len(factors):
        listed = ", ".join(f"{each:.4g}" for each in factors)
        return f"by rank, {listed} times the true value" + f", {_CLIPPING}" * (key.kind == GRADIENT)
    return f"right on ranks {right} only" if 0 < len(right) < len(factors) else None


def _factor(piece: Sketch, true: Sketch, tolerance: float) -> float | None:
    dims = [dim for dim, (own, whole) in enumerate(zip(piece.shape, true.shape)) if own != whole] or [0]
    if len(dims) > 1 or len(piece.shape) != len(true.shape):
        return None
    ours, theirs = (
        np.vstack([each.sums[dims[0]][LINEAR], np.sqrt(each.sums[dims[0]][SQUARES])]) for each in (piece, true)
    )
    length = ours.shape[1]
    for start in (*range(0, theirs.shape[1], length or 1), max(theirs.shape[1] - length, 0)):
        part = theirs[:, start : start + length]  # the last shard may be padded
        if factor := _ratio(ours[:, : part.shape[1]].ravel(), part.ravel(), tolerance):
            return factor
    return None


def _ratio(values: np.ndarray, unit: np.ndarray, tolerance: float) -> float | None:
    """None unless one is a multiple of the other."""
    factor = float(values @ unit / (unit @ unit)) if unit.any() else 0
    return factor if factor and np.abs(values - factor * unit).max() <= 10 * tolerance * np.abs(values).max() else None

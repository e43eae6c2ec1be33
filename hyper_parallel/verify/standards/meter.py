"""Measures one block in float64. Every step writes into the same few buffers, which stay in the cache."""

import math
from collections.abc import Sequence

import numpy as np

from .formats import Grid
from .limits import RELATIVE_EPSILON, CannLimits, Tolerance
from .tally import NO_PEAK, Count, Peak, Tally

_EXPONENT_BITS = np.int64(0x7FF << 52)
_BLAS_ROW = 8192  # beyond 10,000 elements OpenBLAS wakes its threads, which costs more than the product
_SAFE_SQUARES = (1e-250, 1e250)


class Meter:
    def __init__(
        self,
        capacity: int,
        size: int,
        grid: Grid | None,
        tolerances: Sequence[Tolerance],
        cann: CannLimits | None,
        equal_nan: bool,
    ) -> None:
        self.grid, self.tolerances, self.cann, self.equal_nan = grid, tolerances, cann, equal_nan
        self.weight = 1 / math.sqrt(size)
        self.buffers = np.empty((3, capacity))
        self.flags = np.empty(capacity, bool)

    def measure(self, actual: np.ndarray, golden: np.ndarray, offset: int, gaps: np.ndarray | None = None) -> Tally:
        """Leaves its inputs as they are. ``gaps`` is |actual - golden| where float64 cannot tell it."""
        tally = Tally(finite=len(actual), outside=[Count() for _ in self.tolerances])
        squares = _dot(actual, actual), _dot(golden, golden)
        left_out = None
        if not math.isfinite(sum(squares)):
            left_out = self._nonfinite(tally, actual, golden, offset)
            actual, golden = np.where(left_out, 0.0, actual), np.where(left_out, 0.0, golden)
            squares = _dot(actual, actual), _dot(golden, golden)

        error, magnitude, work = self.buffers[:, : len(actual)]
        np.abs(np.subtract(actual, golden, out=error) if gaps is None else gaps, out=error)
        np.abs(golden, out=magnitude)
        tally.abs_peak = _peak(error, offset)
        self._norms(tally, actual, golden, error, squares)
        if tally.abs_peak[0]:
            tally.differing = int(np.count_nonzero(np.not_equal(error, 0, out=self.flags[: len(error)])))
            tally.abs_sum = float(error.sum())
            self._ulp(tally, error, magnitude, work)
            np.divide(error, np.add(magnitude, RELATIVE_EPSILON, out=work), out=work)
            tally.ordinary_sum = tally.relative_sum = float(work.sum())
            tally.ordinary_peak = tally.relative_peak = _peak(work, offset)
        if self.cann is not None:
            self._small_values(tally, self.cann, error, magnitude, work, offset)
            tally.small -= 0 if left_out is None else int(np.count_nonzero(left_out))
        for count, tolerance in zip(tally.outside, self.tolerances):
            if not _surely_within(tally, tolerance):
                self._outside(count, tolerance, error, magnitude, work, offset)
        return tally

    def _nonfinite(self, tally: Tally, actual: np.ndarray, golden: np.ndarray, offset: int) -> np.ndarray:
        special = ~(np.isfinite(actual) & np.isfinite(golden))
        wrong = special & (actual != golden)
        if self.equal_nan:
            wrong &= ~(np.isnan(actual) & np.isnan(golden))
        tally.nonfinite_mismatched = first_of(wrong, offset)
        tally.finite -= int(np.count_nonzero(special))
        tally.nonfinite_matched = len(actual) - tally.finite - tally.nonfinite_mismatched.total
        return special

    def _norms(
        self, tally: Tally, actual: np.ndarray, golden: np.ndarray, error: np.ndarray, squares: tuple[float, float]
    ) -> None:
        actual, actual_length, actual_unit = _rescaled(actual, squares[0])
        golden, golden_length, golden_unit = _rescaled(golden, squares[1])
        tally.actual_norm = actual_length * self.weight * actual_unit
        tally.golden_norm = golden_length * self.weight * golden_unit
        if actual_length and golden_length:
            tally.cosine = _dot(actual, golden) / actual_length / golden_length
        if tally.abs_peak[0]:
            _, length, unit = _rescaled(error, _dot(error, error))
            tally.error_norm = length * self.weight * unit

    def _ulp(self, tally: Tally, error: np.ndarray, magnitude: np.ndarray, work: np.ndarray) -> None:
        """A unit in the last place is the format's spacing at the golden."""
        if self.grid is None:
            tally.max_ulp = tally.abs_peak[0]
            return
        np.bitwise_and(magnitude.view(np.int64), _EXPONENT_BITS, out=work.view(np.int64))
        np.maximum(work, self.grid.smallest_normal, out=work)
        tally.max_ulp = _peak(np.divide(error, work, out=work), 0)[0] * 2.0**self.grid.mantissa_bits

    def _small_values(
        self,
        tally: Tally,
        cann: CannLimits,
        error: np.ndarray,
        magnitude: np.ndarray,
        relative: np.ndarray,
        offset: int,
    ) -> None:
        small = np.less(magnitude, cann.small_value, out=self.flags[: len(error)]).nonzero()[0]
        tally.small = len(small)
        if not (tally.small and tally.differing):
            return
        errors = error[small]
        wrong = int(np.count_nonzero(errors > cann.small_error))
        if wrong:
            worst, at = _peak(errors, 0)
            tally.small_wrong = Count(wrong, (worst, offset + int(small[at])))
        relative[small] = 0
        tally.ordinary_sum, tally.ordinary_peak = float(relative.sum()), _peak(relative, offset)

    def _outside(
        self,
        count: Count,
        tolerance: Tolerance,
        error: np.ndarray,
        magnitude: np.ndarray,
        work: np.ndarray,
        offset: int,
    ) -> None:
        allowed = np.add(np.multiply(magnitude, tolerance.rtol, out=work), tolerance.atol, out=work)
        count.total = int(np.count_nonzero(np.greater(error, allowed, out=self.flags[: len(error)])))
        if count.total:
            count.worst = _peak(np.subtract(error, allowed, out=work), offset)


def first_of(wrong: np.ndarray, offset: int) -> Count:
    total = int(np.count_nonzero(wrong))
    return Count(total, (1.0, offset + int(wrong.argmax()))) if total else Count()


def _surely_within(tally: Tally, tolerance: Tolerance) -> bool:
    """Whether the block's largest errors already show that every element is inside the tolerance."""
    relative = tally.relative_peak[0] * (1 + 1e-12)
    return tally.abs_peak[0] <= tolerance.atol or (
        relative < tolerance.rtol and relative * RELATIVE_EPSILON < tolerance.atol
    )


def _peak(values: np.ndarray, offset: int) -> Peak:
    at = int(values.argmax())
    return (float(values[at]), offset + at) if values[at] else NO_PEAK


def _dot(first: np.ndarray, second: np.ndarray) -> float:
    return sum(
        float(first[start : start + _BLAS_ROW].dot(second[start : start + _BLAS_ROW]))
        for start in range(0, len(first), _BLAS_ROW)
    )


def _rescaled(values: np.ndarray, squares: float) -> tuple[np.ndarray, float, float]:
    """The values in a unit in which their squares neither overflow nor vanish, their length in it, and the unit."""
    if _SAFE_SQUARES[0] < squares < _SAFE_SQUARES[1]:
        return values, math.sqrt(squares), 1.0
    unit = float(max(values.max(), -values.min()))
    if unit == 0 or unit == math.inf:
        return values, unit, 1.0
    values = values / unit
    return values, math.sqrt(_dot(values, values)), unit

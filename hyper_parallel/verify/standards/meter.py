"""Measures one block in float64. The steps work in place in three buffers, which stay in the cache."""

import math
from collections.abc import Sequence

import numpy as np

from .formats import grid
from .limits import CANN, RELATIVE_EPSILON, RtolAtol
from .scratch import Scratch
from .sums import dot, is_safe, rescaled, total
from .tally import NO_PEAK, Count, Peak, Tally, higher

_EXPONENT_BITS = np.int64(0x7FF << 52)
_NO_POSITIONS = np.empty(0, np.intp)
#: Gathering the differing elements pays while they are fewer than this share.
_SPARSE_SHARE = 0.25


class Meter:
    """Measures the blocks of one pair of tensors on one thread, and skips what earlier blocks have settled."""

    def __init__(
        self, scratch: Scratch, size: int, format: str, tolerances: Sequence[RtolAtol], equal_nan: bool
    ) -> None:
        self.scratch, self.tolerances, self.equal_nan = scratch, tolerances, equal_nan
        self.grid, self.cann = grid(format), CANN.get(format)
        self.weight = 1 / math.sqrt(size)
        self.max_ulp = 0.0
        #: Tolerances after the first need only a verdict, which one element settles.
        self.broken: set[RtolAtol] = set()
        # Where the elements in hand lie: the block's offset, and their positions in it if only some are in hand.
        self.offset = 0
        self.kept: np.ndarray | None = None

    def measure(self, stored_actual: np.ndarray, stored_golden: np.ndarray, offset: int) -> Tally:
        self.offset, self.kept = offset, None
        tally = Tally(finite=stored_actual.size, outside=[Count() for _ in self.tolerances])
        error, golden = self._subtract(tally, stored_actual, stored_golden)
        magnitude = np.abs(golden, out=golden)
        flags = self.scratch.flags[: len(error)]
        tally.differing = int(np.count_nonzero(np.not_equal(error, 0, out=flags)))
        if tally.differing < _SPARSE_SHARE * len(error):
            self.kept = flags.nonzero()[0]
        if self.cann:
            # NaN and infinity became zeros, which add nothing to any figure but this one.
            small = np.less(magnitude, self.cann.small_value, out=flags)
            tally.small = int(np.count_nonzero(small)) - (len(error) - tally.finite)
        if not tally.differing:
            return tally
        if self.kept is not None:
            error, magnitude, flags = error[self.kept], magnitude[self.kept], flags[self.kept]
        self._errors(tally, np.abs(error, out=error), magnitude, flags.nonzero()[0] if self.cann else _NO_POSITIONS)
        return tally

    def _subtract(
        self, tally: Tally, stored_actual: np.ndarray, stored_golden: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the signed errors and the goldens. Tallies the norms, the cosine, NaN and infinity."""
        actual, golden = self.scratch.widen(stored_actual, 0), self.scratch.widen(stored_golden, 1)
        actual_squares, golden_squares = dot(actual, actual), dot(golden, golden)
        if not math.isfinite(actual_squares + golden_squares):
            self._clear_nonfinite(tally, actual, golden)
            actual_squares, golden_squares = dot(actual, actual), dot(golden, golden)
        scaled_actual, actual_length, actual_unit = rescaled(actual, actual_squares)
        scaled_golden, golden_length, golden_unit = rescaled(golden, golden_squares)
        # The law of cosines saves a pass, and loses no digits while the lengths are alike.
        alike = is_safe(actual_squares) and is_safe(golden_squares) and 0.1 < actual_length / golden_length < 10
        product = 0.0 if alike else dot(scaled_actual, scaled_golden)

        error = np.subtract(actual, golden, out=actual)
        if stored_actual.dtype.kind in "iu" and stored_actual.itemsize == 8:  # float64 cannot tell these apart
            gaps = bits(np.maximum(stored_actual, stored_golden)) - bits(np.minimum(stored_actual, stored_golden))
            np.copyto(error, gaps.ravel())
        error_squares = dot(error, error)
        _, error_length, error_unit = rescaled(error, error_squares)
        if alike:
            product = (actual_squares + golden_squares - error_squares) / 2
        tally.actual_norm = actual_length * self.weight * actual_unit
        tally.golden_norm = golden_length * self.weight * golden_unit
        tally.error_norm = error_length * self.weight * error_unit
        tally.cosine = product / actual_length / golden_length if actual_length and golden_length else 0.0
        return error, golden

    def _clear_nonfinite(self, tally: Tally, actual: np.ndarray, golden: np.ndarray) -> None:
        special = ~(np.isfinite(actual) & np.isfinite(golden))
        wrong = special & (actual != golden)
        if self.equal_nan:
            wrong &= ~(np.isnan(actual) & np.isnan(golden))
        tally.nonfinite_mismatched = first_of(wrong, self.offset)
        tally.finite -= int(np.count_nonzero(special))
        tally.nonfinite_matched = len(actual) - tally.finite - tally.nonfinite_mismatched.total
        actual[special] = golden[special] = 0

    def _errors(self, tally: Tally, error: np.ndarray, magnitude: np.ndarray, small: np.ndarray) -> None:
        tally.abs_sum, tally.abs_peak = total(error), self._peak(error)
        relative = self.scratch.wide[2, : len(error)]
        np.divide(error, np.add(magnitude, RELATIVE_EPSILON, out=relative), out=relative)
        small_sum, small_peak = 0.0, NO_PEAK
        if self.cann and len(small):
            small_error, small_relative = error[small], relative[small]
            relative[small] = 0
            small_sum, small_peak = total(small_relative), self._peak(small_relative, small)
            if wrong := int(np.count_nonzero(small_error > self.cann.small_error)):
                tally.small_wrong = Count(wrong, self._peak(small_error, small))
        tally.ordinary_sum, tally.ordinary_peak = total(relative), self._peak(relative)
        tally.relative_sum = tally.ordinary_sum + small_sum
        tally.relative_peak = higher(tally.ordinary_peak, small_peak)
        tally.max_ulp = self.max_ulp = self._max_ulp(tally, error, magnitude, small)
        self._outside(tally, error, magnitude)

    def _max_ulp(self, tally: Tally, error: np.ndarray, magnitude: np.ndarray, small: np.ndarray) -> float:
        """The most so far. A unit in the last place is the format's spacing at the golden."""
        if self.grid is None:
            return tally.abs_peak[0]
        units, smallest_normal = 2.0**self.grid.mantissa_bits, self.grid.smallest_normal

        def largest(errors: np.ndarray, goldens: np.ndarray, may_be_subnormal: np.ndarray | slice) -> float:
            powers = self.scratch.wide[2, : len(errors)]
            np.bitwise_and(goldens.view(np.int64), _EXPONENT_BITS, out=powers.view(np.int64))
            powers[may_be_subnormal] = np.maximum(powers[may_be_subnormal], smallest_normal)
            return float(np.divide(errors, powers, out=powers).max(initial=0)) * units

        if self.cann is None:
            return max(self.max_ulp, largest(error, magnitude, slice(None)))
        most = max(self.max_ulp, largest(error[small], magnitude[small], slice(None)))
        # A golden that is not small is a normal number, and under twice its power of two.
        return most if tally.ordinary_peak[0] * 2.01 * units <= most else max(most, largest(error, magnitude, small))

    def _outside(self, tally: Tally, error: np.ndarray, magnitude: np.ndarray) -> None:
        allowed, flags = self.scratch.wide[2, : len(error)], self.scratch.flags[: len(error)]
        met: list[RtolAtol] = []
        for count, tolerance in zip(tally.outside, self.tolerances):
            implied = any(tolerance.rtol >= other.rtol and tolerance.atol >= other.atol for other in met)
            if implied or tolerance in self.broken:
                continue
            if not _is_known_within(tally, tolerance):
                np.add(np.multiply(magnitude, tolerance.rtol, out=allowed), tolerance.atol, out=allowed)
                count.total = int(np.count_nonzero(np.greater(error, allowed, out=flags)))
            if not count.total:
                met.append(tolerance)
            elif count is tally.outside[0]:
                count.worst = self._peak(np.subtract(error, allowed, out=allowed))
            else:
                self.broken.add(tolerance)

    def _peak(self, values: np.ndarray, positions: np.ndarray | None = None) -> Peak:
        at = int(values.argmax())
        value = float(values[at])
        for places in (positions, self.kept):
            at = at if places is None else int(places[at])
        return (value, self.offset + at) if value else NO_PEAK


def bits(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")


def first_of(wrong: np.ndarray, offset: int) -> Count:
    count = int(np.count_nonzero(wrong))
    return Count(count, (1.0, offset + int(wrong.argmax()))) if count else Count()


def _is_known_within(tally: Tally, tolerance: RtolAtol) -> bool:
    """Whether the block's largest errors already show that every element is inside the tolerance."""
    relative = tally.relative_peak[0] * (1 + 1e-12)
    # A relative error of 0 may have underflowed.
    return tally.abs_peak[0] <= tolerance.atol or (
        0 < relative < tolerance.rtol and relative * RELATIVE_EPSILON < tolerance.atol
    )

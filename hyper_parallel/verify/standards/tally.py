"""Everything that any standard needs to know about a stretch of elements, and how two stretches add up."""

import math
from dataclasses import dataclass, field

#: A largest value, and the row-major position at which it first occurs.
Peak = tuple[float, int]
NO_PEAK: Peak = (0.0, -1)


def higher(first: Peak, second: Peak) -> Peak:
    return second if (second[0], -second[1]) > (first[0], -first[1]) else first


@dataclass(slots=True)
class Count:
    """Elements that break a rule, and the worst of them."""

    total: int = 0
    worst: Peak = NO_PEAK

    def add(self, later: "Count") -> None:
        self.total += later.total
        self.worst = higher(self.worst, later.worst)


@dataclass(slots=True)
class Tally:
    finite: int = 0  # elements that are finite on both sides: the figures below cover these
    differing: int = 0
    nonfinite_matched: int = 0
    nonfinite_mismatched: Count = field(default_factory=Count)
    other_bits: Count = field(default_factory=Count)

    abs_sum: float = 0.0
    abs_peak: Peak = NO_PEAK
    relative_sum: float = 0.0
    relative_peak: Peak = NO_PEAK
    max_ulp: float = 0.0
    #: One for each tolerance asked about.
    outside: list[Count] = field(default_factory=list)

    # Euclidean norms over the square root of the whole tensor's size. Unlike sums of squares, these cannot overflow.
    actual_norm: float = 0.0
    golden_norm: float = 0.0
    error_norm: float = 0.0
    cosine: float = 0.0

    # CANN's split: small goldens are judged by absolute error, and the ordinary rest by relative error.
    small: int = 0
    small_wrong: Count = field(default_factory=Count)
    ordinary_sum: float = 0.0
    ordinary_peak: Peak = NO_PEAK

    @property
    def mere(self) -> float:
        return self.relative_sum / max(self.finite, 1)

    @property
    def ordinary_mere(self) -> float:
        return self.ordinary_sum / max(self.finite - self.small, 1)

    @property
    def rmse(self) -> float:
        size = self.finite + self.nonfinite_matched + self.nonfinite_mismatched.total
        return self.error_norm * math.sqrt(size / max(self.finite, 1))

    @property
    def snr_db(self) -> float:
        if not self.differing:
            return math.inf
        if not self.golden_norm:
            return -math.inf
        return 20 * (math.log10(self.golden_norm) - math.log10(max(self.error_norm, math.ulp(0))))

    def add(self, later: "Tally") -> None:
        self.finite += later.finite
        self.differing += later.differing
        self.nonfinite_matched += later.nonfinite_matched
        self.nonfinite_mismatched.add(later.nonfinite_mismatched)
        self.other_bits.add(later.other_bits)
        self.abs_sum += later.abs_sum
        self.abs_peak = higher(self.abs_peak, later.abs_peak)
        self.relative_sum += later.relative_sum
        self.relative_peak = higher(self.relative_peak, later.relative_peak)
        self.max_ulp = max(self.max_ulp, later.max_ulp)
        for mine, theirs in zip(self.outside, later.outside):
            mine.add(theirs)
        self.small += later.small
        self.small_wrong.add(later.small_wrong)
        self.ordinary_sum += later.ordinary_sum
        self.ordinary_peak = higher(self.ordinary_peak, later.ordinary_peak)

        actual, golden = (
            math.hypot(self.actual_norm, later.actual_norm),
            math.hypot(self.golden_norm, later.golden_norm),
        )
        if actual and golden:
            self.cosine = sum(
                part.cosine * (part.actual_norm / actual) * (part.golden_norm / golden) for part in (self, later)
            )
        self.actual_norm, self.golden_norm = actual, golden
        self.error_norm = math.hypot(self.error_norm, later.error_norm)

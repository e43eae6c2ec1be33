"""What comparing two tensors gives."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metrics:
    """Figures over the elements that are finite on both sides; None where there is none."""

    elements: int = 0
    #: Elements whose values differ, mismatched NaN and infinity included.
    differing: int | None = None
    #: NaN or infinity that the other side has too, and that it has not.
    nonfinite_matched: int | None = None
    nonfinite_mismatched: int | None = None
    #: Elements outside the deciding standard's rtol and atol, or else outside allclose's.
    outside_tolerance: int | None = None
    mere: float | None = None
    mare: float | None = None
    rmse: float | None = None
    #: Infinite when there is no error.
    snr_db: float | None = None
    max_ulp: float | None = None
    #: None when either tensor is all zero.
    cosine: float | None = None
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    #: Goldens that CANN calls small, and those of them over its absolute error.
    small_values: int | None = None
    small_value_errors: int | None = None
    #: The dual benchmark: the error over the reference's error.
    mare_ratio: float | None = None
    mere_ratio: float | None = None
    rmse_ratio: float | None = None
    #: How good the reference is: a poor one makes the dual benchmark lax.
    reference_snr_db: float | None = None

    @property
    def is_all_non_finite(self) -> bool:
        """Whether NaN and infinity matched, and there was no other value to compare."""
        return bool(self.nonfinite_matched) and self.mere is None

    def to_dict(self) -> dict[str, Any]:
        """For strict JSON: an infinite figure becomes None."""
        return {name: value if value is None or math.isfinite(value) else None for name, value in vars(self).items()}


@dataclass(frozen=True)
class Comparison:
    """One tensor judged against its golden. It is true if it passed."""

    passed: bool
    standard: str
    #: One sentence: the figures, the limits, and the worst element.
    summary: str
    metrics: Metrics
    #: Each standard's verdict at its published limits; None where it does not apply.
    verdicts: dict[str, bool | None]
    #: The limits that decided ``passed``.
    limits: dict[str, float] = field(default_factory=dict)
    #: Why the limits are not the published ones.
    reason: str | None = None
    shape: tuple[int, ...] = ()
    dtype: str = ""
    golden_dtype: str = ""
    #: The number format whose limits apply.
    format: str = ""
    worst_index: tuple[int, ...] | None = None

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "metrics": self.metrics.to_dict(),
            "verdicts": dict(self.verdicts),
            "limits": dict(self.limits),
            "shape": list(self.shape),
            "worst_index": None if self.worst_index is None else list(self.worst_index),
        }

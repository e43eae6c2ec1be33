"""A caller's own limits, and the rule that a looser one needs a written reason."""

import math
from dataclasses import dataclass
from numbers import Real

from ..results.errors import UsageError
from .limits import STANDARDS, TOLERANCES
from .rules import Limits, published_limits, relative_limits

_TAKES_THRESHOLD = ("mere-mare", "cann", "snr")


class LimitError(UsageError, ValueError):
    """The limits asked for cannot be used."""


@dataclass
class Request:
    standard: str
    rtol: float | None
    atol: float | None
    threshold: float | None
    reason: str | None

    def __post_init__(self) -> None:
        if self.reason is not None and not isinstance(self.reason, str):
            raise LimitError(f"a reason is written text, not {self.reason!r}")
        self.reason = (self.reason or "").strip() or None
        for name, standards in (("rtol", TOLERANCES), ("atol", TOLERANCES), ("threshold", _TAKES_THRESHOLD)):
            value = getattr(self, name)
            if value is None:
                continue
            if not isinstance(value, Real) or not math.isfinite(value) or value < 0:
                raise LimitError(f"{name} must be a finite number, 0 or more, not {value!r}")
            if self.standard not in standards:
                raise LimitError(f"{name} has no meaning for {self.standard}; it is for {', '.join(standards)}")
        if self.threshold == 0 and self.standard != "snr":
            raise LimitError("no error is below a threshold of 0; the standard for equality is exact")

    def limits(self, format: str) -> Limits:
        published, own = published_limits(self.standard, format), self._own()
        if published is None:
            complete = bool(own) and self.standard != "cann" and (self.standard not in TOLERANCES or len(own) == 2)
            if not (complete and self.reason):
                others = ", ".join(name for name in STANDARDS if published_limits(name, format) is not None)
                raise LimitError(f"{self.standard} has no limits for {format}; these standards have: {others}")
            return own
        for name, value in own.items():
            looser = value < published[name] if name == "snr_db" else value > published[name]
            if looser and not self.reason:
                option = name if name in ("rtol", "atol") else "threshold"
                raise LimitError(
                    f"{option} {value:g} is looser than {self.standard}'s {published[name]:g} for {format}, "
                    "so it needs a written reason (reason=..., or --reason)"
                )
        return published | own

    def _own(self) -> Limits:
        if self.threshold is None:
            return {
                name: float(value) for name, value in (("rtol", self.rtol), ("atol", self.atol)) if value is not None
            }
        return {"snr_db": float(self.threshold)} if self.standard == "snr" else relative_limits(float(self.threshold))

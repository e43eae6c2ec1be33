"""The result of one operator file: each case's verdict, and its times."""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from .account import Check

STATISTICS: dict[str, Callable[[list[float]], float]] = {
    "min": min,
    "max": max,
    "median": statistics.median,
    "average": statistics.fmean,
}


@dataclass
class Timing:
    """Microseconds for each timed run, each the maximum over the ranks."""

    golden: list[float]
    custom: list[float]
    #: The communication and the computation, each alone, where the operator can be taken apart.
    parts: dict[str, list[float]] = field(default_factory=dict)

    def columns(self) -> dict[str, float | None]:
        """The timing columns of the CSV, in its order."""
        golden, custom = ({name: of(own) for name, of in STATISTICS.items()} for own in (self.golden, self.custom))
        speedups = [golden[name] / custom[name] if custom[name] else None for name in STATISTICS]
        return dict(zip(TIMING_COLUMNS, (*golden.values(), *custom.values(), *speedups)))


TIMING_COLUMNS = [
    pattern.format(name) for pattern in ("golden_{}_us", "custom_{}_us", "speedup_{}") for name in STATISTICS
]


@dataclass
class CaseResult:
    number: int  # its place in make_cases, from 1
    labels: dict[str, Any]
    input_shapes: Any
    status: str = "skipped"  # passed, failed or skipped
    note: str = ""
    metadata: Any = None
    timing: Timing | None = None
    #: What the times amount to: bandwidths in GB/s, TFLOP/s, and the hidden share of the communication.
    rates: dict[str, float] = field(default_factory=dict)
    #: Against an earlier report: its median, the ratio to it, the noise, and the verdict.
    baseline: dict[str, Any] | None = None

    @property
    def name(self) -> str:
        return ", ".join(f"{label}={value}" for label, value in self.labels.items()) or f"case {self.number}"

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "statistics": self.timing.columns() if self.timing else None}


@dataclass
class OperatorCheck(Check):
    op: str
    file: str
    ranks: int
    device: str
    backend: str
    #: What judges the outputs.
    standard: str
    reason: str | None = None
    label_names: list[str] = field(default_factory=list)
    cases: list[CaseResult] = field(default_factory=list)
    #: What the ranks printed, each distinct line once.
    output: list[str] = field(default_factory=list)
    #: The card's name, or the processor's.
    hardware: str = ""
    #: The file's DTYPE.
    dtype: str = ""
    warmup: int = 0
    repeats: int = 0
    #: Whether Triton kernels ran in the interpreter, under the sanitizer.
    interpreted: bool = False
    #: Whether any gradient was compared with the golden's.
    gradients: bool = False

    @property
    def emulated(self) -> bool:
        return self.device == "cpu"

    @property
    def ran_on(self) -> str:
        return f"{'emulated ranks' if self.emulated else 'real cards'}, {self.device}, {self.backend}"

    @property
    def checked(self) -> int:
        return sum(case.status != "skipped" for case in self.cases)

    def to_dict(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in vars(Check())}
        return {
            **own,
            **super().to_dict(),
            "ran_on": self.ran_on,
            "emulated": self.emulated,
            "cases": [case.to_dict() for case in self.cases],
        }

"""What the ranks tell the launcher. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...sanitizer.watch import Hazard
from .declarations import OperatorCase

#: The one of rtol and atol that the user leaves out.
FIXED_TOLERANCE = 1e-3


@dataclass
class FileInfo:
    name: str
    #: With only such values as JSON holds.
    cases: list[OperatorCase]
    #: Where make_cases is, for a message.
    where: str
    collective: str | None
    parts: list[str]
    hardware: str
    dtype: str
    warnings: list[str]
    has_plan: bool
    #: The file's BACKWARD. With None, an operator has a backward if it runs an ``autograd.Function`` of its own.
    backward: bool | None
    #: False for a kernel file or a built-in operator.
    is_file: bool


@dataclass
class Mismatch:
    path: str  # within the nested output
    text: str
    launch: int  # from 0
    pattern: str = ""
    fix: str = ""
    blame: str | None = None
    error_map: dict[str, Any] | None = None
    #: How each of this rank's wrong outputs is wrong, for known findings.
    way: str = ""


@dataclass
class Gradient:
    """The verdict on one input's gradient, over all ranks."""

    name: str
    status: str  # right, wrong, unknown, or absent where the backward returns None
    text: str = ""
    way: str = ""


@dataclass
class RankResult:
    """One case on one rank."""

    mismatch: Mismatch | None = None
    #: On the first of ``wrong_ranks``: its mismatch, compared with every rank's golden.
    diagnosed: Mismatch | None = None
    hazards: list[Hazard] = field(default_factory=list)
    #: By output that is not empty, the golden's finite elements; and the outputs that are NaN throughout.
    finite: dict[str, int] = field(default_factory=dict)
    all_nan: list[str] = field(default_factory=list)
    #: An input that is empty, or that holds NaN or infinity, asks for such a result.
    has_empty_input: bool = False
    has_nonfinite_input: bool = False
    #: Which halves of the user's own ``autograd.Function`` ran: "forward", "backward".
    functions: set[str] = field(default_factory=set)
    metadata: Any = None
    is_below_atol: bool = False
    blind_spot: str | None = None
    fingerprint: int | None = None
    #: What to say if no rank's golden has a result.
    no_golden: str | None = None
    #: Of Triton kernels on a CPU.
    launches: int = 0
    #: The inputs that kept their values from launch to launch, and why.
    fixed: dict[str, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)


def wrong_ranks(mismatches: Sequence[Mismatch | None]) -> dict[int, Mismatch]:
    """The one to show comes first: an error that is more than rounding, at the earliest launch."""
    wrong = [(rank, each) for rank, each in enumerate(mismatches) if each]
    return dict(sorted(wrong, key=lambda pair: (bool(pair[1].fix), pair[1].launch)))

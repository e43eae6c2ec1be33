"""What the ranks tell the parent. Nothing here needs torch."""

from dataclasses import dataclass, field
from typing import Any

from ..watch import Hazard

#: The default rtol and atol, whatever the dtype.
FIXED_TOLERANCE = 1e-3


@dataclass
class CaseInfo:
    labels: dict[str, Any]
    input_shapes: Any
    bytes: float | None
    flops: float | None


@dataclass
class FileInfo:
    name: str
    cases: list[CaseInfo]
    #: Where make_cases is, for a message.
    where: str
    collective: str | None
    parts: list[str]
    hardware: str
    dtype: str
    warnings: list[str]
    has_heap: bool
    has_plan: bool


@dataclass
class Mismatch:
    path: str  # within the nested output
    text: str
    launch: int  # from 0
    pattern: str = ""
    fix: str = ""
    blame: str | None = None
    error_map: dict[str, Any] | None = None


@dataclass
class Checked:
    """One rank's verdict on one case."""

    mismatch: Mismatch | None = None
    hazards: list[Hazard] = field(default_factory=list)
    #: Elements that were compared.
    elements: int = 0
    metadata: Any = None
    blind_spot: str | None = None
    fingerprint: int | None = None
    #: What to say if no rank's golden has a result.
    no_golden: str | None = None
    #: Of Triton kernels on a CPU.
    launches: int = 0
    has_heap: bool = False
    advice: list[str] = field(default_factory=list)

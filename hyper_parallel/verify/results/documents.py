"""The result of a case document: one entry for each case, and what follows from them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .account import Check
from .verdict import verdict_of

LANGUAGES = ("en", "zh")
PASSED, FAILED, NOT_RUN = "passed", "failed", "not-run"


@dataclass(frozen=True)
class Phrasebook:
    """Sentences by key, each as a format string for every one of ``LANGUAGES``."""

    phrases: Mapping[str, tuple[str, str]]
    language: str

    def __call__(self, key: str, **fields: Any) -> str:
        return self.phrases[key][LANGUAGES.index(self.language)].format(**fields)


@dataclass
class DocumentCase:
    id: str
    table: str  # TEST_SHAPES, GENERAL_SHAPES or BOUNDARY_VALUES
    origin: str  # document, added (to a document with too few) or self-designed (with no document)
    line: int | None
    category: str
    description: str
    dtype: str
    shape: tuple[int, ...] | None = None
    numel: int | None = None
    #: A boundary value, as text, since it may be NaN.
    value: str | None = None
    input_range: tuple[float, float] | None = None
    status: str = NOT_RUN
    #: Why it failed or was not run.
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    #: Where the result was computed.
    device: str | None = None
    #: Output elements compared, less those that are NaN on both sides.
    compared: int = 0
    #: With several outputs, each figure is the worst among them.
    mere: float | None = None
    mare: float | None = None
    max_abs_error: float | None = None
    mean_abs_error: float | None = None
    cosine: float | None = None
    #: Each output's whole comparison, with its limits.
    outputs: list[dict[str, Any]] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.status == PASSED


@dataclass(frozen=True)
class Tally:
    total: int
    passed: int
    failed: int
    not_run: int

    @staticmethod
    def of(cases: Iterable[DocumentCase]) -> "Tally":
        statuses = [case.status for case in cases]
        return Tally(len(statuses), *map(statuses.count, (PASSED, FAILED, NOT_RUN)))

    @property
    def pass_rate(self) -> float:
        """In percent of all cases, run or not. It is rounded down, so 100 means all."""
        return 1000 * self.passed // max(self.total, 1) / 10


@dataclass
class DocumentCheck(Check):
    op: str
    document: Path | None
    #: Where the reports go. None when only some cases were asked for: those must not pass for the whole.
    folder: Path | None
    language: str = "en"
    device: str = "cpu"
    seed: int = 0
    call: str | None = None
    reference: str | None = None
    standard: str = "mere-mare"
    #: By dtype. Integers have none: they must be equal.
    limits: dict[str, dict[str, float]] = field(default_factory=dict)
    #: Why the limits are not the published ones.
    reason: str | None = None
    cases: list[DocumentCase] = field(default_factory=list)
    key_findings: list[str] = field(default_factory=list)
    #: Why some cases were not run. If the verdict is INCOMPLETE, the command exits 2 with this, after the reports.
    unfinished: str | None = None

    @property
    def verdict(self) -> str:
        self.close()
        return verdict_of(self.findings)

    @property
    def tally(self) -> Tally:
        return Tally.of(self.cases)

    @property
    def checked(self) -> int:
        return sum(case.status != NOT_RUN for case in self.cases)

    @property
    def report_files(self) -> list[Path]:
        """The Markdown report and the JSON one."""
        names = f"{self.op}_precision_report.md", f"{self.op}_precision_report.json"
        return [] if self.folder is None else [self.folder / name for name in names]

    def grouped(self, key: Callable[[DocumentCase], str | None]) -> dict[str, list[DocumentCase]]:
        """In the order of the cases. A key of None leaves a case out."""
        groups: dict[str, list[DocumentCase]] = {}
        for case in self.cases:
            if (name := key(case)) is not None:
                groups.setdefault(name, []).append(case)
        return groups

    def to_dict(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "document": self.document and str(self.document),
            "self_designed": self.document is None,
            **super().to_dict(),
            "unfinished": self.unfinished,
            "ran_on": sorted({case.device for case in self.cases if case.device}),
            "call": self.call,
            "reference": self.reference,
            "standard": self.standard,
            "limits": self.limits,
            "reason": self.reason,
            "summary": {**asdict(self.tally), "pass_rate": self.tally.pass_rate},
            "by_dtype": {name: asdict(Tally.of(own)) for name, own in self.grouped(lambda case: case.dtype).items()},
            "key_findings": self.key_findings,
            "cases": [{**asdict(case), "passed": case.passed} for case in self.cases],
        }

"""The one result model: what ran, and what was found. Every report is a view of it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

SCHEMA = 1


@dataclass
class Finding:
    """One fault, however many cases show it."""

    op: str
    kind: str  # wrong-layout, mismatch, crash, hang, input-modified, nothing-checked
    blame: str | None  # layout, communication, computation, fusion, or None where it cannot be told
    message: str  # the whole story, as one paragraph
    reproduce: str  # a shell command
    title: str = ""
    #: The story's parts, in reading order: the case, what was claimed, what is true, the likely fix.
    details: dict[str, str] = field(default_factory=dict)
    #: Preformatted lines: who holds what, or a rank's output.
    picture: str = ""
    cases: int = 1

    @staticmethod
    def tell(
        op: str, kind: str, blame: str | None, title: str, details: dict[str, str], reproduce: str, **rest: Any
    ) -> "Finding":
        message = " ".join([f"{op}: {title}.", *(f"{name.capitalize()}: {text}." for name, text in details.items())])
        return Finding(op, kind, blame, message, reproduce, title, details, **rest)


@dataclass
class MeshCounts:
    """Verdicts on one mesh. A combination is a sample, a group and a layout for each input."""

    mesh: str
    combinations: int
    sound: int = 0
    wrong: int = 0
    crashed: int = 0
    refused: int = 0
    #: Accepted by the rule, but past the budget. They count as not covered.
    not_replayed: int = 0
    #: Calls on every rank: a combination is replayed at several sizes.
    replays: int = 0
    #: Replays that also ran backward.
    gradients: int = 0
    skipped: dict[str, int] = field(default_factory=dict)

    @property
    def accepted(self) -> int:
        return self.sound + self.wrong

    @property
    def checked(self) -> int:
        return self.accepted + self.crashed + self.refused


@dataclass
class LayoutCheck:
    op: str
    rule: str  # "built-in", or the file and class
    family: str = "user"
    meshes: list[MeshCounts] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    #: Advice, on request: refused inputs for which some output layout would have been right.
    missed: list[str] = field(default_factory=list)

    def total(self, count: str) -> int:
        return sum(getattr(mesh, count) for mesh in self.meshes)


@dataclass
class LayerResult:
    layer: str  # communication, computation or fused
    ranks: int
    dtype: str
    status: str  # passed, failed or skipped
    calls: int = 0
    note: str = ""


@dataclass
class PrecisionCheck:
    op: str
    kernel: str  # the built-in back end, or the file
    device: str
    backend: str
    layers: list[LayerResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


@dataclass
class Report:
    seed: int
    environment: dict[str, str]
    layouts: list[LayoutCheck] = field(default_factory=list)
    precision: list[PrecisionCheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        checks: list[LayoutCheck | PrecisionCheck] = [*self.layouts, *self.precision]
        return [finding for check in checks for finding in check.findings]

    @property
    def passed(self) -> bool:
        """A run that checked nothing has not passed."""
        replayed = any(check.total("checked") for check in self.layouts)
        ran = any(layer.status == "passed" for check in self.precision for layer in check.layers)
        return (replayed or ran) and not self.findings

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "passed": self.passed,
            "seed": self.seed,
            "environment": self.environment,
            "findings": [asdict(finding) for finding in self.findings],
            "layouts": [
                {
                    "op": check.op,
                    "rule": check.rule,
                    "passed": not check.findings,
                    "ran_on": "simulated ranks, cpu",
                    "meshes": [{**asdict(mesh), "accepted": mesh.accepted} for mesh in check.meshes],
                    "missed": check.missed,
                }
                for check in self.layouts
            ],
            "precision": [
                {
                    "op": check.op,
                    "kernel": check.kernel,
                    "passed": not check.findings,
                    "ran_on": f"real processes, {check.device}, {check.backend}",
                    "layers": [asdict(layer) for layer in check.layers],
                }
                for check in self.precision
            ],
            "notes": self.notes,
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2, allow_nan=False) + "\n"


@dataclass
class OperatorInfo:
    name: str
    family: str
    collective: str | None


@dataclass
class Capability:
    name: str
    available: bool
    detail: str
    #: Whether the default ``hp-verify run`` needs it.
    required: bool = False

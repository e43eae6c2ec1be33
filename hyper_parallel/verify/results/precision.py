"""The result of one kernel's three layers."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .account import Check

LAYERS = ("computation", "communication", "fused")


@dataclass
class LayerResult:
    layer: str  # communication, computation or fused
    ranks: int
    dtype: str
    status: str  # passed, failed or skipped
    calls: int = 0
    note: str = ""
    #: Each case's verdict: passed, failed, or the reason for which it was skipped.
    cases: dict[str, str] = field(default_factory=dict)


@dataclass
class Accuracy:
    """The published standards' view of one kind of input, on the rank where the kernel did worst."""

    ranks: int
    dtype: str
    inputs: str  # well-conditioned or signed
    metrics: dict[str, Any]
    #: By standard; None where one does not apply.
    verdicts: dict[str, bool | None]
    #: The largest error as a share of what rounding can explain.
    share_of_bound: float | None
    #: The unfused torch.distributed operator's metrics and verdicts, on the same inputs.
    baseline: dict[str, Any]


@dataclass
class PrecisionCheck(Check):
    op: str
    kernel: str  # the built-in back end, or the file
    device: str
    backend: str
    layers: list[LayerResult] = field(default_factory=list)
    accuracy: list[Accuracy] = field(default_factory=list)
    #: The published standard that decides, or None for the derived bound.
    standard: str | None = None
    #: Why the user loosened it.
    reason: str | None = None
    #: Whether Triton kernels ran in the interpreter, under the sanitizer; or MindSpore's collectives over gloo.
    emulated: bool = False
    framework: str = "torch"
    #: The largest local sizes in a call that passed, with its experts in all and their top-k.
    largest: dict[str, int] = field(default_factory=dict)

    @property
    def checked(self) -> int:
        return sum(layer.status != "skipped" for layer in self.layers)

    def to_dict(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "kernel": self.kernel,
            **super().to_dict(),
            "ran_on": f"real processes, {self.device}, {self.backend}",
            "device": self.device,
            "emulated": self.emulated,
            "framework": self.framework,
            "largest": self.largest,
            "standard": self.standard,
            "reason": self.reason,
            "layers": [asdict(layer) for layer in self.layers],
            "accuracy": [asdict(row) for row in self.accuracy],
        }

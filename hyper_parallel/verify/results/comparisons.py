"""One saved tensor beside its golden."""

from dataclasses import dataclass
from typing import Any

from .account import Check
from .metrics import Comparison


@dataclass
class TensorComparison(Check):
    name: str
    #: The file that holds each side; None where that side lacks the tensor.
    actual: str | None
    golden: str | None
    comparison: Comparison | None = None

    @property
    def subject(self) -> str:
        return printable(self.name)

    @property
    def checked(self) -> int:
        """The number of elements compared."""
        return 0 if self.comparison is None else self.comparison.metrics.elements

    def to_dict(self) -> dict[str, Any]:
        judged = {} if self.comparison is None else self.comparison.to_dict()
        return {"name": self.name, "actual": self.actual, "golden": self.golden, **judged, **super().to_dict()}


def printable(name: str) -> str:
    """A name comes from a data file, and must not control the terminal."""
    return name if name.isprintable() else repr(name)

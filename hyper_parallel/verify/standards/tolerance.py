"""How a user asks for outputs to be judged, and how to ask the same again."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Tolerance:
    """With no standard, each kind of target has a default of its own."""

    standard: str | None = None
    rtol: float | None = None
    atol: float | None = None
    threshold: float | None = None
    reason: str | None = None

    def arguments(self) -> dict[str, Any]:
        """For ``standards.compare``."""
        return {name: value for name, value in asdict(self).items() if value is not None}

    def words(self) -> list[str]:
        return [f"--{name}={value}" for name, value in self.arguments().items()]

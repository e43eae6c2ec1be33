"""What the sanitizer finds."""

from collections.abc import Hashable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hazard:
    kind: str  # race, out-of-bounds, uninitialised-read or hang
    title: str
    #: The story's parts, in reading order.
    details: dict[str, str] = field(compare=False)
    #: The same for repeats of one fault, whichever rank, program or call shows it.
    key: Hashable
    #: A race between one rank's programs on its own tensor, in which no transfer takes part.
    local: bool = False

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"  {name}: {text}" for name, text in self.details.items())])


class Deadlock(Exception):
    """Nothing can move. Raised in every rank that waits."""

    def __init__(self, hazard: Hazard) -> None:
        super().__init__(hazard)
        self.hazard = hazard

"""What the sanitizer finds."""

import linecache
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from ..results.account import way_of


@dataclass(frozen=True)
class Hazard:
    kind: str  # race, out-of-bounds, uninitialised-read or hang
    title: str
    #: The finding's details, in reading order.
    details: dict[str, str] = field(compare=False)
    #: The same for repeats of one fault, whichever rank, program or call shows it.
    key: Hashable
    #: A race between one rank's programs on its own tensor, in which no transfer takes part.
    local: bool = False
    #: Whether it is a fault only if the result is wrong, which it then explains.
    if_wrong: bool = False
    #: For the HTML report.
    figure: dict[str, Any] | None = field(default=None, compare=False)

    def blame(self, alone: bool) -> str:
        computing = alone and (self.local or self.kind not in ("race", "hang"))
        return "computation" if computing else "communication"

    @property
    def way(self) -> str:
        """For known findings: the text of its lines, since their numbers change with any edit above them."""
        sites = self.key[1:] if isinstance(self.key, tuple) else ()
        lines = sorted(way_of(linecache.getline(*site[0])) for site in sites if site)
        return "; ".join([way_of(self.title), *lines])

    def __str__(self) -> str:
        return "\n".join([self.title, *(f"  {name}: {text}" for name, text in self.details.items())])


class Deadlock(Exception):
    """Nothing can move. Raised in every rank that waits."""

    def __init__(self, hazard: Hazard) -> None:
        super().__init__(hazard)
        self.hazard = hazard

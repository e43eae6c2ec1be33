"""The result of replaying one layout rule."""

from dataclasses import asdict, dataclass, field
from typing import Any

from .account import Check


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
    #: On a host that redistributes by itself: for each sequence of collectives that it added to a call, the number
    #: of such replays, and the smallest of them.
    communication: dict[str, int] = field(default_factory=dict)
    communication_examples: dict[str, str] = field(default_factory=dict)

    @property
    def accepted(self) -> int:
        return self.sound + self.wrong

    @property
    def checked(self) -> int:
        return self.accepted + self.crashed + self.refused


@dataclass
class Survivor:
    id: str
    file: str
    line: int
    change: str
    effect: str


@dataclass
class Mutants:
    caught: int = 0
    #: They refuse more than the rule does and differ in nothing else, so they give no wrong answer to catch.
    stricter: int = 0
    survivors: list[Survivor] = field(default_factory=list)


@dataclass
class LayoutCheck(Check):
    op: str
    rule: str  # "built-in", or the file and class
    family: str = "user"
    meshes: list[MeshCounts] = field(default_factory=list)
    #: Advice, on request: refused inputs for which some output layout would have been right.
    missed: list[str] = field(default_factory=list)
    host: str = ""  # empty for this project's own layer
    mutants: Mutants | None = None

    def total(self, count: str) -> int:
        return sum(getattr(mesh, count) for mesh in self.meshes)

    @property
    def checked(self) -> int:
        return self.total("checked")

    def to_dict(self) -> dict[str, Any]:
        return {
            "op": self.op,
            "rule": self.rule,
            "host": self.host or None,
            **super().to_dict(),
            "ran_on": "simulated ranks, cpu",
            "meshes": [{**asdict(mesh), "accepted": mesh.accepted} for mesh in self.meshes],
            "missed": self.missed,
            "mutants": self.mutants and asdict(self.mutants),
        }

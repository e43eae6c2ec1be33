"""The result of replaying one layout rule."""

from dataclasses import asdict, dataclass, field
from itertools import count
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
    #: Accepted by the rule, and right because the answers on one axis are.
    implied: int = 0
    #: Accepted by the rule, but past the budget.
    not_replayed: int = 0
    #: On one axis, every combination has a verdict. On more, every product of accepted one-axis cases has, and every
    #: product with one refused case.
    complete: bool = False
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
        return self.sound + self.implied + self.wrong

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
    #: The spec's samples, and the calls derived from them that the rule was asked.
    samples: int = 0
    derived_calls: int = 0
    #: It is complete on one axis, and only labels dimensions, which the layer's shared code expands over any mesh.
    on_any_mesh: bool = False

    @property
    def complete_axes(self) -> int:
        """Up to how many axes some mesh is complete."""
        done = {mesh.mesh.count("x") + 1 for mesh in self.meshes if mesh.complete}
        return next(axes for axes in count() if axes + 1 not in done)

    def total(self, name: str) -> int:
        return sum(getattr(mesh, name) for mesh in self.meshes)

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
            "samples": self.samples,
            "derived_calls": self.derived_calls,
            "complete_axes": self.complete_axes,
            "on_any_mesh": self.on_any_mesh,
            "missed": self.missed,
            "mutants": self.mutants and asdict(self.mutants),
        }

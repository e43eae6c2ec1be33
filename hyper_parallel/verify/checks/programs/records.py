"""What a rank sends of one step of the script: all that came before an optimizer's step, or before the end."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .sketch import Sketch

INPUT, RANDOM, OUTPUT, OUTPUT_GRADIENT = "input", "random", "output", "output gradient"
#: A parameter before its first use in the step, its gradient at the optimizer, and what the optimizer makes of it.
WEIGHT, GRADIENT, UPDATED = "weight", "gradient", "updated"
#: Begins the name of a tensor that an optimizer has and no module does.
LOOSE = "optimizer's tensor "


class Key(NamedTuple):
    """The same in both runs."""

    kind: str
    name: str
    #: Which call of the module within one of the outermost, and which of its tensors.
    call: int = 0
    place: int = 0
    #: Whether the outermost module was called with gradients off.
    is_inference: bool = False


class Record(NamedTuple):
    sketch: Sketch
    #: Its place among the step's records.
    time: int
    #: How many collectives that sum had been entered.
    reductions: int
    #: Of its dtype.
    epsilon: float


class Place(NamedTuple):
    """A module or a parameter, for the reader."""

    label: str
    line: str = ""
    kind: str = ""
    #: Whether the script itself calls it, and it has parameters.
    is_outermost: bool = False


@dataclass
class Step:
    #: One for each call of the outermost module, as micro-batches are.
    records: dict[Key, list[Record]] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    #: By module, or None between them, the collectives that were entered.
    collectives: dict[str | None, dict[str, None]] = field(default_factory=dict)
    groups: list[tuple[int, ...]] = field(default_factory=list)
    reductions: int = 0
    sends_messages: bool = False
    had_dropout: bool = False
    learning_rate: float = 0
    #: Of the optimizer's step.
    line: str = ""
    is_last: bool = False
    seconds: float = 0

    def keys(self, *kinds: str) -> list[Key]:
        return [key for key in self.records if key.kind in kinds]

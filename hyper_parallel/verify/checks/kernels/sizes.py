"""On which numbers of ranks a kernel is checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ranks import joined_ranks
from ...ranks.group_sizes import DEFAULT_CARDS, visible_cards
from ...ranks.world_sizes import NAME, undeclared
from ...results.errors import UsageError
from ..options import Options
from .plan import is_selected
from .runner import Kernel
from .vendor import NothingFits

#: The default numbers of ranks are powers of two, which hide faults of a ring's arithmetic; and a node has 8 cards.
ODD_SIZE, NODE_SIZE = 3, 8
_NO_CARDS = "more ranks than the machine has cards"


@dataclass(frozen=True)
class Sizes:
    ordinary: Sequence[int] = ()
    #: Those that nobody asked for. A kernel file may refuse them, and each case runs there in one dtype.
    extra: Sequence[int] = ()
    #: Why each of the other default, declared or requested sizes is not owed.
    left_out: dict[int, str] = field(default_factory=dict)

    @property
    def every(self) -> list[int]:
        return [*self.ordinary, *self.extra]


def choose_sizes(kernel: Kernel, options: Options, declared: Sequence[int], limits: str | None = None) -> Sizes:
    """``declared`` is empty for a kernel that takes any. ``limits`` says why, where it is not the file's choice."""
    usual, cards = options.group_sizes(), visible_cards(options.device)[0]
    are_asked = bool(options.num_cards or joined_ranks())
    wanted = usual if are_asked or not declared else declared
    chosen = [size for size in wanted if not declared or (size in declared and size <= cards)]
    if not chosen and limits:
        raise NothingFits(f"{kernel.spec.name} on {max(usual)} ranks is {limits}; it takes {list(declared)}")
    if not chosen and are_asked:
        raise undeclared(kernel.label, declared, wanted)
    if not chosen:
        raise UsageError(f"{kernel.label} declares {NAME} = {list(declared)}; at most {cards} can run here")

    def why(size: int) -> str:
        if declared and size not in declared:
            return limits or f"the file declares {NAME} = {list(declared)}"
        return "left out by --num-cards" if are_asked and size <= cards else _NO_CARDS

    others = dict.fromkeys([*usual, *DEFAULT_CARDS, *declared])
    left_out = {size: why(size) for size in others if size not in chosen}
    is_given = declared or are_asked or (options.survey and not kernel.source)
    extra = [] if is_given else [size for size in (ODD_SIZE, NODE_SIZE) if size not in chosen]
    left_out |= {size: _NO_CARDS for size in extra if size > cards}
    if not is_selected(options.cases):
        left_out |= {size: f"--case leaves out the run on {size} ranks" for size in extra if size <= cards}
    return Sizes(chosen, [size for size in extra if size not in left_out], left_out)

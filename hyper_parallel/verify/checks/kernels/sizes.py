"""On which numbers of ranks a kernel is checked."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...ranks import joined_ranks
from ...ranks.group_sizes import DEFAULT_CARDS, visible_cards
from ...ranks.world_sizes import NAME, undeclared
from ...results.errors import UsageError
from ..options import Options
from .runner import Kernel

#: The default numbers of ranks are powers of two, which hide faults of a ring's arithmetic.
_ODD_SIZE = 3
_NO_CARDS = "more ranks than the machine has cards"


@dataclass(frozen=True)
class Sizes:
    ordinary: Sequence[int] = ()
    #: One that nobody asked for. A kernel file may refuse it, and each case runs there in one dtype.
    extra: int | None = None
    #: Why each of the other default, declared or requested sizes is not owed.
    left_out: dict[int, str] = field(default_factory=dict)

    @property
    def every(self) -> list[int]:
        return [*self.ordinary, *filter(None, [self.extra])]


def choose_sizes(kernel: Kernel, options: Options, declared: Sequence[int]) -> Sizes:
    """``declared`` is empty for a kernel that takes any."""
    usual, cards = options.group_sizes(), visible_cards(options.device)[0]
    are_asked = bool(options.num_cards or joined_ranks())
    wanted = usual if are_asked or not declared else declared
    chosen = [size for size in wanted if not declared or (size in declared and size <= cards)]
    if not chosen and are_asked:
        raise undeclared(kernel.label, declared, wanted)
    if not chosen:
        raise UsageError(f"{kernel.label} declares {NAME} = {list(declared)}; at most {cards} can run here")

    def why(size: int) -> str:
        if declared and size not in declared:
            return f"the file declares {NAME} = {list(declared)}"
        return "left out by --num-cards" if are_asked and size <= cards else _NO_CARDS

    others = dict.fromkeys([*usual, *DEFAULT_CARDS, *declared])
    left_out = {size: why(size) for size in others if size not in chosen}
    adds_odd = kernel.source and not (declared or are_asked) and max(chosen) > _ODD_SIZE and _ODD_SIZE not in chosen
    if adds_odd and options.cases:
        return Sizes(chosen, None, left_out | {_ODD_SIZE: f"--case leaves out the run on {_ODD_SIZE} ranks"})
    return Sizes(chosen, _ODD_SIZE if adds_odd else None, left_out)

"""What travels between a check and its ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ranks.collective_log import Entry
from ...sanitizer.watch import Hazard
from ...specs.collectives import as_bytes
from ..branches import Place


class Packed(NamedTuple):
    """A tensor between processes. torch's own pickling is slow, and knows few of the quantised types."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytearray

    @staticmethod
    def of(tensor: Tensor) -> "Packed":
        flat = as_bytes(tensor.detach()).cpu().flatten().clone(memory_format=torch.contiguous_format)
        return Packed(tensor.dtype, tuple(tensor.shape), bytearray(flat.view(torch.uint8).numpy() if len(flat) else 0))

    def tensor(self, device: str = "cpu") -> Tensor:
        """It allocates nothing else, so it may come to lie where a tensor that was just freed did."""
        if not self.content:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        stored = torch.frombuffer(self.content, dtype=torch.uint8).view(self.dtype).view(self.shape)
        return as_bytes(stored).to(device, copy=True).view(self.dtype)


#: A tensor; or, for anything else, words that say what it is.
Value = Packed | str


@dataclass(frozen=True)
class Manner:
    """How a call is made, whatever its values."""

    #: By argument, one of ``MEMORY_LAYOUTS``. The others are contiguous.
    layouts: Mapping[str, str] = field(default_factory=dict)
    #: Whether the odd ranks' arguments are contiguous all the same.
    alternates: bool = False
    #: Whether the arguments are the previous call's tensors where they fit, with their new values written in place.
    in_place: bool = False
    #: By a rank's place in the group, the seconds by which it comes late.
    delays: Mapping[int, float] = field(default_factory=dict)
    #: Whether the unfused baseline runs on the same inputs too, or in place of the kernel.
    with_baseline: bool = False
    only_baseline: bool = False
    #: The operands that need no gradient.
    frozen: Sequence[str] = ()
    gradient_layout: str = "contiguous"
    #: Whether the gradients are those of a second backward.
    twice: bool = False
    #: For blame: whether each asynchronous collective is waited for as soon as it has begun.
    waits_at_once: bool = False


class Request(NamedTuple):
    """One rank's part in one call."""

    operator: str
    arguments: dict[str, Any]
    grad_outputs: list[Packed] | None
    manner: Manner
    place: int
    #: How many outputs are looked at. None means all.
    outputs: int | None


@dataclass
class Returned:
    """One call on one rank."""

    outputs: list[Value]
    #: The operands that the kernel changed.
    modified: list[str] = field(default_factory=list)
    #: Whether a later call changed what this one returned.
    overwritten: bool = False
    #: The unfused operator's outputs, if they were asked for.
    baseline: list[Packed] = field(default_factory=list)
    #: By operand. None if no backward ran.
    gradients: dict[str, Value] | None = None


@dataclass
class Response:
    """One trial on one rank."""

    returned: list[Returned]
    hazards: list[Hazard]
    collectives: list[Entry]
    launches: int
    advice: list[str]
    #: The kernel's functions and branches that have run on this rank.
    ran: set[Place]
    #: Where the kernel began each collective that it had left running: "line 12, in custom_op".
    left_running: list[str]
    #: Of the processor, which other work on the machine does not change.
    seconds: float
    #: The chip and the reason, if the calls ended at one outside the vendor's limits.
    outside: tuple[str, str] | None = None

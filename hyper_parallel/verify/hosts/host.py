"""What layout replay needs from a distributed-tensor layer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..geometry import Layout, Mesh, Shape
from ..specs import OpSpec

#: A rule's answer: a layout for each output.
Claims = tuple[Layout | None, ...]


class Held(NamedTuple):
    """What one rank has of a tensor, and what the layer claims about it. A plain tensor has no layout."""

    local: Tensor
    layout: Layout | None
    shape: Shape
    #: Where a weighted mean is pending, the weight of this piece.
    weight: float | None = None


@dataclass(frozen=True)
class Rule:
    """The rule under test. Each rank makes its own, as each process of a real job would."""

    label: str = "built-in"
    make: Callable[[], Any] | None = None  # None: whichever the layer has registered
    source: Path | None = None


class Rank(Protocol):
    """The layer as one rank sees it."""

    #: Whether the last call got past its rule, as far as the local kernel.
    planned: bool

    def distribute(self, local: Tensor, layout: Layout, shape: Shape) -> Any: ...

    def process_group(self, axis: int) -> Any: ...

    def observe(self, tensor: Any) -> Held: ...

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    def probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Claims | None:
        """Go as far as the rule's answer and return it, without running the kernel. None if no rule was asked."""

    def call_without_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The local kernel's plain result."""

    def writable(self, leaf: Any) -> Any:
        """A copy that may be written in place, whose gradient flows to ``leaf``."""

    def gradients(self, outputs: Sequence[Any], seeds: Sequence[Any], leaves: Sequence[Any]) -> Sequence[Any]: ...

    def classify(self, error: BaseException) -> str:
        """ "refused" for a deliberate refusal, "impossible" for a claim that is no layout, otherwise "crashed"."""

    def clear_cache(self) -> None: ...


class Host(Protocol):
    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> AbstractContextManager[Rank]:
        """Called on each rank, inside its process group. ``rule`` came from ``Rule.make``, or is None."""

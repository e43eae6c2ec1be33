"""What layout replay needs from a distributed-tensor layer."""

import dis
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..numerics.geometry import Layout, Mesh, Shape
from ..specs import OpSpec, Sample

#: A rule's answer: a layout for each output.
Claims = tuple[Layout | None, ...]


class OfPlainKernel(tuple[Layout | None, ...]):
    """Claims, where each rank then calls the operator itself with its parts and the other arguments as they were."""


class Held(NamedTuple):
    """What one rank has of a tensor, and what the layer claims about it. A plain tensor has no layout."""

    local: Tensor
    layout: Layout | None
    shape: Shape
    #: Where a weighted mean is pending, the weight of this piece.
    weight: float | None = None


@lru_cache(maxsize=1 << 14)
def layout_of(tensor_map: tuple[Any, ...], partial: tuple[str | None, ...]) -> Layout:
    """From the two fields of upstream's ``Layout``, and of ours, that are never stale."""
    entries = [entry if isinstance(entry, tuple) else (entry,) for entry in tensor_map]
    return Layout(tuple(tuple(len(partial) - 1 - n for n in entry if n != -1) for entry in entries), partial)


def is_deliberate(error: BaseException | None) -> bool:
    """A refusal comes from a ``raise``. A failed unpacking or ``list.index`` gives a ValueError too, by accident."""
    trace = error.__traceback__ if error else None
    while trace is not None and trace.tb_next is not None:
        trace = trace.tb_next
    return trace is not None and trace.tb_frame.f_code.co_code[trace.tb_lasti] == dis.opmap["RAISE_VARARGS"]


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

    def redistribute(self, tensor: Any, layout: Layout) -> Any:
        """In place of ``call``, for the spec of redistribution."""

    def distribute_tensor(self, whole: Tensor, layout: Layout) -> Any:
        """The layer's own cut of a tensor that every rank holds."""

    def probe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Claims | None:
        """Go as far as the rule's answer and return it, without running the kernel. None if no rule was asked."""

    def call_without_rule(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The local kernel's plain result."""

    def writable(self, leaf: Any) -> Any:
        """A copy that may be written in place, whose gradient flows to ``leaf``."""

    def gradients(self, outputs: Sequence[Any], seeds: Sequence[Any], leaves: Sequence[Any]) -> Sequence[Any]: ...

    def classify(self, error: BaseException) -> str:
        """ "refused" for a deliberate refusal, "impossible" for a claim that is no layout, "unavailable" if the rule
        needs what this machine cannot run, otherwise "crashed"."""

    def clear_cache(self) -> None: ...


@dataclass(frozen=True)
class Dialect:
    """How a standalone script speaks to a host. Every string is Python source."""

    #: The host and its version, in words.
    title: str
    #: Runs once in the parent, after ``import torch`` and ``torch.distributed as dist``. It may define helpers.
    imports: str
    mesh: Callable[[Mesh], str]
    #: From the source of a rank's piece, and its layout, mesh and global shape: a distributed tensor on ``mesh``.
    wrap: Callable[[str, Layout, Mesh, Shape], str]
    #: The whole, plain tensor of ``{}``, on every rank.
    whole: str = "{}.full_tensor()"
    #: Runs on each rank, once its process group exists.
    setup: str = ""
    #: A callable for the distributed call. By default, the spec's own.
    call: str | None = None
    #: Whether the exception ``error`` is the host's way to refuse.
    refusal: str = "isinstance(error, (ValueError, NotImplementedError))"
    #: From the source of a distributed tensor: that tensor in another layout.
    redistribute: Callable[[str, Layout, Mesh], str] | None = None
    #: The same, from the source of a plain, whole tensor.
    distribute_tensor: Callable[[str, Layout, Mesh], str] | None = None


class Host(ABC):
    #: In findings' identities. Empty for this project's own layer.
    name = ""
    #: With its version, for the report.
    title = ""
    #: It makes any inputs fit a rule by itself, so there is nothing to screen, and its result alone is judged.
    redistributes = False
    #: Whether a call costs so much that each rule gets fewer cases.
    has_slow_calls = False
    #: In place of the usual ones.
    default_meshes: Sequence[Shape] = ()

    @abstractmethod
    def join(self, mesh: Mesh, spec: OpSpec, rule: Any) -> AbstractContextManager[Rank]:
        """Called on each rank, inside its process group. ``rule`` came from ``Rule.make``, or is None."""

    def holds(self, layout: Layout | None, mesh: Mesh, shape: Shape) -> bool:
        """Whether the layer can express such an input at all. Cases with any other are never made."""
        return True

    def takes(self, sample: Sample, layouts: Sequence[Layout | None], mesh: Mesh, shapes: Sequence[Shape]) -> bool:
        """Whether it can express these inputs together."""
        return all(self.holds(layout, mesh, shape) for layout, shape in zip(layouts, shapes))

    def is_data(self, layer: Rank, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the rule only labels this call's dimensions, and the layer's shared code expands that over a mesh."""
        return False

    def on_turn(self) -> None:  # noqa: B027
        """Called on a simulated rank whenever it takes over from another."""

    def world(self, mesh: Mesh) -> tuple[int, Sequence[int]]:
        """The number of ranks to start, and those of them that make up the mesh, in its order."""
        return mesh.size * (1 + (mesh.placement == "sub")), mesh.members

    def require_mesh(self, mesh: Mesh) -> None:  # noqa: B027
        """Raises ``UsageError`` for a mesh that is too large for this host."""

    def rule_files(self, operator: str, rule: Rule) -> dict[str, list[Path]]:
        """The files whose coverage counts for the rule, by operator as the gate names it."""
        return {}

    def describe_rule(self, operator: str, rule: Rule) -> str | None:
        """Where to find the rule, if its label does not say."""
        return None

    def dialect(self, spec: OpSpec, rule: Rule) -> Dialect | None:
        """None if findings need no standalone script."""
        return None

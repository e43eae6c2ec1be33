"""What a rule says about one call: which dimensions correspond, and which pending reductions can pass through."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.sharding import Axes, Shape
from hyper_parallel.core.shard.ops.factors.operands import Operand

#: One label for each dimension. A string such as "mk" will do.
Labels = Sequence[Hashable]


class New(NamedTuple):
    """In place of a label: an output dimension that corresponds to no input's, and so is whole."""

    size: int


class Flow(NamedTuple):
    """The operator commutes with these reductions of these operands together, while the others are replicated.

    A replicated member is made Partial with no communication: under a sum, only the first rank keeps it.
    """

    members: tuple[Operand | None, ...]
    kinds: Mapping[str, str]  # the members' reduction, to the output's
    #: The derivative does not depend on the members' values, so a piece's backward is the whole's.
    affine: bool = False


_LINEAR = {"sum": "sum", "avg": "avg", "weighted": "weighted"}
_RISING = {"max": "max", "min": "min"}
_FALLING = {"max": "min", "min": "max"}
_ANY = {**_LINEAR, **_RISING, "prod": "prod", "all": "all", "norm": "norm"}


def linear(*members: Operand | None) -> Flow:
    """Linear in these operands taken together: ``add`` in both at once, ``mul`` in each alone."""
    return Flow(members, _LINEAR, affine=True)


def moves(*members: Operand | None) -> Flow:
    """Their elements are only copied, as by ``transpose`` or ``cat``."""
    return Flow(members, _ANY, affine=True)


def rising(member: Operand, affine: bool = False) -> Flow:
    """Each output element is a non-decreasing function of one element."""
    return Flow((member,), _RISING, affine)


def falling(member: Operand, affine: bool = False) -> Flow:
    return Flow((member,), _FALLING, affine)


def keeps(kind: str, *members: Operand) -> Flow:
    """The operator is this reduction itself, as ``maximum`` is max."""
    return Flow(members, {kind: kind})


@dataclass
class Factors:
    """Dimensions with the same label are sharded alike; a replicated operand is sliced to match.

    A label may be sharded only if every output has it, or it is ``reduced``. All others must be whole.
    """

    inputs: Mapping[Any, Labels]  # by Operand; an absent optional argument, None, is passed over
    outputs: Sequence[Labels]
    #: Labels that the operator combines away. Sharding one leaves each output that lacks it Partial with ``reduction``.
    reduced: Collection[Hashable] = ()
    reduction: str = "sum"
    #: Added after that reduction, as a bias is, and so to be counted once.
    addend: Operand | None = None
    flows: Sequence[Flow] = ()
    #: ``kernel(site, *inputs)``, where the operator itself is wrong on shards.
    kernel: Callable[..., Any] | None = None
    #: Tensors of which only the shape or dtype is read.
    ignored: Sequence[Any] = ()
    #: Labels whose size differs between operands by a whole factor, as grouped attention heads do.
    grouped: Collection[Hashable] = ()
    #: For a reshape, in place of labels: ``(dims, mesh_shape)`` to the output's dims.
    regroup: Callable[[tuple[Axes, ...], Shape], tuple[Axes, ...]] | None = None
    #: The first input is written to, and so cannot change its layout.
    in_place: bool = False
    #: Further inputs that are written to, such as a cache. A slice of a replica would leave the ranks' copies apart.
    written: Sequence[Operand] = ()
    differentiable: bool = True
    #: The operator fails on an empty shard.
    nonempty: bool = False

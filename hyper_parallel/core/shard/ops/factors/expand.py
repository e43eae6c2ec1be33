"""From factors and the operands' shardings to the outputs', or to the reason why there is none."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from hyper_parallel.core.dtensor.base import GradientHints
from hyper_parallel.core.dtensor.sharding import ANY_LENGTH, LINEAR, Axes, Shape, Sharding, has_empty_shard, split_count
from hyper_parallel.core.shard.ops.factors.model import Factors, Flow, Labels, New
from hyper_parallel.core.shard.ops.factors.operands import Operand


class Grid(NamedTuple):
    """The part of a mesh that is the same on every rank."""

    shape: Shape
    names: tuple[str, ...]


class Adjustment(NamedTuple):
    """Local work on an operand before the kernel: divide it, then slice or spread it."""

    divisor: int
    source: Sharding
    target: Sharding


class Solution(NamedTuple):
    factors: Factors
    operands: list[Operand]
    sizes: dict[Hashable, int]
    axes: dict[Hashable, Axes]  # for each sharded label
    outputs: list[tuple[Sharding, Shape]]
    adjustments: dict[Operand, Adjustment]
    hints: GradientHints


def label_sizes(factors: Factors) -> dict[Hashable, int]:
    """Shapes are checked whole: shards of two tensors can agree where the tensors do not."""
    sizes: dict[Hashable, int] = {}
    for operand, labels in factors.inputs.items():
        if operand is None:
            continue
        if not isinstance(operand, Operand) or len(labels) != operand.ndim:
            raise ValueError(f"expected a tensor of {len(labels)} dimensions for {operand}")
        for label, size in zip(labels, operand.shape):
            known = sizes.setdefault(label, size)
            if known == 1:
                sizes[label] = size
            elif size not in (1, known) and label not in factors.grouped:
                raise ValueError(f"the shapes do not match: {operand} has {size} where another input has {known}")
    return sizes


def output_shapes(factors: Factors, sizes: Mapping[Hashable, int]) -> list[Shape]:
    return [
        tuple([label.size if isinstance(label, New) else sizes[label] for label in labels])
        for labels in factors.outputs
    ]


def expand(factors: Factors, grid: Grid) -> Solution:
    sizes = label_sizes(factors)
    inputs = {operand: labels for operand, labels in factors.inputs.items() if operand is not None}
    held = {operand: operand.sharding or Sharding.replicated(operand.ndim, len(grid.shape)) for operand in inputs}
    try:
        return _solve(factors, inputs, held, sizes, grid)
    except ValueError:
        # An axis of one rank splits nothing. Its placements are kept where they fit, and are never an obstacle.
        if 1 not in grid.shape:
            raise
    bare = {operand: _without_unit_axes(sharding, grid.shape) for operand, sharding in held.items()}
    solution = _solve(factors, inputs, bare, sizes, grid)
    if factors.in_place:
        solution.outputs[0] = held[next(iter(inputs))], solution.outputs[0][1]
    return solution


def _without_unit_axes(sharding: Sharding, mesh_shape: Shape) -> Sharding:
    dims = tuple(tuple(axis for axis in axes if mesh_shape[axis] > 1) for axes in sharding.dims)
    return Sharding(dims, tuple(kind if size > 1 else None for kind, size in zip(sharding.partial, mesh_shape)))


def _solve(
    factors: Factors,
    inputs: Mapping[Operand, Labels],
    held: Mapping[Operand, Sharding],
    sizes: dict[Hashable, int],
    grid: Grid,
) -> Solution:
    axes = _label_axes(factors, inputs, held, sizes, grid)
    pending = _Pending(factors, held, grid)
    for axis in range(len(grid.shape)):
        pending.settle(axis, next(([label] for label, own in axes.items() if axis in own), []))
    pending.check_order()

    adjustments = {}
    for operand, labels in inputs.items():
        broadcast = [size == 1 != sizes[label] for label, size in zip(labels, operand.shape)]
        dims = tuple([() if spread else axes.get(label, ()) for label, spread in zip(labels, broadcast)])
        target = Sharding(dims, tuple(pending.wanted[operand]))
        if target != held[operand]:
            # An average joins a sum as its pieces over the axis size.
            averaged = tuple(
                axis for axis, kind in enumerate(held[operand].partial) if kind not in (None, target.partial[axis])
            )
            source = Sharding(
                held[operand].dims, tuple(old and new for old, new in zip(held[operand].partial, target.partial))
            )
            adjustments[operand] = Adjustment(split_count(averaged, grid.shape), source, target)

    first = next(iter(inputs), None)
    if factors.regroup is not None and first is not None:
        placed = [factors.regroup(held[first].dims, grid.shape)]
    else:
        placed = [tuple([axes.get(label, ()) for label in labels]) for labels in factors.outputs]
    # An output that keeps a label has nothing pending where another reduces it.
    outputs = [
        (
            Sharding(
                dims,
                tuple(None if any(axis in own for own in dims) else kind for axis, kind in enumerate(pending.output)),
            ),
            shape,
        )
        for dims, shape in zip(placed, output_shapes(factors, sizes))
    ]
    if factors.in_place and first is not None:
        sharding, shape = outputs[0]
        resized = len(shape) != first.ndim or any(new not in (old, ANY_LENGTH) for old, new in zip(first.shape, shape))
        if first.sharding is None or sharding != held[first] or resized:
            raise ValueError(
                f"the result cannot be written in place, since {first} would change its shape or placements"
            )
    hints = GradientHints(
        factors.differentiable, tuple(range(len(grid.shape))), pending.whole_gradient, same_graph=True
    )
    return Solution(factors, list(inputs), sizes, axes, outputs, adjustments, hints)


def _label_axes(
    factors: Factors,
    inputs: Mapping[Operand, Labels],
    held: Mapping[Operand, Sharding],
    sizes: Mapping[Hashable, int],
    grid: Grid,
) -> dict[Hashable, Axes]:
    found: dict[Hashable, Axes] = {}
    for operand, labels in inputs.items():
        for dim, (label, axes) in enumerate(zip(labels, held[operand].dims)):
            if not axes:
                continue
            carried = factors.regroup is not None or all(label in output for output in factors.outputs)
            if not carried and label not in factors.reduced:
                raise ValueError(f"dimension {dim} of {operand} is sharded, but the operator needs it whole")
            if operand.shape[dim] == 1 != sizes[label]:
                raise ValueError(
                    f"dimension {dim} of {operand} is sharded, but it is broadcast, so every rank needs it"
                )
            if factors.nonempty and has_empty_shard(operand.shape[dim], axes, grid.shape):
                raise ValueError(f"dimension {dim} of {operand} leaves a rank empty, which the operator cannot take")
            # A rank can cut its own shard finer, but cannot reach into another's.
            shorter, longer = sorted((axes, found.get(label, ())), key=len)
            if longer[: len(shorter)] != shorter:
                raise ValueError(
                    f"dimension {dim} of {operand} is sharded by {_named(axes, grid)}, "
                    f"and the matching one of another input by {_named(found[label], grid)}"
                )
            found[label] = longer
    used = [axis for axes in found.values() for axis in axes]
    if len(set(used)) < len(used):
        twice = next(axis for axis in used if used.count(axis) > 1)
        raise ValueError(f"axis {grid.names[twice]!r} shards dimensions of the inputs that do not correspond")
    for operand, labels in inputs.items() if factors.grouped else ():
        for label, size in zip(labels, operand.shape):
            if label in factors.grouped and size != 1 and size % split_count(found.get(label, ()), grid.shape):
                raise ValueError(f"the {size} groups of {operand} do not divide among {_named(found[label], grid)}")
    return found


def _named(axes: Axes, grid: Grid) -> str:
    return "(" + ", ".join(grid.names[axis] for axis in axes) + ")"


class _Pending:
    """Works out, axis by axis, which reductions are pending on the operands and on the output."""

    def __init__(self, factors: Factors, held: Mapping[Operand, Sharding], grid: Grid) -> None:
        self._factors, self._held, self._grid = factors, held, grid
        self.wanted = {operand: list(sharding.partial) for operand, sharding in held.items()}
        self.output: list[str | None] = [None] * len(grid.shape)
        self.whole_gradient = True
        self._reduces = False

    def settle(self, axis: int, sharded_label: Sequence[Hashable]) -> None:
        partial = {operand: kind for operand, sharding in self._held.items() if (kind := sharding.partial[axis])}
        factors, flows = self._factors, self._factors.flows
        if sharded_label and sharded_label[0] in factors.reduced:
            self._reduces = True
            # A piece's share of such a gradient depends on the other ranks' pieces, which only a kernel can ask for.
            self.whole_gradient &= factors.reduction in LINEAR or bool(factors.kernel) or self._grid.shape[axis] == 1
            if not partial:
                self.output[axis] = factors.reduction
                if factors.addend is not None:
                    self.wanted[factors.addend][axis] = factors.reduction
                return
            flows = [Flow((factors.addend,), {"sum": "sum"})]
            partial = {
                operand: "sum" if kind == "avg" and operand.is_float else kind for operand, kind in partial.items()
            }
        elif sharded_label:
            flows = []
        if partial:
            self._pass_through(axis, partial, flows)

    def _pass_through(self, axis: int, partial: Mapping[Operand, str], flows: Sequence[Flow]) -> None:
        kinds = set(partial.values())
        kind = "sum" if kinds == set(LINEAR) else next(iter(kinds)) if len(kinds) == 1 else ""
        reduction = "norm" if kind.startswith("norm") else kind
        for flow in flows:
            members = [member for member in flow.members if member is not None]
            if reduction not in flow.kinds or not all(operand in members for operand in partial):
                continue
            # Weights belong to one tensor, and a replicated value has no pieces under a norm.
            if (kind == "weighted" and len(partial) > 1) or (reduction == "norm" and len(members) > len(partial)):
                continue
            # An average of integers is truncated, and a sum of booleans or short integers wraps around.
            inexact = any(not op.is_float if own == "avg" else op.wraps and own == "sum" for op, own in partial.items())
            if inexact and (len(members) > 1 or "all" not in flow.kinds):
                continue
            for member in members:
                self.wanted[member][axis] = kind
            self.output[axis] = kind if reduction == "norm" else flow.kinds[kind]
            if kind not in LINEAR and self._grid.shape[axis] > 1:
                self.whole_gradient &= flow.affine and all(op in members for op in self._held if op.is_float)
            return
        operand, own = next(iter(partial.items()))
        raise ValueError(
            f"{operand} has Partial status ({own}) on axis {self._grid.names[axis]!r}, "
            "and the operator cannot be applied before that reduction"
        )

    def check_order(self) -> None:
        """Reductions of different kinds do not commute, so only one operand's own may stay pending together."""
        kinds = {kind for kind in self.output if kind}
        # A factor that only one rank applies makes a second source: its sign could turn that rank's max into a min.
        sources = self._reduces + sum(any(held.partial) or "prod" in self.wanted[op] for op, held in self._held.items())
        if sources > 1 and len(kinds) > 1 and not kinds <= set(LINEAR):
            raise ValueError(f"reductions of the kinds {sorted(kinds)} would be pending together, and do not commute")
        if sources > 1 and "weighted" in kinds:
            raise ValueError("a weighted mean is pending, and cannot be combined with another reduction")

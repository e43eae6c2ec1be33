"""Between the verifier's layouts and PyTorch's placements."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import permutations

from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from ...numerics.geometry import Layout, Mesh, Shape, blocks, coordinates

_THEIR_KINDS = {"sum": "sum", "avg": "avg", "max": "max", "min": "min", "prod": "product"}
_OUR_KINDS = {theirs: ours for ours, theirs in _THEIR_KINDS.items()}


@lru_cache(maxsize=1 << 12)
def placements_of(layout: Layout, mesh: Mesh) -> tuple[Placement, ...]:
    placements: list[Placement] = []
    for axis in range(mesh.ndim):
        role = layout.role(axis)
        if isinstance(role, int):
            stride = _stride(layout.dims[role], axis, mesh)
            placements.append(_StridedShard(role, split_factor=stride) if stride > 1 else Shard(role))
        else:
            placements.append(Replicate() if role is None else Partial(_THEIR_KINDS[role]))
    return tuple(placements)


def written(layout: Layout, mesh: Mesh) -> str:
    """As source."""
    words = []
    for own in placements_of(layout, mesh):
        if isinstance(own, _StridedShard):
            words.append(f"_StridedShard({own.dim}, split_factor={own.split_factor})")
        elif isinstance(own, Shard):
            words.append(f"Shard({own.dim})")
        else:
            words.append(f"Partial({own.reduce_op!r})" if isinstance(own, Partial) else "Replicate()")
    return f"[{', '.join(words)}]"


@lru_cache(maxsize=1 << 14)
def can_hold(layout: Layout, mesh: Mesh, shape: Shape) -> bool:
    kinds = set(filter(None, layout.partial))
    if not kinds <= _THEIR_KINDS.keys() or (len(kinds) > 1 and kinds != {"sum", "avg"}):
        return False
    return layout_of(placements_of(layout, mesh), mesh, shape) == layout


def layout_of(placements: Sequence[Placement], mesh: Mesh, shape: Shape) -> Layout | None:
    """None if no layout says the same: for a masked Partial, or a stride that is not just an order of the axes."""
    partial: list[str | None] = [None] * mesh.ndim
    strides: list[dict[int, int]] = [{} for _ in shape]
    for axis, own in enumerate(placements):
        if isinstance(own, Shard | _StridedShard):
            if not -len(shape) <= own.dim < len(shape):
                raise NoSuchDimension(f"its placement {own!r} shards a tensor of {len(shape)} dimensions")
            strides[own.dim][axis] = int(getattr(own, "split_factor", 1))
        elif type(own) is Partial and own.reduce_op in _OUR_KINDS:
            partial[axis] = _OUR_KINDS[own.reduce_op]
        elif type(own).__name__ == "_NormPartial":
            partial[axis] = f"norm{own.norm_type}"  # type: ignore[attr-defined]
        elif not isinstance(own, Replicate):
            return None
    orders = [_order(tuple(own.items()), mesh, length) for own, length in zip(strides, shape)]
    dims = tuple(order for order in orders if order is not None)
    return Layout(dims, tuple(partial)) if len(dims) == len(shape) else None


class NoSuchDimension(Exception):
    """A placement names a dimension that its tensor lacks."""


def _stride(order: tuple[int, ...], axis: int, mesh: Mesh) -> int:
    return mesh.ranks_along(tuple(major for major in order[: order.index(axis)] if major > axis))


@lru_cache(maxsize=1 << 12)
def _order(strides: tuple[tuple[int, int], ...], mesh: Mesh, length: int) -> tuple[int, ...] | None:
    """The axes, major first. PyTorch reads strides both as such an order, and as cuts made in mesh order. At some
    uneven sizes the two differ, and then the placements do not say who holds what."""
    axes = tuple(axis for axis, _ in strides)
    if all(stride == 1 for _, stride in strides):
        return axes
    for order in permutations(axes):
        if all(_stride(order, axis, mesh) == stride for axis, stride in strides):
            ordered = [list(range(block[0].start, block[0].stop)) for block in blocks(mesh, (order,), (length,))]
            return order if ordered == [_cut(strides, mesh, at, length) for at in coordinates(mesh)] else None
    return None


def _cut(strides: tuple[tuple[int, int], ...], mesh: Mesh, coordinate: Shape, length: int) -> list[int]:
    held = list(range(length))
    for axis, stride in strides:
        parts = [_chunk(held, stride, part) for part in range(stride)]
        held = [index for part in parts for index in _chunk(part, mesh.shape[axis], coordinate[axis])]
    return held


def _chunk(indices: list[int], count: int, which: int) -> list[int]:
    step = -(-len(indices) // count)
    return indices[which * step : (which + 1) * step]

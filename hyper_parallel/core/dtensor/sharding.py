"""The immutable value under a ``Layout``, and all the arithmetic of who holds what.

Mesh axes are numbered here by position, as in ``mesh_shape``. Only ``tensor_map`` counts from the end.
"""

from collections.abc import Container, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

from hyper_parallel.core.dtensor.placement_types import Partial, Placement, Replicate, Shard, StridedShard

Shape = tuple[int, ...]
Axes = tuple[int, ...]
TensorMap = tuple[int | tuple[int, ...], ...]

#: In a shape that a rule states: a whole dimension, which is as long as the kernel makes it.
ANY_LENGTH = -1

#: Reductions that commute with each other and with every linear operator.
LINEAR = ("sum", "avg")


class Sharding(NamedTuple):
    dims: tuple[Axes, ...]  # for each tensor dimension, the axes that split it, major first
    partial: tuple[str | None, ...]  # for each mesh axis, its pending reduction

    @staticmethod
    def replicated(ndim: int, mesh_ndim: int) -> "Sharding":
        return Sharding(((),) * ndim, (None,) * mesh_ndim)

    def dim_of(self, axis: int) -> int | None:
        """The tensor dimension that a mesh axis splits."""
        for dim, axes in enumerate(self.dims):
            if axis in axes:
                return dim
        return None

    def is_replicated_on(self, axis: int) -> bool:
        return self.partial[axis] is None and self.dim_of(axis) is None

    def with_dim(self, dim: int, axes: Axes) -> "Sharding":
        return Sharding((*self.dims[:dim], axes, *self.dims[dim + 1 :]), self.partial)

    def with_partial(self, axis: int, reduce_op: str | None) -> "Sharding":
        return Sharding(self.dims, (*self.partial[:axis], reduce_op, *self.partial[axis + 1 :]))

    def dual(self, summed: Container[int]) -> "Sharding":
        """Its gradient's, given the axes on which a replicated tensor's gradient is Partial."""
        axes = range(len(self.partial))
        return Sharding(
            self.dims, tuple(["sum" if at in summed and self.is_replicated_on(at) else None for at in axes])
        )

    def reduced(self) -> "Sharding":
        return Sharding(self.dims, (None,) * len(self.partial))

    def local_shape(self, shape: Shape, mesh_shape: Shape, coordinate: Shape) -> Shape:
        return tuple([span(size, axes, mesh_shape, coordinate)[1] for size, axes in zip(shape, self.dims)])

    def even_shape(self, local_shape: Shape, mesh_shape: Shape) -> Shape:
        """The global shape, if every rank's shard is like this one."""
        return tuple([size * split_count(axes, mesh_shape) for size, axes in zip(local_shape, self.dims)])

    def is_even(self, shape: Shape, mesh_shape: Shape) -> bool:
        return all(size % split_count(axes, mesh_shape) == 0 for size, axes in zip(shape, self.dims))


def split_count(axes: Axes, mesh_shape: Shape) -> int:
    return prod([mesh_shape[axis] for axis in axes])


def chunk(length: int, count: int, index: int) -> tuple[int, int]:
    """Start and length of one of ``count`` chunks."""
    step = -(-length // count)
    start = min(index * step, length)
    return start, min(step, length - start)


def chunk_sizes(length: int, count: int) -> list[int]:
    return [chunk(length, count, index)[1] for index in range(count)]


def has_empty_shard(length: int, axes: Axes, mesh_shape: Shape) -> bool:
    lengths = {length}
    for axis in axes:
        lengths = {part for each in lengths for part in chunk_sizes(each, mesh_shape[axis])}
    return 0 in lengths


def span(length: int, axes: Axes, mesh_shape: Shape, coordinate: Shape) -> tuple[int, int]:
    """Start and length of a rank's part of a dimension: each axis splits what the one before it left."""
    start = 0
    for axis in axes:
        offset, length = chunk(length, mesh_shape[axis], coordinate[axis])
        start += offset
    return start, length


@lru_cache(maxsize=1 << 14)
def from_tensor_map(tensor_map: TensorMap, partial: tuple[str | None, ...]) -> Sharding:
    last = len(partial) - 1
    dims = []
    for entry in tensor_map:
        numbers = entry if isinstance(entry, tuple) else (entry,)
        if not all(isinstance(number, int) and -1 <= number <= last for number in numbers):
            raise ValueError(f"tensor_map {tensor_map} has {entry!r}, which names no axis of a {last + 1}-D mesh")
        dims.append(tuple(last - number for number in numbers if number != -1))
    used = [axis for axes in dims for axis in axes]
    if len(set(used)) != len(used):
        raise ValueError(f"tensor_map {tensor_map} uses one mesh axis twice")
    if any(partial[axis] for axis in used):
        raise ValueError(f"tensor_map {tensor_map} shards along an axis that is also Partial {list(partial)}")
    return Sharding(tuple(dims), partial)


@lru_cache(maxsize=1 << 14)
def to_tensor_map(sharding: Sharding) -> TensorMap:
    last = len(sharding.partial) - 1
    numbered = [tuple(last - axis for axis in axes) or (-1,) for axes in sharding.dims]
    return tuple(numbers if len(numbers) > 1 else numbers[0] for numbers in numbered)


def from_placements(placements: Sequence[Placement], ndim: int, mesh_shape: Shape) -> Sharding:
    if len(placements) != len(mesh_shape):
        raise ValueError(f"a {len(mesh_shape)}-D mesh needs one placement for each axis, not {list(placements)}")
    dims: list[list[int]] = [[] for _ in range(ndim)]
    partial: list[str | None] = [None] * len(mesh_shape)
    for axis in reversed(range(len(mesh_shape))):
        placement = placements[axis]
        if isinstance(placement, Shard):
            if not -ndim <= placement.dim < ndim:
                raise ValueError(f"{placement!r} is out of range for a tensor of {ndim} dimensions")
            later = dims[placement.dim]
            factors = [split_count(tuple(later[:position]), mesh_shape) for position in range(len(later) + 1)]
            factor = placement.split_factor if isinstance(placement, StridedShard) else 1
            if factor not in factors:
                raise ValueError(f"{placement!r} in {list(placements)}: split_factor must be one of {factors}")
            later.insert(factors.index(factor), axis)
        elif isinstance(placement, Partial):
            partial[axis] = placement.reduce_op
        elif not isinstance(placement, Replicate):
            raise TypeError(f"{placement!r} is not a placement; use Shard(dim), Replicate() or Partial()")
    return Sharding(tuple(map(tuple, dims)), tuple(partial))


@lru_cache(maxsize=1 << 12)
def to_placements(sharding: Sharding, mesh_shape: Shape) -> tuple[Placement, ...]:
    placements: list[Placement] = [Partial(op) if op else Replicate() for op in sharding.partial]
    for dim, axes in enumerate(sharding.dims):
        for position, axis in enumerate(axes):
            factor = split_count(tuple(major for major in axes[:position] if major > axis), mesh_shape)
            placements[axis] = StridedShard(dim, factor) if factor > 1 else Shard(dim)
    return tuple(placements)


def nonlinear_kinds(partial: Sequence[str | None], mesh_shape: Shape) -> list[str]:
    return [kind for size, kind in zip(mesh_shape, partial) if size > 1 and kind and kind not in LINEAR]

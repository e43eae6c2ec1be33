"""The verifier's own meshes and layouts, and who holds what under them.

The operator layer has all of this too. It is written again on purpose, so that a fault there cannot hide itself.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import permutations, product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..results.errors import UsageError

MAX_RANKS = 1024
MAX_AXES = 10

Shape = tuple[int, ...]
Block = tuple[Any, ...]  # of slices
#: What one mesh axis does to one tensor: None replicates, a number shards that dimension, a name is a reduction.
Role = int | str | None

_NAMES = {1: ("tp",), 2: ("dp", "tp"), 3: ("dp", "cp", "tp"), 4: ("dp", "cp", "ep", "tp")}


class Mesh(NamedTuple):
    """Its ranks are numbered from 0 in row-major order, whichever ranks of the job they are."""

    shape: Shape
    #: "sub" has every other rank of a job, and "shuffled" has the job's ranks out of order.
    placement: str = ""

    @staticmethod
    def parse(text: str) -> "Mesh":
        if not (found := re.fullmatch(r"([0-9]{1,9}(?:x[0-9]{1,9})*)(?:-(sub|shuffled))?", text.strip().lower())):
            raise UsageError(f"{text!r} is not a mesh; write its sizes as 4, 2x4 or 2x2x2, then any -sub or -shuffled")
        return Mesh.of(tuple(map(int, found[1].split("x"))))._replace(placement=found[2] or "")

    @property
    def members(self) -> tuple[int, ...]:
        """Its ranks in the job."""
        if self.placement == "shuffled":
            return (0, *range(2, self.size), 1)[: self.size]
        return tuple(range(0, 2 * self.size, 2) if self.placement else range(self.size))

    @staticmethod
    def of(shape: Shape) -> "Mesh":
        mesh = Mesh(tuple(shape))
        if not shape or min(shape) < 1:
            raise UsageError(f"mesh {mesh} has no ranks; every size must be at least 1")
        if mesh.size > MAX_RANKS or mesh.ndim > MAX_AXES:
            raise UsageError(f"mesh {mesh} is past the limit of {MAX_RANKS} ranks and {MAX_AXES} axes")
        return mesh

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def names(self) -> tuple[str, ...]:
        return _NAMES.get(self.ndim) or tuple(f"a{axis}" for axis in range(self.ndim))

    def ranks_along(self, axes: tuple[int, ...]) -> int:
        return prod([self.shape[axis] for axis in axes])

    def described(self) -> str:
        axes = ", ".join(f"{name}={size}" for name, size in zip(self.names, self.shape))
        return f"({axes})" + f" of the job's ranks {list(self.members)}" * bool(self.placement)

    def __str__(self) -> str:
        return "x".join(map(str, self.shape)) + f"-{self.placement}" * bool(self.placement)


class Layout(NamedTuple):
    dims: tuple[tuple[int, ...], ...]  # for each tensor dimension, the mesh axes that split it, major first
    partial: tuple[str | None, ...]  # for each mesh axis, the reduction that combines its pieces

    @staticmethod
    def whole(ndim: int, mesh: Mesh) -> "Layout":
        return Layout(((),) * ndim, (None,) * mesh.ndim)

    @staticmethod
    def from_roles(ndim: int, roles: tuple[Role, ...], order: tuple[int, ...]) -> "Layout":
        """``order`` lists the mesh axes, and says which is major where several split one dimension."""
        dims: list[tuple[int, ...]] = [()] * ndim
        for axis in order:
            role = roles[axis]
            if type(role) is int:
                dims[role] += (axis,)
        return Layout(tuple(dims), tuple([role if type(role) is str else None for role in roles]))

    def role(self, axis: int) -> Role:
        for dim, axes in enumerate(self.dims):
            if axis in axes:
                return dim
        return self.partial[axis]

    def replicating(self, axis: int) -> "Layout":
        dims = tuple(tuple(other for other in axes if other != axis) for axes in self.dims)
        return Layout(dims, (*self.partial[:axis], None, *self.partial[axis + 1 :]))

    def without(self, axis: int) -> "Layout":
        """The layout on the mesh that lacks this axis."""
        dims = tuple(tuple(other - (other > axis) for other in axes if other != axis) for axes in self.dims)
        return Layout(dims, self.partial[:axis] + self.partial[axis + 1 :])

    def split_factor(self, axis: int, mesh: Mesh) -> int:
        """For an axis that shards: into how many parts later mesh axes have cut its dimension before it does."""
        axes = next(axes for axes in self.dims if axis in axes)
        return mesh.ranks_along(tuple(major for major in axes[: axes.index(axis)] if major > axis))

    def described(self, mesh: Mesh) -> str:
        """As the placements that a user would write, with the order spelled out where it matters."""
        words = []
        for axis in range(mesh.ndim):
            role = self.role(axis)
            if isinstance(role, int):
                stride = self.split_factor(axis, mesh)
                words.append(f"StridedShard({role}, {stride})" if stride > 1 else f"Shard({role})")
            else:
                words.append("Replicate()" if role is None else f"Partial({role!r})")
        joint = [
            f"dim {dim} by ({', '.join(mesh.names[axis] for axis in axes)})"
            for dim, axes in enumerate(self.dims)
            if len(axes) > 1
        ]
        return f"[{', '.join(words)}]" + (f" with {' and '.join(joint)}" if joint else "")


def weight_at(place: int) -> float:
    """In an input whose weighted mean is pending, the weight of the piece at this place along the axis."""
    return 1.0 + 2 * place


@lru_cache(maxsize=64)
def coordinates(mesh: Mesh) -> tuple[Shape, ...]:
    return tuple(product(*map(range, mesh.shape)))


@lru_cache(maxsize=1 << 12)
def _slices(mesh: Mesh, axes: tuple[int, ...], length: int) -> tuple[slice, ...]:
    held = []
    for coordinate in coordinates(mesh):
        indices = range(length)
        for axis in axes:
            step = (len(indices) + mesh.shape[axis] - 1) // mesh.shape[axis]
            indices = indices[coordinate[axis] * step : (coordinate[axis] + 1) * step]
        held.append(slice(indices.start, indices.start + len(indices)))
    return tuple(held)


@lru_cache(maxsize=1 << 12)
def blocks(mesh: Mesh, dims: tuple[tuple[int, ...], ...], shape: Shape) -> tuple[Block, ...]:
    """For each rank, its block of a tensor: chunks with empty tails, the major axis first."""
    return tuple(zip(*[_slices(mesh, axes, length) for axes, length in zip(dims, shape)])) or ((),) * mesh.size


@lru_cache(maxsize=1 << 12)
def local_shapes(mesh: Mesh, dims: tuple[tuple[int, ...], ...], shape: Shape) -> tuple[Shape, ...]:
    return tuple([tuple([part.stop - part.start for part in block]) for block in blocks(mesh, dims, shape)])


@lru_cache(maxsize=1 << 10)
def peers(mesh: Mesh, axes: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The sets of ranks that differ only along these axes, each in row-major order."""
    grid = np.moveaxis(np.arange(mesh.size).reshape(mesh.shape), axes, range(-len(axes), 0))
    return tuple(map(tuple, grid.reshape(-1, mesh.ranks_along(axes)).tolist()))


def shardings(ndim: int, axes: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Every way for some of these axes to split ``ndim`` dimensions, in every joint order."""
    for chosen in product((None, *range(ndim)), repeat=len(axes)):
        splitters = [[axis for axis, target in zip(axes, chosen) if target == dim] for dim in range(ndim)]
        yield from product(*map(permutations, splitters))


def with_partials(dims: tuple[tuple[int, ...], ...], mesh: Mesh, kinds: tuple[str, ...]) -> Iterator[Layout]:
    """The layouts with these shards, whose other axes replicate or hold pieces of one of these kinds."""
    used = sum(dims, ())
    for partial in product(*[(None,) if axis in used else (None, *kinds) for axis in range(mesh.ndim)]):
        yield Layout(dims, partial)


@lru_cache(maxsize=256)
def all_layouts(ndim: int, mesh: Mesh, kinds: tuple[str, ...]) -> tuple[Layout, ...]:
    return tuple(
        layout for dims in shardings(ndim, tuple(range(mesh.ndim))) for layout in with_partials(dims, mesh, kinds)
    )

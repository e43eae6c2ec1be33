"""Reshapes. One is local when every rank's elements are, in order, its block of the new shape."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations_with_replacement, product
from math import prod
from typing import Any

from hyper_parallel.core.dtensor.sharding import Axes, Shape, span
from hyper_parallel.core.shard.ops.factors import Factors, New, Operand, Site, factor_rule, moves
from hyper_parallel.core.shard.ops.parallel_copy import sizes_in


def _reshaped(input: Operand, shape: Sequence[int], ignored: Sequence[Operand] = (), may_copy: bool = True) -> Factors:
    target = _completed(shape, prod(input.shape))

    merged = [source for source, _ in _groups(input.shape, target)]

    def kernel(site: Site, x: Any) -> Any:
        return (site.kernels.as_whole_would(x, input.shape, merged) if may_copy else x).reshape(site.local_shape())

    regroup = partial(_regrouped, input.shape, target)
    output = list(map(New, target))
    return Factors(
        {input: input.labels}, [output], flows=[moves(input)], kernel=kernel, regroup=regroup, ignored=ignored
    )


@factor_rule("reshape")
def _reshape(input: Operand, *sizes: Any, shape: Any = None) -> Factors:
    return _reshaped(input, sizes_in(sizes if shape is None else (shape,)))


@factor_rule("view")
def _view(input: Operand, *sizes: Any, size: Any = None) -> Factors:
    # Where there is no view, torch raises. Here that could happen on some ranks only, so it is a copy instead.
    return _reshaped(input, sizes_in(sizes if size is None else (size,)), may_copy=False)


@factor_rule("view_as reshape_as")
def _reshape_as(input: Operand, other: Operand) -> Factors:
    return _reshaped(input, other.shape, [other])


@factor_rule("flatten ravel")
def _flatten(input: Operand, start_dim: int = 0, end_dim: int = -1) -> Factors:
    shape = input.shape or (1,)
    start, end = (len(shape) + input.label(dim) for dim in (start_dim, end_dim))
    if start > end:
        raise ValueError("start_dim must not come after end_dim")
    return _reshaped(input, (*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]))


@factor_rule("unflatten")
def _unflatten(input: Operand, dim: int, sizes: Sequence[int]) -> Factors:
    position = input.ndim + input.label(dim)
    parts = _completed(sizes, input.shape[position])
    return _reshaped(input, (*input.shape[:position], *parts, *input.shape[position + 1 :]))


def _completed(shape: Sequence[int], count: int) -> Shape:
    known = prod(size for size in shape if size != -1)
    filled = tuple(count // known if size == -1 and known else size for size in shape)
    if list(shape).count(-1) > 1 or prod(filled) != count or any(size < 0 for size in filled):
        raise ValueError(f"shape {tuple(shape)} does not fit {count} elements")
    return filled


def _regrouped(old: Shape, new: Shape, dims: tuple[Axes, ...], mesh_shape: Shape) -> tuple[Axes, ...]:
    placed: list[Axes] = []
    for source, target in _groups(old, new):
        axes = sum(dims[source], ())
        held = _runs(old[source], dims[source], axes, mesh_shape)
        count = len(new[target])
        # The axes keep their order; each way of cutting them among the new dimensions is a candidate.
        for homes in sorted(
            combinations_with_replacement(range(count), len(axes)), key=partial(_unit_homes, new[target])
        ):
            candidate = tuple(tuple(axis for axis, home in zip(axes, homes) if home == dim) for dim in range(count))
            if None not in held and _runs(new[target], candidate, axes, mesh_shape) == held:
                placed += candidate
                break
        else:
            raise ValueError(f"the shards of sizes {old[source]} are not blocks of sizes {new[target]}")
    return tuple(placed)


def _unit_homes(shape: Shape, homes: tuple[int, ...]) -> int:
    """Where there is a choice, a shard of a real dimension is more use than one of a dimension of length 1."""
    return sum(shape[home] == 1 for home in homes)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of old and new dimensions with equal products. Trailing ones join the last run."""
    first_old = first_new = 0
    for end_old in range(1, len(old)):
        size = prod(old[:end_old])
        if size > prod(old[:first_old]) and size < prod(old):
            end_new = next((end for end in range(first_new + 1, len(new)) if prod(new[:end]) == size), None)
            if end_new is not None:
                yield slice(first_old, end_old), slice(first_new, end_new)
                first_old, first_new = end_old, end_new
    yield slice(first_old, None), slice(first_new, None)


def _runs(shape: Shape, dims: tuple[Axes, ...], axes: Axes, mesh_shape: Shape) -> list[tuple[int, int] | None]:
    """For each rank along ``axes``: the start and length of its elements in flat order, or None if they have gaps."""
    runs: list[tuple[int, int] | None] = []
    for indices in product(*[range(mesh_shape[axis]) for axis in axes]):
        coordinate = tuple(dict(zip(axes, indices)).get(axis, 0) for axis in range(len(mesh_shape)))
        first, last, count = 0, 0, 1
        for size, own in zip(shape, dims):
            start, length = span(size, own, mesh_shape, coordinate)
            first, last, count = first * size + start, last * size + start + length - 1, count * length
        runs.append((0, 0) if not count else (first, count) if last - first + 1 == count else None)
    return runs

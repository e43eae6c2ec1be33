"""Carries out a redistribution plan on a rank's tensor, with the moves of any framework."""

from collections.abc import Callable
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.redistribute_plan import Action, Step, plan
from hyper_parallel.core.dtensor.sharding import Shape, Sharding, chunk_sizes, span


class Moves(NamedTuple):
    """The collectives take the arguments of those in ``hyper_parallel.collectives``."""

    all_gather: Callable[..., Any]
    all_reduce: Callable[..., Any]
    all_to_all: Callable[..., Any]
    reduce_scatter: Callable[..., Any]
    narrow: Callable[[Any, int, int, int], Any]  # tensor, dim, start, length
    among_zeros: Callable[[Any, int, int, int], Any]  # tensor, dim, start, the result's length
    filled: Callable[[Any, int], Any]


def carry_out(moves: Moves, local: Any, shape: Shape, mesh: DeviceMesh, source: Sharding, target: Sharding) -> Any:
    """This rank's part under ``target``. It may share memory with ``local``."""
    for step in plan(source, target):
        if mesh.mesh_shape[step.axis] > 1:
            local = _take(step, local, shape, mesh, moves)
    return local


def _take(step: Step, local: Any, shape: Shape, mesh: DeviceMesh, moves: Moves) -> Any:
    action, axis, before, after = step
    count, index = mesh.mesh_shape[axis], mesh.coordinate[axis]
    if action is Action.SPREAD:
        # Combining the pieces is exact: under a sum or a product, only the first rank keeps the value.
        kind = after.partial[axis]
        return moves.filled(local, int(kind == "prod")) if index and kind in ("sum", "prod") else local
    if action is Action.ALL_REDUCE:
        return moves.all_reduce(local, mesh.get_group(axis), str(before.partial[axis]))

    def parts(split: Sharding) -> tuple[int, list[int]]:
        """The dimension that this axis splits, and the size of each rank's part."""
        dim = split.dim_of(axis)
        assert dim is not None
        return dim, chunk_sizes(span(shape[dim], split.dims[dim][:-1], mesh.mesh_shape, mesh.coordinate)[1], count)

    if action is Action.SLICE:
        dim, sizes = parts(after)
        return moves.narrow(local, dim, sum(sizes[:index]), sizes[index])
    if action is Action.REDUCE_SCATTER:
        dim, sizes = parts(after)
        if before.partial[axis] == "sum":
            return moves.reduce_scatter(local, mesh.get_group(axis), dim, sizes)
        whole = moves.all_reduce(local, mesh.get_group(axis), "avg")
        return moves.narrow(whole, dim, sum(sizes[:index]), sizes[index])

    dim, sizes = parts(before)
    if action is Action.ALL_GATHER:
        return moves.all_gather(local, mesh.get_group(axis), dim, sizes)
    if action is Action.PAD:
        return moves.among_zeros(local, dim, sum(sizes[:index]), sum(sizes))
    split_dim, split_sizes = parts(after)
    return moves.all_to_all(local, mesh.get_group(axis), split_dim, dim, split_sizes, sizes)

"""Carries out a redistribution plan on a rank's torch tensor."""

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.redistribute_plan import Action, Step, plan
from hyper_parallel.core.dtensor.sharding import Shape, Sharding, chunk_sizes, span


def redistribute_local(local: Tensor, shape: Shape, mesh: DeviceMesh, source: Sharding, target: Sharding) -> Tensor:
    """This rank's part under ``target``. It may share memory with ``local``."""
    for step in plan(source, target):
        if mesh.mesh_shape[step.axis] > 1:
            local = _take(step, local, shape, mesh)
    return local


def weighted_as_sum(local: Tensor, weight: Tensor, mesh: DeviceMesh, source: Sharding) -> tuple[Tensor, Sharding]:
    """Scale a piece of a weighted mean by its share of the weights, which leaves a plain sum pending."""
    total = weight
    for axis, kind in enumerate(source.partial):
        if kind == "weighted":
            source = source.with_partial(axis, "sum")
            if mesh.mesh_shape[axis] > 1:
                total = collectives.all_reduce(total, mesh.get_group(axis))
    return (local * (weight / total)).to(local.dtype), source


def _spread(local: Tensor, reduce_op: str, index: int) -> Tensor:
    """The piece of a replicated value that rank ``index`` of a Partial axis holds. Combining them is exact."""
    if index == 0 or reduce_op not in ("sum", "prod"):
        return local
    # masked_fill, unlike a fresh tensor, keeps every rank's graph the same shape.
    everywhere = torch.ones((), dtype=torch.bool, device=local.device)
    return local.masked_fill(everywhere, 0 if reduce_op == "sum" else 1)


def _take(step: Step, local: Tensor, shape: Shape, mesh: DeviceMesh) -> Tensor:
    action, axis, before, after = step
    count, index = mesh.mesh_shape[axis], mesh.coordinate[axis]
    if action is Action.SPREAD:
        return _spread(local, str(after.partial[axis]), index)
    if action is Action.ALL_REDUCE:
        return collectives.all_reduce(local, mesh.get_group(axis), str(before.partial[axis]))

    def parts(split: Sharding) -> tuple[int, list[int]]:
        """The dimension that this axis splits, and the size of each rank's part."""
        dim = split.dim_of(axis)
        assert dim is not None
        return dim, chunk_sizes(span(shape[dim], split.dims[dim][:-1], mesh.mesh_shape, mesh.coordinate)[1], count)

    if action is Action.SLICE:
        dim, sizes = parts(after)
        return local.narrow(dim, sum(sizes[:index]), sizes[index])
    if action is Action.REDUCE_SCATTER:
        dim, sizes = parts(after)
        if before.partial[axis] == "sum":
            return collectives.reduce_scatter(local, mesh.get_group(axis), dim, sizes)
        whole = collectives.all_reduce(local, mesh.get_group(axis), "avg")
        return whole.narrow(dim, sum(sizes[:index]), sizes[index])

    dim, sizes = parts(before)
    if action is Action.ALL_GATHER:
        return collectives.all_gather(local, mesh.get_group(axis), dim, sizes)
    if action is Action.PAD:
        whole = local.new_zeros((*local.shape[:dim], sum(sizes), *local.shape[dim + 1 :]))
        whole.narrow(dim, sum(sizes[:index]), sizes[index]).copy_(local)
        return whole
    split_dim, split_sizes = parts(after)
    return collectives.all_to_all(local, mesh.get_group(axis), split_dim, dim, split_sizes, sizes)

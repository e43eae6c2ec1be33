"""Redistribution of a rank's torch tensor."""

from functools import partial

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.redistribute_steps import Moves, carry_out
from hyper_parallel.core.dtensor.sharding import Sharding


def weighted_as_sum(local: Tensor, weight: Tensor, mesh: DeviceMesh, source: Sharding) -> tuple[Tensor, Sharding]:
    """Scale a piece of a weighted mean by its share of the weights, which leaves a plain sum pending."""
    total = weight
    for axis, kind in enumerate(source.partial):
        if kind == "weighted":
            source = source.with_partial(axis, "sum")
            if mesh.mesh_shape[axis] > 1:
                total = collectives.all_reduce(total, mesh.get_group(axis))
    return (local * (weight / total)).to(local.dtype), source


def _among_zeros(local: Tensor, dim: int, start: int, length: int) -> Tensor:
    whole = local.new_zeros((*local.shape[:dim], length, *local.shape[dim + 1 :]))
    whole.narrow(dim, start, local.shape[dim]).copy_(local)
    return whole


def _filled(local: Tensor, value: int) -> Tensor:
    # masked_fill, unlike a fresh tensor, keeps every rank's graph the same shape.
    return local.masked_fill(torch.ones((), dtype=torch.bool, device=local.device), value)


_MOVES = Moves(
    collectives.all_gather,
    collectives.all_reduce,
    collectives.all_to_all,
    collectives.reduce_scatter,
    torch.narrow,
    _among_zeros,
    _filled,
)

redistribute_local = partial(carry_out, _MOVES)

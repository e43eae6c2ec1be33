"""One rank's work in the fused matmuls: batches and bias around a 2-D kernel."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.core.shard.ops.fused_shapes import check_norm, linear_sizes, sequence_index
from hyper_parallel.mc2 import compiling
from hyper_parallel.mc2.backends import PORTABLE, Route
from hyper_parallel.mc2.calling import Place, check_factors
from hyper_parallel.mc2.gradients import AllGatherMatmul, LinearReduceScatter, MatmulReduceScatter, SumOfGradients
from hyper_parallel.mc2.kernels import Pair


class Batch(NamedTuple):
    """Rows in sequence-major order, so that a rank's block of rows is its stretch of the sequence."""

    dim: int
    length: int
    others: tuple[int, ...]

    @staticmethod
    def of(x: Tensor, sequence_dim: int) -> "Batch":
        dim = sequence_index(x.ndim, sequence_dim)
        return Batch(dim, x.shape[dim], (*x.shape[:dim], *x.shape[dim + 1 : -1]))

    def rows(self, x: Tensor) -> Tensor:
        return x.movedim(self.dim, 0).flatten(0, -2) if self.others else x

    def restore(self, rows: Tensor, length: int) -> Tensor:
        if not self.others:
            return rows
        return rows.reshape(length, *self.others, rows.shape[1]).movedim(0, self.dim).contiguous()

    def unflattened(self, rows: Tensor, length: int) -> Tensor:
        """Of rows that were left in their own order."""
        return rows.unflatten(0, (*self.others[: self.dim], length, *self.others[self.dim :]))


def biased(product: Tensor, bias: Tensor | None) -> Tensor:
    """After the collective, so that it counts once."""
    return product if bias is None else (product + bias).to(product.dtype)


def own_columns(bias: Tensor | None, place: Place) -> Tensor | None:
    return bias if bias is None or place.group is None else bias.tensor_split(place.size)[place.group.rank()]


def _weight(x1: Tensor, x2: Tensor, bias: Tensor | None, trans_x2: bool, sources: int = 1) -> Tensor:
    check_factors(x1=x1, x2=x2)
    linear_sizes(x1.shape, x2.shape, None if bias is None else bias.shape, trans_x2, sources)
    return x2.t() if trans_x2 else x2


def all_gather(
    place: Place, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, sequence_dim: int, gather_output: bool
) -> Pair:
    weight, batch = _weight(x1, x2, bias, trans_x2), Batch.of(x1, sequence_dim)
    length = batch.length * place.size
    if route := _batched_route(place, x1, batch):
        product, gathered = AllGatherMatmul.apply(route, place.group, x1.flatten(0, -2), weight)
        gathered = batch.unflattened(gathered, length) if gather_output else x1.new_empty(0)
        return batch.unflattened(biased(product, bias), length), gathered
    product, gathered = compiling.fused("all_gather_matmul", place, batch.rows(x1), weight)
    gathered = batch.restore(gathered, length) if gather_output else x1.new_empty(0)
    return biased(batch.restore(product, length), bias), gathered


def reduce_scatter(
    place: Place,
    x1: Tensor,
    x2: Tensor,
    *,
    bias: Tensor | None,
    trans_x2: bool,
    sequence_dim: int,
    whole_gradient: bool,
) -> Tensor:
    """The bias gets the gradient of this rank's rows, unless the rule has asked for the whole."""
    weight, batch = _weight(x1, x2, bias, trans_x2), Batch.of(x1, sequence_dim)
    place.check_divides(batch.length, "rows of x1")
    route, length = _batched_route(place, x1, batch), batch.length // place.size
    rows, shaped = (x1.flatten(0, -2), batch.unflattened) if route else (batch.rows(x1), batch.restore)
    if whole_gradient and bias is not None:
        return shaped(LinearReduceScatter.apply(route or place.route(x1), place.group, rows, weight, bias), length)
    if route:
        product = MatmulReduceScatter.apply(route, place.group, rows, weight, None)
    else:
        (product,) = compiling.fused("matmul_reduce_scatter", place, rows, weight)
    return biased(shaped(product, length), bias)


def _batched_route(place: Place, x1: Tensor, batch: Batch) -> Route | None:
    """Reordering the rows would copy the wide side of the product twice, where the collective copies the narrow one."""
    if torch.compiler.is_compiling() or (batches := prod(x1.shape[: batch.dim])) <= 1:
        return None
    route = place.route(x1)
    return replace(route, batches=batches) if route.backend == PORTABLE else None


def all_reduce(
    place: Place, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, whole_gradient: bool = False
) -> Tensor:
    """On a mesh, backward hands each rank a share of the gradient, unless the rule has asked for the whole."""
    weight, batch = _weight(x1, x2, bias, trans_x2), Batch.of(x1, 0)
    (product,) = compiling.fused("matmul_all_reduce", place, batch.rows(x1), weight)
    if place.on_mesh and not whole_gradient:
        product = SumOfGradients.apply(product, place.group)
    return biased(batch.restore(product, batch.length), bias)


def all_reduce_add_rms_norm(
    place: Place, x1: Tensor, x2: Tensor, residual: Tensor, gamma: Tensor, *, epsilon: float, **options: Any
) -> Pair:
    n = _weight(x1, x2, options["bias"], options["trans_x2"]).shape[1]
    check_norm((*x1.shape[:-1], n), residual.shape, gamma.shape)
    total = all_reduce(place, x1, x2, **options) + residual
    wide = total.to(torch.promote_types(total.dtype, torch.float32))
    return total, (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * gamma).to(total.dtype)


def all_to_all_first(
    place: Place, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, sequence_dim: int
) -> Pair:
    weight, batch = _weight(x1, x2, bias, trans_x2, place.size), Batch.of(x1, sequence_dim)
    place.check_divides(batch.length, "rows of x1")
    product, exchanged = compiling.fused("all_to_all_matmul", place, batch.rows(x1), weight)
    length = batch.length // place.size
    return biased(batch.restore(product, length), bias), batch.restore(exchanged, length)


def all_to_all_last(
    place: Place, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, sequence_dim: int
) -> Tensor:
    weight, batch = _weight(x1, x2, bias, trans_x2), Batch.of(x1, sequence_dim)
    place.check_divides(weight.shape[1], "columns of x2")
    (product,) = compiling.fused("matmul_all_to_all", place, batch.rows(x1), weight)
    return biased(batch.restore(product, batch.length * place.size), own_columns(bias, place))


def heads_to_tokens(place: Place, x: Tensor) -> Tensor:
    return _exchange(place, 0, x=x)[0]


def tokens_to_heads(place: Place, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return _exchange(place, 1, q=q, k=k, v=v)


def _exchange(place: Place, split_dim: int, **tensors: Tensor) -> tuple[Tensor, ...]:
    for name, tensor in tensors.items():
        place.check_divides(tensor.shape[split_dim], f"{('tokens', 'heads')[split_dim]} of {name}")
    return compiling.fused("all_to_all", place, *tensors.values(), split_dim=split_dim)

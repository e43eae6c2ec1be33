"""Matmul then all-reduce, with or without a residual and a norm. The arguments are as in ``gather_scatter``."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.autograd import Function

from hyper_parallel.core.shard.ops.fused_shapes import check_norm
from hyper_parallel.mc2.backends import Route
from hyper_parallel.mc2.calling import (
    CallContext,
    GroupArgument,
    Operator,
    autocast,
    check_optional_tensors,
    check_tensors,
    declare,
)
from hyper_parallel.mc2.compiling import DenseKernel, Shapes, fused, traceable
from hyper_parallel.mc2.gradients import Gradients, fresh, keep_factors, weight_gradient
from hyper_parallel.mc2.kernels import Group, Pair
from hyper_parallel.mc2.limits import ANY, Case, Form, Forms, powers
from hyper_parallel.mc2.linear import Batch, biased, checked_weight
from hyper_parallel.mc2.npu_backend import dense_call, packed
from hyper_parallel.mc2.steps import all_reduce, matmul, rms_norm

__all__ = ["matmul_all_reduce", "matmul_all_reduce_add_rms_norm"]

FORM = Form("npu_mm_all_reduce_base", powers(1, 8), dict.fromkeys("mkn", ANY), one_communicator=True)


class MatmulAllReduce(Function):
    """The result is one replicated tensor: its gradient counts once, and is each share's."""

    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Tensor:
        keep_factors(ctx, route, group, x1, x2)
        return fresh(route.run("matmul_all_reduce", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x1, x2 = ctx.saved_tensors
        return None, None, None if x2 is None else matmul(gradient, x2.t()), weight_gradient(ctx, x1, gradient)


class SumOfGradients(Function):
    """For a replicated tensor of whose gradient each rank is given only a share."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return all_reduce(gradient, ctx.group), None


class AllReduceKernel(DenseKernel):
    """(m, k) and (k, n) to the sum of the ranks' products."""

    name = "matmul_all_reduce"
    autograd = MatmulAllReduce
    forms: ClassVar[Forms] = {"A2": [FORM]}

    def portable(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        return all_reduce(matmul(x1, x2), group)

    def torch_npu(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        call = dense_call(self.name, x1, x2, group)
        return call(x1.contiguous(), packed(x2), call.address[0], reduce_op="sum")

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        m, n = tensors[0].shape[0], tensors[1].shape[1]
        return [(m, n)]

    def backward_cases(self, case: Case) -> list[Case]:
        return []


@declare(AllReduceKernel, "MatmulAllReduce")
@traceable
def matmul_all_reduce(
    x1: Tensor,
    x2: Tensor,
    group: GroupArgument = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    backend: str | None = None,
) -> Any:
    """Multiply and sum over the group, an axis that shards k. Every rank gets the same result.

    On plain tensors, as in a row-parallel layer, every rank gives backward the same gradient of it, which counts once.
    """
    check_optional_tensors(bias=bias)
    operator = Operator("MatmulAllReduce", _reduce, 2, backend)
    return operator.call(*autocast(x1, x2), group, bias=bias, trans_x2=trans_x2)


@declare(AllReduceKernel, "MatmulAllReduceAddRmsNorm")
@traceable
def matmul_all_reduce_add_rms_norm(
    x1: Tensor,
    x2: Tensor,
    residual: Tensor,
    gamma: Tensor,
    group: GroupArgument = None,
    *,
    bias: Tensor | None = None,
    epsilon: float = 1e-6,
    trans_x2: bool = False,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """``y = matmul_all_reduce(x1, x2) + bias + residual``. Returns y, and its RMS norm over n times ``gamma`` (n,)."""
    check_tensors(residual=residual, gamma=gamma)
    check_optional_tensors(bias=bias)
    operator = Operator("MatmulAllReduceAddRmsNorm", _reduce_add_norm, 4, backend)
    return operator.call(*autocast(x1, x2), residual, gamma, group, bias=bias, epsilon=epsilon, trans_x2=trans_x2)


def _reduce(
    context: CallContext, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, whole_gradient: bool = False
) -> Tensor:
    """On a mesh, backward hands each rank a share of the gradient, unless the rule has asked for the whole."""
    weight, batch = checked_weight(x1, x2, bias, trans_x2), Batch.of(x1, 0)
    (product,) = fused(AllReduceKernel.name, context, batch.rows(x1), weight)
    if context.on_mesh and not whole_gradient:
        product = SumOfGradients.apply(product, context.group)
    return biased(batch.restore(product, batch.length), bias)


def _reduce_add_norm(
    context: CallContext, x1: Tensor, x2: Tensor, residual: Tensor, gamma: Tensor, *, epsilon: float, **options: Any
) -> Pair:
    n = checked_weight(x1, x2, options["bias"], options["trans_x2"]).shape[1]
    check_norm((*x1.shape[:-1], n), residual.shape, gamma.shape)
    total = _reduce(context, x1, x2, **options) + residual
    return total, rms_norm(total, gamma, epsilon)

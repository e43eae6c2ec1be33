"""All-to-all before a matmul, after one, and alone between tokens and heads.

The matmuls' arguments are as in ``gather_scatter``.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function

from hyper_parallel.mc2.backends import Route
from hyper_parallel.mc2.calling import (
    CallContext,
    GroupArgument,
    Operator,
    autocast,
    check_alike,
    check_optional_tensors,
    declare,
)
from hyper_parallel.mc2.compiling import DenseKernel, Shapes, Tensors, fused, traceable
from hyper_parallel.mc2.gradients import Gradients, fresh, keep_factors, keep_moved, total_of, weight_gradient
from hyper_parallel.mc2.kernels import Group, Pair
from hyper_parallel.mc2.limits import JOINED_K, SHORT_K, TO_8, TO_16, Case, Form, Forms
from hyper_parallel.mc2.linear import Batch, biased, checked_weight, own_columns
from hyper_parallel.mc2.npu_backend import dense_call, for_exchange
from hyper_parallel.mc2.steps import exchange, matmul

__all__ = ["all_to_all_matmul", "matmul_all_to_all", "qkv_all_to_all", "reverse_all_to_all"]


class AllToAllMatmul(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Pair:
        return keep_moved(ctx, route, group, x2, *route.run("all_to_all_matmul", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_exchanged: Tensor | None) -> Gradients:
        exchanged, x2 = ctx.saved_tensors
        terms = []
        if x2 is not None and of_product is not None:
            terms.append(MatmulAllToAll.apply(*ctx.call, of_product, x2.t()))
        if x2 is not None and of_exchanged is not None:
            route, group = ctx.call
            terms.append(AllToAll.apply(route.portable(), group, 1, of_exchanged.unsqueeze(2))[0].squeeze(2))
        return None, None, total_of(terms), weight_gradient(ctx, exchanged, of_product)


class MatmulAllToAll(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Tensor:
        keep_factors(ctx, route, group, x1, x2)
        ctx.columns = x2.shape[1]
        return fresh(route.run("matmul_all_to_all", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x1, x2 = ctx.saved_tensors
        right = gradient.new_empty(ctx.columns, 0) if x2 is None else x2.t()
        of_x1, returned = AllToAllMatmul.apply(*ctx.call, gradient, right)
        return None, None, None if x2 is None else of_x1, weight_gradient(ctx, x1, returned)


class AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, split_dim: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = route.lenient(), group, 1 - split_dim
        outputs = tuple(map(fresh, route.run("all_to_all", tensors, group, split_dim)))
        ctx.mark_non_differentiable(*(each for each, needed in zip(outputs, ctx.needs_input_grad[3:]) if not needed))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return None, None, None, *AllToAll.apply(*ctx.call, *gradients)


def _forms(operator: str, sizes: Mapping[str, range], on_a2: Mapping[str, range] | None = None) -> Forms:
    newer = [Form(operator, TO_16, sizes)]
    return {"A2": [Form(operator, TO_8, {**sizes, **(on_a2 or {})}, comm_mode="aiv")], "A3": newer, "950": newer}


class ExchangeFirstKernel(DenseKernel):
    """(W*m, k) and (W*k, n) to the product (m, n) and the exchanged x1 (m, W*k)."""

    name = "all_to_all_matmul"
    autograd, returns_tuple = AllToAllMatmul, True
    divided = ("m",)
    forms = _forms("npu_all_to_all_matmul", JOINED_K, {"k on all ranks": range(2, 35001)})

    def portable(self, x1: Tensor, x2: Tensor, group: Group) -> Pair:
        exchanged = exchange(x1, group, split_dim=0)
        return matmul(exchanged, x2), exchanged

    def torch_npu(self, x1: Tensor, x2: Tensor, group: Group) -> Pair:
        call = dense_call(self.name, x1, x2, group)
        return call(x1.contiguous(), for_exchange(x2, call), *call.address, all2all_out_flag=True)

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        (m, k), n = tensors[0].shape, tensors[1].shape[1]
        return [(m // ranks, n), (m // ranks, k * ranks)]

    def backward_cases(self, case: Case) -> list[Case]:
        return [case._replace(kernel="matmul_all_to_all", m=case.m // case.ranks, k=case.n, n=case.k * case.ranks)]


class ExchangeLastKernel(DenseKernel):
    """(m, k) and (k, W*n) to (W*m, n)."""

    name = "matmul_all_to_all"
    autograd = MatmulAllToAll
    divided = ("n",)
    forms = _forms("npu_matmul_all_to_all", SHORT_K)

    def portable(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        return exchange(matmul(x1, x2), group, split_dim=1)

    def torch_npu(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        call = dense_call(self.name, x1, x2, group)
        return call(x1.contiguous(), for_exchange(x2, call), *call.address)

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        m, n = tensors[0].shape[0], tensors[1].shape[1]
        return [(m * ranks, n // ranks)]

    def backward_cases(self, case: Case) -> list[Case]:
        return [case._replace(kernel="all_to_all_matmul", m=case.m * case.ranks, k=case.n // case.ranks, n=case.k)]


class ExchangeKernel(DenseKernel):
    """Split 3-D tensors among the ranks along dimension 0 or 1, and join what arrives along the other."""

    name = "all_to_all"
    returns_tuple = True

    def portable(self, tensors: tuple[Tensor, ...], group: Group, split_dim: int) -> tuple[Tensor, ...]:
        return tuple(exchange(tensor, group, split_dim) for tensor in tensors)

    def output_shapes(self, tensors: Sequence[Tensor], ranks: int, split_dim: int) -> Shapes:
        shapes = (each.shape for each in tensors)
        return [(s * ranks, h // ranks, d) if split_dim else (s // ranks, h * ranks, d) for s, h, d in shapes]

    def differentiable(self, route: Route, group: Group, tensors: Sequence[Tensor], split_dim: int) -> Tensors:
        return AllToAll.apply(route, group, split_dim, *tensors)

    def to_node(self, *args: Any) -> Any:
        return args

    def from_node(self, tensors: Sequence[Tensor], group: Group, split_dim: int) -> tuple[Any, ...]:
        return tuple(tensors), group, split_dim


@declare(ExchangeFirstKernel, "AllToAllMatmul")
@traceable
def all_to_all_matmul(
    x1: Tensor,
    x2: Tensor,
    group: GroupArgument = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    sequence_dim: int = -2,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Move the group from x1's k to its rows, then multiply. Returns the product and the exchanged x1.

    On plain tensors: (W*m, k) and (W*k, n) give (m, n) and (m, W*k).
    """
    check_optional_tensors(bias=bias)
    operator = Operator("AllToAllMatmul", _exchange_first, 2, backend)
    return operator.call(*autocast(x1, x2), group, bias=bias, trans_x2=trans_x2, sequence_dim=sequence_dim)


@declare(ExchangeLastKernel, "MatmulAllToAll")
@traceable
def matmul_all_to_all(
    x1: Tensor,
    x2: Tensor,
    group: GroupArgument = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    sequence_dim: int = -2,
    backend: str | None = None,
) -> Any:
    """Multiply, then move the group from the product's rows to its n.

    On plain tensors: (m, k) and (k, W*n), with a bias of W*n, give (W*m, n).
    """
    check_optional_tensors(bias=bias)
    operator = Operator("MatmulAllToAll", _exchange_last, 2, backend)
    return operator.call(*autocast(x1, x2), group, bias=bias, trans_x2=trans_x2, sequence_dim=sequence_dim)


@declare(ExchangeKernel, "ReverseAllToAll")
@traceable
def reverse_all_to_all(x: Tensor, group: GroupArgument = None, *, backend: str | None = None) -> Any:
    """From all tokens of this rank's heads to all heads of this rank's tokens: (W*S, H, D) to (S, W*H, D).

    On rank r of W, ``out[s, p*H + h]`` is rank p's ``x[r*S + s, h]``.
    """
    _check_heads(x=x)
    return Operator("ReverseAllToAll", _heads_to_tokens, 1, backend).call(x, group)


@declare(ExchangeKernel, "QkvAllToAll")
@traceable
def qkv_all_to_all(
    q: Tensor, k: Tensor, v: Tensor, group: GroupArgument = None, *, backend: str | None = None
) -> tuple[Any, Any, Any]:
    """From all heads of this rank's tokens to all tokens of this rank's heads: each (S, W*H, D) to (W*S, H, D).

    On rank r of W, ``out[p*S + s, h]`` is rank p's ``q[s, r*H + h]``. The three may differ in S, H and D.
    """
    _check_heads(q=q, k=k, v=v)
    return Operator("QkvAllToAll", _tokens_to_heads, 3, backend).call(q, k, v, group)


def _check_heads(**tensors: Tensor) -> None:
    check_alike(**tensors)
    for name, tensor in tensors.items():
        if tensor.ndim != 3:
            raise ValueError(f"{name} must be 3-D (tokens, heads, head size), not {tuple(tensor.shape)}")


def _exchange_first(
    context: CallContext, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, sequence_dim: int
) -> Pair:
    weight, batch = checked_weight(x1, x2, bias, trans_x2, context.size), Batch.of(x1, sequence_dim)
    context.check_divides(batch.length, "rows of x1")
    product, exchanged = fused(ExchangeFirstKernel.name, context, batch.rows(x1), weight)
    length = batch.length // context.size
    return biased(batch.restore(product, length), bias), batch.restore(exchanged, length)


def _exchange_last(
    context: CallContext, x1: Tensor, x2: Tensor, *, bias: Tensor | None, trans_x2: bool, sequence_dim: int
) -> Tensor:
    weight, batch = checked_weight(x1, x2, bias, trans_x2), Batch.of(x1, sequence_dim)
    context.check_divides(weight.shape[1], "columns of x2")
    (product,) = fused(ExchangeLastKernel.name, context, batch.rows(x1), weight)
    return biased(batch.restore(product, batch.length * context.size), own_columns(bias, context))


def _heads_to_tokens(context: CallContext, x: Tensor) -> Tensor:
    return _exchange(context, 0, x=x)[0]


def _tokens_to_heads(context: CallContext, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return _exchange(context, 1, q=q, k=k, v=v)


def _exchange(context: CallContext, split_dim: int, **tensors: Tensor) -> tuple[Tensor, ...]:
    for name, tensor in tensors.items():
        context.check_divides(tensor.shape[split_dim], f"{('tokens', 'heads')[split_dim]} of {name}")
    return fused(ExchangeKernel.name, context, *tensors.values(), split_dim=split_dim)

"""Gradients for any back end. Each operator's backward is its dual, fused too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel.core.dtensor.gradients import GradientRefusal
from hyper_parallel.mc2.backends import Route
from hyper_parallel.mc2.kernels import Counts, Group, Pair
from hyper_parallel.mc2.portable.dense import all_reduce, matmul
from hyper_parallel.mc2.portable.experts import Journey, by_expert

Gradients = tuple[Tensor | None, ...]


class AllGatherMatmul(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Pair:
        return _keep_moved(ctx, route, group, x2, *route.run("all_gather_matmul", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_gathered: Tensor | None) -> Gradients:
        gathered, x2 = ctx.saved_tensors
        of_x1 = None
        if x2 is not None and of_product is not None:
            of_x1 = MatmulReduceScatter.apply(*ctx.call, of_product, x2.t(), of_gathered)
        elif x2 is not None and of_gathered is not None:
            of_x1 = MatmulReduceScatter.apply(*ctx.call, of_gathered[:, :0], x2.t()[:0], of_gathered)
        return None, None, of_x1, _of_weight(ctx, gathered, of_product)


class MatmulReduceScatter(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor, addend: Tensor | None) -> Tensor:
        _keep_factors(ctx, route, group, x1, x2)
        return _fresh(route.run("matmul_reduce_scatter", x1, x2, group, addend))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x1, x2 = ctx.saved_tensors
        right = gradient.new_empty(gradient.shape[1], 0) if x2 is None else x2.t()
        of_x1, whole = AllGatherMatmul.apply(*ctx.call, gradient, right)
        of_addend = whole if ctx.needs_input_grad[4] else None
        return None, None, None if x2 is None else of_x1, _of_weight(ctx, x1, whole), of_addend


class LinearReduceScatter(MatmulReduceScatter):
    """With a bias after the sum. Its gradient is over all ranks' rows, and so needs no all-reduce later."""

    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor, bias: Any) -> Tensor:
        ctx.bias_dtype = bias.dtype
        return (MatmulReduceScatter.forward(ctx, route, group, x1, x2, None) + bias).to(x1.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        *of_factors, whole = MatmulReduceScatter.backward(ctx, gradient)
        return *of_factors, None if whole is None else whole.sum(0, dtype=ctx.bias_dtype)


class MatmulAllReduce(Function):
    """The result is one replicated tensor: its gradient counts once, and is each share's."""

    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Tensor:
        _keep_factors(ctx, route, group, x1, x2)
        return _fresh(route.run("matmul_all_reduce", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x1, x2 = ctx.saved_tensors
        return None, None, None if x2 is None else matmul(gradient, x2.t()), _of_weight(ctx, x1, gradient)


class SumOfGradients(Function):
    """For a replicated tensor of whose gradient each rank is given only a share."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        return all_reduce(gradient, ctx.group), None


class AllToAllMatmul(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Pair:
        return _keep_moved(ctx, route, group, x2, *route.run("all_to_all_matmul", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_exchanged: Tensor | None) -> Gradients:
        exchanged, x2 = ctx.saved_tensors
        terms = []
        if x2 is not None and of_product is not None:
            terms.append(MatmulAllToAll.apply(*ctx.call, of_product, x2.t()))
        if x2 is not None and of_exchanged is not None:
            route, group = ctx.call
            terms.append(AllToAll.apply(route.portable(), group, 1, of_exchanged.unsqueeze(2))[0].squeeze(2))
        return None, None, _total(terms), _of_weight(ctx, exchanged, of_product)


class MatmulAllToAll(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> Tensor:
        _keep_factors(ctx, route, group, x1, x2)
        ctx.columns = x2.shape[1]
        return _fresh(route.run("matmul_all_to_all", x1, x2, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        x1, x2 = ctx.saved_tensors
        right = gradient.new_empty(ctx.columns, 0) if x2 is None else x2.t()
        of_x1, returned = AllToAllMatmul.apply(*ctx.call, gradient, right)
        return None, None, None if x2 is None else of_x1, _of_weight(ctx, x1, returned)


class AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, split_dim: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = route.lenient(), group, 1 - split_dim
        outputs = tuple(map(_fresh, route.run("all_to_all", tensors, group, split_dim)))
        ctx.mark_non_differentiable(*(each for each, needed in zip(outputs, ctx.needs_input_grad[3:]) if not needed))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        return None, None, None, *AllToAll.apply(*ctx.call, *gradients)


class AllToAllVGroupedMatmul(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x: Tensor, weight: Tensor, send: Counts, recv: Counts) -> Pair:
        ctx.counts, ctx.experts = (send, recv), len(weight)
        outputs = route.run("all_to_all_v_grouped_matmul", x, weight, send, recv, group)
        return _keep_moved(ctx, route, group, weight, *outputs)

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_arrived: Tensor | None) -> Gradients:
        (arrived, weight), (send, recv) = ctx.saved_tensors, ctx.counts
        terms = []
        if weight is not None and of_product is not None:
            terms.append(GroupedMatmulAllToAllV.apply(*ctx.call, of_product, weight.mT, recv, send))
        if weight is not None and of_arrived is not None:
            terms.append(Journey(send, recv, ctx.call[1]).back(of_arrived))
        return None, None, _total(terms), _of_experts(arrived, of_product, recv, ctx.experts), None, None


class GroupedMatmulAllToAllV(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x: Tensor, weight: Tensor, send: Counts, recv: Counts) -> Tensor:
        _keep_factors(ctx, route, group, x, weight)
        ctx.counts, ctx.experts = (send, recv), len(weight)
        return _fresh(route.run("grouped_matmul_all_to_all_v", x, weight, send, recv, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (x, weight), (send, recv) = ctx.saved_tensors, ctx.counts
        right = gradient.new_empty(ctx.experts, gradient.shape[1], 0) if weight is None else weight.mT
        of_x, returned = AllToAllVGroupedMatmul.apply(*ctx.call, gradient, right, recv, send)
        return None, None, None if weight is None else of_x, _of_experts(x, returned, send, ctx.experts), None, None


def inference_only(what: str, compute: Callable[[], Any], *inputs: Tensor | None) -> Any:
    """The results of ``compute``. A backward that comes through them raises, where leaving them out would mislead."""
    return _InferenceOnly.apply(what, compute, *inputs)


class _InferenceOnly(Function):
    @staticmethod
    def forward(ctx: Any, what: str, compute: Callable[[], Any], *inputs: Tensor | None) -> Any:
        ctx.what, result = what, compute()
        if isinstance(result, Tensor):
            return _fresh(result)
        return tuple(_fresh(each) if isinstance(each, Tensor) else each for each in result)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        raise GradientRefusal(f"{ctx.what} is for inference only, and has no gradient; detach its inputs or its result")


def _fresh(result: Tensor) -> Tensor:
    """A view that was made inside a Function could not be written to later."""
    return result.detach() if result._is_view() else result


def _keep_factors(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> None:
    """Each only if the other needs a gradient."""
    ctx.call, (needs_x1, needs_x2) = (route.lenient(), group), ctx.needs_input_grad[2:4]
    ctx.transposed = x2.stride(-1) != 1
    ctx.save_for_backward(x1 if needs_x2 else None, x2 if needs_x1 else None)


def _keep_moved(ctx: Any, route: Route, group: Group, x2: Tensor, product: Tensor, moved: Tensor) -> Pair:
    """For an operator that moves x1, multiplies it, and returns both."""
    product, moved = _fresh(product), _fresh(moved)
    _keep_factors(ctx, route, group, moved, x2)
    ctx.set_materialize_grads(False)
    if not ctx.needs_input_grad[2]:
        ctx.mark_non_differentiable(moved)
    return product, moved


def _of_weight(ctx: Any, rows: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """It lies in memory as the weight does, or the parameter would have to copy it."""
    if rows is None or gradient is None:
        return None
    return matmul(gradient.t(), rows).t() if ctx.transposed else matmul(rows.t(), gradient)


def _of_experts(rows: Tensor | None, gradient: Tensor | None, counts: Counts, experts: int) -> Tensor | None:
    if rows is None or gradient is None:
        return None
    pairs = zip(by_expert(rows, counts, experts), by_expert(gradient, counts, experts))
    return torch.stack([matmul(own.t(), of_own) for own, of_own in pairs])


def _total(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None

"""What the operators' autograd functions share. They serve any back end: each backward is a fused call too."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd import Function

from hyper_parallel.core.dtensor.gradients import GradientRefusal
from hyper_parallel.mc2.backends import Route
from hyper_parallel.mc2.kernels import Group, Pair
from hyper_parallel.mc2.steps import matmul

Gradients = tuple[Tensor | None, ...]


def inference_only(what: str, compute: Callable[[], Any], *inputs: Tensor | None) -> Any:
    """The results of ``compute``. A backward that comes through them raises, where leaving them out would mislead."""
    return _InferenceOnly.apply(what, compute, *inputs)


class _InferenceOnly(Function):
    @staticmethod
    def forward(ctx: Any, what: str, compute: Callable[[], Any], *inputs: Tensor | None) -> Any:
        ctx.what, result = what, compute()
        if isinstance(result, Tensor):
            return fresh(result)
        return tuple(fresh(each) if isinstance(each, Tensor) else each for each in result)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        raise GradientRefusal(f"{ctx.what} is for inference only, and has no gradient; detach its inputs or its result")


def fresh(result: Tensor) -> Tensor:
    """A view that was made inside a Function could not be written to later."""
    return result.detach() if result._is_view() else result


def keep_factors(ctx: Any, route: Route, group: Group, x1: Tensor, x2: Tensor) -> None:
    """Each only if the other needs a gradient."""
    ctx.call, (needs_x1, needs_x2) = (route.lenient(), group), ctx.needs_input_grad[2:4]
    ctx.transposed = x2.stride(-1) != 1
    ctx.save_for_backward(x1 if needs_x2 else None, x2 if needs_x1 else None)


def keep_moved(ctx: Any, route: Route, group: Group, x2: Tensor, product: Tensor, moved: Tensor) -> Pair:
    """For an operator that moves x1, multiplies it, and returns both."""
    product, moved = fresh(product), fresh(moved)
    keep_factors(ctx, route, group, moved, x2)
    ctx.set_materialize_grads(False)
    if not ctx.needs_input_grad[2]:
        ctx.mark_non_differentiable(moved)
    return product, moved


def weight_gradient(ctx: Any, rows: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """It lies in memory as the weight does, or the parameter would have to copy it."""
    if rows is None or gradient is None:
        return None
    return matmul(gradient.t(), rows).t() if ctx.transposed else matmul(rows.t(), gradient)


def total_of(terms: list[Tensor]) -> Tensor | None:
    return sum(terms[1:], terms[0]) if terms else None

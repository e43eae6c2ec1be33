"""Gradients for a back end that has forward kernels only. Each operator's backward is its dual, fused too."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor
from torch.autograd import Function
from torch.distributed import ProcessGroup

from hyper_parallel.mc2.portable import matmul

Group = ProcessGroup | None


class Kernels(Protocol):
    """As ``backends.Backend``, without gradients. Each result is a new tensor."""

    def all_gather_matmul(self, x1: Tensor, x2: Tensor, group: Group) -> tuple[Tensor, Tensor]: ...

    def matmul_reduce_scatter(self, x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
        """A rank's ``addend`` joins its product before the sum. Some ranks may have one and others none."""

    def matmul_all_reduce(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor: ...

    def all_to_all(self, tensors: tuple[Tensor, ...], group: Group, split_dim: int) -> tuple[Tensor, ...]: ...


@dataclass(frozen=True)
class WithGradients:
    kernels: Kernels

    def all_gather_matmul(self, x1: Tensor, x2: Tensor, group: Group) -> tuple[Tensor, Tensor]:
        return _AllGatherMatmul.apply(self.kernels, group, x1, x2)

    def matmul_reduce_scatter(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        return _MatmulReduceScatter.apply(self.kernels, group, x1, x2, None)

    def matmul_all_reduce(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        return _MatmulAllReduce.apply(self.kernels, group, x1, x2)

    def all_to_all(self, tensors: tuple[Tensor, ...], group: Group, split_dim: int) -> tuple[Tensor, ...]:
        return _AllToAll.apply(self.kernels, group, split_dim, *tensors)


class _AllGatherMatmul(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, group: Group, x1: Tensor, x2: Tensor) -> tuple[Tensor, Tensor]:
        product, gathered = kernels.all_gather_matmul(x1, x2, group)
        ctx.call, (*_, needs_x1, needs_x2) = (kernels, group), ctx.needs_input_grad
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(gathered if needs_x2 else None, x2 if needs_x1 else None)
        if not needs_x1:
            ctx.mark_non_differentiable(gathered)
        return product, gathered

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_gathered: Tensor | None) -> tuple[Tensor | None, ...]:
        gathered, x2 = ctx.saved_tensors
        of_x1 = of_x2 = None
        if x2 is not None and of_product is not None:
            of_x1 = _MatmulReduceScatter.apply(*ctx.call, of_product, x2.t(), of_gathered)
        elif x2 is not None and of_gathered is not None:
            of_x1 = _MatmulReduceScatter.apply(*ctx.call, of_gathered[:, :0], x2.t()[:0], of_gathered)
        if gathered is not None and of_product is not None:
            of_x2 = matmul(gathered.t(), of_product)
        return None, None, of_x1, of_x2


class _MatmulReduceScatter(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, group: Group, x1: Tensor, x2: Tensor, addend: Tensor | None) -> Tensor:
        ctx.call = kernels, group
        _save_factors(ctx, x1, x2)
        return kernels.matmul_reduce_scatter(x1, x2, group, addend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2 = ctx.saved_tensors
        right = gradient.new_empty(gradient.shape[1], 0) if x2 is None else x2.t()
        of_x1, whole = _AllGatherMatmul.apply(*ctx.call, gradient, right)
        of_x2 = None if x1 is None else matmul(x1.t(), whole)
        return None, None, None if x2 is None else of_x1, of_x2, whole if ctx.needs_input_grad[4] else None


class _MatmulAllReduce(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, group: Group, x1: Tensor, x2: Tensor) -> Tensor:
        _save_factors(ctx, x1, x2)
        return kernels.matmul_all_reduce(x1, x2, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x1, x2 = ctx.saved_tensors
        of_x1 = None if x2 is None else matmul(gradient, x2.t())
        return None, None, of_x1, None if x1 is None else matmul(x1.t(), gradient)


class _AllToAll(Function):
    @staticmethod
    def forward(ctx: Any, kernels: Kernels, group: Group, split_dim: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call = kernels, group, 1 - split_dim
        outputs = kernels.all_to_all(tensors, group, split_dim)
        ctx.mark_non_differentiable(*(each for each, needed in zip(outputs, ctx.needs_input_grad[3:]) if not needed))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *_AllToAll.apply(*ctx.call, *gradients)


def _save_factors(ctx: Any, x1: Tensor, x2: Tensor) -> None:
    """Each only if the other needs a gradient."""
    needs_x1, needs_x2 = ctx.needs_input_grad[2:4]
    ctx.save_for_backward(x1 if needs_x2 else None, x2 if needs_x1 else None)

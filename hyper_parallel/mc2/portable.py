"""The portable kernels: a collective and a matmul, one after the other, on any device. All are differentiable."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel import collectives

BACKEND = "portable"


def all_gather_matmul(x1: Tensor, x2: Tensor, group: ProcessGroup | None) -> tuple[Tensor, Tensor]:
    """``group`` is None for a mesh axis of one rank, which needs no process group."""
    gathered = x1.clone() if group is None else collectives.all_gather(x1, group)
    return matmul(gathered, x2), gathered


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, group: ProcessGroup | None) -> Tensor:
    product = matmul(x1, x2)
    return product if group is None else collectives.reduce_scatter(product, group)


def matmul_all_reduce(x1: Tensor, x2: Tensor, group: ProcessGroup) -> Tensor:
    return _SumOfShares.apply(matmul(x1, x2), group)


def all_to_all(tensors: tuple[Tensor, ...], group: ProcessGroup, split_dim: int) -> tuple[Tensor, ...]:
    return tuple(collectives.all_to_all(tensor, group, split_dim, 1 - split_dim) for tensor in tensors)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    if x1.is_cpu and x1.dtype in (torch.float16, torch.bfloat16):
        # The same fp32 accumulation as torch's half-precision CPU matmul, up to a hundred times sooner.
        return (x1.float() @ x2.float()).to(x1.dtype)
    return x1 @ x2


class _SumOfShares(torch.autograd.Function):
    """An all-reduce whose result is one replicated tensor: its gradient counts once, and is each share's."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, group: ProcessGroup) -> Tensor:
        return collectives.all_reduce(share, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None

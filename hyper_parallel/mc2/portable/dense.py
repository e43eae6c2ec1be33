"""The fused matmuls, and the steps that they are made of."""

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.mc2.kernels import Group, Pair

_HALVES = (torch.float16, torch.bfloat16)


def all_gather_matmul(x1: Tensor, x2: Tensor, group: Group) -> Pair:
    gathered = gather(x1, group)
    return matmul(gathered, x2), gathered


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
    product = matmul(x1, x2)
    return reduce_scatter(product if addend is None else product.add_(addend), group)


def matmul_all_reduce(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    return all_reduce(matmul(x1, x2), group)


def all_to_all_matmul(x1: Tensor, x2: Tensor, group: Group) -> Pair:
    exchanged = exchange(x1, group, split_dim=0)
    return matmul(exchanged, x2), exchanged


def matmul_all_to_all(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    return exchange(matmul(x1, x2), group, split_dim=1)


def all_to_all(tensors: tuple[Tensor, ...], group: Group, split_dim: int) -> tuple[Tensor, ...]:
    return tuple(exchange(tensor, group, split_dim) for tensor in tensors)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    """In the operands' dtype. Autocast has had its say before any kernel runs."""
    device = x1.device.type
    if is_autocasting(device):
        with torch.autocast(device, enabled=False):
            return matmul(x1, x2)
    return (for_matmul(x1) @ for_matmul(x2)).to(x1.dtype)


def is_autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def for_matmul(factor: Tensor) -> Tensor:
    """On a CPU, fp32 gives the same accumulation as torch's half-precision matmul, up to a hundred times sooner."""
    return factor.float() if factor.is_cpu and factor.dtype in _HALVES else factor


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def gather(piece: Tensor, group: Group) -> Tensor:
    return piece.clone() if group is None else collectives.all_gather(piece, group)


def reduce_scatter(whole: Tensor, group: Group) -> Tensor:
    return whole if group is None else collectives.reduce_scatter(whole, group)


def all_reduce(share: Tensor, group: Group) -> Tensor:
    return share if group is None else collectives.all_reduce(share, group)


def exchange(tensor: Tensor, group: Group, split_dim: int) -> Tensor:
    return tensor.clone() if group is None else collectives.all_to_all(tensor, group, split_dim, 1 - split_dim)

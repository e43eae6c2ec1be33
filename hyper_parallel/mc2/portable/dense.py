"""The fused matmuls, and the steps that they are made of."""

from collections.abc import Callable

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.mc2.kernels import Group, Pair

_HALVES = (torch.float16, torch.bfloat16)
_TILE, _DEPTH = 256, 128


def all_gather_matmul(x1: Tensor, x2: Tensor, group: Group, batches: int = 1) -> Pair:
    """Here and below, the rows are those of ``batches`` sequences, one after the other, and each is moved by itself."""
    gathered = _in_batches(gather, x1, group, batches)
    return matmul(gathered, x2), gathered


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None, batches: int = 1) -> Tensor:
    product = matmul(x1, x2)
    return _in_batches(reduce_scatter, product if addend is None else product.add_(addend), group, batches)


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
    # A second derivative records this product, and torch.compile traces it: both want it in one piece.
    whole = type(x1) is not Tensor or (torch.is_grad_enabled() and (x1.requires_grad or x2.requires_grad))
    if x1.is_cpu and x1.dtype in _HALVES and not whole:
        return _by_tiles(x1, x2)
    return (for_matmul(x1) @ for_matmul(x2)).to(x1.dtype)


def _by_tiles(x1: Tensor, x2: Tensor) -> Tensor:
    """Whole fp32 copies of the factors and the product would take twice the memory of the three."""
    product = x1.new_empty(len(x1), x2.shape[1])
    columns = [each.split(_DEPTH) for each in x2.split(_TILE, 1)]
    for rows, results in zip(x1.split(_TILE), product.split(_TILE)):
        lefts = rows.split(_DEPTH, 1)
        for rights, result in zip(columns, results.split(_TILE, 1)):
            total = lefts[0].float() @ rights[0].float()
            for left, right in zip(lefts[1:], rights[1:]):
                total.addmm_(left.float(), right.float())
            result.copy_(total)
            del total
    return product


def is_autocasting(device_type: str) -> bool:
    return device_type != "meta" and torch.is_autocast_enabled(device_type)


def for_matmul(factor: Tensor) -> Tensor:
    """On a CPU, fp32 gives the same accumulation as torch's half-precision matmul, up to a hundred times sooner."""
    return factor.float() if factor.is_cpu and factor.dtype in _HALVES else factor


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def _in_batches(collective: Callable[..., Tensor], rows: Tensor, group: Group, batches: int) -> Tensor:
    if batches == 1:
        return collective(rows, group)
    return collective(rows.unflatten(0, (batches, len(rows) // batches)), group, 1).flatten(0, 1)


def gather(piece: Tensor, group: Group, dim: int = 0) -> Tensor:
    return piece.clone() if group is None else collectives.all_gather(piece, group, dim)


def reduce_scatter(whole: Tensor, group: Group, dim: int = 0) -> Tensor:
    return whole if group is None else collectives.reduce_scatter(whole, group, dim)


def all_reduce(share: Tensor, group: Group) -> Tensor:
    return share if group is None else collectives.all_reduce(share, group)


def exchange(tensor: Tensor, group: Group, split_dim: int) -> Tensor:
    return tensor.clone() if group is None else collectives.all_to_all(tensor, group, split_dim, 1 - split_dim)

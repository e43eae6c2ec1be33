"""The collectives and computations that the portable kernels are made of."""

import torch
from torch import Tensor

from hyper_parallel import collectives, torch_versions
from hyper_parallel.mc2.kernels import Group, Pair, Quantised

_HALVES = (torch.float16, torch.bfloat16)
_CPU_MULTIPLIES = torch_versions.halves_that_the_cpu_multiplies()
_TILE, _DEPTH = 256, 128
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def matmul(x1: Tensor, x2: Tensor) -> Tensor:
    """In the operands' dtype. Autocast has been applied before any kernel runs."""
    device = x1.device.type
    if is_autocasting(device):
        with torch.autocast(device, enabled=False):
            return matmul(x1, x2)
    # A second derivative records this product, and torch.compile traces it: both want it in one piece.
    whole = type(x1) is not Tensor or (torch.is_grad_enabled() and (x1.requires_grad or x2.requires_grad))
    if _is_widened(x1) and not whole:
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
    return factor.float() if _is_widened(factor) else factor


def _is_widened(factor: Tensor) -> bool:
    """Where a CPU lacks the instructions, fp32 accumulates as torch's half-precision matmul does, and is up to a
    hundred times faster."""
    return factor.is_cpu and factor.dtype in _HALVES and factor.dtype not in _CPU_MULTIPLIES


def size_of(group: Group) -> int:
    return 1 if group is None else group.size()


def gather(piece: Tensor, group: Group, dim: int = 0) -> Tensor:
    return piece.clone() if group is None else collectives.all_gather(piece, group, dim)


def reduce_scatter(whole: Tensor, group: Group, dim: int = 0) -> Tensor:
    return whole if group is None else collectives.reduce_scatter(whole, group, dim)


def all_reduce(share: Tensor, group: Group) -> Tensor:
    return share if group is None else collectives.all_reduce(share, group)


def exchange(tensor: Tensor, group: Group, split_dim: int) -> Tensor:
    return tensor.clone() if group is None else collectives.all_to_all(tensor, group, split_dim, 1 - split_dim)


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    """Over the last dimension, in at least fp32, and rounded once."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon) * gamma).to(x.dtype)


def as_bytes(values: Tensor) -> Tensor:
    """torch copies, joins and indexes few of the one-byte floats."""
    return values.view(torch.uint8) if values.itemsize == 1 else values


def spread(scale: Tensor, dim: int, length: int, block_size: int | None) -> Tensor:
    """One entry for each element along ``dim``."""
    if scale.shape[dim] in (1, length):
        return scale.expand(*[length if each == dim else -1 for each in range(scale.ndim)])
    assert block_size is not None
    return scale.index_select(dim, torch.arange(length, device=scale.device) // block_size)


def values_and_scales(x: Quantised) -> Pair:
    """A scale for each row, since the ranks' per-tensor scales may differ."""
    scale = torch.ones(1, 1, device=x.values.device) if x.scale is None else x.scale
    return as_bytes(x.values), scale.to(_wide(scale.dtype)).expand(len(x.values), -1)


def wide_product(x1: Quantised, x2: Quantised, dtype: torch.dtype) -> Tensor:
    return matmul(dequantised(x1, -1, dtype), dequantised(x2, -2, dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def dequantised(operand: Quantised, k_dim: int, output_dtype: torch.dtype) -> Tensor:
    values, wide = operand.values, _wide(output_dtype)
    if values.dtype == torch_versions.FP4:
        table = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=values.device)
        codes = as_bytes(values).long()
        values = table[torch.stack([codes & 15, codes >> 4], k_dim).flatten(k_dim - 1, k_dim)]
    if operand.scale is None:
        return values.to(wide)
    scale = operand.scale.to(wide)
    for dim, length in enumerate(values.shape):
        scale = spread(scale, dim, length, operand.block_size)
    return values.to(wide) * scale

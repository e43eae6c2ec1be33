"""The quantised forms. Values travel as they are, beside their scales; the arithmetic is fp32, rounded once."""

import torch
from torch import Tensor

from hyper_parallel.mc2.kernels import Counts, Group, Pair, Quantised
from hyper_parallel.mc2.portable.dense import all_reduce, exchange, gather, matmul, reduce_scatter, size_of
from hyper_parallel.mc2.portable.experts import Journey, grouped_matmul

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def all_gather_quant_matmul(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
    values, scale = (gather(each, group) for each in _travellers(x1))
    gathered = Quantised(values.view(x1.values.dtype), scale, x1.block_size)
    return _product(gathered, x2, dtype).to(dtype), gathered.values


def quant_matmul_reduce_scatter(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
    return reduce_scatter(_product(x1, x2, dtype), group).to(dtype)


def quant_matmul_all_reduce(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
    return all_reduce(_product(x1, x2, dtype), group).to(dtype)


def all_to_all_quant_matmul(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
    values, scale = (exchange(each, group, split_dim=0) for each in _travellers(x1))
    values, size = values.view(x1.values.dtype), size_of(group)
    # Each source's columns have that source's scales.
    sources = zip(values.tensor_split(size, 1), scale.tensor_split(size, 1))
    left = torch.cat([_real(Quantised(*each, x1.block_size), -1, dtype) for each in sources], 1)
    return matmul(left, _real(x2, -2, dtype)).to(dtype), values


def quant_matmul_all_to_all(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
    return exchange(_product(x1, x2, dtype).to(dtype), group, split_dim=1)


def all_to_all_v_quant_grouped_matmul(
    x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
) -> Pair:
    values, scale = map(Journey(send, recv, group).there, _travellers(x))
    arrived = Quantised(values.view(x.values.dtype), scale, x.block_size)
    return grouped_matmul(_real(arrived, -1, dtype), _real(weight, -2, dtype), recv).to(dtype), arrived.values


def quant_grouped_matmul_all_to_all_v(
    x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
) -> Tensor:
    product = grouped_matmul(_real(x, -1, dtype), _real(weight, -2, dtype), send)
    return Journey(recv, send, group).back(product.to(dtype))


def as_bytes(values: Tensor) -> Tensor:
    """torch copies, joins and indexes few of the one-byte floats."""
    return values.view(torch.uint8) if values.itemsize == 1 else values


def spread(scale: Tensor, dim: int, length: int, block_size: int | None) -> Tensor:
    """One entry for each element along ``dim``."""
    if scale.shape[dim] in (1, length):
        return scale.expand(*[length if each == dim else -1 for each in range(scale.ndim)])
    assert block_size is not None
    return scale.index_select(dim, torch.arange(length, device=scale.device) // block_size)


def _travellers(x: Quantised) -> Pair:
    """A scale for each row, since the ranks' per-tensor scales may differ."""
    scale = torch.ones(1, 1, device=x.values.device) if x.scale is None else x.scale
    return as_bytes(x.values), scale.to(_wide(scale.dtype)).expand(len(x.values), -1)


def _product(x1: Quantised, x2: Quantised, dtype: torch.dtype) -> Tensor:
    return matmul(_real(x1, -1, dtype), _real(x2, -2, dtype))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def _real(operand: Quantised, k_dim: int, output_dtype: torch.dtype) -> Tensor:
    values, wide = operand.values, _wide(output_dtype)
    if values.dtype == torch.float4_e2m1fn_x2:
        table = torch.tensor([*_E2M1, *(-each for each in _E2M1)], device=values.device)
        codes = as_bytes(values).long()
        values = table[torch.stack([codes & 15, codes >> 4], k_dim).flatten(k_dim - 1, k_dim)]
    if operand.scale is None:
        return values.to(wide)
    scale = operand.scale.to(wide)
    for dim, length in enumerate(values.shape):
        scale = spread(scale, dim, length, operand.block_size)
    return values.to(wide) * scale

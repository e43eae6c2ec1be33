"""Quantised operands as users give them, checked and brought to the form that kernels take."""

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.sharding import Shape
from hyper_parallel.core.shard.ops.fused_shapes import scale_units
from hyper_parallel.mc2.calling import check_optional_tensors, check_tensors
from hyper_parallel.mc2.kernels import Quantised, unpacked_shape
from hyper_parallel.mc2.linear import Batch
from hyper_parallel.mc2.steps import as_bytes, spread


def checked_dtype(
    operands: dict[str, Tensor], scales: dict[str, Tensor | None], block_size: int | None, dtype: torch.dtype | None
) -> torch.dtype:
    """The output's: by default the first operand's if that is not quantised, and otherwise bfloat16."""
    check_tensors(**operands)
    check_optional_tensors(**scales)
    for name, scale in scales.items():
        if scale is not None and not scale.dtype.is_floating_point:
            raise ValueError(f"{name} must be floating point, not {scale.dtype}; view exponents as float8_e8m0fnu")
    for name, operand in operands.items():
        if operand.dtype == torch.uint8:
            raise ValueError(f"{name} is uint8, which names no format; view packed FP4 as float4_e2m1fn_x2")
    if block_size is not None and (type(block_size) is not int or block_size < 1):
        raise ValueError(f"block_size must be a positive integer, not {block_size!r}")
    first = next(iter(operands.values())).dtype
    if dtype is not None and not _is_wide(dtype):
        raise ValueError(f"output_dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")
    return dtype or (first if _is_wide(first) else torch.bfloat16)


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def rows_of(name: str, x: Tensor, scale: Tensor | None, block_size: int | None, batch: Batch) -> Quantised:
    shape = unpacked_shape(x, -1)
    scale = _checked_scale(name, shape, scale, block_size)
    if scale is not None:
        bits = as_bytes(scale)
        if any(length != 1 for length in scale.shape[:-1]):
            for dim, length in enumerate(shape[:-1]):
                bits = spread(bits, dim, length, block_size)
        scale = batch.rows(bits).view(scale.dtype)
    return Quantised(batch.rows(as_bytes(x)).view(x.dtype), scale, block_size)


def weight_of(name: str, weight: Tensor, scale: Tensor | None, block_size: int | None, transposed: bool) -> Quantised:
    scale = _checked_scale(name, unpacked_shape(weight, -1 if transposed else -2), scale, block_size)
    if transposed:
        return Quantised(weight.mT, None if scale is None else scale.mT, block_size)
    return Quantised(weight, scale, block_size)


def _checked_scale(name: str, shape: Shape, scale: Tensor | None, block_size: int | None) -> Tensor | None:
    if scale is None:
        return None
    scale_units(name, shape, scale.shape, block_size)
    return scale if scale.ndim == len(shape) else scale.reshape([1] * len(shape))

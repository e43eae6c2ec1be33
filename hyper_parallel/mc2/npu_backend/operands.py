"""Quantised operands and their scales, in the shapes and formats that torch_npu takes."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel.mc2.kernels import Group, Quantised, unpacked_shape
from hyper_parallel.mc2.npu_backend.admission import name_of, ranks_of
from hyper_parallel.mc2.npu_backend.limits import Case
from hyper_parallel.platform.npu import DTYPE_CODES

#: torch_npu's numbers for the kinds of scale.
PER_CHANNEL, PER_TOKEN, MX = 2, 3, 6
_MX_BLOCK = 32


def case_of(kernel: str, x: Quantised, weight: Quantised, group: Group, dtype: torch.dtype) -> Case:
    (m, k), n = unpacked_shape(x.values, -1), weight.values.shape[-1]
    dtypes = name_of(x.values.dtype), name_of(weight.values.dtype)
    return Case(kernel, ranks_of(group), dtypes, name_of(dtype), m, k, n, _kind(x, weight))


def _kind(x: Quantised, weight: Quantised) -> str:
    if _is_mx(x, -1) and _is_mx(weight, -2):
        return "mx"
    if any(each.scale is not None and each.scale.shape[dim] > 1 for each, dim in ((x, -1), (weight, -2))):
        return "block"
    return "tensor" if all(each.scale is None or each.scale.numel() == 1 for each in (x, weight)) else "token"


def _is_mx(operand: Quantised, k_dim: int) -> bool:
    shape = list(unpacked_shape(operand.values, k_dim))
    shape[k_dim] = -(-shape[k_dim] // _MX_BLOCK)
    scale = operand.scale
    is_e8m0 = scale is not None and scale.dtype == torch.float8_e8m0fnu and list(scale.shape) == shape
    return is_e8m0 and operand.block_size == _MX_BLOCK


def scales_along(operand: Quantised, length: int) -> Tensor:
    """One fp32 scale for each of ``length`` tokens or channels."""
    if operand.scale is None:
        return torch.ones(length, dtype=torch.float32, device=operand.values.device)
    return operand.scale.float().reshape(-1).expand(length).contiguous()


def mx_operands(x: Quantised, weight: Quantised, names: tuple[str, str]) -> tuple[list[Tensor], dict[str, Any]]:
    """The two operands and then their scales; and the arguments that say which formats their bytes hold.

    Scales are paired along k. The weight and its scale must be transposed views of tensors whose k is innermost.
    """
    assert x.scale is not None and weight.scale is not None
    x_scale = _contiguous(x.scale).unflatten(-1, (-1, 2))
    weight_scale = _contiguous(weight.scale.mT).unflatten(-1, (-1, 2)).transpose(-2, -3)
    values = [_contiguous(x.values), _contiguous(weight.values.mT).mT]
    formats = {f"{name}_scale_dtype": DTYPE_CODES[torch.float8_e8m0fnu] for name in names}
    if x.values.dtype == torch.float4_e2m1fn_x2:
        formats |= {f"{name}_dtype": DTYPE_CODES[torch.float4_e2m1fn_x2] for name in names}
    else:
        values = [values[0].view(x.values.dtype), values[1].view(weight.values.dtype)]
    return [*values, x_scale, weight_scale], formats


def _contiguous(one_byte: Tensor) -> Tensor:
    return one_byte.view(torch.uint8).contiguous()

"""What quantised operands stand for. It shares nothing with the layer's own way back to real numbers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_versions

#: In a golden's arguments: the first operand as it is stored, which is what an operator that moves it returns.
STORED = "stored"


def decoded(stored: Tensor, k_dim: int = -1, dtype: torch.dtype = torch.float64) -> Tensor:
    """An operand's or a scale's values. FP4 is packed in pairs along k, low half first."""
    if stored.dtype != torch_versions.FP4:
        return stored.to(dtype)
    codes = stored.view(torch.uint8).long()
    codes = torch.stack([codes % 16, codes // 16], k_dim).flatten(k_dim - 1, k_dim)
    exponent, fraction = codes // 2 % 4, codes.to(dtype) % 2 / 2
    return (1 - 2 * (codes // 8)) * torch.where(exponent > 0, (1 + fraction) * 2.0 ** (exponent - 1), fraction)


def stretched(scale: Tensor, shape: Sequence[int], block_size: int | None) -> Tensor:
    """A scale with an entry for each element, or else one, along each dimension."""
    for dim, entries in enumerate(scale.shape):
        if entries not in (1, shape[dim]):
            scale = scale.repeat_interleave(block_size or shape[dim] // entries, dim).narrow(dim, 0, shape[dim])
    return scale


def dequantised(own: dict[str, Any], factors: Sequence[str], dtype: torch.dtype = torch.float64) -> dict[str, Any]:
    """One rank's arguments, with the two factors of its matmul times their scales."""
    if STORED in own:
        return own
    own, transposed = {**own, STORED: own[factors[0]]}, own.get("trans_x2") or own.get("trans_weight")
    for name, k_dim in zip(factors, (-1, -1 if transposed else -2)):
        own[name] = decoded(own[name], k_dim, dtype)
        if (scale := own.pop(f"{name}_scale", None)) is not None:
            own[name] = own[name] * stretched(decoded(scale, -1, dtype), own[name].shape, own.get("block_size"))
    return own

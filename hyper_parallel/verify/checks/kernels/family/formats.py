"""The verifier's own quantiser. It shares nothing with the layer's way back to real numbers."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from ....standards.limits import SNR_FLOOR_DB


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    #: Against the product of the operands before they were quantised.
    floor_db: float


FORMATS = {
    "int8": Format(torch.int8, 127, SNR_FLOOR_DB["float8_e4m3fn"]),  # none is published, so it has E4M3's
    "e4m3": Format(torch.float8_e4m3fn, 448, SNR_FLOOR_DB["float8_e4m3fn"]),
    "e5m2": Format(torch.float8_e5m2, 57344, SNR_FLOOR_DB["float8_e5m2"]),
    "fp4": Format(torch.float4_e2m1fn_x2, 6, SNR_FLOOR_DB["float4_e2m1fn"]),
}
SCALES = ("per-token", "per-tensor", "blocks", "weight-only")


class Scheme(NamedTuple):
    """Beside per-token scales, the weight has per-channel ones."""

    format: str
    scales: str

    @property
    def name(self) -> str:
        return f"{self.format}-{self.scales}"

    @property
    def block_size(self) -> int | None:
        return None if self.scales != "blocks" else 32 if self.format == "fp4" else 128

    def tile(self, shape: torch.Size, k_dim: int) -> list[int]:
        """The lengths of what shares a scale. FP8 weights have square blocks."""
        tile = [max(length, 1) if self.scales == "per-tensor" else 1 for length in shape]
        tile[k_dim] = self.block_size or shape[k_dim]
        if self.block_size == 128 and k_dim == -2:
            tile[-1] = 128
        return tile


def stretched(scale: Tensor, tile: list[int], shape: torch.Size) -> Tensor:
    for dim, (each, length) in enumerate(zip(tile, shape)):
        scale = scale.repeat_interleave(each, dim).narrow(dim, 0, length)
    return scale


def fitting_scale(real: Tensor, tile: list[int], scheme: Scheme) -> Tensor:
    largest = real.abs()
    for dim, each in enumerate(tile):
        if each > 1 and real.shape[dim]:
            largest = torch.stack([part.amax(dim) for part in largest.split(each, dim)], dim)
    scale = (largest / FORMATS[scheme.format].largest).clamp_min(2.0**-20)
    return scale.log2().ceil().exp2() if scheme.format == "fp4" else scale.float().double()


def stored_scale(scale: Tensor, scheme: Scheme) -> Tensor:
    if scheme.format == "fp4":
        return (scale.log2().round() + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return scale.float()


def encoded(values: Tensor, scheme: Scheme, k_dim: int) -> tuple[Tensor, Tensor]:
    """The nearest values that the format has: as they are stored, and in fp64."""
    dtype, largest, _ = FORMATS[scheme.format]
    values = values.clamp(-largest, largest)
    if scheme.format != "fp4":
        stored = (values.round() if dtype == torch.int8 else values).to(dtype)
        return stored, stored.double()
    nibbles = values.float().numpy().astype(ml_dtypes.float4_e2m1fn)
    codes = torch.from_numpy(nibbles.view(np.uint8).copy()).movedim(k_dim, 0)
    packed = (codes[0::2] + 16 * codes[1::2]).movedim(0, k_dim).contiguous()
    return packed.view(dtype), torch.from_numpy(nibbles.astype(np.float64))

"""The verifier's own quantiser."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from .... import torch_versions
from ...standards.limits import SNR_FLOOR_DB


class Format(NamedTuple):
    dtype: torch.dtype
    largest: float
    #: Against the product of the operands before they were quantised.
    floor_db: float
    #: The scales that it is tried with, unless the file names its own.
    usual_scales: tuple[str, ...]


_E4M3_DB = SNR_FLOOR_DB["float8_e4m3fn"]  # none is published for int8, so it has this too
FORMATS = {
    "int8": Format(torch.int8, 127, _E4M3_DB, ("per-token", "per-tensor", "weight-only")),
    "e4m3": Format(torch.float8_e4m3fn, 448, _E4M3_DB, ("per-token", "blocks")),
    "e5m2": Format(torch.float8_e5m2, 57344, SNR_FLOOR_DB["float8_e5m2"], ("per-tensor",)),
    "fp4": Format(torch_versions.FP4, 6, SNR_FLOOR_DB["float4_e2m1fn"], ("blocks",)),
}
#: Those of which this torch has the dtype.
AVAILABLE = tuple(name for name, each in FORMATS.items() if each.dtype is not None)
SCALES = ("per-token", "per-tensor", "blocks", "weight-only")


class Scheme(NamedTuple):
    """Beside per-token scales, the weight has per-channel ones. ``k_dim`` is -1 for x1, and -2 for the weight."""

    format: str
    scales: str

    @property
    def name(self) -> str:
        return f"{self.format}-{self.scales}"

    @property
    def block_size(self) -> int | None:
        return None if self.scales != "blocks" else 32 if self.format == "fp4" else 128

    def k_dims(self, factors: list[str]) -> dict[str, int]:
        """Of each factor that is quantised."""
        return dict(list(zip(factors, (-1, -2)))[self.scales == "weight-only" :])

    def fitting_scale(self, real: Tensor, k_dim: int) -> Tensor:
        tile = [max(length, 1) if self.scales == "per-tensor" else 1 for length in real.shape]
        tile[k_dim] = self.block_size or real.shape[k_dim]
        if self.block_size == 128 and k_dim == -2:  # FP8 weights have square blocks
            tile[-1] = 128
        largest = real.new_ones([1] * real.ndim) if self.scales == "per-tensor" and not real.numel() else real.abs()
        for dim, each in enumerate(tile):
            if each > 1:
                largest = torch.stack([part.amax(dim) for part in largest.split(each, dim)], dim)
        scale = (largest / FORMATS[self.format].largest).clamp_min(2.0**-20)
        return scale.log2().ceil().exp2() if self.format == "fp4" else scale.float().double()

    def rounded(self, values: Tensor) -> Tensor:
        """The nearest values that the format has."""
        dtype, largest, *_ = FORMATS[self.format]
        values = values.clamp(-largest, largest)
        if self.format == "fp4":
            return torch.from_numpy(_nibbles(values).astype(np.float64))
        return values.round() if dtype == torch.int8 else values.to(dtype).double()

    def stored(self, values: Tensor, k_dim: int) -> Tensor:
        if self.format != "fp4":
            return values.to(FORMATS[self.format].dtype)
        codes = torch.from_numpy(_nibbles(values).view(np.uint8)).movedim(k_dim, 0)
        return (codes[0::2] + 16 * codes[1::2]).movedim(0, k_dim).contiguous().view(torch_versions.FP4)

    def stored_scale(self, scale: Tensor) -> Tensor:
        if self.format == "fp4":
            return (scale.log2().round() + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
        return scale.float()


def _nibbles(values: Tensor) -> np.ndarray:
    return values.float().numpy().astype(ml_dtypes.float4_e2m1fn)

"""What an output may be off by when the user sets no tolerance: a few roundings of its dtype, at its values' size."""

from math import sqrt
from typing import NamedTuple

import torch
from torch import Tensor

from .messages import FIXED_TOLERANCE

#: Long sums in these round thousands of times.
_OF_WIDE_TYPES = {torch.float32: 2e-5, torch.float64: 1e-10}
#: Fewer elements than this say little of a row's size, and of a tensor's mean error.
_ROW, _MANY = 16, 256


class DefaultTolerance(NamedTuple):
    ranks: int = 1
    #: The bytes of the narrowest floating input.
    narrowest: int = 8
    least_unit: float = 0

    def unit(self, dtype: torch.dtype) -> float:
        """One rounding. A result that is wider than its inputs may have been computed in their type."""
        if dtype in _OF_WIDE_TYPES:
            own = FIXED_TOLERANCE / 2 if self.narrowest < dtype.itemsize else _OF_WIDE_TYPES[dtype]
        else:
            own = torch.finfo(dtype).eps
        return max(own, self.least_unit)

    def excess(self, actual: Tensor, golden: Tensor, noise: float = 0) -> Tensor:
        """Marks the elements that are too far off, if the golden itself may be off by ``noise``.

        A signed sum is off by a share of its terms, and not of itself. They are as large as its row's other elements.
        """
        unit, wide = self.unit(golden.dtype), torch.promote_types(golden.dtype, torch.float32)
        floor = noise + unit * torch.finfo(golden.dtype).smallest_normal
        finite = golden.isfinite()
        golden, error = golden.to(wide).where(finite, 0), (actual.to(wide) - golden.to(wide)).where(finite, 0).abs()
        size = _rms(golden, -1 if golden.ndim and golden.shape[-1] >= _ROW else None)
        wrong = ~(error <= 2 * unit * (golden.abs() + sqrt(self.ranks) * size) + floor)
        # Roundings average out, and a wrong factor does not.
        mean = unit * sqrt(self.ranks + 1) / 2
        if not wrong.any() and golden.numel() >= _MANY and _rms(error) > mean * _rms(golden) + floor:
            return error > mean * golden.abs()
        return wrong


def _rms(tensor: Tensor, dim: int | None = None) -> Tensor:
    count = tensor.numel() if dim is None else tensor.shape[dim]
    wide = torch.float64 if tensor.is_cpu else None  # an NPU has none
    return torch.linalg.vector_norm(tensor, dim=dim, keepdim=dim is not None, dtype=wide) / sqrt(count)

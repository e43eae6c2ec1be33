"""In a rank: from a tensor of any kind to its sketch."""

from typing import Any

import torch
from torch import Tensor

from .sketch import ROWS, Sketch

#: So many elements at a time stay in the cache.
_CHUNK = 1 << 16
#: A larger value is a mask.
_LARGEST = 1e30


def local_part(tensor: Any) -> Tensor:
    """Of a DTensor, torch's or ours, and of a collective's result that is still on its way."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def sketch_of(tensor: Tensor) -> Sketch:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    values = torch.atleast_1d(torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
    shape = tuple(values.shape) if tensor.ndim or tensor.is_complex() else ()
    sums = [torch.zeros(ROWS, length, dtype=torch.float64) for length in values.shape]
    _add(values if values.is_cpu else values.cpu(), sums, 0)
    return Sketch(shape, tuple(each.numpy() for each in sums))


def _add(values: Tensor, sums: list[Tensor], dim: int) -> None:
    """The dimensions before ``dim`` have a length of one."""
    if values.numel() > _CHUNK:
        length = max(_CHUNK * values.shape[dim] // values.numel(), 1)
        for part, own in zip(values.split(length, dim), sums[dim].split(length, 1)):
            _add(part, [*sums[:dim], own, *sums[dim + 1 :]], dim + 1)
    elif values.numel():
        rows = torch.empty(ROWS, *values.shape, dtype=torch.float64)
        rows[0] = values
        torch.mul(rows[0], rows[0], out=rows[1])
        if not rows[1].max() < _LARGEST**2:
            rows[:2].masked_fill_(rows[0].abs() >= _LARGEST, 0)
        torch.copysign(rows[1], rows[0], out=rows[2])
        for own in reversed(sums):
            own += rows.reshape(ROWS, -1, own.shape[1]).sum(1)
            rows = rows.sum(-1)

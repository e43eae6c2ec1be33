"""A kernel's input as it lies in a rank's memory, and whether the kernel left it alone."""

import torch
from torch import Tensor

_PADDING = 3
#: As a byte, it is NaN in FP8.
_WHOLE_GAP = 127


class Operand:
    """The gaps of a strided layout hold NaN, so that a kernel which reads them cannot be right by luck."""

    def __init__(self, values: Tensor, layout: str) -> None:
        *leading, last = values.shape
        gap = torch.nan if values.dtype.is_floating_point else _WHOLE_GAP
        if not leading and layout in ("transposed", "padded"):
            layout = "contiguous"
        if layout == "transposed":
            self._memory = values.transpose(-1, -2).clone(memory_format=torch.contiguous_format)
            view = self._memory.transpose(-1, -2)
        elif layout == "padded":  # some rows and columns of a larger tensor
            self._memory = values.new_full((leading[0] + 2, *leading[1:], last + 2 * _PADDING), gap)
            view = self._memory[1:-1, ..., _PADDING:-_PADDING].copy_(values)
        elif layout == "spaced":
            self._memory = values.new_full((*leading, 2 * last), gap)
            view = self._memory[..., ::2].copy_(values)
        elif layout == "offset":  # contiguous, as one layer's weight among all
            self._memory = values.new_full((2, *values.shape), gap)
            view = self._memory[1].copy_(values)
        else:
            self._memory = view = values
        self.tensor = view.detach()
        self._remember()

    def updated(self, values: Tensor) -> "Operand":
        """Values that are the same are not written, so the tensor's version says truly whether it changed."""
        if not same_bits(self.tensor, values):
            self.tensor.copy_(values)
        self._remember()
        return self

    def changed(self) -> bool:
        return self._geometry() != self._was or not same_bits(self._memory, self._before)

    def holds(self, other: Tensor) -> bool:
        return other.untyped_storage().data_ptr() == self._memory.untyped_storage().data_ptr()

    def _remember(self) -> None:
        self._before, self._was = self._memory.clone(), self._geometry()

    def _geometry(self) -> tuple[object, ...]:
        return self.tensor.shape, self.tensor.stride(), self.tensor.dtype, self.tensor.data_ptr()


def same_bits(one: Tensor, other: Tensor) -> bool:
    """But any NaN equals any other: which one a step gives depends on the processor, and on the element's place."""
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    flat = [each.detach().reshape(-1).clone(memory_format=torch.contiguous_format) for each in (one, other)]
    as_bytes = [each.view(torch.uint8) for each in flat]
    if torch.equal(*as_bytes):
        return True
    if not one.is_floating_point() or one.itemsize == 1:
        return False
    both_nan = flat[0].isnan() & flat[1].isnan()
    return torch.equal(*(each.masked_fill(both_nan, 0).view(torch.uint8) for each in flat))

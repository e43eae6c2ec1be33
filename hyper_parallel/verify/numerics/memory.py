"""How an input lies in memory, and the values that show a read of memory that holds none."""

import torch
from torch import Tensor

from .comparison import same_bits

#: ``padded`` is some rows and columns of a larger tensor. ``offset`` is contiguous, as one layer's weight among all.
MEMORY_LAYOUTS = ("contiguous", "transposed", "padded", "spaced", "offset")
#: Autograd also gives ``expanded`` ones, whose rows are all the same memory, as after a sum over the rows.
GRADIENT_LAYOUTS = (*MEMORY_LAYOUTS, "expanded")

_PADDING = 3
#: As a byte, it is NaN in FP8.
_INTEGER_GAP = 127


class InputBuffer:
    """``tensor`` holds the values in one of ``MEMORY_LAYOUTS``. The gaps hold NaN, so no reader is right by luck."""

    def __init__(self, values: Tensor, layout: str = "contiguous") -> None:
        gap = torch.nan if values.dtype.is_floating_point else _INTEGER_GAP
        *leading, last = values.shape or (1,)
        if layout == "transposed" and leading:
            self._memory = values.mT.clone(memory_format=torch.contiguous_format)
            view = self._memory.mT
        elif layout == "padded" and leading:
            self._memory = values.new_full((leading[0] + 2, *leading[1:], last + 2 * _PADDING), gap)
            view = self._memory[1:-1, ..., _PADDING:-_PADDING].copy_(values)
        elif layout == "spaced" and values.ndim:
            self._memory = values.new_full((*leading, 2 * last), gap)
            view = self._memory[..., ::2].copy_(values)
        elif layout == "expanded" and leading and values.numel():
            self._memory = values.flatten(0, -2)[0].clone()
            view = self._memory.expand(values.shape)
        elif layout == "offset":
            self._memory = values.new_full((2, *values.shape), gap)
            view = self._memory[1].copy_(values)
        else:
            self._memory = view = values
        self.tensor = view.detach()
        self._remember()

    def updated(self, values: Tensor) -> "InputBuffer":
        """Values that are the same are not written, so the tensor's version says truly whether it changed."""
        if not same_bits(self.tensor, values):
            with torch.no_grad():
                self.tensor.copy_(values)
        self._remember()
        return self

    def changed(self) -> bool:
        """Whether anything has written to it or to its gaps, or changed its shape or strides."""
        return self._geometry() != self._geometry_before or not same_bits(self._memory, self._memory_before)

    def holds(self, other: Tensor) -> bool:
        return other.untyped_storage().data_ptr() == self._memory.untyped_storage().data_ptr()

    def _remember(self) -> None:
        self._memory_before, self._geometry_before = self._memory.clone(), self._geometry()

    def _geometry(self) -> tuple[object, ...]:
        return self.tensor.shape, self.tensor.stride(), self.tensor.dtype, self.tensor.data_ptr()

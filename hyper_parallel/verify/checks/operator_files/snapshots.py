"""Tensors as they were once, so that each checked launch starts from the same state, with nothing of an earlier one."""

import torch
from torch import Tensor

from .resources import holds_poison, poison


class Snapshot:
    """``unwritten`` says whether the elements that hold the first poison are to get a launch's own.

    With ``only_unwritten`` the others are left as they are: a workspace may keep flags or counts from launch to launch.
    """

    def __init__(self, tensor: Tensor, unwritten: bool = False, only_unwritten: bool = False) -> None:
        self._tensor, self._whole = tensor, tensor.detach()
        # An expanded dimension has one element in memory, and torch refuses to write it through more.
        self._memory = self._whole[tuple(slice(None if stride else 1) for stride in tensor.stride())]
        self._values = None if only_unwritten else self._memory.clone()
        self._marks = holds_poison(self._memory, 0) if unwritten else None

    def restore(self, launch: int = 0) -> None:
        if (self._tensor.shape, self._tensor.stride()) != (self._whole.shape, self._whole.stride()):
            self._tensor.data = self._whole  # after t_() and its like
        with torch.inference_mode():  # which may write any tensor
            values = self._memory if self._values is None else self._values
            if self._marks is not None:
                values = torch.where(self._marks, poison(values.dtype, launch).to(values.device), values)
            if not torch.equal(self._memory, values):
                self._memory.copy_(values)

    def nudge(self, generator: torch.Generator) -> None:
        """Move each float by up to one rounding."""
        if self._memory.is_floating_point():
            shares = torch.rand(self._memory.shape, generator=generator, dtype=torch.float64) * 2 - 1
            with torch.inference_mode():
                self._memory.copy_(self._memory.cpu().double() * (1 + shares * torch.finfo(self._memory.dtype).eps))

    def spoil(self, launch: int) -> None:
        with torch.inference_mode():
            self._memory.copy_(poison(self._memory.dtype, launch))


def can_be_saved(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.numel() > 0

"""What travels between a check and its ranks."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...ranks.collective_log import Entry
from ...sanitizer.watch import Hazard


class Packed(NamedTuple):
    """A tensor between processes. torch's own pickling is slow, and knows few of the quantised types."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    content: bytearray

    @staticmethod
    def of(tensor: Tensor) -> "Packed":
        flat = copyable(tensor.detach()).cpu().flatten().clone(memory_format=torch.contiguous_format)
        return Packed(tensor.dtype, tuple(tensor.shape), bytearray(flat.view(torch.uint8).numpy() if len(flat) else 0))

    def tensor(self, device: str = "cpu") -> Tensor:
        """It allocates nothing else, so it may come to lie where a tensor that was just freed did."""
        if not self.content:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        stored = torch.frombuffer(self.content, dtype=torch.uint8).view(self.dtype).view(self.shape)
        return copyable(stored).to(device, copy=True).view(self.dtype)


#: A tensor; or, for anything else, words that say what it is.
Value = Packed | str


@dataclass
class Returned:
    """One call on one rank."""

    outputs: list[Value]
    #: The operands that the kernel changed.
    modified: list[str] = field(default_factory=list)
    #: Whether a later call changed what this one returned.
    overwritten: bool = False
    #: The unfused operator's outputs, if they were asked for.
    baseline: list[Value] = field(default_factory=list)
    #: By operand. None if no backward ran.
    gradients: dict[str, Value] | None = None


@dataclass
class Outcome:
    """One trial on one rank."""

    returned: list[Returned]
    hazards: list[Hazard]
    collectives: list[Entry]
    launches: int
    advice: list[str]


def value_of(result: Any) -> Value:
    return Packed.of(result) if isinstance(result, Tensor) else type(result).__name__


def as_tensor(value: Value) -> Tensor:
    assert isinstance(value, Packed)
    return value.tensor()


def numbers_of(tensor: Tensor) -> Tensor:
    """In fp64. Quantised values that only travel are compared as the bytes that they are."""
    return (copyable(tensor) if tensor.dtype.is_floating_point else tensor).double()


def copyable(tensor: Tensor) -> Tensor:
    """torch has few kernels for the one-byte floating types."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor

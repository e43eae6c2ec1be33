"""One view of torch, numpy and MindSpore tensors, read a block at a time so that none is copied whole."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from ..results.errors import UsageError
from .formats import numpy_dtype

#: Indices of the leading axes, then a range of the next one. The remaining axes are taken whole.
Block = tuple[Any, ...]

_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def blocks(shape: tuple[int, ...], limit: int) -> Iterator[tuple[int, Block]]:
    """Cover ``shape`` in row-major order with blocks of at most ``limit`` elements. Yields each one's offset too."""
    axis, inner = len(shape) - 1, 1
    while axis > 0 and inner * shape[axis] <= limit:
        inner *= shape[axis]
        axis -= 1
    step = limit // inner
    for row, leading in enumerate(np.ndindex(*shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (row * shape[axis] + start) * inner, (*leading, slice(start, min(start + step, shape[axis])))


class Operand:
    """A numpy array. A complex number counts as its two parts, along a last axis of its own."""

    on_card = False

    def __init__(self, data: Any, dtype: str) -> None:
        self.data, self.dtype = data, dtype
        self.shape: tuple[int, ...] = tuple(data.shape)
        #: The type of one element of a block.
        self.element = _COMPLEX_PARTS.get(dtype, dtype)
        if dtype in _COMPLEX_PARTS:
            self.data = self._parts()
        elif not self.shape:
            self.data = data[None]
        #: The shape that blocks index.
        self.extent: tuple[int, ...] = tuple(self.data.shape)

    @property
    def size(self) -> int:
        return math.prod(self.extent)

    def _parts(self) -> Any:
        return self.data[..., None].view(self.data.real.dtype)

    def stored(self, block: Block) -> np.ndarray:
        """The block in its own dtype, in this machine's byte order."""
        piece = self.data[block]
        return piece if piece.dtype.isnative else piece.astype(piece.dtype.newbyteorder("="))

    def item(self, position: int) -> Any:
        *leading, last = (int(index) for index in np.unravel_index(position, self.extent))
        return self.stored((*leading, slice(last, last + 1))).item()


class CardOperand(Operand):
    """A torch tensor that numpy cannot view as it is: each block is fetched when it is read."""

    on_card = True

    def _parts(self) -> Any:
        return sys.modules["torch"].view_as_real(self.data.resolve_conj())

    def stored(self, block: Block) -> np.ndarray:
        return _numpy_view(self.data[block].cpu().resolve_neg(), self.element)


class PackedFloat4(Operand):
    """Two values a byte along the last axis, the first in the low half."""

    def __init__(self, pairs: Operand) -> None:
        self.pairs, self.on_card = pairs, pairs.on_card
        self.dtype = self.element = "float4_e2m1fn"
        self.shape = self.extent = (*pairs.extent[:-1], 2 * pairs.extent[-1])

    def stored(self, block: Block) -> np.ndarray:
        wanted = slice(None)
        if len(block) == len(self.extent):
            start, stop = block[-1].start, block[-1].stop
            block = (*block[:-1], slice(start // 2, (stop + 1) // 2))
            wanted = slice(start % 2, start % 2 + stop - start)
        return unpack_float4(self.pairs.stored(block))[..., wanted]


def unpack_float4(pairs: np.ndarray) -> np.ndarray:
    codes = np.stack([pairs & 0xF, pairs >> 4], axis=-1)
    return codes.reshape(*pairs.shape[:-1], 2 * pairs.shape[-1]).view(ml_dtypes.float4_e2m1fn)


def operand(value: Any, role: str) -> Operand:
    if isinstance(value, Operand):
        return value
    if hasattr(value, "to_local"):
        raise UsageError(f"{role} is a distributed tensor; pass its full_tensor() or to_local()")
    torch = sys.modules.get("torch")  # whoever holds a tensor has imported its framework
    if torch is not None and isinstance(value, torch.Tensor):
        return _from_torch(torch, value.detach(), role)
    try:
        array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise UsageError(f"{role} cannot be read as one tensor: {error}") from error
    name = array.dtype.type.__name__ if array.dtype.kind == "V" else array.dtype.name
    if hasattr(ml_dtypes, name):  # MindSpore registers a bfloat16 of its own
        return Operand(array.view(numpy_dtype(name)), name)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        what = f"an array of {array.dtype}" if isinstance(value, np.ndarray) else f"of type {type(value).__name__}"
        raise UsageError(f"{role} is {what}, not a tensor of integers or of floats up to 64 bits")
    return Operand(array, name)


def _from_torch(torch: Any, tensor: Any, role: str) -> Operand:
    if tensor.is_meta or tensor.is_nested:
        raise UsageError(f"{role} is a {'meta' if tensor.is_meta else 'nested'} tensor, which cannot be compared")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    name = str(tensor.dtype).removeprefix("torch.")
    if name == "float4_e2m1fn_x2":
        return PackedFloat4(_from_torch(torch, tensor.view(torch.uint8), role))
    if not (name in _COMPLEX_PARTS or name in np.sctypeDict or hasattr(ml_dtypes, name)):
        raise UsageError(f"{role} has dtype {name}, which cannot be compared")
    if tensor.is_cpu and not tensor.is_complex() and not tensor.is_neg():
        return Operand(_numpy_view(tensor, name), name)
    return CardOperand(tensor, name)


def _numpy_view(tensor: Any, dtype: str) -> np.ndarray:
    if not hasattr(ml_dtypes, dtype):
        return tensor.numpy()
    torch = sys.modules["torch"]
    return tensor.view(torch.int16 if tensor.itemsize == 2 else torch.uint8).numpy().view(numpy_dtype(dtype))

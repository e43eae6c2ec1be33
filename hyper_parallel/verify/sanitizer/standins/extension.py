"""``triton.language.extra.cann.extension``: the vector lanes of an AI core, slices of blocks, and hints."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import triton.language as tl

from ..interpreter import shortcuts
from ..interpreter.helpers import counted
from ..interpreter.shortcuts import scalar
from ..scheduler import running
from .operands import number

__all__ = [
    "compile_hint", "extract_slice", "get_element", "insert_slice", "multibuffer", "parallel", "sub_vec_id",
    "sub_vec_num",
]  # fmt: skip


def extract_slice(ful: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    return _part(ful, _slices(ful, offsets, sizes, strides), block=True)


def get_element(src: Any, indice: Sequence[Any]) -> Any:
    ones = [1] * len(indice)
    return _part(src, _slices(src, indice, ones, ones), block=False)


def insert_slice(ful: Any, sub: Any, offsets: Sequence[Any], sizes: Sequence[Any], strides: Sequence[Any]) -> Any:
    place, data, marks = _slices(ful, offsets, sizes, strides), ful.handle.data.copy(), None
    if sub.dtype != ful.dtype or sub.handle.data.shape != data[place].shape:
        raise TypeError(f"insert_slice is given a {sub.type}, for a {list(data[place].shape)} of {ful.dtype}")
    data[place] = sub.handle.data
    if ful.handle.undefined is not None or sub.handle.undefined is not None:
        marks = np.zeros(data.shape, np.int32) + (0 if ful.handle.undefined is None else ful.handle.undefined)
        marks[place] = 0 if sub.handle.undefined is None else sub.handle.undefined
    return shortcuts.tensor(data, ful.dtype, True, ful.handle.origin, marks)


def parallel(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """A card shares the turns among its lanes. Here each lane takes them all."""
    return counted(*bounds, **hints)


def compile_hint(ptr: Any, hint_name: Any, hint_val: Any = None) -> None:
    """It changes no value."""


def multibuffer(src: Any, size: Any) -> None:
    if number(size) != 2:
        raise ValueError(f"multibuffer takes a size of 2 only, not {number(size)}")


def _slices(block: Any, *given: Sequence[Any]) -> tuple[slice, ...]:
    """Outside the block, a card reads or writes whatever lies beside it."""
    shape, (offsets, sizes, strides) = block.handle.data.shape, ([number(each) for each in own] for own in given)
    if not len(shape) == len(offsets) == len(sizes) == len(strides) or min(*sizes, *strides) < 1:
        raise ValueError(f"a block of shape {list(shape)} needs an offset, a positive size and a stride for each axis")
    place = tuple(slice(at, at + (size - 1) * step + 1, step) for at, size, step in zip(offsets, sizes, strides))
    if any(each.start < 0 or each.stop > length for each, length in zip(place, shape)):
        raise IndexError(f"a slice of {sizes} at {offsets} lies outside its block of {list(shape)}")
    return place


def _part(whole: Any, place: tuple[slice, ...], block: bool) -> Any:
    def taken(array: np.ndarray) -> np.ndarray:
        return array[place].copy() if block else array[place].flatten()

    handle = whole.handle
    marks = None if handle.undefined is None else taken(np.broadcast_to(handle.undefined, handle.data.shape))
    return shortcuts.tensor(taken(handle.data), whole.dtype, block, handle.origin, marks)


def sub_vec_id() -> Any:
    return scalar(running().lane, tl.int64)


def sub_vec_num() -> int:
    return 2 if running().launch.mixed else 1


vars(sub_vec_id)["tells_lanes_apart"] = True

"""``tl.make_block_ptr``, ``tl.advance`` and ``care_padding``, which Ascend's Triton has and the interpreter lacks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import nan
from typing import Any

import triton.language as tl

from ..scheduler import running
from .helpers import assigned

_PADDING = {"": None, "zero": 0, "nan": nan}


@dataclass(frozen=True)
class BlockPointer:
    base: Any
    shape: Sequence[Any]
    strides: Sequence[Any]
    offsets: Sequence[Any]
    block_shape: Sequence[Any]

    @property
    def dtype(self) -> Any:
        return self.base.dtype

    type = dtype

    def advance(self, offsets: Any) -> "BlockPointer":
        return replace(self, offsets=[old + step for old, step in zip(self.offsets, _listed(offsets), strict=True)])

    def store(self, value: Any, **options: Any) -> None:
        tl.store(self, value, **options)

    def expanded(self, boundary_check: Any, mask: Any) -> tuple[Any, Any]:
        """The block's pointers and its mask. A dimension that is not checked may run outside."""
        if mask is not None:
            raise ValueError("a block pointer takes boundary_check, and no mask")
        pointers, checked, dims = self.base, _listed(boundary_check), range(len(self.shape))
        if not all(dim in dims for dim in checked):
            raise ValueError(f"boundary_check is {checked}, but the block has {len(dims)} dimensions")
        for dim in dims:
            places = self.offsets[dim] + tl.arange(0, self.block_shape[dim]).to(tl.int64)
            places = places[tuple(slice(None) if each == dim else None for each in dims)]
            pointers = pointers + places * self.strides[dim]
            if dim in checked:
                inside = (places >= 0) & (places < self.shape[dim])
                mask = inside if mask is None else mask & inside
        return pointers, mask


def make_block_ptr(base: Any, shape: Any, strides: Any, offsets: Any, block_shape: Any, order: Any) -> BlockPointer:
    parts = [_listed(each) for each in (shape, strides, offsets, block_shape)]
    if any(sorted(_listed(order)) != list(range(len(each))) for each in parts):
        raise ValueError("shape, strides, offsets and block_shape need one length, and order must permute it")
    return BlockPointer(base, parts[0], parts[1], [assigned(each) for each in parts[2]], parts[3])


def install() -> None:
    usual_load, usual_store = tl.load, tl.store

    def load(
        pointer: Any, mask: Any = None, other: Any = None, boundary_check: Any = (), padding_option: Any = "",
        care_padding: Any = True, **options: Any,
    ) -> Any:  # fmt: skip
        if type(pointer) is BlockPointer:
            pointer, mask = pointer.expanded(boundary_check, mask)
            other = None if mask is None else _PADDING[getattr(padding_option, "value", padding_option)]
        elif boundary_check or padding_option:
            raise ValueError("boundary_check and padding_option are for block pointers; use a mask")
        running().cares_for_padding = bool(care_padding)
        return usual_load(pointer, mask, other, **options)

    def store(pointer: Any, value: Any, mask: Any = None, boundary_check: Any = (), **options: Any) -> Any:
        if type(pointer) is BlockPointer:
            pointer, mask = pointer.expanded(boundary_check, mask)
        elif boundary_check:
            raise ValueError("boundary_check is for block pointers; use a mask")
        return usual_store(pointer, value, mask, **options)

    tl.load, tl.store, tl.make_block_ptr = load, store, make_block_ptr
    tl.advance = lambda base, offsets: base.advance(offsets)


def _listed(values: Any) -> list[Any]:
    values = values.value if isinstance(values, tl.constexpr) else values
    listed = values if isinstance(values, list | tuple | tl.tuple) else [values]
    return [each.value if isinstance(each, tl.constexpr) else each for each in listed]

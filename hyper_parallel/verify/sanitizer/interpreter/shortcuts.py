"""Index arithmetic, and plain loads and stores, straight in numpy.

Most of a kernel's operations are on int32 or int64 indices, masks and pointers, and the interpreter spends ten times
longer on checking their types than on computing. Whatever is not plainly one of these cases goes the usual way.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import TensorHandle, _get_np_dtype, interpreter_builder

from .hooks import ZEROS

_TENSOR = tl.tensor
_INDICES = {np.dtype(np.int32): tl.int32, np.dtype(np.int64): tl.int64}
_INDEX_NAMES = ("int32", "int64")
_ALL = slice(None)
_kinds: dict[str, Any] = {}


def install() -> None:
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "mod": np.fmod, "floordiv": _divide}
    for name, compute in arithmetic.items():
        _replace(f"__{name}__", _on_indices(compute, keeps_origin=name in ("add", "sub")))
        _replace(f"__r{name}__", _on_indices(compute, keeps_origin=name == "add", swapped=True))
    comparisons = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
    for name, compute in (comparisons | {"eq": np.equal, "ne": np.not_equal}).items():
        _replace(f"__{name}__", _on_indices(compute))
    _replace("__add__", _move_pointer)
    _replace("__and__", _on_masks(np.logical_and))
    _replace("__or__", _on_masks(np.logical_or))
    _replace("__getitem__", _add_axes)
    TritonSemantic.broadcast_impl_value = _broadcast(TritonSemantic.broadcast_impl_value)
    tl.load, tl.store, tl.arange = _load(tl.load), _store(tl.store), _arange(tl.arange)
    _TENSOR.to = _to(_TENSOR.to)


def tensor(data: np.ndarray, kind: Any, block: bool, origin: Any = None, undefined: Any = None) -> Any:
    handle = TensorHandle.__new__(TensorHandle)
    handle.__dict__ = {"data": data, "dtype": kind, "attr": {}, "origin": origin, "undefined": undefined}
    _kinds.setdefault(kind.name, kind)
    result = _TENSOR.__new__(_TENSOR)
    result.__dict__ = {"handle": handle, **_attributes(kind.name, data.shape if block else ())}
    return result


def scalar(value: int, kind: Any) -> Any:
    return tensor(np.array([value], np.int32 if kind is tl.int32 else _get_np_dtype(kind)), kind, False)


@lru_cache(maxsize=4096)
def _attributes(name: str, shape: tuple[int, ...]) -> dict[str, Any]:
    made = vars(_TENSOR(None, tl.block_type(_kinds[name], list(shape)) if shape else _kinds[name]))
    return {key: value for key, value in made.items() if key != "handle"}


def _replace(name: str, shortcut: Callable[[Any, Any], Any]) -> None:
    usual = getattr(_TENSOR, name)

    def method(self: Any, other: Any, _semantic: Any = None) -> Any:
        result = shortcut(self, other)
        return usual(self, other) if result is None else result

    setattr(_TENSOR, name, method)


def _index(value: Any) -> Any:
    """An index's array or number, or None for anything else."""
    kind = type(value)
    if kind is _TENSOR:
        data = value.handle.data
        is_plain = value.dtype.name in _INDEX_NAMES and data.ndim and data.dtype in _INDICES
        return data if is_plain and value.handle.undefined is None else None
    if kind is tl.constexpr:
        return _index(value.value) if type(value.value) is int else None
    return value if kind is int and -(2**31) <= value < 2**31 else None


def _on_indices(compute: Any, keeps_origin: bool = False, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def shortcut(left: Any, right: Any) -> Any:
        ours = _index(left)
        theirs = None if ours is None else _index(right)
        if theirs is None:
            return None
        data = compute(theirs, ours) if swapped else compute(ours, theirs)
        block, origin = bool(left.shape), left.handle.origin
        if type(right) is _TENSOR:
            block = block or bool(right.shape)
            if right.handle.origin is not None:
                origin = right.handle.origin if origin is None and compute is np.add else None
        return tensor(data, _INDICES.get(data.dtype, tl.int1), block, origin if keeps_origin else None)

    return shortcut


def _divide(left: Any, right: Any) -> np.ndarray:
    """Towards zero."""
    return (left - np.fmod(left, right)) // right


def _move_pointer(pointer: Any, offset: Any) -> Any:
    kind = pointer.dtype
    steps = _index(offset) if type(kind) is tl.pointer_type else None
    if steps is None or kind.element_ty.is_ptr() or pointer.handle.undefined is not None:
        return None
    distance = np.multiply(steps, max(kind.element_ty.primitive_bitwidth // 8, 1), dtype=np.int64)
    data = (pointer.handle.data.view(np.int64) + distance).view(np.uint64)
    return tensor(data, kind, bool(pointer.shape or getattr(offset, "shape", ())), pointer.handle.origin)


def _on_masks(compute: Any) -> Callable[[Any, Any], Any]:
    def shortcut(left: Any, right: Any) -> Any:
        if type(right) is not _TENSOR or not left.dtype.name == right.dtype.name == "int1":
            return None
        if left.handle.undefined is not None or right.handle.undefined is not None:
            return None
        return tensor(compute(left.handle.data, right.handle.data), tl.int1, bool(left.shape or right.shape))

    return shortcut


def _add_axes(block: Any, axes: Any) -> Any:
    if type(axes) is not tuple or not block.shape or not all(axis is None or axis == _ALL for axis in axes):
        return None
    marks = block.handle.undefined
    return tensor(
        block.handle.data[axes], block.dtype, True, block.handle.origin, marks if marks is None else marks[axes]
    )


def _broadcast(usual: Callable[..., Any]) -> Callable[..., Any]:
    def broadcast(semantic: Any, left: Any, right: Any) -> Any:
        pair = left, right
        ours, theirs = (each.handle.data.shape if each.type.is_block() else () for each in pair)
        if ours == theirs:
            return pair
        try:
            shape = np.broadcast(left.handle.data, right.handle.data).shape
        except ValueError:
            return usual(semantic, left, right)  # for its error
        tl.core.validate_block_shape(shape)
        return left if ours == shape else _spread(left, shape), right if theirs == shape else _spread(right, shape)

    return broadcast


def _spread(value: Any, shape: tuple[int, ...]) -> Any:
    data = np.empty(shape, value.handle.data.dtype)
    data[...] = value.handle.data
    marks = value.handle.undefined
    return tensor(
        data, value.dtype, True, value.handle.origin, marks if marks is None else np.broadcast_to(marks, shape)
    )


def _is_plain(pointer: Any) -> bool:
    kind: Any = getattr(pointer, "dtype", None)
    return type(kind) is tl.pointer_type and not kind.const and kind.element_ty.name != "int1"


def _fitted(value: Any, kind: Any, shape: tuple[int, ...]) -> Any:
    """The handle of a block of this type, spread to ``shape``; None if it is anything else."""
    if type(value) is not _TENSOR or value.dtype.name != kind.name:
        return None
    lengths = value.handle.data.shape
    if lengths == shape:
        return value.handle
    fits = len(lengths) <= len(shape) and all(ours in (1, theirs) for ours, theirs in zip(lengths[::-1], shape[::-1]))
    return _spread(value, shape).handle if fits else None


def _load(usual: Callable[..., Any]) -> Callable[..., Any]:
    def load(pointer: Any, mask: Any = None, other: Any = None, **options: Any) -> Any:
        if not options and _is_plain(pointer):
            block, chosen = pointer.type.is_block(), None
            zero = type(other) in (int, float) and str(other) in ("0", "0.0")
            if mask is not None and block and (other is None or zero):
                chosen = _fitted(mask, tl.int1, pointer.handle.data.shape)
            if chosen is not None or (mask is None and other is None):
                loaded = interpreter_builder.create_masked_load(
                    pointer.handle, chosen, ZEROS if zero else None, None, False
                )
                return tensor(loaded.data, pointer.dtype.element_ty, block, None, loaded.undefined)
        return usual(pointer, mask, other, **options)

    return load


def _store(usual: Callable[..., Any]) -> Callable[..., Any]:
    def store(pointer: Any, value: Any, mask: Any = None, **options: Any) -> Any:
        if not options and _is_plain(pointer) and pointer.type.is_block():
            shape = pointer.handle.data.shape
            stored, chosen = _fitted(value, pointer.dtype.element_ty, shape), _fitted(mask, tl.int1, shape)
            if stored is not None and (mask is None or chosen is not None):
                return interpreter_builder.create_masked_store(pointer.handle, stored, chosen, None)
        return usual(pointer, value, mask, **options)

    return store


def _arange(usual: Callable[..., Any]) -> Callable[..., Any]:
    def arange(start: Any, end: Any, **options: Any) -> Any:
        if type(start) is type(end) is int and 0 <= start < end <= tl.TRITON_MAX_TENSOR_NUMEL:
            return tensor(np.arange(start, end, dtype=np.int32), tl.int32, True)
        return usual(start, end, **options)

    return arange


def _to(usual: Callable[..., Any]) -> Callable[..., Any]:
    def to(self: Any, *args: Any, **options: Any) -> Any:
        if not options and len(args) == 1 and args[0] is tl.int64 and self.dtype.name == "int32":
            return tensor(
                self.handle.data.astype(np.int64), tl.int64, self.type.is_block(), None, self.handle.undefined
            )
        return usual(self, *args, **options)

    return to

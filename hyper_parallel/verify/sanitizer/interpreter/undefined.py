"""Follows the masked lanes of a load with no ``other``, which hold anything on a card, to where they are used.

A handle's ``undefined`` has its shape. It is 0 in a lane that is defined, and otherwise the number of the load, plus
``_MAY_BE_NAN`` unless the lane came from an integer. Operators pay for this only once such a load has run.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ReduceScanOpInterface, TensorHandle

from .. import messages
from ..arithmetic.formats import numbers, rounded
from ..scheduler import Program, site

_MAY_BE_NAN = 1 << 30
_INTEGER_POISON = 0x5A
_MOVING = ("reshape", "trans", "expand_dims", "broadcast", "cat", "join", "split", "splat", "unsplat")
_ELEMENTWISE = (
    "binary_op", "unary_op", "ternary_op", "cast_impl", "create_fp_to_fp", "create_bitcast", "create_idiv",
    "create_ashr", "create_umulhi", "create_fma", "create_fabs", "create_erf", "create_rsqrt", "create_addptr",
)  # fmt: skip

Rule = Callable[..., Any]
_loads: dict[Any, int] = {}


def mark(loaded: TensorHandle, mask: np.ndarray) -> None:
    _install()
    number = _loads.setdefault(site(), len(_loads) + 1) + _MAY_BE_NAN * loaded.dtype.scalar.is_floating()
    loaded.undefined = np.where(mask, 0, number).astype(np.int32).reshape(loaded.data.shape)


def check_address(program: Program, handle: Any, mask: Any, verb: str) -> None:
    """An undefined address, or an undefined mask, may reach any memory."""
    marks = np.maximum(_marks(handle) * (1 if mask is None else mask.data), 0 if mask is None else _marks(mask))
    _report(program, marks, f"decide where a {verb} goes", if_wrong=False)


def poisoned(program: Program, value: Any, mask: np.ndarray) -> Any:
    """The value to store. A workspace's padding may hold anything, so it is a finding if the result is then wrong."""
    marks = value.undefined * mask
    _report(program, marks, "are stored", if_wrong=True)
    kind = value.dtype.scalar
    poison = rounded(np.array([np.nan]), kind).data[0] if kind.is_floating() else value.data ^ _INTEGER_POISON
    return TensorHandle(np.where(marks, poison, value.data).astype(value.data.dtype), value.dtype)


def joined(*operands: Any) -> np.ndarray | None:
    found = [each.undefined for each in operands if getattr(each, "undefined", None) is not None]
    return np.maximum.reduce(np.broadcast_arrays(*found)) if found else None


def _report(program: Program, marks: np.ndarray, use: str, if_wrong: bool) -> None:
    if marks.any():
        load, here = list(_loads)[int(marks.max()) % _MAY_BE_NAN - 1], site()
        program.launch.watcher.report(
            ("undefined", load, if_wrong), here, messages.undefined, load, here, use, if_wrong
        )


def _marks(handle: Any) -> np.ndarray:
    return np.zeros(handle.data.shape, np.int32) if handle.undefined is None else handle.undefined


@cache
def _install() -> None:
    for name in _ELEMENTWISE:
        _follow(name, joined)
    for name in _MOVING:
        _follow(f"create_{name}", _moved(getattr(InterpreterBuilder, f"create_{name}")))
    _follow("create_gather", _gathered)
    _follow("create_select", _selected)
    _follow("create_dot", _multiplied)
    for name in ("create_mul", "create_fmul", "create_and"):
        _follow(name, _unless(lambda values: values == 0))
    _follow("create_or", _unless(lambda values: values if values.dtype == bool else False))
    ReduceScanOpInterface.apply = _along_an_axis(ReduceScanOpInterface.apply)


def _follow(name: str, rule: Rule) -> None:
    usual = getattr(InterpreterBuilder, name)

    def method(builder: Any, *args: Any, **options: Any) -> Any:
        result = usual(builder, *args, **options)
        if any(getattr(each, "undefined", None) is not None for each in args):
            marks = rule(*args)
            for handle, own in zip(result, marks) if isinstance(result, tuple) else [(result, marks)]:
                _set(handle, own)
        return result

    setattr(InterpreterBuilder, name, method)


def _set(handle: TensorHandle, marks: np.ndarray) -> None:
    shape = handle.data.shape
    fitted = marks.reshape(shape) if marks.size == handle.data.size else np.broadcast_to(marks, shape)
    handle.undefined = fitted if fitted.any() else None


def _moved(usual: Callable[..., Any]) -> Rule:
    def rule(*args: Any) -> Any:
        marks = (TensorHandle(_marks(each), tl.int32) if isinstance(each, TensorHandle) else each for each in args)
        result = usual(None, *marks)
        return [each.data for each in result] if isinstance(result, tuple) else result.data

    return rule


def _gathered(source: Any, indices: Any, axis: int) -> np.ndarray:
    return np.maximum(np.take_along_axis(_marks(source), indices.data, axis), _marks(indices))


def _selected(which: Any, one: Any, other: Any) -> np.ndarray:
    return np.maximum(np.where(which.data, _marks(one), _marks(other)), _marks(which))


def _unless(decides: Callable[[np.ndarray], Any]) -> Rule:
    """A defined operand may decide the result alone, as a zero does a product's, though not with a NaN."""

    def left(ours: Any, theirs: Any) -> np.ndarray:
        is_decided = decides(_values(theirs)) & (_marks(theirs) == 0)
        if ours.dtype.scalar.is_floating():
            is_decided = is_decided & (_marks(ours) < _MAY_BE_NAN)
        return np.where(is_decided, 0, _marks(ours))

    return lambda one, other: np.maximum(left(one, other), left(other, one))


def _multiplied(one: Any, other: Any, total: Any, *options: Any) -> np.ndarray:
    def by_rows(marks: np.ndarray, counts: np.ndarray) -> np.ndarray:
        meets = (marks > 0).astype(np.float32) @ counts.astype(np.float32) > 0
        worst = marks.max(-1, keepdims=True)
        return np.where(meets | (worst >= _MAY_BE_NAN), worst, 0)

    ours, theirs = ((_values(each) != 0) | (_marks(each) > 0) for each in (one, other))
    columns = by_rows(_marks(other).swapaxes(-1, -2), ours.swapaxes(-1, -2)).swapaxes(-1, -2)
    return np.maximum(np.maximum(by_rows(_marks(one), theirs), columns), _marks(total))


def _values(handle: Any) -> np.ndarray:
    return numbers(handle) if handle.dtype.scalar.is_floating() else handle.data


def _along_an_axis(usual: Callable[..., Any]) -> Callable[..., Any]:
    def apply(operation: Any, tensors: Any) -> Any:
        results = usual(operation, tensors)
        if isinstance(tensors, tuple) and (marks := joined(*(each.handle for each in tensors))) is not None:
            if isinstance(operation, ReduceOps):
                marks = np.asarray(marks.max(operation.axis))
            else:
                turn = (lambda own: np.flip(own, operation.axis)) if operation.reverse else np.asarray
                marks = turn(np.maximum.accumulate(turn(marks), operation.axis))
            for result in results:
                _set(result.handle, marks)
        return results

    return apply

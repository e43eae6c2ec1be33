"""What a rewritten kernel calls."""

import sys
from collections.abc import Callable, Hashable, Iterator
from functools import reduce
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import interpreter_semantic

from ..scheduler import running
from ..spin_loops import Spin
from .shortcuts import scalar

__all__ = ["BUILTINS", "PURE", "Spin", "assigned", "blind", "both", "counted", "either", "negated", "state", "until"]

#: Calls that are known to read no memory.
PURE = {"cdiv", "max", "maximum", "min", "minimum", "num_programs", "program_id", "range", "to", "where"}


def assigned(value: Any) -> Any:
    if type(value) is tl.tensor:
        return value
    if type(value) is int and -(2**31) <= value < 2**31:
        return scalar(value, tl.int32)
    return interpreter_semantic.to_tensor(value, False)


def counted(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop's variable is a tensor, as it is when compiled."""
    limits = [assigned(each) for each in (*bounds, step) if each is not None]
    kind = reduce(interpreter_semantic.integer_promote_impl, [each.dtype for each in limits])
    return (scalar(value, kind) for value in range(*limits))


def both(value: Any, *rest: Callable[[], Any]) -> Any:
    """``and``. It stops early only at a constant; on blocks, Python's own would return the last operand."""
    return _combine(value, rest, False, interpreter_semantic.logical_and)


def either(value: Any, *rest: Callable[[], Any]) -> Any:
    return _combine(value, rest, True, interpreter_semantic.logical_or)


def _combine(value: Any, rest: Any, decisive: bool, combine: Callable[[Any, Any], Any]) -> Any:
    tensors = []
    for operand in (lambda: value, *rest):
        result = operand()
        if isinstance(result, tl.tensor):
            tensors.append(result)
        elif bool(result) == decisive:
            return result
    return reduce(combine, [each if each.dtype.is_bool() else each != 0 for each in tensors]) if tensors else result


def negated(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


def blind(atomic: Callable[..., Any]) -> Callable[..., Any]:
    """An atomic or a wait whose result the kernel ignores."""
    return _with("blind", True, False, atomic)


def until(poll: Callable[..., Any], comparison: str, bound: Any) -> Callable[..., Any]:
    """A read that is repeated until it compares so with ``bound``."""
    return _with("until", (comparison, bound), None, poll)


def _with(attribute: str, during: Any, after: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if hasattr(function, "fn"):  # a device function of the user's, which may do anything
            return function(*args, **kwargs)
        program = running()
        setattr(program, attribute, during)
        result = function(*args, **kwargs)
        setattr(program, attribute, after)
        return result

    return call


def state(names: tuple[str, ...]) -> Hashable:
    variables = sys._getframe(1).f_locals
    return tuple(_frozen(variables.get(name)) for name in names)


def _frozen(value: Any) -> Hashable:
    if isinstance(value, tl.tensor):
        return value.handle.data.tobytes()
    if isinstance(value, tuple | list | tl.tuple):
        return tuple(map(_frozen, value))
    return value if isinstance(value, int | float) else None


def _elementwise(builtin: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*values: Any) -> Any:
        return (
            reduce(getattr(tl, name), values)
            if any(isinstance(each, tl.tensor) for each in values)
            else builtin(*values)
        )

    return call


BUILTINS = {"min": _elementwise(min, "minimum"), "max": _elementwise(max, "maximum")}

"""What a kernel and its device functions name, read from their source."""

import ast
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from ..supplied import Absent, Missing, supplied
from .rewrite import closure_of, definition


def in_place_of(function: Any) -> Any:
    """The user's stand-in for a Triton function, or itself."""
    return supplied(f"{function.fn.__module__}.{function.fn.__name__}") or function


def names_used(function: Callable[..., Any], seen: set[Any] | None = None) -> Iterator[tuple[str, Any]]:
    """The value of each global and each module's attribute, after the name of the function that uses it."""
    seen = set() if seen is None else seen
    seen.add(function)
    names = function.__globals__ | closure_of(function)
    for node in (node for statement in definition(function).body for node in ast.walk(statement)):
        value = _resolve(node, names)
        value = in_place_of(value) if isinstance(value, InterpretedFunction) else value
        if not isinstance(value, InterpretedFunction):
            yield function.__name__, value
        elif value.fn not in seen:
            yield from names_used(value.fn, seen)


def not_emulated(kernel: Callable[..., Any]) -> Iterator[str]:
    for user, value in names_used(kernel):
        if isinstance(value, Missing) and not supplied(value.__name__):
            yield value.__name__
        elif value is tl.inline_asm_elementwise:
            yield f"{user} (inline assembly)"


def _resolve(node: ast.AST, names: dict[str, Any]) -> Any:
    if not isinstance(node, ast.Attribute):
        return names.get(node.id) if isinstance(node, ast.Name) else None
    owner = _resolve(node.value, names)
    try:
        return getattr(owner, node.attr) if inspect.ismodule(owner) else None
    except Absent:
        return Missing(f"{owner.__name__}.{node.attr}")
    except AttributeError:
        return None

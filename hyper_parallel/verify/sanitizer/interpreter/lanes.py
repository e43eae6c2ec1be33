"""Whether a kernel runs on whole AI cores, each a matrix unit with two vector lanes, or on vector cores alone."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpretedFunction

from .rewrite import closure_of, definition


@cache
def cores_used(kernel: Callable[..., Any]) -> tuple[int, bool]:
    """How many lanes to run for each program, and whether the kernel takes whole cores.

    The second lane of a kernel that never asks which it is would only repeat the first.
    """
    called = _callees(kernel, set())
    whole = any(each is tl.dot or getattr(each, "takes_whole_cores", False) is True for each in called)
    return 2 if whole and any(getattr(each, "tells_lanes_apart", False) is True for each in called) else 1, whole


def _callees(function: Callable[..., Any], seen: set[Any]) -> list[Any]:
    if function in seen:
        return []
    seen.add(function)
    names = function.__globals__ | closure_of(function)
    found: list[Any] = []
    for node in ast.walk(definition(function)):
        callee = _resolve(node.func, names) if isinstance(node, ast.Call) else None
        found += _callees(callee.fn, seen) if isinstance(callee, InterpretedFunction) else [callee]
    return found


def _resolve(node: ast.expr, names: dict[str, Any]) -> Any:
    if isinstance(node, ast.Attribute):
        owner = _resolve(node.value, names)
        return vars(owner).get(node.attr) if inspect.ismodule(owner) else None
    return names.get(node.id) if isinstance(node, ast.Name) else None

"""Puts changed source in the place of a file that is loaded already. Only for a process that ends soon after."""

import ast
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from .user_files import UserFile


def install(path: Path, tree: ast.Module) -> None:
    """A user's file is run anew for each rank. A module's functions get their new code where they are."""
    UserFile.changed[path] = tree
    for module in list(sys.modules.values()):
        name = vars(module).get("__file__") if inspect.ismodule(module) else None
        if isinstance(name, str) and name.endswith(path.name) and Path(name).resolve() == path:
            changed = {_key(code): code for code in _code_in(compile(tree, name, "exec", dont_inherit=True))}
            for function in _functions_in(module, module.__name__):
                if function.__code__.co_filename == name and _key(function.__code__) in changed:
                    _replace_code(function, changed[_key(function.__code__)])


def _replace_code(function: FunctionType, code: CodeType) -> None:
    # A change may drop the only use of super(), and the function's closure cannot shrink with it.
    function.__code__ = code if code.co_freevars else code.replace(co_freevars=function.__code__.co_freevars)


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _code_in(code: CodeType) -> Iterator[CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (inner, *_code_in(inner))


def _functions_in(owner: Any, module: str) -> Iterator[FunctionType]:
    for value in list(vars(owner).values()):
        if isinstance(value, type):
            if value.__module__ == module and value is not owner:
                yield from _functions_in(value, module)
            continue
        if hasattr(value, "cache_clear"):
            value.cache_clear()
        inner = getattr(value, "fget", None) or getattr(value, "func", None) or value
        if isinstance(inner := inspect.unwrap(getattr(inner, "__func__", inner)), FunctionType):
            yield inner

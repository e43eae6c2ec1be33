"""Puts changed source in the place of a file that is loaded already. Only for a process that ends soon after."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from ..files.sources import code_in
from .rule_files import UserFile


def install(path: Path, tree: ast.Module) -> None:
    """A user's file is run anew for each rank. A module's functions get their new code where they are."""
    UserFile.changed[path] = tree
    sys.meta_path = [_ChangedFiles(), *sys.meta_path]
    for module in list(sys.modules.values()):
        name = vars(module).get("__file__") if inspect.ismodule(module) else None
        if isinstance(name, str) and name.endswith(path.name) and Path(name).resolve() == path:
            changed = {_key(code): code for code in code_in(compile(tree, name, "exec", dont_inherit=True))}
            for function in _functions_in(module, module.__name__):
                if function.__code__.co_filename == name and _key(function.__code__) in changed:
                    _replace_code(function, changed[_key(function.__code__)])


def install_unmeasured(path: Path, tree: ast.Module) -> None:
    """A mutant runs under the rule's file name, and may reach lines that the rule never does."""
    while "coverage" in sys.modules and (measurement := sys.modules["coverage"].Coverage.current()):
        measurement.stop()
    install(path, tree)


class _ChangedFiles:
    """A helper that is imported relatively, or inside a function, is read after the change.

    It comes before other finders, since pytest's would load a module of our package by itself.
    """

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None or Path(spec.origin).resolve() not in UserFile.changed:
            return None
        spec.loader = _ChangedLoader(name, spec.origin)
        return spec


class _ChangedLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return compile(UserFile.changed[Path(self.path).resolve()], self.path, "exec", dont_inherit=True)


def _replace_code(function: FunctionType, code: CodeType) -> None:
    # A change may drop the only use of super(), and the function's closure cannot shrink with it.
    function.__code__ = code if code.co_freevars else code.replace(co_freevars=function.__code__.co_freevars)


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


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

"""Reads users' Python files. They are the users' own code, and run with their rights."""

import ast
import sys
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType

from ..results.errors import UsageError, failed_to_load
from .text import read_text

_serial = count()


def parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(read_text(path, "a Python file"), str(path))
    except (SyntaxError, ValueError) as error:
        raise failed_to_load(path, error) from error


def parsed_or_empty(path: Path) -> ast.Module:
    """For a look at a file whose own check says what is wrong with it."""
    try:
        return parsed(path)
    except UsageError:
        return ast.Module([], [])


def last_name(node: ast.AST) -> str:
    """``c`` of ``c`` and of ``a.b.c``. Any other expression has none."""
    return getattr(node, "id", None) or getattr(node, "attr", "")


def compiled(path: Path) -> CodeType:
    try:
        return compile(parsed(path), str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise failed_to_load(path, error) from error


def code_in(code: CodeType) -> Iterator[CodeType]:
    """Of the functions and classes within it, at any depth."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (inner, *code_in(inner))


def top_level_names(tree: ast.Module) -> dict[str, ast.stmt]:
    """The last statement that binds each global name, found without running the file."""
    found: dict[str, ast.stmt] = {}
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found[statement.name] = statement
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            found |= {alias.asname or alias.name: statement for alias in statement.names}
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            found |= {node.id: statement for node in names if isinstance(node.ctx, ast.Store)}
    return found


def imported_modules(tree: ast.Module) -> set[str]:
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module:
            found.add(node.module)
    return found


def run_as_module(path: Path) -> ModuleType:
    """As for a script, its neighbours come first on the path. It may import them relatively too."""
    code, folder = compiled(path), str(path.resolve().parent)
    package = ModuleType(f"_user_folder_{next(_serial)}")
    package.__path__ = [folder]
    module = ModuleType(f"{package.__name__}.{path.stem.replace('.', '_')}")
    module.__package__, module.__file__ = package.__name__, str(path)
    sys.modules.update({package.__name__: package, module.__name__: module})
    sys.path.insert(0, folder)
    try:
        exec(code, module.__dict__)
    except (Exception, SystemExit) as error:
        raise failed_to_load(path, error) from error
    return module

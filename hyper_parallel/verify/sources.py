"""Reads users' Python files. They are the users' own code, and run with their rights."""

import ast
import sys
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType

from .errors import UsageError, failed_to_load

MAX_FILE_BYTES = 4 << 20

_serial = count()


def parsed(path: Path) -> ast.Module:
    try:
        if not path.is_file():
            raise UsageError(f"{path} is not a file" if path.exists() else f"{path}: no such file")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UsageError(f"{path} is larger than {MAX_FILE_BYTES >> 20} MB, the limit for a Python file")
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
    try:
        # Python reads a UTF-8 mark and a coding line itself. PowerShell's redirection writes UTF-16.
        text = source.decode("utf-16") if source[:2] in (b"\xff\xfe", b"\xfe\xff") else source
        return ast.parse(text, str(path))
    except (SyntaxError, ValueError) as error:
        raise failed_to_load(path, error) from error


def compiled(path: Path) -> CodeType:
    try:
        return compile(parsed(path), str(path), "exec", dont_inherit=True)
    except SyntaxError as error:
        raise failed_to_load(path, error) from error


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

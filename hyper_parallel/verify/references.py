"""The modules and source files that a Python file names. They are told from its text, which is never run."""

import ast
import glob
from collections.abc import Iterator
from pathlib import Path

from .sources import last_name, parsed_or_empty

_IMPORTERS = ("import_module", "__import__", "run_module")
_PATH_JOINERS = ("join", "joinpath", "Path")
_SOURCE_SUFFIXES = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".asc")
_LONGEST_PATH = 255


def imports_in(file: Path) -> Iterator[tuple[str, Path | None]]:
    """Each module that it surely imports, with the folder from which a relative import starts."""

    def start(level: int) -> Path | None:
        return file.parents[min(level, len(file.parents)) - 1] if level else None

    for node in _nodes(file):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module or ''}.{alias.name}", start(node.level)) for alias in node.names)
        elif isinstance(node, ast.Call) and last_name(node.func) in _IMPORTERS and node.args:
            name = node.args[0].value if isinstance(node.args[0], ast.Constant) else None
            if isinstance(name, str) and name.replace(".", "_").isidentifier():
                yield name, start(len(name) - len(name.lstrip(".")))


def path_patterns_in(file: Path) -> set[str]:
    """For the ends of the paths of files that it may load: by a path, or by a module name that it computes."""
    nodes = _nodes(file)
    texts = {text for text in map(_pattern, nodes) if len(text) <= _LONGEST_PATH and text.isprintable()}
    patterns = {text for text in texts if text.endswith(_SOURCE_SUFFIXES)}
    importers = [node for node in nodes if isinstance(node, ast.Call) and last_name(node.func) in _IMPORTERS]
    if not all(call.args and isinstance(call.args[0], ast.Constant) for call in importers):
        modules = (text.strip(".") for text in texts if text.replace(".", "_").replace("*", "_").isidentifier())
        patterns |= {module.replace(".", "/") + end for module in modules for end in (".py", "/__init__.py")}
    # A computed folder at the start is one of those in which the caller looks. A wholly computed path could be any.
    ends = {pattern.removeprefix("*/") for pattern in patterns}
    return {end for end in ends if not end.startswith("/") and end.rpartition(".")[0].strip("*/")}


def _nodes(file: Path) -> list[ast.AST]:
    return list(ast.walk(parsed_or_empty(file))) if file.suffix == ".py" else []


def _pattern(node: ast.AST, depth: int = 0) -> str:
    """The text or path that an expression builds, with a star for each part that is computed."""
    separator, parts = "", []
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return glob.escape(node.value)
    if isinstance(node, ast.JoinedStr):
        parts = node.values
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Div):
        separator, parts = "/" * isinstance(node.op, ast.Div), [node.left, node.right]
    elif isinstance(node, ast.Call) and last_name(node.func) in _PATH_JOINERS:
        separator, parts = "/", node.args
    text = separator.join(_pattern(part, depth + 1) for part in parts) if parts and depth < 20 else "*"
    while "**" in text:
        text = text.replace("**", "*")
    return text

"""Whether a module that was imported before anything watched is still what its file says."""

import ast
import os
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import psutil

from ..sources import code_in

#: The start of a process is known only to the second.
_SLACK = 2


def differs_from_its_file(module: ModuleType) -> bool:
    """Only a file that is newer than the process can. Its functions and plain constants are then compared."""
    names = object.__getattribute__(module, "__dict__")
    path, began = names["__file__"], psutil.Process().create_time() - _SLACK
    try:
        if type(names.get("__loader__")) is not SourceFileLoader or os.stat(path).st_ctime < began:
            return False
        tree = ast.parse(Path(path).read_bytes())
        written: list[CodeType] = list(code_in(compile(tree, path, "exec", dont_inherit=True)))
    except (OSError, SyntaxError, ValueError):
        return True
    members = [own for each in names.values() if isinstance(each, type) for own in vars(each).values()]
    loaded = [each.__code__ for each in (*names.values(), *members) if type(each) is FunctionType]
    if any(code.co_filename == path and code not in written for code in loaded):
        return True
    stored = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    return any(
        stored.count(name := node.targets[0].id) == 1 and names.get(name, node.value.value) != node.value.value
        for node in tree.body
        if isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Name)
        and isinstance(node.value, ast.Constant)
        and isinstance(names.get(node.targets[0].id), int | float | str)
    )

"""``WORLD_SIZES``: the numbers of ranks that a kernel file is meant for."""

import ast
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..files.sources import parsed, top_level_names
from ..results.errors import UsageError

NAME = "WORLD_SIZES"


def world_sizes(given: Any) -> list[int]:
    listed = list(given) if isinstance(given, list | tuple | set | frozenset | range) else [given]
    if not listed or not all(type(size) is int and size > 0 for size in listed):
        raise UsageError(f"{NAME} must list numbers of ranks, as [2, 4, 8], not {given!r}")
    return sorted(set(listed))


def written_sizes(source: Path) -> list[int]:
    """Read without running the file, which may refuse to load on any others. Empty unless they are written out."""
    names = top_level_names(parsed(source))
    statement = names.get(NAME) if "IMPLEMENTS" in names else None
    if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
        with suppress(ValueError, TypeError, UsageError):  # a mistake is told once the file has loaded
            return world_sizes(ast.literal_eval(statement.value))
    return []


def undeclared(source: object, declared: Sequence[int], asked: Sequence[int]) -> UsageError:
    sizes = " or ".join(map(str, asked))
    return UsageError(f"{source} declares {NAME} = {list(declared)}, so it cannot be checked on {sizes} ranks")

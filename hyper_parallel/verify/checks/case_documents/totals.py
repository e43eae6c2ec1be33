# ruff: noqa: RUF001
"""How many cases a document says that it has, and the lists of modes or flags by which it may multiply its shapes."""

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from . import vocabulary
from .listings import COUNT_COLUMN, Grid, grids_of, is_left_out, shapes_in
from .markdown import tree_of
from .statements import Script

_TOTAL_ROW = re.compile(r"总计|合计|总共|(?:grand )?total|sum", re.I)
_TOTAL_IN_PROSE = re.compile(
    r"(?:总用例数|用例总数|total(?: number of)?(?: test)? cases)\W{0,6}(?:[\d\s×x*+()]+=\s*)?(\d+)"
    r"|(?:共|总计|合计|total\W{0,4}(?:of )?)\s*(\d+)\s*(?:个|条)?\s*(?:\w+ )?(?:测试)?(?:用例|cases?)"
    r"|(\d+) (?:test )?cases in (?:all|total)",
    re.I,
)
_OF_SPEED = re.compile(r"性能|perf|benchmark|smoke|冒烟", re.I)
_MODES = r"modes?|flags?|layouts?|options?|variants?|模式|布局"
_MODE_NAME, _MODE_COLUMN = re.compile(rf"(?:\w+_)?(?:{_MODES})", re.I), re.compile(rf"[\w ]*(?:{_MODES})", re.I)
_LIST_IN_PROSE = re.compile(r"`([A-Z][A-Z_\d]*)\s*=\s*([\[(][^`]*)`")


class Total(NamedTuple):
    cases: int
    line: int


class Modes(NamedTuple):
    name: str
    line: int
    values: list[Any]
    #: Whether its name or its values say so. Any other list counts only if the document's total needs it.
    is_certain: bool


def total_of(text: str) -> Total | None:
    """The first table of counts decides; without one, a sentence."""
    for grid in (each for each in grids_of(text) if not _OF_SPEED.search(each.title)):
        columns = [place for place, name in enumerate(grid.header) if place and COUNT_COLUMN.fullmatch(name)]
        rows = [(line, cells[0], cells[columns[-1]]) for line, cells in grid.body if columns and cells[columns[-1] :]]
        found = [(line, name, re.search(r"(\d[\d,]{0,11})\D*$", cell)) for line, name, cell in rows]
        counts = [(line, name, int(number[1].replace(",", ""))) for line, name, number in found if number]
        if totals := [Total(count, line) for line, name, count in counts if _TOTAL_ROW.match(name)]:
            return totals[-1]
    for line, words in _prose(text):
        if (match := _TOTAL_IN_PROSE.search(words.replace("*", ""))) and not _OF_SPEED.search(words):
            return Total(int(next(filter(None, match.groups()))[:12]), line)
    return None


def modes_of(text: str, scripts: Sequence[Script], needed: set[str]) -> list[Modes]:
    """``needed`` are the names that the call and the reference read."""
    statements = [each for script in scripts if not script.block.is_usage for each in script.statements]
    used = {*vocabulary.TABLES, *vocabulary.SETTINGS, *needed, *(name for each in statements for name in each.reads)}
    written = [
        (each.line, name, ast.unparse(each.node.value))
        for each in statements
        for name in each.binds
        if isinstance(each.node, ast.Assign) and name.isupper()
    ]
    written += [(line, match[1], match[2]) for line, words in _prose(text) for match in _LIST_IN_PROSE.finditer(words)]
    found = [each for line, name, code in written if name not in used for each in _of_list(line, name, code)]
    found += [each for grid in grids_of(text) for each in _of_table(grid)]
    return list({each.name: each for each in found if not is_left_out(text, each.line)}.values())


def _of_list(line: int, name: str, code: str) -> Iterator[Modes]:
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        values = ast.literal_eval(vocabulary.with_ascii_punctuation(code))
        if isinstance(values, list | tuple) and len(values) > 1:
            flat = [each for value in values for each in (value if isinstance(value, tuple | list) else [value])]
            is_certain = bool(_MODE_NAME.fullmatch(name)) or all(isinstance(each, bool) for each in flat)
            if is_certain or not any(len(shape) > 1 for value in values for shape in shapes_in(value)):
                yield Modes(name, line, list(values), is_certain)


def _of_table(grid: Grid) -> Iterator[Modes]:
    has_shapes = any(re.search("shape|形状", name, re.I) or COUNT_COLUMN.fullmatch(name) for name in grid.header)
    if _MODE_COLUMN.fullmatch(grid.header[0]) and len(grid.body) > 1 and not has_shapes:
        yield Modes(grid.header[0], grid.line, [cells[0] for _, cells in grid.body], is_certain=False)


def _prose(text: str) -> Iterator[tuple[int, str]]:
    for node in tree_of(text).walk():
        if node.type == "paragraph" and node.map:
            yield from (
                (line, own[:2000]) for line, own in enumerate(node.children[0].content.split("\n"), node.map[0] + 1)
            )

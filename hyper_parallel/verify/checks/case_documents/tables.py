"""The values of a document's tables, row by row, each with its line. This happens on a rank."""

import ast
from dataclasses import dataclass
from typing import Any

import torch

from ...results.errors import UsageError, one_line
from ...standards.limits import find_format
from .document import Document
from .phrases import CannotRun, english
from .scopes import Scopes
from .statements import Script, Statement, compiled, names_read

MAX_ROWS = 2000

_INTEGER_NAMES = {"int": "int32", "long": "int64", "short": "int16"}


@dataclass
class Entry:
    line: int
    text: str
    value: Any = None
    #: Why it has no value.
    error: str | None = None


class Tables:
    def __init__(self, document: Document, scopes: Scopes) -> None:
        self._document, self._scopes = document, scopes

    def entries(self, name: str) -> list[Entry]:
        """A table may be continued or repeated in a later block."""
        found: list[Entry] = []
        for script, statements in self._definitions(name):
            known = {entry.text for entry in found}
            found += [entry for entry in self._entries(name, script, statements) if entry.text not in known]
        return found

    def setting(self, name: str) -> Entry | None:
        for script, statements in self._definitions(name):
            return Entry(statements[0].line, name, self._value(name, script, statements))
        return None

    def _definitions(self, name: str) -> list[tuple[Script, list[Statement]]]:
        found = [
            (script, own)
            for script in self._document.scripts
            if (own := [each for each in script.statements if name in each.binds | each.changes])
        ]
        # Prose and examples may quote part of a table.
        for kept in (lambda block: block.fenced and not block.is_usage, lambda block: not block.is_usage):
            if preferred := [(script, own) for script, own in found if kept(script.block)]:
                return preferred
        return found

    def _entries(self, name: str, script: Script, statements: list[Statement]) -> list[Entry]:
        first = statements[0].node
        is_plain = isinstance(first, ast.Assign) and isinstance(first.targets[0], ast.Name)
        rows = getattr(first.value, "elts", None) if is_plain else None  # type: ignore[attr-defined]
        if rows is None or any(isinstance(row, ast.Starred) for row in rows):
            rows = []
        self._require_few(name, first.lineno, len(rows))
        if rows and len(statements) == 1:
            return [self._entry(script, row) for row in rows]
        value = self._value(name, script, statements)
        if isinstance(value, dict):
            value = list(value.items())
        if not isinstance(value, list | tuple):
            value = [value]
        self._require_few(name, first.lineno, len(value))
        lines = [row.lineno for row in rows] + [statements[-1].line] * len(value)
        return [Entry(line, repr(row), row) for line, row in zip(lines, value)]

    def _entry(self, script: Script, row: ast.expr) -> Entry:
        entry = Entry(row.lineno, ast.unparse(row))
        try:
            self._scopes.provide(script, names_read(row))
            names = {"inf": float("inf"), "nan": float("nan"), **self._scopes.namespace(script)}
            entry.value = eval(compiled(row, self._document.filename), names)
        except CannotRun as problem:
            entry.error = problem.explain(english)
        except Exception as error:
            entry.error = one_line(error)
        return entry

    def _value(self, name: str, script: Script, statements: list[Statement]) -> Any:
        where = f"{self._document.filename}, line {statements[0].line}"
        try:
            if self._scopes.provide(script, [name]):
                raise UsageError(f"{where}: {name} is changed before it is defined")
        except CannotRun as problem:
            raise UsageError(f"{where}: {name} cannot be evaluated: {problem.explain(english)}") from problem
        return self._scopes.namespace(script)[name]

    def _require_few(self, name: str, line: int, count: int) -> None:
        if count > MAX_ROWS:
            raise UsageError(f"{self._document.filename}, line {line}: {name} has over {MAX_ROWS} rows, the limit")


def as_dtype(written: Any) -> torch.dtype | None:
    """``torch.float16``, ``"float16"``, ``"FP16"``, ``np.float16`` and the like."""
    if isinstance(written, torch.dtype):
        return written
    name = str(getattr(written, "__name__", written)).strip().lower().rpartition(".")[2].removeprefix("dt_")
    found = getattr(torch, find_format(name) or _INTEGER_NAMES.get(name, name), None)
    return found if isinstance(found, torch.dtype) else None


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")

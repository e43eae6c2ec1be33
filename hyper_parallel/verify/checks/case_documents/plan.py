"""From a document's tables to its list of cases. This happens on a rank."""

import ast
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import Any

import torch

from ...results.documents import DocumentCase, Phrasebook
from ...results.errors import UsageError
from ..options import Options
from . import added_rows, vocabulary
from .document import Document
from .listings import Listed, Listing, numbers_in, shapes_in
from .options import checked_range
from .rows import Row, read_row
from .scopes import Scopes
from .tables import MAX_ROWS, Tables, as_dtype, dtype_name
from .totals import Modes

_DEFAULT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_LISTS = 8
_ID_PREFIXES = {"TEST_SHAPES": "shape", "GENERAL_SHAPES": "general", "BOUNDARY_VALUES": "boundary"}


@dataclass
class Case:
    id: str
    row: Row
    #: A torch dtype; or the document's own words, which only ``make_inputs`` can use.
    dtype: Any

    def blank(self, row: Row | None = None) -> DocumentCase:
        row = row or self.row
        shape, value = row.shape, None if row.value is None else str(row.value)
        numel = None if shape is None else math.prod(shape)
        texts = row.category, row.description, dtype_name(self.dtype)
        return DocumentCase(self.id, row.table, row.origin, row.line, *texts, shape, numel, value)


class Plan:
    def __init__(self, document: Document, options: Options, scopes: Scopes, say: Phrasebook) -> None:
        self._document, self._options, self._say = document, options, say
        self._tables = Tables(document, scopes)
        # By its text, so that the cases are the same on a machine where the adapter cannot be loaded.
        self._adapted = bool(re.search(r"^[^#\n]*(?:\bmake_inputs\b|import \*)", document.adapter_text, re.M))
        self.warnings: list[str] = []
        #: What looks like cases, and has some that no row has.
        self.unread: list[Listing] = []
        self.uncrossed: list[Modes] = []
        self.declared_dtypes = self._declared_dtypes()
        self.dtypes = self._dtypes()
        self.bounds = (
            checked_range(options.input_range, "--input-range") if options.input_range else self._stated_bounds()
        )
        self.cases = {case.id: case for case in self._cases(self._rows())}

    def blanks(self) -> list[DocumentCase]:
        """The cases before they run, each with what its row is known to lack."""
        blanks = [case.blank() for case in self.cases.values()]
        for blank, case in zip(blanks, self.cases.values()):
            problem = case.row.unreadable or (None if self._adapted else case.row.unclear)
            blank.reason = problem.explain(self._say) if problem else ""
        return blanks

    def _declared_dtypes(self) -> list[Any]:
        written = [entry.text if entry.error else entry.value for entry in self._tables.entries("SUPPORTED_DTYPES")]
        return list({repr(dtype): dtype for dtype in (as_dtype(each) or each for each in written)}.values())

    def _dtypes(self) -> list[Any]:
        declared = self.declared_dtypes
        for name in self._options.dtypes:
            if as_dtype(name) is None:
                raise UsageError(f"{name!r} is not a dtype; give one such as float16, bf16 or int32")
        asked = list(dict.fromkeys(map(as_dtype, self._options.dtypes)))
        if asked and declared and set(map(repr, asked)) != set(map(repr, declared)):
            self.warnings.append(self._say("other-dtypes", asked=_names(asked), declared=_names(declared)))
        if not asked and not declared and self._document.path:
            self.warnings.append(self._say("no-dtypes", used=_names(_DEFAULT_DTYPES)))
        return asked or declared or list(_DEFAULT_DTYPES)

    def _stated_bounds(self) -> tuple[float, float] | None:
        low, high = self._tables.setting("INPUT_LOW"), self._tables.setting("INPUT_HIGH")
        either = low or high
        if either is None:
            return None
        where = f"{self._document.filename}, line {either.line}: INPUT_LOW and INPUT_HIGH"
        return checked_range((low and low.value, high and high.value), where)  # type: ignore[arg-type]

    def _rows(self) -> list[Row]:
        rows = [read_row(name, entry) for name in vocabulary.CASE_TABLES for entry in self._tables.entries(name)]
        rows += self._listed_rows(rows)
        if self._document.path and not rows:
            raise UsageError(f"{self._document.filename}: its tables have no rows")
        rows = self._crossed(rows)
        self.own_cases = len(rows) * len(self.declared_dtypes or self.dtypes)
        shapes = [row.shape for row in rows if row.shape is not None and row.value is None and not row.unclear]
        stated = self._tables.setting("BOUNDARY_SHAPE")
        boundary_shape = read_row("TEST_SHAPES", stated).shape if stated else None
        rows = [added_rows.place_value(row, shapes, boundary_shape) for row in rows]
        wanted = math.ceil(added_rows.MIN_CASES / len(self.dtypes)) - len(rows)
        extra = added_rows.extra_rows(rows, wanted, "added" if rows else "self-designed", self.bounds, self._adapted)
        if rows and wanted > 0:
            own, added = len(rows) * len(self.dtypes), len(extra) * len(self.dtypes)
            self.warnings.append(
                self._say("few-added" if extra else "few", own=own, least=added_rows.MIN_CASES, added=added)
            )
        elif not rows:
            self.warnings.append(self._say("self-designed"))
        self._warn_of_other_tables()
        return [*rows, *extra]

    def _listed_rows(self, rows: list[Row]) -> list[Row]:
        """From plain tables of shapes under other titles. Where rows say more, a shape alone may not be enough."""
        lines, more = {row.line for row in rows}, []
        shapes = {shape for row in rows for shape in (row.shape, *shapes_in(row.written))}
        values = {value for row in rows for value in (row.value, *numbers_in(row.written))}
        has_nan = any(each != each for each in values)
        dtypes = self.declared_dtypes or _DEFAULT_DTYPES
        may_read = not any(row.unclear for row in rows if row.table != "BOUNDARY_VALUES")

        def is_new(listed: Listed) -> bool:
            return not (
                (listed.shapes or listed.values)
                and shapes.issuperset(listed.shapes)
                and all(each in values or (each != each and has_nan) for each in listed.values)
                and all(as_dtype(name) in dtypes for name in listed.dtypes)
            )

        for listing in self._document.listings:
            new = [each for each in listing.rows if is_new(each) and (listing.is_code or each.line not in lines)]
            if not (listing.is_plain and (self._adapted or (may_read and not any(each.more for each in listing.rows)))):
                self.unread += [replace(listing, rows=new)] if new else []
                continue
            for each in [each for each in listing.rows if each.line not in lines] if new else ():
                words = listing.name, each.description or str(each.shapes[0])
                written = *words, each.shapes[0], *filter(None, [each.more])
                more.append(Row("TEST_SHAPES", written, *words, each.line, shape=each.shapes[0]))
                shapes.add(each.shapes[0])
        if len(more) > MAX_ROWS:
            raise UsageError(f"{self._document.filename}: its other tables have over {MAX_ROWS} rows, the limit")
        return more

    def _crossed(self, rows: list[Row]) -> list[Row]:
        """Each shape in every mode. The document's total tells which lists are modes, if their names do not."""
        shapes, others = ([row for row in rows if (row.table == "BOUNDARY_VALUES") == own] for own in (False, True))
        lists, total = self._document.modes[:_MOST_LISTS], self._document.total
        as_modes = (
            Modes("BOUNDARY_VALUES", others[0].line or 0, [row.written for row in others], False) if others else None
        )
        certain = [each for each in lists if each.is_certain]
        readings = [(certain, shapes, others)]
        for chosen in (list(each) for count in range(len(lists) + 1) for each in combinations(lists, count)):
            if all(each in chosen for each in certain):
                readings += [(chosen, shapes, others), (chosen, rows, [])]
                readings += [([*chosen, as_modes], shapes, [])] if as_modes else []

        def count(modes: list[Modes], crossed: list[Row], plain: list[Row]) -> int:
            return math.prod(len(each.values) for each in modes) * len(crossed) + len(plain)

        per_row = len(self.declared_dtypes or self.dtypes)
        modes, crossed, plain = next(
            (own for own in readings if total and count(*own) * per_row == total.cases), readings[0]
        )
        self.unread = [each for each in self.unread if all(each.name != own.name for own in modes)]
        if not (modes and _takes_modes(self._document.adapter_text)):
            self.uncrossed = modes
            return rows
        if count(modes, crossed, plain) > MAX_ROWS:
            raise UsageError(f"{self._document.filename}: its shapes and modes make over {MAX_ROWS} rows, the limit")
        every = [dict(zip((each.name for each in modes), own)) for own in product(*(each.values for each in modes))]
        return [*(_in_modes(row, own) for row in crossed for own in every), *plain]

    def _warn_of_other_tables(self) -> None:
        """Lists of settings, which are no cases by themselves."""
        statements = [each for script in self._document.scripts for each in script.statements]
        used = {name for each in statements if each.binds & {*vocabulary.TABLES} for name in each.reads}
        for each in statements:
            for name in sorted(each.binds - used - {*vocabulary.TABLES} - {own.name for own in self.unread}):
                if re.fullmatch(r"[A-Z_\d]+_DTYPES", name):
                    self.warnings.append(self._say("other-table", name=name, line=each.line))

    def _cases(self, rows: list[Row]) -> list[Case]:
        cases, seen = [], Counter[str]()
        for row in rows:
            prefix = "added" if row.origin == "added" else _ID_PREFIXES[row.table]
            seen[prefix] += 1
            for position, dtype in enumerate(self.dtypes, 1):
                suffix = dtype_name(dtype) if isinstance(dtype, torch.dtype) else f"dtype{position}"
                cases.append(Case(f"{prefix}-{seen[prefix]}-{suffix}", row, dtype))
        return cases


def _in_modes(row: Row, modes: dict[str, Any]) -> Row:
    words = ", ".join(f"{name}: {value}" for name, value in modes.items())
    return replace(row, modes=modes, description=f"{row.description} ({words})")


def _takes_modes(adapter_text: str) -> bool:
    functions = (node for node in ast.parse(adapter_text).body if isinstance(node, ast.FunctionDef))
    given = (each.args for each in functions if each.name == "make_inputs")
    return any(parameter.arg == "modes" for each in given for parameter in (*each.args, *each.kwonlyargs))


def _names(dtypes: Any) -> str:
    return ", ".join(map(dtype_name, dtypes))

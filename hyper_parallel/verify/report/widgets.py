"""Pieces of a terminal report. They show users' text as text: never as markup, and never as a control code."""

import os
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, TextIO

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.text import Span, Text

#: What can control a terminal, or hide or reorder text; and what neither UTF-8 nor XML can hold.
_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff\ufffe\uffff]"
)
#: A command in backticks counts as one word, so that it can be copied.
_WORD = re.compile(r"(?:`[^`]*`|\S)+")
_LOG_WIDTH, _GAP = 80, 2
#: A table's cell is not wrapped to less than this.
_NARROWEST = 20
_STATUS_WORDS = {"passed": ("pass", "green"), "failed": ("FAIL", "red"), "not checked": ("incomplete", "yellow")}


def plain(text: str) -> str:
    """With each control character but the newline and the tab written out, as in ``\\x1b``."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _PlainStream:
    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        self.unfiltered.write(plain(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def filter_streams() -> None:
    """From now on, whatever this process and its forks print is plain: errors, warnings, and a rule's own lines."""
    sys.stdout, sys.stderr = _PlainStream(sys.stdout), _PlainStream(sys.stderr)


def new_console(stream: TextIO | None = None) -> Console:
    stream = stream or sys.stdout
    console = Console(file=getattr(stream, "unfiltered", stream), highlight=False, soft_wrap=True)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = _LOG_WIDTH
    return console


def line(console: Console, text: Text, indent: int = 2) -> None:
    """Wrapped between words, with all lines but the first indented."""
    _print(console, wrapped(text, console.width, indent), indent)


def whole_line(console: Console, text: Text, indent: int = 2) -> None:
    """Never wrapped, so that it can be copied or searched for."""
    _print(console, _plain_lines(text), indent)


def _print(console: Console, lines: Sequence[Text], indent: int) -> None:
    console.print(Text("\n" + " " * indent).join(lines))


def wrapped(text: Text, width: int, indent: int = 0) -> list[Text]:
    """A word that is too long sticks out, and is not broken."""
    lines: list[Text] = []
    for own in _plain_lines(text):
        start, cuts = 0, list[int]()
        for word in list(_WORD.finditer(own.plain))[1:]:
            if cell_len(own.plain[start : word.end()]) > width - indent * bool(lines or cuts):
                cuts.append(start := word.start())
        lines += own.divide(cuts)
    for own in lines:
        own.rstrip()
    return lines


def _plain_lines(text: Text) -> list[Text]:
    raw = text.plain
    spans = [Span(len(plain(raw[:start])), len(plain(raw[:end])), style) for start, end, style in text.spans]
    safe = Text(plain(raw), text.style, spans=spans)
    safe.expand_tabs(4)
    return list(safe.split("\n"))


class Table:
    """It breaks no word. Columns that do not fit go on below, beside the first one again."""

    def __init__(
        self, headers: Sequence[str], rows: Iterable[Sequence[Text | str]], right: Collection[str] = ()
    ) -> None:
        self._right = [header in right for header in headers]
        self._rows = [[Text(header, "bold") for header in headers]]
        for row in rows:
            padded = [*row, *[""] * (len(headers) - len(row))]
            self._rows.append([Text(cell) if isinstance(cell, str) else cell for cell in padded])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        columns = list(zip(*self._rows))
        full = [_width(column, sys.maxsize) for column in columns]
        least = [max(_width(column[:1], 0), _width(column[1:], _NARROWEST)) for column in columns]
        room = console.width + _GAP - 1  # a row begins with a space, and ends with no gap
        parts = [[0]]
        for place in range(1, len(columns)):
            if len(parts[-1]) == 1 or sum(least[each] + _GAP for each in (*parts[-1], place)) <= room:
                parts[-1].append(place)
            elif columns[place][0]:  # one with no header only adorns the others
                parts.append([0, place])
        for part in parts:
            widths = {place: full[place] for place in part}
            for _ in range(sum(width + _GAP for width in widths.values()) - room):
                loosest = max(part, key=lambda place: widths[place] - least[place])
                widths[loosest] = max(widths[loosest] - 1, least[loosest])
            yield from (each for row in self._rows for each in self._lines(row, widths))

    def _lines(self, row: Sequence[Text], widths: dict[int, int]) -> Iterator[Text]:
        for cells in zip_longest(*(wrapped(row[place], width) for place, width in widths.items()), fillvalue=Text()):
            text = Text(" ")
            for cell, (place, width) in zip(cells, widths.items()):
                padding = " " * (width - cell.cell_len)
                text += Text.assemble(*((padding, cell) if self._right[place] else (cell, padding)), " " * _GAP)
            text.rstrip()
            yield text


def _width(cells: Iterable[Text], wrapped_at: int) -> int:
    return max((each.cell_len for cell in cells for each in wrapped(cell, wrapped_at)), default=0)


def heading(console: Console, label: str, text: str) -> None:
    line(console, Text.assemble((label, "bold"), " ", text))


def status_text(status: str) -> Text:
    """For one of the outline's statuses."""
    return Text(*_STATUS_WORDS.get(status, (status, "yellow")))

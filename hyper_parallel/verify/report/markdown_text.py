"""Markdown in which whatever users wrote stays text."""

import re
from collections.abc import Iterable, Sequence

from .widgets import plain

_MARKUP = re.compile(r"[\\`*\[\]|&~$]|<(?=[^\s=])|(?<![^\W_])_|_(?![^\W_])|^[#>+=-](?=.)|(?<=^\d)[.)](?= )")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(escaped(cell, in_cell=True) for cell in row)} |" for row in (headers, *rows)]
    return "\n".join([lines[0], "|---" * len(headers) + "|", *lines[1:]])


def bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(item)}" for item in items)


def escaped(text: str, in_cell: bool = False) -> str:
    """On one line. In a cell nothing begins a block, so a minus sign stays plain."""
    line = " ".join(plain(text).split())
    return _MARKUP.sub(lambda mark: "&lt;" if mark[0] == "<" else f"\\{mark[0]}", " " * in_cell + line).strip()


def code(text: str) -> str:
    """A block, in a fence longer than any run of backticks inside it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{plain(text)}\n{fence}"

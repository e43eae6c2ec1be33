"""Pieces of a terminal report. Users' text goes through ``Text``, so brackets in it are never read as markup."""

from collections.abc import Collection

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def new_console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=120)


def line(console: Console, text: Text) -> None:
    console.print(text, soft_wrap=True)  # so that a command can be copied whole


def new_table(*headers: str, right: Collection[str] = ()) -> Table:
    table = Table(box=box.SIMPLE, collapse_padding=True, pad_edge=False)
    for header in headers:
        table.add_column(Text(header), justify="right" if header in right else "left", overflow="fold")
    return table


def verdict(passed: bool) -> Text:
    return Text("pass", "green") if passed else Text("FAIL", "red")


def percent(share: float) -> str:
    """Never rounded up to 100%, nor down to 0%."""
    return f"{int(share * 100)}%" if share >= 0.01 or not share else "<1%"


def spans(lines: Collection[int]) -> list[str]:
    """Line numbers, with those that follow each other as one range."""
    own = set(lines)
    starts, ends = (sorted(line for line in own if line + step not in own) for step in (-1, 1))
    return [f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends)]

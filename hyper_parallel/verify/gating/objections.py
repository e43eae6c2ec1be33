"""Why the gate stays shut. Each is a finding, so that every report format shows it."""

from collections.abc import Iterable
from itertools import islice

from ..results import Finding

_MOST_NAMED = 12


def objection(op: str, kind: str, title: str, true: str, remedy: str, command: str = "") -> Finding:
    return Finding.tell(op, kind, None, title, {"true": true, "next": remedy}, command)


def some(names: Iterable[str], separator: str = ", ") -> str:
    names = iter(names)
    shown, others = list(islice(names, _MOST_NAMED)), sum(1 for _ in names)
    return separator.join(shown) + f"{separator}and {others} more" * bool(others)

"""Why the gate stays shut. Each is a finding, so that every report format shows it."""

from collections.abc import Iterable, Iterator
from itertools import islice

from ..results import Finding

_MOST_NAMED = 12


def objection(op: str, kind: str, title: str, true: str, remedy: str, command: str = "") -> Finding:
    return Finding.tell(op, kind, None, title, {"true": true, "next": remedy}, command)


def told_once(objections: Iterable[Finding]) -> Iterator[Finding]:
    """One edit makes many files stale, and rules may share a file. What differs only in its subject is one finding."""
    alike: dict[tuple[str, ...], dict[str, Finding]] = {}
    for each in objections:
        what = each.kind if each.kind == "stale-report" else each.title
        alike.setdefault((what, each.reproduce, *each.details.values()), {})[each.op] = each
    for first, *others in (own.values() for own in alike.values()):
        details = first.details | ({"also": some(each.op for each in others)} if others else {})
        yield Finding.tell(first.op, first.kind, None, first.title, details, first.reproduce)


def some(names: Iterable[str], separator: str = ", ") -> str:
    names = iter(names)
    shown, others = list(islice(names, _MOST_NAMED)), sum(1 for _ in names)
    return separator.join(shown) + f"{separator}and {others} more" * bool(others)

"""Gate failures. Each is a finding, so that every report format shows it."""

from collections.abc import Iterable, Iterator

from ..results import Finding
from ..results.wording import listed


def gate_failure(op: str, kind: str, title: str, true: str, remedy: str, command: str = "") -> Finding:
    return Finding.tell(op, kind, None, title, {"true": true, "next": remedy}, command)


def merge_alike(failures: Iterable[Finding]) -> Iterator[Finding]:
    """One edit makes many files stale, and rules may share a file. What differs only in its subject is one finding."""
    alike: dict[tuple[str, ...], dict[str, Finding]] = {}
    for each in failures:
        what = each.kind if each.kind == "stale-report" else each.title
        alike.setdefault((what, each.reproduce, *each.details.values()), {})[each.op] = each
    for first, *others in (group.values() for group in alike.values()):
        details = first.details | ({"also": listed(each.op for each in others)} if others else {})
        yield Finding.tell(first.op, first.kind, None, first.title, details, first.reproduce)

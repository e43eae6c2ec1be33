"""A JSON report as a summary for a pull request."""

from collections.abc import Iterable, Iterator

from . import outline
from .coverage_table import coverage_table
from .covered import covered
from .markdown_text import bullets, code, escaped, table
from .outline import Json
from .remarks import remarks

_MAX_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_FOR_REMARKS = 40_000
_MAX_ROWS, _MAX_FINDINGS, _MAX_TEXT = 25, 20, 1500
_REST = "The rest is in the full report."


def markdown_summary(report: Json) -> str:
    """The remarks take their room first, so that no number of findings can crowd out a warning."""
    said = _remarks(report)
    parts = _fitting(_parts(report), _MAX_CHARACTERS - sum(map(len, said)))
    return "\n\n".join([*parts, *said]) + "\n"


def _fitting(parts: Iterable[str], room: int) -> Iterator[str]:
    for part in parts:
        if (room := room - len(part) - 2) < 0:
            yield "\n" + _REST  # the blank line ends a list
            return
        yield part


def _remarks(report: Json) -> list[str]:
    """Each kind has an equal share of the room, and leaves what it does not need to the longer ones."""
    lines = {each.label: [bullets([text[:_MAX_TEXT]]) for text in each.texts] for each in remarks(report, _MAX_ROWS)}
    sections, room = dict.fromkeys(lines, ""), _FOR_REMARKS
    for done, label in enumerate(sorted(lines, key=lambda label: sum(map(len, lines[label])))):
        sections[label] = f"### {label}\n\n" + "\n".join(_fitting(lines[label], room // (len(lines) - done)))
        room -= len(sections[label])
    return list(sections.values())


def _parts(report: Json) -> Iterator[str]:
    units = outline.units(report)
    yield f"## hp-verify: {outline.headline(report)}"
    if lines := bullets(f"{label} {text}"[:_MAX_TEXT] for label, text in covered(report)):
        yield lines
    findings = [*outline.new_findings(report), *(each for each in report["findings"] if each.get("known"))]
    for number, finding in enumerate(findings[:_MAX_FINDINGS], 1):
        about = ", ".join(filter(None, [finding["kind"], finding["blame"] and f"blame: {finding['blame']}"]))
        yield f"### {number}. " + escaped(f"{finding['op']}: {finding.get('title', '')} ({about})"[:_MAX_TEXT])
        details = {"known": finding.get("known"), **(finding.get("details") or {"message": finding["message"]})}
        yield bullets(f"{name}: {text[:_MAX_TEXT]}" for name, text in details.items() if text)
        if finding["reproduce"]:
            yield code(finding["reproduce"])
    yield from _more(len(findings) - _MAX_FINDINGS, "findings")
    by_operator = outline.status_table(units, report["findings"])
    columns = outline.columns_in(by_operator)
    if by_operator:
        rows = [
            [op[:100], *(outline.worst(row[column]) if column in row else "-" for column in columns)]
            for op, row in list(by_operator.items())[:_MAX_ROWS]
        ]
        yield from ("### Checks", table(["operator", *columns], rows))
        yield from _more(len(by_operator) - _MAX_ROWS, "operators")
    if report.get("coverage"):
        headers, *rows = coverage_table(report["coverage"])
        yield from ("### Coverage", table(headers, rows[:_MAX_ROWS]))
        yield from _more(len(rows) - _MAX_ROWS, "rows")


def _more(count: int, what: str) -> Iterator[str]:
    if count > 0:
        yield f"{count:,} more {what} are in the full report."

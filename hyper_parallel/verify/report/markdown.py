"""A JSON report as a summary for a pull request."""

from collections.abc import Iterator

from . import outline
from .coverage_table import coverage_table
from .markdown_text import bullets, code, escaped, table
from .outline import Json

_MAX_CHARACTERS = 60_000  # GitHub refuses a comment of more than 65,536
_MAX_ROWS, _MAX_FINDINGS, _MAX_TEXT = 25, 20, 1500


def markdown_summary(report: Json) -> str:
    parts, length = [], 0
    for part in _parts(report):
        length += len(part) + 2
        if length > _MAX_CHARACTERS:
            parts.append("The rest is in the full report.")
            break
        parts.append(part)
    return "\n\n".join(parts) + "\n"


def _parts(report: Json) -> Iterator[str]:
    units = outline.units(report)
    yield f"## hp-verify: {outline.verdict(report)}"
    if units:
        yield escaped(f"Ran on: {'; '.join(dict.fromkeys(unit.ran_on for unit in units if unit.ran_on))}.")
    findings = sorted(report["findings"], key=lambda finding: bool(finding.get("known")))
    for number, finding in enumerate(findings[:_MAX_FINDINGS], 1):
        about = ", ".join(filter(None, [finding["kind"], finding["blame"] and f"blame: {finding['blame']}"]))
        yield f"### {number}. " + escaped(f"{finding['op']}: {finding.get('title', '')} ({about})"[:_MAX_TEXT])
        details = {"known": finding.get("known"), **(finding.get("details") or {"message": finding["message"]})}
        yield bullets(f"{name}: {text[:_MAX_TEXT]}" for name, text in details.items() if text)
        if finding["reproduce"]:
            yield code(finding["reproduce"])
    yield from _more(len(findings) - _MAX_FINDINGS, "findings")
    glance = outline.glance(units, report["findings"])
    columns = [column for column in outline.COLUMNS if any(column in row for row in glance.values())]
    if glance:
        rows = [
            [op[:100], *(outline.worst(row[column]) if column in row else "-" for column in columns)]
            for op, row in list(glance.items())[:_MAX_ROWS]
        ]
        yield from ("### Checks", table(["operator", *columns], rows))
        yield from _more(len(glance) - _MAX_ROWS, "operators")
    if report.get("coverage"):
        headers, *rows = coverage_table(report["coverage"])
        yield from ("### Coverage", table(headers, rows[:_MAX_ROWS]))
        yield from _more(len(rows) - _MAX_ROWS, "rows")
    if notes := list(dict.fromkeys(report.get("notes", ()))):
        yield from ("### Notes", bullets(note[:_MAX_TEXT] for note in notes[:_MAX_ROWS]))


def _more(count: int, what: str) -> Iterator[str]:
    if count > 0:
        yield f"{count:,} more {what} are in the full report."

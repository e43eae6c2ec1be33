"""A JSON report as one HTML file.

Jenkins serves it with scripts, style sheets and embedded images blocked. So all that carries meaning is a table, an
attribute or inline SVG, and the style sheet only polishes.
"""

import os
from collections import Counter
from itertools import groupby, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..results.verdict import FAILED, INCOMPLETE, PASSED, stored_verdict
from . import outline
from .chart import timing_chart
from .coverage_table import coverage_table
from .covered import covered
from .outline import Json
from .remarks import remarks
from .templates import render

MAX_BYTES = 4_500_000
_MOST_ROWS, _MOST_CHARACTERS = 4000, 4000
_BANNER = {PASSED: "passed", FAILED: "failed", INCOMPLETE: outline.UNCHECKED}


def html_report(report: Json, folder: Path) -> str:
    """``folder`` is where the file will lie, for its links. A large report shows less, failures first."""
    units = outline.units(report)
    by_operator = outline.status_table(units, report["findings"])
    coverage = report.get("coverage")
    headers, *coverage_rows = coverage_table(coverage) if coverage else [[]]
    findings = sorted(report["findings"], key=lambda finding: bool(finding.get("known")))
    first_finding = {finding["op"]: number for number, finding in reversed(list(enumerate(findings, 1)))}
    timed = [check for check in report.get("operators", ()) if any(case["statistics"] for case in check["cases"])]
    values = {
        "report": report,
        "headline": outline.headline(report),
        "banner": _BANNER[stored_verdict(report)],
        "covered": list(covered(report)),
        "remarks": remarks(report, None),
        "status_of": outline.status_of,
        "totals": Counter(unit.status for unit in units),
        "columns": outline.columns_in(by_operator),
        "by_operator": list(by_operator.items()),
        "findings": findings,
        "first_finding": first_finding,
        "failed": [unit for unit in units if unit.status in ("failed", "known") and not unit.finding],
        "skipped": Counter(unit.note for unit in units if unit.status == "skipped").most_common(),
        "coverage_headers": headers,
        "coverage_rows": coverage_rows,
        "survivors": _survivors(report),
        "link": lambda page: _link(page, folder),
        "worst": outline.worst,
        "runs": _runs,
    }
    most = _MOST_ROWS
    while True:
        charts = [timing_chart(check, most // 20 + 1) for check in islice(timed, most // 100 + 1)]
        longest = min(_MOST_CHARACTERS, 200 + 4 * most)
        text = render("report.html.tmpl", most=most, longest=longest, charts=charts, timed=len(timed), **values)
        if len(text.encode()) <= MAX_BYTES or not most:
            return text
        most //= 2


def _survivors(report: Json) -> list[tuple[str, Json]]:
    gated = (report.get("coverage") or {}).get("operators")
    checks = report.get("layouts", ()) if gated is None else gated
    return [(check["op"], each) for check in checks if check.get("mutants") for each in check["mutants"]["survivors"]]


def _link(page: str, folder: Path) -> str:
    """Always relative, so that no report can make it a script or another site."""
    return "./" + quote(Path(os.path.relpath(page, folder)).as_posix())


def _runs(cells: str) -> list[tuple[int, int, Any]]:
    """The start, length and level of each stretch of equal cells in a row of a heat map."""
    found, start = [], 0
    for level, same in groupby(cells):
        found.append((start, len(list(same)), int(level)))
        start += found[-1][1]
    return [run for run in found if run[2]]

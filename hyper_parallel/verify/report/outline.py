"""One flat view of a JSON report's checks, whatever their section. HTML, JUnit and Markdown are drawn from it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

Json = Mapping[str, Any]

COLUMNS = (
    "layouts",
    "computation",
    "communication",
    "fused",
    "operator file",
    "case document",
    "saved tensor",
    "limits",
    "gate",
)
#: The name of a unit for a check that did not pass, though no case of it failed.
AS_A_WHOLE = "as a whole"
_WORST_FIRST = ("failed", "known", "passed", "skipped")


class Unit(NamedTuple):
    """The smallest thing that a report has a verdict on."""

    op: str
    column: str
    #: What was checked, as findings' identities name it.
    scope: str
    name: str
    status: str  # passed, failed, known (it failed, and every finding is accepted) or skipped
    note: str
    ran_on: str


def units(report: Json) -> list[Unit]:
    made = [unit for section, read in _READERS.items() for unit in _section(report, section, read)]
    new = {scope_of(finding) for finding in report["findings"] if not finding.get("known")}
    known = {scope_of(finding) for finding in report["findings"]} - new
    return [unit._replace(status="known") if unit.status == "failed" and unit.scope in known else unit for unit in made]


def scope_of(finding: Json) -> str:
    """The oldest reports have no identities, and only two sections."""
    if "id" in finding:
        return finding["id"].rpartition("#")[0]
    return f"{'layouts' if finding['blame'] == 'layout' else 'precision'}/{finding['op']}"


def worst(statuses: Iterable[str]) -> str:
    return min(statuses, key=_WORST_FIRST.index)


def glance(every: Iterable[Unit], findings: Iterable[Json]) -> dict[str, dict[str, Counter[str]]]:
    """By operator and column, the count of each status. Operators that fail come first."""
    table: dict[str, dict[str, Counter[str]]] = {}
    for unit in every:
        table.setdefault(unit.op, {}).setdefault(unit.column, Counter())[unit.status] += 1
    for finding in (each for each in findings if scope_of(each).startswith("gate/")):
        table.setdefault(finding["op"], {}).setdefault("gate", Counter())["failed"] += 1
    order = {op: (_WORST_FIRST.index(worst(map(worst, row.values()))), -len(row)) for op, row in table.items()}
    return dict(sorted(table.items(), key=lambda item: order[item[0]]))


def verdict(report: Json) -> str:
    count = sum(not finding.get("known") for finding in report["findings"])
    if count:
        return f"FAILED: {count} finding{'s' * (count != 1)}"
    if report["passed"]:
        return "PASSED"
    unfinished = any(check.get("unfinished") for check in report.get("documents", ()))
    return f"FAILED: {'not every case was run' if unfinished else 'nothing was checked'}"


def _section(report: Json, section: str, read: Any) -> Iterator[Unit]:
    for check in report.get(section, ()):
        op, where = check.get("op") or check["name"], check.get("ran_on", "no ranks")
        where = ", ".join(where) if isinstance(where, list) else where
        scope = check.get("scope") or f"{section}/{op}"
        own = [Unit(op, column, scope, name, status, note, where) for column, name, status, note in read(check)]
        # A rank that crashes while it loads a file fails the check, and no case of it.
        if not check["passed"] and not check.get("unfinished") and all(unit.status != "failed" for unit in own):
            own.append(Unit(op, own[0].column if own else _FIRST[section], scope, AS_A_WHOLE, "failed", "", where))
        yield from own


def _layouts(check: Json) -> Iterator[tuple[str, ...]]:
    for mesh in check["meshes"]:
        bad = mesh["wrong"] + mesh["crashed"]
        status = "failed" if bad else "passed" if mesh["accepted"] + mesh["refused"] else "skipped"
        counts = f"{mesh['sound']} sound, {mesh['refused']} refused, {bad} wrong or crashed"
        yield "layouts", f"mesh {mesh['mesh']}", status, f"{counts}, of {mesh['combinations']} combinations"


def _precision(check: Json) -> Iterator[tuple[str, ...]]:
    for row in check["layers"]:
        yield row["layer"], f"{row['layer']}, {row['ranks']} ranks, {row['dtype']}", row["status"], row["note"]


def _operators(check: Json) -> Iterator[tuple[str, ...]]:
    for case in check["cases"]:
        labels = "".join(f", {name}={value}" for name, value in case["labels"].items())
        yield "operator file", f"{check['ranks']} ranks, case {case['number']}{labels}", case["status"], case["note"]


def _documents(check: Json) -> Iterator[tuple[str, ...]]:
    for case in check["cases"]:
        yield "case document", case["id"], case["status"].replace("not-run", "skipped"), case["reason"]


def _comparisons(check: Json) -> Iterator[tuple[str, ...]]:
    yield "saved tensor", check["name"], "passed" if check["passed"] else "failed", check.get("summary", "")


def _limits(check: Json) -> Iterator[tuple[str, ...]]:
    yield "limits", f"{check['chip']}, {check['step']}", "passed" if check["passed"] else "failed", check["case"]


_READERS = {
    "layouts": _layouts,
    "precision": _precision,
    "operators": _operators,
    "documents": _documents,
    "comparisons": _comparisons,
    "limits": _limits,
}
#: The column of a check that has no unit of its own.
_FIRST = {
    "layouts": "layouts",
    "precision": "fused",
    "operators": "operator file",
    "documents": "case document",
    "comparisons": "saved tensor",
    "limits": "limits",
}

"""One flat view of a JSON report's checks, whatever their section. Every format is drawn from it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from ..results import Finding
from ..results.account import Check
from ..results.report import SECTIONS
from ..results.verdict import FAILED, INCOMPLETE, NOT_CHECKED, PASSED, stored_verdict, verdict_of
from ..results.wording import counted, listed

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
    "program",
    "other",
    "gate",
)
#: The name of a unit for a check that did not pass, though no case of it failed.
AS_A_WHOLE = "as a whole"
#: The status of a unit that was owed and did not run.
UNCHECKED = "not checked"
_WORST_FIRST = ("failed", UNCHECKED, "known", "passed", "skipped")
#: Of what did not pass, by the verdict on its findings.
_STATUS = {FAILED: "failed", INCOMPLETE: UNCHECKED, PASSED: "known"}
_FEW = 3


class Unit(NamedTuple):
    """The smallest thing that a report has a verdict on."""

    op: str
    column: str
    #: What was checked, as findings' identities name it.
    scope: str
    name: str
    status: str  # passed, failed, not checked, known (its findings are all accepted) or skipped
    note: str
    ran_on: str
    #: The finding of kind not-checked for which it stands, if it does.
    finding: Json | None = None


def units(report: Json) -> list[Unit]:
    """A unit fails only if a new finding accuses its check. Each reason for not checking is a unit of its own."""
    faults: dict[str, list[Json]] = {}
    unchecked = []
    for finding in report["findings"]:
        if finding["kind"] == NOT_CHECKED:
            scope, title = scope_of(finding), finding.get("title") or NOT_CHECKED
            column = _FIRST.get(scope.partition("/")[0], "other")
            unchecked.append(Unit(finding["op"], column, scope, title, status_of([finding]), "", "", finding))
        else:
            faults.setdefault(scope_of(finding), []).append(finding)
    only_unchecked = {unit.scope for unit in unchecked} - set(faults)
    made = [unit for section in _READERS for unit in _section(report, section, only_unchecked)]
    statuses = dict.fromkeys(only_unchecked, "skipped") | {scope: status_of(own) for scope, own in faults.items()}
    remaining = _STATUS[stored_verdict(report)]
    judged = (
        each._replace(status=statuses.get(each.scope, remaining)) if each.status == "failed" else each for each in made
    )
    return [*judged, *unchecked]


def status_of(findings: Iterable[Json]) -> str:
    return _STATUS[verdict_of(map(Finding.from_dict, findings))]


def check_status(check: Check) -> str:
    return "passed" if check.passed else _STATUS[verdict_of(check.findings)]


def checks_of(report: Json) -> Iterator[Json]:
    return (check for section in SECTIONS for check in report.get(section, ()))


def name_of(check: Json) -> str:
    return check["op"] if "op" in check else check["name"]


def scope_of(finding: Json) -> str:
    """The oldest reports have no identities, and only two sections."""
    if "id" in finding:
        return finding["id"].rpartition("#")[0]
    return f"{'layouts' if finding['blame'] == 'layout' else 'precision'}/{finding['op']}"


def is_gate_failure(finding: Json) -> bool:
    """Whether it is the gate's own."""
    return scope_of(finding).startswith("gate/")


def worst(statuses: Iterable[str]) -> str:
    return min(statuses, key=_WORST_FIRST.index)


def status_table(every: Iterable[Unit], findings: Iterable[Json]) -> dict[str, dict[str, Counter[str]]]:
    """By operator and column, the count of each status. Operators that fail come first."""
    table: dict[str, dict[str, Counter[str]]] = {}
    for unit in every:
        table.setdefault(unit.op, {}).setdefault(unit.column, Counter())[unit.status] += 1
    for finding in (each for each in findings if is_gate_failure(each) and each["kind"] != NOT_CHECKED):
        table.setdefault(finding["op"], {}).setdefault("gate", Counter())[status_of([finding])] += 1
    order = {op: (_WORST_FIRST.index(worst(map(worst, row.values()))), -len(row)) for op, row in table.items()}
    return dict(sorted(table.items(), key=lambda item: order[item[0]]))


def columns_in(table: Mapping[str, Mapping[str, object]]) -> list[str]:
    return [column for column in COLUMNS if any(column in row for row in table.values())]


def headline(report: Json) -> str:
    """The verdict, with the counts behind it."""
    verdict, new = stored_verdict(report), [each for each in report["findings"] if not each.get("known")]
    known = len(report["findings"]) - len(new)
    if verdict == FAILED:
        verdict += f": {counted(len(new), 'new finding' if known else 'finding')}"
    elif verdict == INCOMPLETE:  # the first release's reports do not count what they left out
        cases = sum(each.get("cases", 1) for each in new)
        verdict += f": {counted(cases, 'case')} not checked" if cases else ": not every case was run"
    return verdict + f" ({known:,} known)" * bool(known)


def new_findings(report: Json, merge_unchecked: bool = True) -> list[Json]:
    """Faults, then what was not checked. Many of those with one reason are merged into the first."""
    new = [each for each in report["findings"] if not each.get("known")]
    unchecked: dict[str, list[Json]] = {}
    for finding in (each for each in new if each["kind"] == NOT_CHECKED):
        unchecked.setdefault(finding.get("title") or finding["message"], []).append(finding)
    shown = [each for each in new if each["kind"] != NOT_CHECKED]
    for alike in unchecked.values():
        if len(alike) <= _FEW or not merge_unchecked:
            shown += alike
            continue
        first, *others = alike
        also = f"{counted(len(others), 'finding')} with this reason: {listed((each['op'] for each in others), 12)}"
        shown.append({**first, "details": {**first.get("details", {}), "also": also}})
    return shown


def _section(report: Json, section: str, only_unchecked: set[str]) -> Iterator[Unit]:
    for check in report.get(section, ()):
        op, where = name_of(check), check.get("ran_on", "no ranks")
        where = ", ".join(where) if isinstance(where, list) else where
        scope = check.get("scope") or f"{section}/{op}"
        own = [
            Unit(op, column, scope, name, status if status in ("passed", "failed") else "skipped", note, where)
            for column, name, status, note in _READERS[section](check)
        ]
        # A rank that crashes while it loads a file fails the check, and no case of it.
        is_explained = (
            check.get("unfinished") or scope in only_unchecked or any(unit.status == "failed" for unit in own)
        )
        if not check["passed"] and not is_explained:
            own.append(Unit(op, own[0].column if own else _FIRST[section], scope, AS_A_WHOLE, "failed", "", where))
        yield from own


def _layouts(check: Json) -> Iterator[tuple[str, ...]]:
    for mesh in check["meshes"]:
        bad = mesh["wrong"] + mesh["crashed"]
        status = "failed" if bad else "passed" if mesh["accepted"] + mesh["refused"] else "skipped"
        counts = f"{mesh['sound'] + mesh.get('implied', 0)} sound, {mesh['refused']} refused, {bad} wrong or crashed"
        skipped = "".join(f"; {count} skipped: {reason}" for reason, count in mesh.get("skipped", {}).items())
        yield "layouts", f"mesh {mesh['mesh']}", status, f"{counts}, of {mesh['combinations']} combinations{skipped}"


def _precision(check: Json) -> Iterator[tuple[str, ...]]:
    for row in check["layers"]:
        yield row["layer"], f"{row['layer']}, {row['ranks']} ranks, {row['dtype']}", row["status"], row["note"]


def _operators(check: Json) -> Iterator[tuple[str, ...]]:
    for case in check["cases"]:
        labels = "".join(f", {name}={value}" for name, value in case["labels"].items())
        yield "operator file", f"{check['ranks']} ranks, case {case['number']}{labels}", case["status"], case["note"]


def _documents(check: Json) -> Iterator[tuple[str, ...]]:
    for case in check["cases"]:
        yield "case document", case["id"], case["status"], case["reason"]


def _comparisons(check: Json) -> Iterator[tuple[str, ...]]:
    yield "saved tensor", check["name"], "passed" if check["passed"] else "failed", check.get("summary", "")


def _limits(check: Json) -> Iterator[tuple[str, ...]]:
    yield "limits", f"{check['chip']}, {check['step']}", "passed" if check["passed"] else "failed", check["case"]


def _programs(check: Json) -> Iterator[tuple[str, ...]]:
    account = check["account"]
    status = "failed" if account["failed"] else "passed" if account["passed"] else "skipped"
    yield "program", f"{check['ranks']} ranks", status, f"{counted(check['steps'], 'step')} as on one rank"


_READERS = {
    "layouts": _layouts,
    "precision": _precision,
    "operators": _operators,
    "documents": _documents,
    "comparisons": _comparisons,
    "limits": _limits,
    "programs": _programs,
}
#: The column of a check that has no unit of its own.
_FIRST = {
    "layouts": "layouts",
    "precision": "fused",
    "operators": "operator file",
    "documents": "case document",
    "comparisons": "saved tensor",
    "limits": "limits",
    "programs": "program",
    "gate": "gate",
}

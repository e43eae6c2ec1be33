"""A JSON report as JUnit XML: a suite for each operator, and a test case for each thing that has a verdict."""

from collections.abc import Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from ..results.verdict import NOT_CHECKED, PASSED, stored_verdict
from . import outline
from .outline import Json
from .widgets import plain

_COUNTED = {"failure": "failures", "error": "errors", "skipped": "skipped"}


class _Case(NamedTuple):
    op: str
    column: str
    name: str
    #: failure, error or skipped; None for a pass.
    outcome: str | None = None
    message: str = ""
    kind: str = ""
    text: str = ""


def junit_xml(report: Json) -> str:
    suites: dict[str, list[_Case]] = {}
    for case in _cases(report):
        suites.setdefault(case.op, []).append(case)
    root = ElementTree.Element("testsuites", name="hp-verify")
    totals = _counts([case for own in suites.values() for case in own])
    root.attrib.update({name: count for name, count in totals.items() if name != "skipped"})
    for op, cases in suites.items():
        suite = ElementTree.SubElement(root, "testsuite", name=op, **_counts(cases))  # type: ignore[arg-type]
        for case in cases:
            # Jenkins reads a class name as package.class.
            owner = f"{op.replace('.', '_')}.{case.column.replace(' ', '_')}"
            element = ElementTree.SubElement(suite, "testcase", classname=owner, name=case.name)
            if case.outcome is not None:
                child = ElementTree.SubElement(element, case.outcome, message=case.message)
                child.attrib.update({"type": case.kind} if case.kind else {})
                child.text = case.text
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{plain(ElementTree.tostring(root, "unicode"))}\n'


def _counts(cases: list[_Case]) -> dict[str, str]:
    counts = {name: sum(case.outcome == outcome for case in cases) for outcome, name in _COUNTED.items()}
    return {name: str(count) for name, count in {"tests": len(cases), **counts}.items()}


def _cases(report: Json) -> Iterator[_Case]:
    """A check's faults go in its first failing case. What was not checked is an error, and not a failure."""
    remaining: dict[str, list[Json]] = {}
    for finding in (each for each in report["findings"] if each["kind"] != NOT_CHECKED):
        remaining.setdefault(outline.scope_of(finding), []).append(finding)
    for unit in outline.units(report):
        case = _Case(unit.op, unit.column, unit.name + f" [{unit.ran_on}]" * bool(unit.ran_on))
        if unit.status in ("passed", "skipped"):
            yield case._replace(outcome="skipped", message=unit.note) if unit.status == "skipped" else case
        else:
            yield _failed(
                case, [unit.finding] if unit.finding else remaining.pop(unit.scope, []), unit.status, unit.note
            )
    for finding in (finding for own in remaining.values() for finding in own):
        case = _Case(finding["op"], finding["kind"], finding.get("title") or finding["kind"])
        yield _failed(case, [finding], outline.status_of([finding]), "")
    # The first release's reports have no finding for what they left unchecked.
    if stored_verdict(report) != PASSED and not outline.new_findings(report):
        yield _Case("hp-verify", "run", "the run is complete", "error", outline.headline(report))


def _failed(case: _Case, findings: list[Json], status: str, note: str) -> _Case:
    text = "\n\n".join(
        "\n".join(filter(None, [each["message"], each.get("picture"), each["reproduce"]])) for each in findings
    )
    message = "; ".join(each.get("title") or each["message"] for each in findings) or note
    if status == "known":
        return case._replace(outcome="skipped", message=f"known: {message}", text=text)
    outcome = "error" if status == outline.UNCHECKED else "failure"
    return case._replace(outcome=outcome, message=message, kind=findings[0]["kind"] if findings else "", text=text)

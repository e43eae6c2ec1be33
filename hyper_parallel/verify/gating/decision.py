"""Merges the reports and the coverage data of all jobs, and adds a finding for whatever should stop a merge."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ..files.fingerprints import PACKAGE
from ..files.writing import write_atomically
from ..loading.declarations import is_markdown
from ..results import Finding
from ..results.identity import identity_of
from ..results.stored import StoredReport, merged
from ..results.wording import listed
from . import built_ins, operators, reports, targets
from .code_coverage import CodeCoverage
from .coverage_files import CoverageFile
from .equivalents import obsolete_equivalents
from .evidence import CHOSEN_CASES, ONE_RANK, Evidence, evidence_in
from .failures import gate_failure, merge_alike
from .listing import matching, python_files
from .settings import Settings
from .skipped import DEFAULT_BRANCH, Skipped

_ALL = "(all files)"
_BUILT_IN = "built-in"


def decide(settings: Settings, cobertura: Path | None, coverage_html: Path | None) -> StoredReport:
    failures: list[Finding] = []
    current = reports.CurrentCode()
    report = merged(reports.gather_reports(settings.reports, failures, current))
    data, checks = _coverage_files(settings, current, failures), list(evidence_in(report))
    given = {path.resolve() for pattern in (*settings.reports, *settings.coverage) for path in matching(pattern)}
    skipped = Skipped(report, checks, settings.compare_branch, given)
    code = _code_coverage(settings, data, skipped)
    files = targets.target_files([each for each in settings.targets if each != _BUILT_IN], report)
    table = operators.summarise(checks, report.get("code", {}), code, settings.equivalent_mutants)
    summary: dict[str, Any] = {"operators": table, "total": code and code.figures()}
    least_changed = 100 if settings.compare_branch and settings.changed_lines is None else settings.changed_lines
    if code and least_changed is not None:
        python = [path for path in chain(*files.values()) if not is_markdown(path)]
        summary["changed"] = code.of_change(settings.compare_branch or DEFAULT_BRANCH, python)
    has_total = summary["total"] or not (code and skipped.entries)
    used = {device for own in table for device in own["devices"]} | skipped.devices_excused()
    failures += [
        *reports.outdated_known(report),
        *skipped.failures,
        *built_ins.unspecified_operators(report),
        *(built_ins.unchecked_built_ins(checks, skipped.entries) if _BUILT_IN in settings.targets else ()),
        *targets.unchecked_targets(files, report, checks, skipped),
        *_absent_devices(settings.devices, used),
        *(
            finding
            for name in (("lines", "branches") if has_total else ())
            for finding in operators.missed_code(_ALL, "the source", summary["total"], name, getattr(settings, name))
        ),
        *operators.missed_code("(changed lines)", "the change", summary.get("changed"), "lines", least_changed),
        *operators.missed_thresholds(table, settings.operators, skipped.parts_excused()),
    ]
    if code and cobertura is not None:
        write_atomically(cobertura, code.cobertura)
    if code and coverage_html is not None:
        summary |= _pages(code, coverage_html, report)
    reported = [{"id": identity_of(f"gate/{each.op}", each), **each.to_dict()} for each in merge_alike(failures)]
    notes = [*report.get("notes", ()), *obsolete_equivalents(settings.equivalent_mutants, report)]
    notes += _caveats(settings, checks, data, current)
    result = StoredReport({**report, "findings": [*report["findings"], *reported], "notes": notes, "coverage": summary})
    result.content.update(passed=result.passed, verdict=result.verdict)
    return result


def _code_coverage(settings: Settings, data: Sequence[CoverageFile], skipped: Skipped) -> CodeCoverage | None:
    """Jobs that skipped every target have measured nothing, and lack nothing."""
    if not (data or (settings.coverage and skipped.entries)):
        return None
    unrun = {file for found in skipped.dependencies for file in found.files}
    if any(not entry["files"] for entry in skipped.entries):
        unrun |= set(python_files(PACKAGE))
    return CodeCoverage(data, settings.coverage_config, settings.source, unrun)


def _coverage_files(settings: Settings, current: reports.CurrentCode, failures: list[Finding]) -> list[CoverageFile]:
    """Those that have something to tell. A stale one is still read, as a stale report is."""
    files, remedy = [], "run the job that writes it under coverage, and see that its file dependencies this one"
    found = {pattern: matching(pattern) for pattern in settings.coverage}
    for pattern in (pattern for pattern, paths in found.items() if not paths):
        failures.append(gate_failure(pattern, "missing-report", "coverage data is missing", "no file matches", remedy))
    for path in dict.fromkeys(chain(*found.values())):
        file = CoverageFile(path, current) if path.stat().st_size else None
        if file and file.changed:
            failures.append(reports.stale(path, "the coverage data", file.changed))
        if file and any(map(file.data.lines, file.places)):
            files.append(file)
        # A job of ours may run no code that is measured, as when it compares tensors.
        elif not (file and (file.changed or file.stamps)):
            true = "it has no line of any file that is here"
            failures.append(gate_failure(str(path), "missing-report", "coverage data is empty", true, remedy))
    return files


def _caveats(
    settings: Settings, checks: Sequence[Evidence], data: Sequence[CoverageFile], current: reports.CurrentCode
) -> Iterator[str]:
    if not settings.targets:
        yield "[tool.hp-verify.gate] lists no targets, so a rule or a kernel that no job checks is not noticed"
    for shortfall, runs in ((CHOSEN_CASES, "runs with --case"), (ONE_RANK, "runs on one rank")):
        if names := listed(dict.fromkeys(each.op for each in checks if each.shortfall is shortfall)):
            yield f"{runs} meet no target, no operator's threshold and no required device: {names}"
    if current.left_behind:
        yield f"the jobs read files that git ignores, and that are not here to compare: {listed(current.left_behind)}"
    if undated := [str(file.path) for file in data if not file.stamps]:
        yield f"{listed(undated)} could be of older code: run `hp-verify stamp` on it, in the job that measures"


def _absent_devices(required: Sequence[str], used: Collection[str]) -> Iterator[Finding]:
    for device in dict.fromkeys(required):
        if device not in used:
            true, remedy = (
                f"no report has a check that passed on {device}, whole and on several ranks",
                "run a job there, and pass its report on",
            )
            command = f"hp-verify precision --device {device}"
            yield gate_failure(device, "untested", "a required device was not used", true, remedy, command)


def _pages(code: CodeCoverage, folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    pages = code.write_pages(folder)
    files = {op: [*own.get("rule", ()), *own.get("kernel", ())] for op, own in report.get("code", {}).items()}
    first = {op: next((pages[name] for name in names if name in pages), None) for op, names in files.items()}
    return {"index": str(folder / "index.html"), "pages": {op: page for op, page in first.items() if page}}

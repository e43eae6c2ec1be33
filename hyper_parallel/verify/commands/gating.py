"""``gate`` and ``report``: the commands that read earlier reports."""

import os
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ..files.fingerprints import PACKAGE
from ..files.writing import write_atomically
from ..gating import evidence, operators
from ..gating.code_coverage import CodeCoverage
from ..gating.coverage_files import CoverageFile
from ..gating.listing import matching, python_files
from ..gating.objections import objection, some, told_once
from ..gating.settings import Settings, read_settings
from ..gating.skipped import DEFAULT_BRANCH, Skipped
from ..gating.worth import CHOSEN_CASES, ONE_RANK, Evidence, evidence_in
from ..hosts.devices import BACKENDS
from ..loading.declarations import is_markdown
from ..report.formats import write_formats
from ..results import Finding, Report
from ..results.errors import UsageError
from ..results.identity import identity_of
from ..results.stored import StoredReport, merged, read_report

PathLike = str | os.PathLike[str]

_ALL = "(all files)"
_BUILT_IN = "built-in"


def load_report(*paths: PathLike) -> StoredReport:
    """Read the JSON reports of this or any earlier release, as one."""
    if not paths:
        raise UsageError("name at least one report")
    return StoredReport(merged([read_report(Path(path)) for path in paths]))


def write_report(
    report: Report | StoredReport,
    *,
    json: PathLike | None = None,
    html: PathLike | None = None,
    junit: PathLike | None = None,
    markdown: PathLike | None = None,
) -> None:
    """Write a report in each format that has a path."""
    paths = {"json": json, "html": html, "junit": junit, "markdown": markdown}
    write_formats(report.to_dict(), {name: Path(path) for name, path in paths.items() if path is not None})


def gate(
    reports: Sequence[PathLike] = (),
    *,
    coverage: Sequence[PathLike] = (),
    config: PathLike | None = None,
    devices: Sequence[str] = (),
    compare_branch: str | None = None,
    cobertura: PathLike | None = None,
    coverage_html: PathLike | None = None,
) -> StoredReport:
    """Merge reports and coverage data, and add a finding for whatever should stop a merge.

    ``reports``, ``coverage`` and ``compare_branch`` replace those of the settings, and ``devices`` add to them.
    """
    from ..gating import registry, targets  # they load the operator layer
    from ..gating.equivalents import outlived_equivalents

    settings = read_settings(None if config is None else Path(config))
    settings.reports = _texts(reports) or settings.reports
    settings.coverage = _texts(coverage) or settings.coverage
    settings.compare_branch = compare_branch or settings.compare_branch
    settings.devices += [devices] if isinstance(devices, str) else devices
    if not settings.reports:
        raise UsageError("name the reports, here or as reports = [...] under [tool.hp-verify.gate] in pyproject.toml")
    for device in set(settings.devices) - set(BACKENDS):
        raise UsageError(f"the device must be one of {', '.join(BACKENDS)}, not {device!r}")
    if (cobertura or coverage_html) and not settings.coverage:
        raise UsageError("--cobertura and --coverage-html need coverage data: give --coverage FILE")

    objections: list[Finding] = []
    current = evidence.CurrentCode()
    report = merged(evidence.gather_reports(settings.reports, objections, current))
    data, checks = _coverage_files(settings, current, objections), list(evidence_in(report))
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
    objections += [
        *evidence.outdated_known(report),
        *skipped.objections,
        *registry.unspecified_operators(report),
        *(registry.unchecked_built_ins(checks, skipped.entries) if _BUILT_IN in settings.targets else ()),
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
        write_atomically(Path(cobertura), code.cobertura)
    if code and coverage_html is not None:
        summary |= _pages(code, Path(coverage_html), report)
    told = [{"id": identity_of(f"gate/{each.op}", each), **each.to_dict()} for each in told_once(objections)]
    notes = [*report.get("notes", ()), *outlived_equivalents(settings.equivalent_mutants, report)]
    notes += _blind_spots(settings, checks, data, current)
    result = StoredReport({**report, "findings": [*report["findings"], *told], "notes": notes, "coverage": summary})
    result.content.update(passed=result.passed, verdict=result.verdict)
    return result


def _texts(given: Sequence[PathLike] | PathLike) -> list[str]:
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def _code_coverage(settings: Settings, data: Sequence[CoverageFile], skipped: Skipped) -> CodeCoverage | None:
    """Jobs that skipped every target have measured nothing, and lack nothing."""
    if not (data or (settings.coverage and skipped.entries)):
        return None
    unrun = {file for reach in skipped.reaches for file in reach.files}
    if any(not entry["files"] for entry in skipped.entries):
        unrun |= set(python_files(PACKAGE))
    return CodeCoverage(data, settings.coverage_config, settings.source, unrun)


def _coverage_files(settings: Settings, current: evidence.CurrentCode, objections: list[Finding]) -> list[CoverageFile]:
    """Those that have something to tell. A stale one is still read, as a stale report is."""
    files, remedy = [], "run the job that writes it under coverage, and see that its file reaches this one"
    found = {pattern: matching(pattern) for pattern in settings.coverage}
    for pattern in (pattern for pattern, paths in found.items() if not paths):
        objections.append(objection(pattern, "missing-report", "coverage data is missing", "no file matches", remedy))
    for path in dict.fromkeys(chain(*found.values())):
        file = CoverageFile(path, current) if path.stat().st_size else None
        if file and file.changed:
            objections.append(evidence.stale(path, "the coverage data", file.changed))
        if file and any(map(file.data.lines, file.places)):
            files.append(file)
        # A job of ours may run no code that is measured, as when it compares tensors.
        elif not (file and (file.changed or file.stamps)):
            true = "it has no line of any file that is here"
            objections.append(objection(str(path), "missing-report", "coverage data is empty", true, remedy))
    return files


def _blind_spots(
    settings: Settings, checks: Sequence[Evidence], data: Sequence[CoverageFile], current: evidence.CurrentCode
) -> Iterator[str]:
    if not settings.targets:
        yield "[tool.hp-verify.gate] lists no targets, so a rule or a kernel that no job checks is not noticed"
    for shortfall, runs in ((CHOSEN_CASES, "runs with --case"), (ONE_RANK, "runs on one rank")):
        if names := some(dict.fromkeys(each.op for each in checks if each.shortfall is shortfall)):
            yield f"{runs} meet no target, no operator's threshold and no required device: {names}"
    if current.left_behind:
        yield f"the jobs read files that git ignores, and that are not here to compare: {some(current.left_behind)}"
    if undated := [str(file.path) for file in data if not file.stamps]:
        yield f"{some(undated)} could be of older code: run `hp-verify stamp` on it, in the job that measures"


def _absent_devices(required: Sequence[str], used: Collection[str]) -> Iterator[Finding]:
    for device in dict.fromkeys(required):
        if device not in used:
            true, remedy = (
                f"no report has a check that passed on {device}, whole and on several ranks",
                "run a job there, and pass its report on",
            )
            command = f"hp-verify precision --device {device}"
            yield objection(device, "untested", "a required device was not used", true, remedy, command)


def _pages(code: CodeCoverage, folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    pages = code.write_pages(folder)
    files = {op: [*own.get("rule", ()), *own.get("kernel", ())] for op, own in report.get("code", {}).items()}
    first = {op: next((pages[name] for name in names if name in pages), None) for op, names in files.items()}
    return {"index": str(folder / "index.html"), "pages": {op: page for op, page in first.items() if page}}

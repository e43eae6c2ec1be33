"""``gate`` and ``report``: the commands that read earlier reports."""

import os
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..gating import evidence, operators
from ..gating.code_coverage import CodeCoverage
from ..gating.coverage_files import CoverageFile
from ..gating.objections import objection, some, told_once
from ..gating.settings import Settings, read_settings
from ..hosts.devices import BACKENDS
from ..report.files import write_atomically
from ..report.formats import write_formats
from ..results import Finding, Report
from ..results.identity import identity_of
from ..results.report import SECTIONS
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
    report = merged(evidence.gather_reports(settings.reports, objections))
    data = _coverage_files(settings, objections)
    code = CodeCoverage(data, settings.coverage_config, settings.source) if data else None
    files = targets.target_files([each for each in settings.targets if each != _BUILT_IN], report)
    summary: dict[str, Any] = {"operators": operators.summarise(report, code, settings.equivalent_mutants)}
    summary["total"] = code and code.figures()
    least_changed = 100 if settings.compare_branch and settings.changed_lines is None else settings.changed_lines
    if code and least_changed is not None:
        summary["changed"] = code.of_change(settings.compare_branch or "origin/main", chain(*files.values()))
    objections += [
        *registry.unspecified_operators(report),
        *(registry.unchecked_built_ins(report) if _BUILT_IN in settings.targets else ()),
        *targets.unchecked_targets(files, report),
        *_absent_devices(settings.devices, operators.devices_used(report)),
        *operators.missed_code(_ALL, "the source", summary["total"], "lines", settings.lines),
        *operators.missed_code(_ALL, "the source", summary["total"], "branches", settings.branches),
        *operators.missed_code("(changed lines)", "the change", summary.get("changed"), "lines", least_changed),
        *operators.missed_thresholds(summary["operators"], settings.operators),
    ]
    if code and cobertura is not None:
        write_atomically(Path(cobertura), code.cobertura)
    if code and coverage_html is not None:
        summary |= _pages(code, Path(coverage_html), report)
    told = [{"id": identity_of(f"gate/{each.op}", each), **each.to_dict()} for each in told_once(objections)]
    notes = [*report.get("notes", ()), *_blind_spots(settings, report, data)]
    result = StoredReport({**report, "findings": [*report["findings"], *told], "notes": notes, "coverage": summary})
    result.content.update(passed=result.passed, verdict=result.verdict)
    return result


def _texts(given: Sequence[PathLike] | PathLike) -> list[str]:
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def _coverage_files(settings: Settings, objections: list[Finding]) -> list[CoverageFile]:
    """Those that have something to tell. A stale one is still read, as a stale report is."""
    files, remedy = [], "run the job that writes it under coverage, and see that its file reaches this one"
    found = {pattern: evidence.matching(pattern) for pattern in settings.coverage}
    for pattern in (pattern for pattern, paths in found.items() if not paths):
        objections.append(objection(pattern, "missing-report", "coverage data is missing", "no file matches", remedy))
    current = evidence.CurrentCode()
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


def _blind_spots(settings: Settings, report: dict[str, Any], data: Sequence[CoverageFile]) -> Iterator[str]:
    if not settings.targets:
        yield "[tool.hp-verify.gate] lists no targets, so a rule or a kernel that no job checks is not noticed"
    checks = [check for section in SECTIONS for check in report.get(section, ())]
    if narrowed := dict.fromkeys(check["op"] for check in checks if check.get("only") and "op" in check):
        yield f"runs with --case meet no target and no operator's threshold: {some(narrowed)}"
    if undated := [str(file.path) for file in data if not file.stamps]:
        yield f"{some(undated)} could be of older code: run `hp-verify stamp` on it, in the job that measures"


def _absent_devices(required: Sequence[str], used: Collection[str]) -> Iterator[Finding]:
    for device in dict.fromkeys(required):
        if device not in used:
            true, remedy = f"no report has a check that passed on {device}", "run a job there, and pass its report on"
            command = f"hp-verify precision --device {device}"
            yield objection(device, "untested", "a required device was not used", true, remedy, command)


def _pages(code: CodeCoverage, folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    pages = code.write_pages(folder)
    files = {op: [*own.get("rule", ()), *own.get("kernel", ())] for op, own in report.get("code", {}).items()}
    first = {op: next((pages[name] for name in names if name in pages), None) for op, names in files.items()}
    return {"index": str(folder / "index.html"), "pages": {op: page for op, page in first.items() if page}}

"""``gate`` and ``report``: the commands that read earlier reports."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..gating import evidence, operators
from ..gating.code_coverage import CodeCoverage
from ..gating.objections import objection
from ..gating.settings import DEVICES, Settings, read_settings
from ..report.files import write_atomically
from ..report.formats import write_formats
from ..results import Finding, Report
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
    from ..gating.registry import unspecified_operators  # it loads the operator layer

    settings = read_settings(None if config is None else Path(config))
    settings.reports = _texts(reports) or settings.reports
    settings.coverage = _texts(coverage) or settings.coverage
    settings.compare_branch = compare_branch or settings.compare_branch
    settings.devices += [devices] if isinstance(devices, str) else devices
    if not settings.reports:
        raise UsageError("name the reports, here or as reports = [...] under [tool.hp-verify.gate] in pyproject.toml")
    for device in set(settings.devices) - set(DEVICES):
        raise UsageError(f"the device must be one of {', '.join(DEVICES)}, not {device!r}")
    if (cobertura or coverage_html) and not settings.coverage:
        raise UsageError("--cobertura and --coverage-html need coverage data: give --coverage FILE")

    objections: list[Finding] = []
    report = merged(evidence.gather_reports(settings.reports, objections))
    code = _code_coverage(settings, objections)
    summary: dict[str, Any] = {"operators": operators.summarise(report, code, settings.equivalent_mutants)}
    summary["total"] = code and code.figures()
    least_changed = 100 if compare_branch and settings.changed_lines is None else settings.changed_lines
    if code and least_changed is not None:
        summary["changed"] = code.changed_lines(settings.compare_branch or "origin/main")
    objections += [
        *unspecified_operators(
            [own["op"] for own in summary["operators"] if own["layouts"]], _BUILT_IN in settings.targets
        ),
        *evidence.unchecked_files([each for each in settings.targets if each != _BUILT_IN], report),
        *_absent_devices(settings.devices, summary["operators"]),
        *operators.missed_code(_ALL, "the source", summary["total"], "lines", settings.lines),
        *operators.missed_code(_ALL, "the source", summary["total"], "branches", settings.branches),
        *operators.missed_code("(changed lines)", "the change", summary.get("changed"), "lines", least_changed),
        *operators.missed_thresholds(summary["operators"], settings.operators),
    ]
    if code and cobertura is not None:
        write_atomically(Path(cobertura), code.cobertura)
    if code and coverage_html is not None:
        summary |= _pages(code, Path(coverage_html), report)
    told = [{"id": identity_of(f"gate/{each.op}", each), **asdict(each)} for each in objections]
    result = StoredReport({**report, "findings": [*report["findings"], *told], "coverage": summary})
    result.content["passed"] = result.passed
    return result


def _texts(given: Sequence[PathLike] | PathLike) -> list[str]:
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]


def _code_coverage(settings: Settings, objections: list[Finding]) -> CodeCoverage | None:
    files, remedy = [], "run the job that writes it under coverage, and see that its file reaches this one"
    for pattern in settings.coverage:
        found = evidence.matching(pattern)
        files += [path for path in found if path.stat().st_size]
        if not found or not all(path.stat().st_size for path in found):
            true = "a file is empty" if found else "no file matches"
            objections.append(objection(pattern, "missing-report", "coverage data is missing", true, remedy))
    code = CodeCoverage(files, settings.coverage_config, settings.source) if files else None
    if code and code.is_empty:
        true = "it has no line of any file that is here"
        objections.append(objection(str(files[0]), "missing-report", "coverage data is empty", true, remedy))
        return None
    return code


def _absent_devices(required: Sequence[str], checked: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    for device in dict.fromkeys(required):
        if not any(device in own["devices"] for own in checked):
            true, remedy = f"no report has a check that passed on {device}", "run a job there, and pass its report on"
            command = f"hp-verify precision --device {device}"
            yield objection(device, "untested", "a required device was not used", true, remedy, command)


def _pages(code: CodeCoverage, folder: Path, report: dict[str, Any]) -> dict[str, Any]:
    pages = code.write_pages(folder)
    files = {op: [*own.get("rule", ()), *own.get("kernel", ())] for op, own in report.get("code", {}).items()}
    first = {op: next((pages[name] for name in names if name in pages), None) for op, names in files.items()}
    return {"index": str(folder / "index.html"), "pages": {op: page for op, page in first.items() if page}}

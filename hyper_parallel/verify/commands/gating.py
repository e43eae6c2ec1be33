"""``gate`` and ``report``: the commands that read earlier reports."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..checks.options import PathLike
from ..gating.settings import read_settings
from ..hosts.devices import BACKENDS
from ..report.formats import write_formats
from ..results import Report
from ..results.errors import UsageError
from ..results.stored import StoredReport, merged, read_report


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
    write_formats(report, {name: Path(path) for name, path in paths.items() if path is not None})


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
    from ..gating.decision import decide  # it loads the operator layer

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

    return decide(settings, *(None if path is None else Path(path) for path in (cobertura, coverage_html)))


def _texts(given: Sequence[PathLike] | PathLike) -> list[str]:
    return [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]

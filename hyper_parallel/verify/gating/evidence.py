"""Whether the reports are all there, and are about the code as it is now."""

import glob
import shlex
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..fingerprints import PACKAGE_NAME, digest, name_of, path_of
from ..results import Finding
from ..results.report import SECTIONS
from ..results.stored import read_report
from .objections import objection, some

Json = dict[str, Any]

_RERUN = "run the job that writes it, and see that its file reaches this one"


def matching(pattern: str) -> list[Path]:
    """A file's own name comes first, since it may hold brackets."""
    return [Path(pattern)] if Path(pattern).exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))


def gather_reports(patterns: Sequence[str], objections: list[Finding]) -> list[Json]:
    """A stale report is still read: its findings count."""
    reports, current = [], cache(lambda name: digest(path_of(name)))
    for pattern in patterns:
        if not matching(pattern):
            objections.append(
                objection(pattern, "missing-report", "there is no such report", "no file matches", _RERUN)
            )
    for path in {path.resolve(): path for pattern in patterns for path in matching(pattern)}.values():
        if path.is_file() and path.stat().st_size < 64 and not path.read_bytes().strip(b" \r\n\t{}"):
            objections.append(
                objection(str(path), "missing-report", "the report is empty", "it has no content", _RERUN)
            )
            continue
        report = read_report(path)
        reports.append(report)
        objections += _unfinished(path, report)
        sources = report.get("sources", {})
        changed = [name for name, recorded in sources.items() if current(name) != recorded]
        if changed or PACKAGE_NAME not in sources:
            why = f"since it was written, this has changed or gone: {some(changed)}"
            true = why if changed else "it does not record what it checked"
            objections.append(objection(str(path), "stale-report", "the report is stale", true, "run its job again"))
    objections += _missing_shards(reports)
    return reports


def _unfinished(path: Path, report: Json) -> Iterator[Finding]:
    is_empty = not any(report.get(section) for section in SECTIONS)
    if is_empty or (not report["passed"] and all(finding.get("known") for finding in report["findings"])):
        reasons = [check["unfinished"] for check in report.get("documents", ()) if check.get("unfinished")]
        title = "the report is incomplete" if reasons else "the report is empty"
        true = "; ".join(reasons) or "its run checked nothing"
        yield objection(str(path), "missing-report", title, true, "run its job where every case can run")


def _missing_shards(reports: Sequence[Json]) -> Iterator[Finding]:
    runs: dict[tuple[str, int], set[int]] = {}
    for shard in (report["shard"] for report in reports if report.get("shard")):
        runs.setdefault((shard["of"], shard["count"]), set()).add(shard["index"])
    for (of, count), present in runs.items():
        absent = (f"{index}/{count}" for index in range(1, min(count, 10_000) + 1) if index not in present)
        if names := some(absent):
            yield objection(of, "missing-report", "a shard has no report", f"missing: {names}", _RERUN)


def unchecked_files(patterns: Sequence[str], report: Json) -> Iterator[Finding]:
    for pattern in patterns:
        if not matching(pattern):
            yield objection(pattern, "untested", "no file matches this target", "targets lists it", "correct targets")
        for name in (name_of(path) for path in matching(pattern) if path.name != "__init__.py"):
            if name not in report.get("sources", {}):
                true = f"it matches the target {pattern!r}, and no report rests on it"
                command = shlex.join(["hp-verify", "run", name])
                yield objection(name, "untested", "no job checks this file", true, "add it to a job's targets", command)

"""Whether the reports are all there, and are about the code as it is now."""

import glob
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..fingerprints import PACKAGE_NAME, digest, digest_of_data, path_of
from ..report import outline
from ..results import Finding
from ..results.report import SECTIONS
from ..results.stored import read_report, shards_of
from .objections import objection, some

Json = dict[str, Any]

_RERUN = "run the job that writes it, and see that its file reaches this one"


def matching(pattern: str) -> list[Path]:
    """A file's own name comes first, since it may hold brackets."""
    return [Path(pattern)] if Path(pattern).exists() else sorted(map(Path, glob.glob(pattern, recursive=True)))


def python_files(path: Path) -> list[Path]:
    """Those in a folder, or the file itself."""
    return sorted(path.rglob("*.py")) if path.is_dir() else [path] * path.exists()


class CurrentCode:
    """The files as they are now. Each is read once, since every job's evidence rests on the whole package."""

    def __init__(self) -> None:
        self._digest = cache(lambda name: digest(path_of(name)))

    def changed_since(self, sources: Mapping[str, str]) -> list[str]:
        return [name for name, recorded in sources.items() if self._digest(name) != recorded]


def stale(path: Path, what: str, changed: Sequence[str]) -> Finding:
    remedy = "run its job again"
    if PACKAGE_NAME in changed:
        remedy += ", with the same version of hyper_parallel as here"
    elif not any(path_of(name).exists() for name in changed):
        remedy += ", or run the gate in the folder in which that job ran"
    true = f"since it was written, this has changed or gone: {some(changed)}"
    return objection(str(path), "stale-report", f"{what} is stale", true, remedy)


def gather_reports(patterns: Sequence[str], objections: list[Finding]) -> list[Json]:
    """A stale report is still read: its findings count."""
    reports: dict[Path, Json] = {}
    current = CurrentCode()
    for pattern in dict.fromkeys(patterns):
        found = {path: reports.get(path.resolve()) or _read(path) for path in matching(pattern)}
        # A pattern may catch the gate's own verdict of last time, which is no job's report.
        found = {path: own for path, own in found.items() if not own.get("coverage") or Path(pattern) == path}
        if not found:
            objections.append(
                objection(pattern, "missing-report", "there is no such report", "no file matches", _RERUN)
            )
        for path, report in found.items():
            if not report:
                objections.append(objection(str(path), "missing-report", "the report is empty", "it is blank", _RERUN))
            elif path.resolve() not in reports:
                reports[path.resolve()] = report
                objections += [*_unfinished(path, report), *_outdated(path, report, current)]
    objections += _missing_shards(list(reports.values()))
    return list(reports.values())


def _read(path: Path) -> Json:
    is_blank = path.is_file() and path.stat().st_size < 64 and not path.read_bytes().strip(b" \r\n\t{}")
    return {} if is_blank else read_report(path)


def _outdated(path: Path, report: Json, current: CurrentCode) -> Iterator[Finding]:
    # Tensor files often stay behind on the job's machine, so only those that are here can be told to differ.
    data = [name for name, own in report.get("data", {}).items() if digest_of_data(path_of(name)) not in (own, None)]
    if changed := [*current.changed_since(report.get("sources", {})), *data]:
        yield stale(path, "the report", changed)
    elif PACKAGE_NAME not in report.get("sources", {}):
        true = "it does not record what it checked"
        yield objection(str(path), "stale-report", "the report is stale", true, "run its job again")


def _unfinished(path: Path, report: Json) -> Iterator[Finding]:
    reasons = [check["unfinished"] for check in report.get("documents", ()) if check.get("unfinished")]
    is_empty = not any(report.get(section) for section in SECTIONS)
    told = {outline.scope_of(finding) for finding in report["findings"]}
    idle = [unit.op for unit in outline.units(report) if unit.name == outline.AS_A_WHOLE and unit.scope not in told]
    reasons += [f"no case of {some(idle)} was run"] * bool(idle)
    if reasons or is_empty or (not report["passed"] and all(finding.get("known") for finding in report["findings"])):
        title = "the report is incomplete" if reasons else "the report is empty"
        true = "; ".join(reasons) or "its run checked nothing"
        yield objection(str(path), "missing-report", title, true, "run its job where every case can run")


def _missing_shards(reports: Sequence[Json]) -> Iterator[Finding]:
    runs: dict[tuple[str, int], set[int]] = {}
    for shard in (shard for report in reports for shard in shards_of(report)):
        runs.setdefault((shard["of"], int(shard["count"])), set()).add(shard["index"])
    for (of, count), present in runs.items():
        absent = (f"{index}/{count}" for index in range(1, min(count, 10_000) + 1) if index not in present)
        if names := some(absent):
            remedy = f"{_RERUN}; the shards of a run have the same targets and options"
            yield objection(of, "missing-report", "a shard has no report", f"missing: {names}", remedy)

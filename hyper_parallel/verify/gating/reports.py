"""Whether the reports are all there, and are about the code as it is now."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ..files.fingerprints import PACKAGE_NAME, digest, digest_of_data, path_of
from ..files.git import ignored
from ..results import Finding
from ..results.report import SECTIONS
from ..results.stored import read_report, shards_of
from ..results.verdict import NOT_CHECKED
from ..results.wording import listed
from .failures import gate_failure
from .listing import matching

Json = dict[str, Any]

_RERUN = "run the job that writes it, and see that its file dependencies this one"


class CurrentCode:
    """The files as they are now. Each is read once, since every job's evidence rests on the whole package."""

    def __init__(self) -> None:
        self._digest = cache(lambda name: digest(path_of(name)))
        #: Those that git ignores, and that are not here to be compared.
        self.left_behind: dict[str, None] = {}

    def changed_since(self, sources: Mapping[str, str]) -> list[str]:
        changed = [name for name, recorded in sources.items() if self._digest(name) != recorded]
        # A job's build products stay behind on its machine.
        absent = ignored([Path(name) for name in changed if self._digest(name) is None])
        self.left_behind |= dict.fromkeys(name for name in changed if Path(name) in absent)
        return [name for name in changed if name not in self.left_behind]


def stale(path: Path, what: str, changed: Sequence[str]) -> Finding:
    remedy = "run its job again"
    if PACKAGE_NAME in changed:
        remedy += ", with the same version of hyper_parallel as here"
    elif not any(path_of(name).exists() for name in changed):
        remedy += ", or run the gate in the folder in which that job ran"
    true = f"since it was written, this has changed or gone: {listed(changed)}"
    return gate_failure(str(path), "stale-report", f"{what} is stale", true, remedy)


def gather_reports(patterns: Sequence[str], failures: list[Finding], current: CurrentCode | None = None) -> list[Json]:
    """A stale report is still read: its findings count."""
    reports: dict[Path, Json] = {}
    current = current or CurrentCode()
    for pattern in dict.fromkeys(patterns):
        found = {path: reports.get(path.resolve()) or _read(path) for path in matching(pattern)}
        # A pattern may catch the gate's own verdict of last time, which is no job's report.
        found = {path: own for path, own in found.items() if not own.get("coverage") or Path(pattern) == path}
        if not found:
            failures.append(
                gate_failure(pattern, "missing-report", "there is no such report", "no file matches", _RERUN)
            )
        for path, report in found.items():
            if not report:
                failures.append(gate_failure(str(path), "missing-report", "the report is empty", "it is blank", _RERUN))
            elif path.resolve() not in reports:
                reports[path.resolve()] = report
                failures += [*_empty(path, report), *_outdated(path, report, current)]
    failures += _missing_shards(list(reports.values()))
    return list(reports.values())


def _read(path: Path) -> Json:
    is_blank = path.is_file() and path.stat().st_size < 64 and not path.read_bytes().strip(b" \r\n\t{}")
    return {} if is_blank else read_report(path)


def _outdated(path: Path, report: Json, current: CurrentCode) -> Iterator[Finding]:
    # Tensor files often stay behind on the job's machine, so only those that are here can be compared.
    data = [name for name, own in report.get("data", {}).items() if digest_of_data(path_of(name)) not in (own, None)]
    if changed := [*current.changed_since(report.get("sources", {})), *data]:
        yield stale(path, "the report", changed)
    elif PACKAGE_NAME not in report.get("sources", {}):
        true = "it does not record what it checked"
        yield gate_failure(str(path), "stale-report", "the report is stale", true, "run its job again")


def _empty(path: Path, report: Json) -> Iterator[Finding]:
    """A run that checked nothing has a finding that says so, unless it is from the first release."""
    if not any(report.get(name) for name in (*SECTIONS, "findings", "unaffected")):
        true, remedy = "its run checked nothing", "run its job where every case can run"
        yield gate_failure(str(path), "missing-report", "the report is empty", true, remedy)


def outdated_known(report: Json) -> Iterator[Finding]:
    for file, command in report.get("outdated_known", {}).items():
        true = "an entry of version 1 excuses any case with its cause, so a new fault could hide behind it"
        remedy = "upgrade the file with the command below, and commit it"
        yield gate_failure(file, NOT_CHECKED, "the known findings need an upgrade", true, remedy, command)


def _missing_shards(reports: Sequence[Json]) -> Iterator[Finding]:
    runs: dict[tuple[str, int], set[int]] = {}
    for shard in (shard for report in reports for shard in shards_of(report)):
        runs.setdefault((shard["of"], int(shard["count"])), set()).add(shard["index"])
    for (of, count), present in runs.items():
        absent = (f"{index}/{count}" for index in range(1, min(count, 10_000) + 1) if index not in present)
        if names := listed(absent):
            remedy = f"{_RERUN}; the shards of a run have the same targets and options"
            yield gate_failure(of, "missing-report", "a shard has no report", f"missing: {names}", remedy)

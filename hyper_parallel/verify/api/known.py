"""``--known`` and ``--write-known``: a list of accepted findings, so that only new ones fail a run."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..report.files import write_atomically
from ..results import KnownFinding, Report
from ..results.identity import scope_in
from ..results.report import strict_json

VERSION = 1
MAX_BYTES = 4 << 20
FIRST_REASON = "it was there when this list was made, and has not been examined"


def accept_known(report: Report, known: str | os.PathLike[str]) -> Report:
    """Mark the report's findings that the file lists, so that they do not fail it, and note the stale entries."""
    return apply(report, read(Path(known)))


def write_known(report: Report, known: str | os.PathLike[str]) -> Report:
    """Add the report's findings to the file, which need not exist, and accept them. Its entries are all kept."""
    path = Path(known)
    entries = {entry.id: entry for entry in read_if_present(path)}
    before = len(entries)
    for identified in report.identified():
        titles = {identity: finding.title for identity, finding in identified}
        for identity, count in Counter(identity for identity, _ in identified).items():
            entry = entries.get(identity) or KnownFinding(identity, FIRST_REASON, titles[identity])
            entries[identity] = replace(entry, count=max(entry.count, count))
    rows = [asdict(entries[identity]) for identity in sorted(entries)]
    rows = [{name: value for name, value in row.items() if value not in (1, "")} for row in rows]
    write_atomically(path, strict_json({"version": VERSION, "findings": rows}, ensure_ascii=False))
    added = len(entries) - before
    report.notes.append(
        f"{path} lists {len(entries)} findings, {added} of them new" + "; give each a reason" * (added > 0)
    )
    return apply(report, list(entries.values()))


def apply(report: Report, entries: Sequence[KnownFinding]) -> Report:
    by_identity = {entry.id: entry for entry in entries}
    failing: set[str] = set()
    for identified in report.identified():
        used: Counter[str] = Counter()
        for identity, finding in identified:
            entry = by_identity.get(identity)
            used[identity] += 1
            finding.known = entry.reason if entry and used[identity] <= entry.count else None
        failing.update(used)
    # One file serves many commands, so an entry about something that this run did not check is not stale.
    checked = report.scopes()
    report.stale = [entry for entry in entries if entry.id not in failing and scope_in(entry.id) in checked]
    if others := sum(entry.id not in failing and scope_in(entry.id) not in checked for entry in entries):
        report.notes.append(f"{others} known findings are about what this run did not check")
    return report


def read_if_present(path: Path) -> list[KnownFinding]:
    return read(path) if path.is_file() and path.stat().st_size else []


def read(path: Path) -> list[KnownFinding]:
    content = _parsed(path)
    if not isinstance(content, dict) or "version" not in content or not isinstance(content.get("findings"), list):
        raise UsageError(f'{path} is no list of known findings: it needs "version" and "findings"; see --write-known')
    if content["version"] != VERSION or content["version"] is True:
        raise UsageError(f"{path} has format version {content['version']!r}, and this release reads version {VERSION}")
    entries = [_entry(row, f"{path}, entry {number}") for number, row in enumerate(content["findings"], 1)]
    for identity, count in Counter(entry.id for entry in entries).items():
        if count > 1:
            raise UsageError(f'{path} lists {identity!r} {count} times; keep one entry, with a "count" if need be')
    return entries


def _parsed(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}; --write-known writes the first file") from error
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a list of known findings")
    try:
        return json.loads(data)  # from bytes, it reads UTF-8 and UTF-16, with or without a mark
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not JSON: {error}") from error


def _entry(row: Any, where: str) -> KnownFinding:
    if not isinstance(row, dict) or not isinstance(row.get("id"), str) or "#" not in row["id"]:
        raise UsageError(f'{where} needs an "id", copied from a finding')
    if unknown := sorted(row.keys() - {"id", "reason", "title", "count"}):
        raise UsageError(f"{where} has the field {unknown[0]!r}; the fields are id, reason, title and count")
    if not isinstance(row.get("reason"), str) or not row["reason"].strip():
        raise UsageError(f'{where} ({row["id"]!r}) needs a "reason" for accepting it')
    count = row.get("count", 1)
    if type(count) is not int or count < 1:
        raise UsageError(f'{where}: "count" must be a whole number from 1, not {count!r}')
    return KnownFinding(row["id"].strip(), row["reason"].strip(), str(row.get("title") or ""), count)

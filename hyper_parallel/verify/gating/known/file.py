"""Reads and writes a file of known findings: the entries, for a person to review, and a packed line for each check."""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...files.writing import write_atomically
from ...results.errors import UsageError
from ...results.identity import scope_in
from ...results.known import KnownFinding, KnownFindings, Place
from ...results.report import strict_json
from .packing import packed, unpacked

VERSION = 2
MAX_BYTES = 4 << 20
_PLAN = "plan"
_FIELDS = ("id", "reason", "title", "count", "file", "cases", "example")


def read_if_present(path: Path) -> KnownFindings:
    return read(path) if path.is_file() and path.stat().st_size else KnownFindings()


def read(path: Path) -> KnownFindings:
    content = _parsed(path)
    if not isinstance(content, dict) or "version" not in content or not isinstance(content.get("findings"), list):
        raise UsageError(f'{path} is no list of known findings: it needs "version" and "findings"; see --write-known')
    if content["version"] not in (1, VERSION) or content["version"] is True:
        raise UsageError(f"{path} has format version {content['version']!r}, and this release reads up to {VERSION}")
    entries = [_entry(row, f"{path}, entry {number}") for number, row in enumerate(content["findings"], 1)]
    for (identity, _), count in Counter((entry.id, entry.file) for entry in entries).items():
        if count > 1:
            raise UsageError(f'{path} lists {identity!r} {count} times; keep one entry, with a "count" if need be')
    known, records = KnownFindings(entries), content.get("records")
    for place in dict.fromkeys(_place(entry) for entry in entries if entry.failing is not None):
        try:
            rows = [(way, fault, "/".join(parts)) for *parts, fault, way in unpacked(records[_key(place)])]  # type: ignore[index]
        except (ValueError, TypeError, LookupError) as error:  # or every case would count as one that had not run
            advice = 'restore it, or delete "cases" from its entries and run with --write-known'
            raise UsageError(
                f'{path}: the line of "records" for {_key(place)!r} is missing or damaged; {advice}'
            ) from error
        known.passed[place] = {case for _, fault, case in rows if not fault}
        known.plans.update((place, plan) for plan, fault, _ in rows if fault == _PLAN)
        for number, entry in enumerate(entries):
            if entry.failing is not None and _place(entry) == place:
                failing = frozenset((case, way) for way, fault, case in rows if fault == _fault(entry))
                entries[number] = replace(entry, failing=failing)
    return known


def write(path: Path, known: KnownFindings) -> None:
    entries = sorted(known.entries, key=lambda entry: (entry.id, entry.file))
    rows = {place: [[*case.split("/"), "", ""] for case in known.passed[place]] for place in sorted(known.passed)}
    for entry in entries:
        for case, way in entry.failing or ():
            rows[_place(entry)].append([*case.split("/"), _fault(entry), way])
    for place in rows.keys() & known.plans.keys():
        rows[place].append([_PLAN, known.plans[place]])
    records = {_key(place): packed(own) for place, own in rows.items()}
    content = {"version": VERSION, "findings": list(map(_row, entries)), "records": records}
    text = strict_json(content, ensure_ascii=False)
    if len(text.encode(errors="replace")) > MAX_BYTES:
        raise UsageError(f"{path} would be over {MAX_BYTES >> 20} MB; keep a file for each job, or lower --effort")
    write_atomically(path, text)


def _place(entry: KnownFinding) -> Place:
    return scope_in(entry.id), entry.file


def _fault(entry: KnownFinding) -> str:
    return entry.id[entry.id.rindex("#") :]


def _key(place: Place) -> str:
    return " in ".join(filter(None, place))


def _row(entry: KnownFinding) -> dict[str, Any]:
    row = {name: value for name, value in entry.to_dict().items() if value not in (1, "")}
    if entry.failing is not None:
        row["cases"] = len(entry.cases)
    if entry.cases:
        row["example"] = min(entry.cases, key=lambda case: (len(case), case))
    return row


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
    if unknown := sorted(row.keys() - set(_FIELDS)):
        raise UsageError(f"{where} has the field {unknown[0]!r}; the fields are {', '.join(_FIELDS)}")
    if not isinstance(row.get("reason"), str) or not row["reason"].strip():
        raise UsageError(f'{where} ({row["id"]!r}) needs a "reason" for accepting it')
    count = row.get("count", 1)
    if type(count) is not int or count < 1:
        raise UsageError(f'{where}: "count" must be a whole number from 1, not {count!r}')
    failing = frozenset[tuple[str, str]]() if "cases" in row else None
    title, file = (str(row.get(name) or "") for name in ("title", "file"))
    return KnownFinding(row["id"].strip(), row["reason"].strip(), title, count, file, failing)

"""Reads and writes a file of known findings. Long lists of cases are packed, so that a person can review the rest."""

import base64
import json
import zlib
from collections import Counter
from os.path import commonprefix
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..report.files import write_atomically
from ..results.known import KnownFinding, KnownFindings, Place
from ..results.report import strict_json

VERSION = 2
MAX_BYTES = 4 << 20
_MAX_UNPACKED_BYTES = 64 << 20
_MOST_UNPACKED = 6
_IN = " in file "
_FIELDS = ("id", "reason", "title", "count", "file", "cases", "failing")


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
    passed = content.get("passed", {})
    if not isinstance(passed, dict):
        raise _damaged(f'{path}, "passed"')
    known = KnownFindings(entries)
    for key, packed in passed.items():
        scope, _, file = key.partition(_IN)
        known.passed[scope, file] = {case for case, _ in _unpacked(packed, f"{path}, {key!r}")}
    for entry in entries:  # or every case would count as one that had not run
        if entry.failing is not None and (entry.id.rpartition("#")[0], entry.file) not in known.passed:
            raise _damaged(f'{path}: the line of "passed" for {entry.id!r}')
    return known


def write(path: Path, known: KnownFindings) -> None:
    rows = [_row(entry) for entry in sorted(known.entries, key=lambda entry: (entry.id, entry.file))]
    passed = {_key(place): _packed({(case, "") for case in known.passed[place]}) for place in sorted(known.passed)}
    text = strict_json({"version": VERSION, "findings": rows, "passed": passed}, ensure_ascii=False)
    if len(text.encode()) > MAX_BYTES:
        raise UsageError(
            f"{path} would be larger than {MAX_BYTES >> 20} MB; keep a file for each job, or lower --effort"
        )
    write_atomically(path, text)


def _key(place: Place) -> str:
    return _IN.join(filter(None, place))


def _row(entry: KnownFinding) -> dict[str, Any]:
    row = {name: value for name, value in entry.to_dict().items() if value not in (1, "")}
    if entry.failing is not None:
        is_short = len(entry.failing) == len(entry.cases) <= _MOST_UNPACKED
        row |= {
            "cases": len(entry.cases),
            "failing": dict(sorted(entry.failing)) if is_short else _packed(entry.failing),
        }
    return row


def _packed(pairs: frozenset[tuple[str, str]] | set[tuple[str, str]]) -> str:
    """Sorted, each name less what it shares with the one before, in columns, and compressed."""
    cases, ways = zip(*sorted(pairs)) if pairs else ((), ())
    shared = [len(commonprefix(pair)) for pair in zip(("", *cases), cases)]  # noqa: RUF071  (no paths)
    columns = [shared, [case[length:] for case, length in zip(cases, shared)], ways]
    return base64.b64encode(zlib.compress(json.dumps(columns, separators=(",", ":")).encode(), 9)).decode()


def _unpacked(packed: Any, where: str) -> frozenset[tuple[str, str]]:
    if isinstance(packed, dict) and all(isinstance(way, str) for way in packed.values()):
        return frozenset(packed.items())
    pairs, case, room = [], "", _MAX_UNPACKED_BYTES
    try:
        stream = zlib.decompressobj()
        columns = json.loads(stream.decompress(base64.b64decode(packed), room))
        for length, rest, way in zip(*columns, strict=True):
            case = case[:length] + rest
            pairs.append((case, "" + way))
            if (room := room - len(case)) < 0:
                break
    except (ValueError, TypeError, RecursionError, zlib.error) as error:
        raise _damaged(where) from error
    if room < 0 or not stream.eof:
        raise _damaged(where)
    return frozenset(pairs)


def _damaged(where: str) -> UsageError:
    advice = 'restore it, or delete the "failing" of its entries and run with --write-known'
    return UsageError(f"{where} is missing or damaged; {advice}")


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
    failing = _unpacked(row["failing"], f'{where}, "failing"') if "failing" in row else None
    title, file = (str(row.get(name) or "") for name in ("title", "file"))
    return KnownFinding(row["id"].strip(), row["reason"].strip(), title, count, file, failing)

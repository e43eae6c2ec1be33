"""Reports that were written earlier. They are data: checked against the published schema, and never executed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from .errors import UsageError
from .findings import Finding
from .report import SCHEMA, SECTIONS, strict_json
from .verdict import PASSED, stored_verdict

MAX_BYTES = 512 << 20
SCHEMA_FILE = Path(__file__).parent.parent / "report.schema.json"


@dataclass
class StoredReport:
    """What ``load_report`` and ``gate`` return. It answers as a ``Report`` does."""

    content: dict[str, Any]

    @property
    def findings(self) -> list[Finding]:
        return list(map(Finding.from_dict, self.content["findings"]))

    @property
    def verdict(self) -> str:
        return stored_verdict(self.content)

    @property
    def passed(self) -> bool:
        return self.verdict == PASSED

    def to_dict(self) -> dict[str, Any]:
        return self.content

    def to_json(self) -> str:
        return strict_json(self.content)


def read_report(path: Path, validate: bool = True) -> dict[str, Any]:
    """A caller that reads only a part, and checks that itself, need not ``validate`` the rest."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a report")
        report = json.loads(path.read_bytes(), parse_constant=_refuse)
        if isinstance(report, dict) and isinstance(report.get("schema"), int) and report["schema"] > SCHEMA:
            raise UsageError(f"{path} has schema {report['schema']}, from a later release; this one reads {SCHEMA}")
        if validate:
            _validator()(report)
    except OSError as error:
        raise UsageError(f"the report {path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is no report of `hp-verify --json`: {error}") from error
    return report


def merged(reports: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One report of several jobs. It passes only if each does."""
    if len(reports) == 1:
        return dict(reports[0])

    def values(name: str, given: list[Any]) -> str:
        return ", ".join(dict.fromkeys(str(each[name]) for each in given if each.get(name)))

    environments = [report["environment"] for report in reports]
    whole: dict[str, Any] = {
        "schema": SCHEMA,
        "passed": bool(reports) and all(report["passed"] for report in reports),
        "seed": reports[0]["seed"] if reports else 0,
        "environment": {name: values(name, environments) for own in environments for name in own},
        "host": values("host", list(reports)) or None,
        "code": {},
    }
    for name in ("findings", *SECTIONS, "notes", "stale", "targets", "unaffected"):
        whole[name] = [each for report in reports for each in report.get(name, ())]
    for name in ("not_replayed", "outdated_known"):
        whole[name] = {key: text for report in reports for key, text in report.get(name, {}).items()}
    whole["shards"] = [shard for report in reports for shard in shards_of(report)]
    whole["sources"] = _digests(reports, "sources") if all(report.get("sources") for report in reports) else {}
    whole["data"] = _digests(reports, "data")
    whole["borrowed"] = {}
    for file, rules in (item for report in reports for item in report.get("borrowed", {}).items()):
        whole["borrowed"].setdefault(file, {}).update(rules)
    for op, parts in (item for report in reports for item in report.get("code", {}).items()):
        own = whole["code"].setdefault(op, {})
        own |= {part: list(dict.fromkeys([*own.get(part, ()), *files])) for part, files in parts.items()}
    if len(seeds := dict.fromkeys(str(report["seed"]) for report in reports)) > 1:
        whole["notes"].append(f"The jobs had the seeds {', '.join(seeds)}")
    return whole | {"verdict": stored_verdict(whole)}


def shards_of(report: dict[str, Any]) -> list[dict[str, Any]]:
    return [report["shard"]] if report.get("shard") else report.get("shards", [])


def _digests(reports: Sequence[dict[str, Any]], name: str) -> dict[str, str]:
    """Where the jobs saw different versions of a file, no version of it is the right one."""
    digests: dict[str, str] = {}
    for file, digest in (item for report in reports for item in report.get(name, {}).items()):
        digests[file] = digest if digests.get(file, digest) == digest else "several versions"
    return digests


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


@cache
def _validator() -> Callable[[Any], Any]:
    import fastjsonschema

    return fastjsonschema.compile(json.loads(SCHEMA_FILE.read_bytes()))

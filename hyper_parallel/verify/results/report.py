"""Everything that one command checked."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, TypeVar

from .account import Check, Unchecked
from .comparisons import TensorComparison
from .documents import DocumentCheck
from .errors import UsageError
from .findings import Finding
from .identity import identity_of, scope_of
from .known import KnownFinding
from .layouts import LayoutCheck
from .limits import LimitCheck
from .operators import OperatorCheck
from .precision import PrecisionCheck
from .programs import ProgramCheck
from .verdict import PASSED, verdict_of

SCHEMA = 1

#: A report's lists of checks, each with the kind that it holds.
SECTIONS: dict[str, type[Check]] = {
    "layouts": LayoutCheck,
    "precision": PrecisionCheck,
    "operators": OperatorCheck,
    "documents": DocumentCheck,
    "comparisons": TensorComparison,
    "limits": LimitCheck,
    "programs": ProgramCheck,
}

T = TypeVar("T")


def strict_json(content: object, ensure_ascii: bool = True) -> str:
    return json.dumps(content, indent=2, allow_nan=False, ensure_ascii=ensure_ascii) + "\n"


@dataclass(frozen=True)
class Shard:
    """One job's part of a run that was split."""

    index: int  # from 1
    count: int
    #: Alike for all parts of one run.
    of: str

    @staticmethod
    def parse(text: str, of: str = "") -> "Shard":
        found = re.fullmatch(r"\s*([0-9]{1,4})\s*/\s*([0-9]{1,4})\s*", text)
        if not found or not 1 <= int(found[1]) <= int(found[2]):
            raise UsageError(f"a shard is I/N, with I from 1 to N, as 2/4; not {text!r}")
        return Shard(int(found[1]), int(found[2]), of)

    def take(self, items: Sequence[T], what: str) -> list[T]:
        if len(items) < self.count:
            raise UsageError(f"{self.count} shards need at least as many {what}, and there are {len(items)}")
        return list(items[self.index - 1 :: self.count])


@dataclass
class Report:
    seed: int
    environment: dict[str, str]
    layouts: list[LayoutCheck] = field(default_factory=list)
    precision: list[PrecisionCheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    operators: list[OperatorCheck] = field(default_factory=list)
    documents: list[DocumentCheck] = field(default_factory=list)
    comparisons: list[TensorComparison] = field(default_factory=list)
    #: The layer whose rules were replayed, with its version, if not this project's.
    host: str | None = None
    #: By name, why each of the host's other rules was not replayed.
    not_replayed: dict[str, str] = field(default_factory=dict)
    #: Known findings that did not fail, though their subject was checked.
    stale: list[KnownFinding] = field(default_factory=list)
    limits: list[LimitCheck] = field(default_factory=list)
    #: The digest of each file that the verdict rests on.
    sources: dict[str, str] = field(default_factory=dict)
    #: By operator, the files of its "rule" and of its "kernel".
    code: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    shard: Shard | None = None
    #: The files that were checked, and not merely imported.
    targets: list[str] = field(default_factory=list)
    #: The cases to which the run was narrowed. It then counts for no file or operator as a whole.
    only: list[str] = field(default_factory=list)
    #: The digest of each tensor file that was compared.
    data: dict[str, str] = field(default_factory=dict)
    #: By rule file and operator, the imported classes that loading it registered. They were not checked with it.
    borrowed: dict[str, dict[str, str]] = field(default_factory=dict)
    #: What was owed and has no check.
    unchecked: list[Unchecked] = field(default_factory=list)
    #: By file of known findings whose version 1 entries excused something, the command that upgrades it.
    outdated_known: dict[str, str] = field(default_factory=dict)
    #: The targets that ``--changed-since`` left out, and so did not owe. The schema describes an entry.
    unaffected: list[dict[str, Any]] = field(default_factory=list)
    #: Makes the same run again, with some arguments changed. Known findings may need that.
    repeat: "partial[Report] | None" = field(default=None, repr=False, compare=False)
    programs: list[ProgramCheck] = field(default_factory=list)
    #: Of ``infer``: the rule file, if it passed.
    inferred: str | None = None

    def add(self, check: Check) -> None:
        getattr(self, next(name for name, kind in SECTIONS.items() if isinstance(check, kind))).append(check)

    def checks(self) -> Iterator[tuple[str, Check]]:
        """Each with its scope, and with its account closed."""
        sections = (*SECTIONS, "unchecked")
        if not any(getattr(self, section) for section in (*sections, "unaffected")):
            self.unchecked.append(Unchecked.of("hp-verify", "nothing was checked", "name a target that has cases"))
        for section in sections:
            for check in getattr(self, section):
                check.close()
                yield scope_of(section, check), check

    @property
    def findings(self) -> list[Finding]:
        return [finding for _, check in self.checks() for finding in check.findings]

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.known is None]

    def identified(self) -> list[list[tuple[str, Finding]]]:
        """For each check, its findings with their identities."""
        return [[(identity_of(scope, each), each) for each in check.findings] for scope, check in self.checks()]

    def scopes(self) -> set[str]:
        """What was checked, as identities name it."""
        return {scope for scope, check in self.checks() if check.account.cases("passed", "failed")}

    @property
    def unfinished(self) -> list[str]:
        """Why cases that the user wrote could not be run."""
        return [check.unfinished for check in self.documents if check.unfinished]

    @property
    def verdict(self) -> str:
        """PASSED, FAILED or INCOMPLETE."""
        return verdict_of(self.findings)

    @property
    def passed(self) -> bool:
        return self.verdict == PASSED

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "passed": self.passed,
            "verdict": self.verdict,
            "seed": self.seed,
            "environment": self.environment,
            "host": self.host,
            "not_replayed": self.not_replayed,
            "findings": [{"id": identity, **each.to_dict()} for own in self.identified() for identity, each in own],
            "outdated_known": self.outdated_known,
            "stale": [entry.to_dict() for entry in self.stale],
            **{
                section: [
                    {**check.to_dict(), "scope": scope_of(section, check), "only": self.only}
                    for check in getattr(self, section)
                ]
                for section in SECTIONS
            },
            "notes": self.notes,
            "shard": self.shard and asdict(self.shard),
            "sources": self.sources,
            "targets": [] if self.only else self.targets,
            "unaffected": self.unaffected,
            "borrowed": self.borrowed,
            "data": self.data,
            "code": self.code,
            "inferred": self.inferred,
        }

    def to_json(self) -> str:
        return strict_json(self.to_dict())

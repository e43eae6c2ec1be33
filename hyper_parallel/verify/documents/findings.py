"""What a rank sends back, and the findings that follow from it."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..results.documents import DocumentCase, Phrasebook
from ..results.findings import Finding


@dataclass
class Survey:
    cases: list[DocumentCase]
    limits: dict[str, dict[str, float]]
    #: The document's, whichever were asked for.
    dtypes: list[str]
    has_range: bool
    warnings: list[str]


@dataclass
class Loaded:
    #: By role: what runs, in words.
    descriptions: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    #: Why no case can run.
    obstacle: str | None = None


@dataclass
class Fault:
    kind: str
    title: str  # a phrase's key
    hint: str | None = None
    picture: str = ""


@dataclass
class Outcome:
    case: DocumentCase
    fault: Fault | None = None


def findings_of(op: str, outcomes: Sequence[Outcome], command: Sequence[str], say: Phrasebook) -> list[Finding]:
    """One for each kind of fault, told by its smallest case."""
    groups: dict[str, list[tuple[DocumentCase, Fault]]] = {}
    for outcome in outcomes:
        if outcome.fault is not None:
            groups.setdefault(outcome.fault.title, []).append((outcome.case, outcome.fault))
    findings = []
    for members in groups.values():
        case, fault = min(members, key=lambda member: (member[1].hint is None, member[0].numel or 0))
        where = [case.description, *([say("line", line=case.line)] if case.line else []), f"{case.shape}"]
        details = {"case": f"{case.id} ({', '.join(where)})", "result": case.reason}
        if fault.hint:
            details["pattern"] = fault.hint
        reproduce = shlex.join([*command, f"--case={case.id}"])
        title, blame = say(fault.title), "computation" if fault.kind == "mismatch" else None
        rest = {"picture": fault.picture, "cases": len(members), "fault": fault.title}  # in any language
        findings.append(Finding.tell(op, fault.kind, blame, title, details, reproduce, **rest))
    return findings

"""What a rank sends back, and the account and the findings that follow from it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...results.account import Account
from ...results.documents import NOT_RUN, DocumentCase, Phrasebook
from ...results.findings import Finding
from .listings import Listing


@dataclass
class Survey:
    cases: list[DocumentCase]
    limits: dict[str, dict[str, float]]
    #: The document's, whichever were asked for.
    dtypes: list[str]
    has_range: bool
    warnings: list[str]
    unread: list[Listing]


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
    #: How it fails, for known findings: in English, and with no figure.
    way: str = ""


@dataclass
class Outcome:
    case: DocumentCase
    fault: Fault | None = None
    #: For a case that was not run, the key of the phrase that says why.
    key: str = ""
    #: The error with which the call refused an input that the document never claimed.
    refusal: str = ""


#: By the key of a phrase: the hole, and how to close it. Any other key is about the code or this machine.
_HOLES = {
    "reference-raised reference-ended inputs-raised inputs-none no-output": (
        "the reference or make_inputs fails, so the operator cannot be judged",
        "mend it, or take the row out",
    ),
    "not-finite empty": ("the reference gives nothing to compare", "give inputs inside the operator's domain"),
    "row-error row-in-words row-with-more row-of-parameters unknown-dtype range-outside value-outside": (
        "a row cannot be turned into inputs",
        "mend the row, or write make_inputs(row, dtype) in an --adapter",
    ),
    "too-large out-of-memory comparison-ended": (
        "a case is too large for this machine",
        "run it on a machine with more memory, or choose the others with --case",
    ),
}
_OTHER_HOLE = "the call or the reference cannot run here", "supply what it lacks, or give --call and --reference"
_STOPS = ("not-waited-for", "too-many-hangs")


def name_of(case: DocumentCase) -> str:
    return f"--case={case.id}"


def enter(account: Account, outcome: Outcome) -> None:
    case, name = outcome.case, name_of(outcome.case)
    if outcome.refusal:
        why = f"the call refuses a shape that the document does not list, with {outcome.refusal}"
        account.not_owed(f"{name} # first shape", why)
    if case.status != NOT_RUN:
        (account.passed if case.passed else account.failed)(name)
    elif outcome.key in _STOPS:
        account.stopped(name)
    else:
        reason, fix = next((hole for keys, hole in _HOLES.items() if outcome.key in keys.split()), _OTHER_HOLE)
        account.not_checked(name, reason, fix, case.reason)


def enter_unread(account: Account, listings: Sequence[Listing], is_narrowed: bool) -> None:
    seen: Counter[str] = Counter()
    lines = "; ".join(f"{each.name} (line {each.rows[0].line})" for each in listings)
    for listing in listings:
        seen[listing.name] += 1
        name = f"the table {listing.name}" + f" ({seen[listing.name]})" * (seen[listing.name] > 1)
        if is_narrowed:
            account.not_owed(name, "left out by --case")
        else:
            fix = (
                "move its rows into TEST_SHAPES, GENERAL_SHAPES or BOUNDARY_VALUES; "
                "or if they are no cases, write <!-- no cases --> on the line above it"
            )
            detail = f"no case that ran has the shapes or the values of {lines}"
            account.not_checked(name, "a table that looks like cases was not read", fix, detail)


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
        reproduce = shlex.join([*command, name_of(case)])
        title, blame = say(fault.title), "computation" if fault.kind == "mismatch" else None
        rest = {"picture": fault.picture, "cases": len(members), "fault": fault.title}  # in any language
        rest["failing"] = {name_of(own): f"{how.title}: {how.way}" for own, how in members}
        findings.append(Finding.tell(op, fault.kind, blame, title, details, reproduce, **rest))
    return findings

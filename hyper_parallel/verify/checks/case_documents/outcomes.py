"""A case that failed or was not run, as the report and the account have it. Nothing here needs torch."""

from dataclasses import dataclass

from ...results import Finding
from ...results.documents import FAILED, DocumentCase, Phrasebook
from ..run import Fault, Outcome
from .phrases import CannotRun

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


def name_of(case: DocumentCase) -> str:
    return f"--case={case.id}"


@dataclass
class Reporter:
    op: str
    say: Phrasebook

    def not_run(self, case: DocumentCase, problem: CannotRun) -> Outcome:
        case.reason = problem.explain(self.say)
        hole = next((hole for keys, hole in _HOLES.items() if problem.key in keys.split()), _OTHER_HOLE)
        return Outcome.not_checked(*hole, case.reason)

    def failed(
        self,
        case: DocumentCase,
        kind: str,
        title: str,
        reason: str,
        way: str = "",
        pattern: str = "",
        picture: str = "",
    ) -> Outcome:
        """``title`` is a phrase's key, and names the finding in any language. Its smallest case is shown."""
        case.status, case.reason = FAILED, reason
        where = [case.description, *([self.say("line", line=case.line)] if case.line else []), f"{case.shape}"]
        details = {"case": f"{case.id} ({', '.join(where)})", "result": reason, "pattern": pattern}
        blame = "computation" if kind == "mismatch" else None
        finding = Finding(self.op, kind, blame, "", "", self.say(title), details, picture, fault=title)
        return Outcome(faults=[Fault(title, finding, f"{title}: {way}", order=(not pattern, case.numel or 0))])

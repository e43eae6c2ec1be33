"""What a judge said of a case, and what that counts as."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tests.corpus.case import Case

LEAST_RIGHTLY_BLAMED = 0.9

#: A case that cannot be loaded, or has a slip of the pen, has shown nothing.
_BROKEN = re.compile(
    "NameError|UnboundLocalError|SyntaxError|ImportError|ModuleNotFoundError"
    "|while they load|outside any case|so (no kernel|the operator) can(not)? be judged"
)


class Alarm(NamedTuple):
    kind: str  # as a finding's
    blame: str | None
    text: str


@dataclass(frozen=True)
class Verdict:
    alarms: tuple[Alarm, ...] = ()
    applies: bool = True
    #: Why the judge itself failed, if it did.
    error: str | None = None
    cpu_seconds: float = 0


NOT_APPLICABLE = Verdict(applies=False)


def outcome(case: Case, verdict: Verdict) -> str:
    if not verdict.applies:
        return "not applicable"
    if verdict.error is not None or any(_BROKEN.search(alarm.text) for alarm in verdict.alarms):
        return "error"
    if not case.is_fault:
        return "false alarm" if verdict.alarms else "passed"
    if not verdict.alarms:
        return "missed"
    if not case.crashes and all(alarm.kind in ("crash", "nothing-checked") for alarm in verdict.alarms):
        return "error"
    # One finding must name the part, and none another part.
    blames = {alarm.blame for alarm in verdict.alarms} - {None}
    return "rightly blamed" if blames == {case.blame} else "wrongly blamed" if blames else "not blamed"


@dataclass(frozen=True)
class Score:
    """``faults`` and ``correct`` count the cases that the judge applies to."""

    faults: int
    caught: int
    rightly_blamed: int
    correct: int
    false_alarms: int
    not_applicable: int
    errors: int

    @staticmethod
    def of(judged: Iterable[tuple[Case, Verdict]]) -> "Score":
        pairs = list(judged)
        counts = Counter(outcome(*pair) for pair in pairs)
        faults = Counter(case.is_fault for case, verdict in pairs if verdict.applies)
        return Score(
            faults=faults[True],
            caught=counts["rightly blamed"] + counts["wrongly blamed"] + counts["not blamed"],
            rightly_blamed=counts["rightly blamed"],
            correct=faults[False],
            false_alarms=counts["false alarm"],
            not_applicable=counts["not applicable"],
            errors=counts["error"],
        )

    @property
    def meets_target(self) -> bool:
        is_clean = self.caught == self.faults and not (self.false_alarms or self.errors or self.not_applicable)
        return is_clean and self.rightly_blamed >= LEAST_RIGHTLY_BLAMED * self.faults

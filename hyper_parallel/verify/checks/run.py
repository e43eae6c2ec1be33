"""The one run of planned cases on real ranks. It enters each case in the account, and imports no torch."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from ..results import Account, Finding
from ..results.account import Entry
from ..results.errors import RankFailure

CaseT = TypeVar("CaseT")

_MAX_NAMED = 20


@dataclass(frozen=True)
class StopRule:
    """After how many hangs, or crashes, the remaining cases are left out."""

    hangs: int
    crashes: int | None = None
    in_a_row: bool = True

    def limit(self, kind: str) -> int | None:
        return self.hangs if kind == "hang" else self.crashes


@dataclass
class Fault:
    """One way in which one case fails. Faults with the same ``key`` become one finding."""

    key: Hashable
    #: As it would read if only this case failed. The run writes its message, and its command if it has none.
    finding: Finding
    #: For known findings: words that are the same on every machine.
    way: str
    #: Names the case in the finding of another.
    label: str = ""
    #: Of the faults that share a key, the first with the lowest is shown.
    order: Any = 0


@dataclass
class Outcome:
    """What came of one case. With faults it has failed, whatever its entry says."""

    entry: Entry = field(default=Entry("passed"))
    faults: list[Fault] = field(default_factory=list)
    #: The crash or hang that ended the ranks. It counts towards the ``StopRule``.
    failure: RankFailure | None = None
    #: By name, the parts of the case that turned out not to be owed, and why.
    parts_not_owed: dict[str, str] = field(default_factory=dict)

    @property
    def status(self) -> str:
        return "failed" if self.faults else self.entry.status

    @staticmethod
    def failed(failure: RankFailure | None = None) -> "Outcome":
        """For a check that writes its own findings."""
        return Outcome(Entry("failed"), failure=failure)

    @staticmethod
    def not_checked(reason: str, fix: str, detail: str = "", fault: str = "") -> "Outcome":
        return Outcome(Entry("not-checked", reason, fix, detail, fault))

    @staticmethod
    def not_owed(reason: str) -> "Outcome":
        return Outcome(Entry("not-owed", reason))

    @staticmethod
    def stopped() -> "Outcome":
        return Outcome(Entry("stopped"))


class Run(ABC, Generic[CaseT]):
    """A check names its cases, runs one, and says what a crash or a hang means. The rest is here."""

    stop_rule: ClassVar[StopRule]

    def __init__(self, account: Account, keep_going: bool, advance: Callable[[float], None]) -> None:
        """With ``keep_going`` every case runs, however many crash or hang. ``advance`` gets each share of progress."""
        self.account, self.keep_going, self.advance = account, keep_going, advance
        #: By key, and then by the name of the case.
        self.faults: dict[Hashable, dict[str, Fault]] = {}
        self._failures: dict[Hashable, Counter[str]] = defaultdict(Counter)
        self._fatal: set[Hashable] = set()

    @abstractmethod
    def name(self, case: CaseT) -> str:
        """In the account."""

    @abstractmethod
    def run_case(self, case: CaseT) -> Outcome:
        """Run it on a ``RankPool``, and judge it."""

    def on_failure(self, case: CaseT, failure: RankFailure) -> Outcome:
        """``run_case`` has raised it. By default it ends the run, and the later cases stay owed."""
        raise failure

    def on_outcome(self, case: CaseT, outcome: Outcome) -> None:
        """For the check's own table of results. Every case comes here, run or not."""

    def skip_reason(self, case: CaseT) -> str | None:
        """Why the case is not owed, if that is known before it runs."""
        return None

    def series(self, case: CaseT) -> Hashable:
        """The ``StopRule`` counts each series by itself."""
        return None

    def repeat_key(self, case: CaseT) -> Hashable:
        """Once a case has crashed or hung, the others with its key are left out."""
        return self.name(case)

    def run_cases(self, cases: Sequence[CaseT], share: float = 1) -> None:
        """``share`` is their part of the progress."""
        self.account.owe(*map(self.name, cases))
        for case in cases:
            outcome = self._outcome(case)
            self.record(self.name(case), outcome)
            self.on_outcome(case, outcome)
            self.advance(share / len(cases))

    def record(self, name: str, outcome: Outcome) -> None:
        if outcome.status == "stopped":
            self.account.stopped(name)
        else:
            self.account.enter(name, Entry("failed") if outcome.faults else outcome.entry)
        for part, reason in outcome.parts_not_owed.items():
            self.account.not_owed(part, reason)
        for fault in outcome.faults:
            fault.finding.reproduce = fault.finding.reproduce or self.account.reproduce(name)
            self.faults.setdefault(fault.key, {}).setdefault(name, fault)

    def findings(self) -> list[Finding]:
        return [_merged(faults) for faults in self.faults.values()]

    def _outcome(self, case: CaseT) -> Outcome:
        if reason := self.skip_reason(case):
            return Outcome.not_owed(reason)
        rule, failures = self.stop_rule, self._failures[self.series(case)]
        is_over = any(count == rule.limit(kind) for kind, count in failures.items())
        if not self.keep_going and (is_over or self.repeat_key(case) in self._fatal):
            return Outcome.stopped()
        try:
            outcome = self.run_case(case)
        except RankFailure as failure:
            outcome = self.on_failure(case, failure)
            outcome.failure = failure
        if outcome.failure is not None:
            self._fatal.add(self.repeat_key(case))
        if outcome.failure is not None and rule.limit(outcome.failure.kind):
            failures[outcome.failure.kind] += 1
        elif rule.in_a_row and outcome.status in ("passed", "failed"):
            failures.clear()
        return outcome


def _merged(faults: dict[str, Fault]) -> Finding:
    shown = min(faults.values(), key=lambda fault: fault.order)
    first = shown.finding
    others = [fault.label for fault in faults.values() if fault is not shown and fault.label]
    also = "; ".join(others[:_MAX_NAMED]) + f"; and {len(others) - _MAX_NAMED} more" * (len(others) > _MAX_NAMED)
    details = {name: text for name, text in {**first.details, "also in": also}.items() if text}
    rest = {"picture": first.picture, "figure": first.figure, "fault": first.fault, "cases": len(faults)}
    failing = {name: fault.way for name, fault in faults.items()}
    return Finding.tell(
        first.op, first.kind, first.blame, first.title, details, first.reproduce, failing=failing, **rest
    )

"""What a check owed, and what came of each part. A check only keeps this account, and never decides its verdict.

A *case* here is anything that can be owed: a call, a sample, its gradients, a table of a document. Its name is the same
for every seed and on every machine, since known findings store it. Where options can run a case alone, they are its
name, as in ``--num-cards=2 --dtype=fp16 --case=fused/aligned``.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .findings import Finding
from .identity import slug
from .verdict import NOT_CHECKED
from .wording import listed

#: Of two reports on one case, the later status in this list stands.
_STATUSES = ("owed", "not-owed", "stopped", "passed", "not-checked", "failed")
_MOST_NAMED = 5
#: After the options, it tells apart the steps of one case.
_REMARK = re.compile(r" # [\w ]+$")


class Entry(NamedTuple):
    status: str
    #: It groups cases and names their finding, so it holds no path, size or value. Those go in ``detail``.
    reason: str = ""
    fix: str = ""
    detail: str = ""
    #: Names its finding in place of the reason, where stored known findings have another name for it.
    fault: str = ""


_PASSED, _FAILED = Entry("passed"), Entry("failed")
_NEVER_RAN = Entry("not-checked", "some cases never ran", "fix whatever ended the check early")
_NOTHING = Entry("not-checked", "nothing was checked", "give it a case that can run")
_STOPPED = Entry("stopped", "the check stopped after a crash or a hang")


@dataclass
class Account:
    #: The shell command that makes this check again, less any options that choose cases.
    command: str = ""
    entries: dict[str, Entry] = field(default_factory=dict)
    #: Whether the cases are a sample of more than could be tried.
    sampled: bool = False
    #: Whether a case may pass or fail by what ran before it.
    depends_on_order: bool = False
    #: For a failing case, the name under which it passes with others at once, as all sizes of a refused layout do.
    groups: dict[str, str] = field(default_factory=dict)

    def owe(self, *cases: str) -> None:
        """Each of these that is never reported on counts as not checked."""
        for case in cases:
            self.enter(case, Entry("owed"))

    def passed(self, case: str) -> None:
        self.enter(case, _PASSED)

    def failed(self, case: str) -> None:
        """The finding about the fault lists the case too, in its ``failing``."""
        self.enter(case, _FAILED)

    def not_checked(self, case: str, reason: str, fix: str, detail: str = "", fault: str = "") -> None:
        """``fix`` says how to get it checked."""
        self.enter(case, Entry("not-checked", reason, fix, detail, fault))

    def not_owed(self, case: str, reason: str) -> None:
        """The user ruled it out, by a declaration, an option or a refusal; or it cannot exist here. A pass lists it."""
        self.enter(case, Entry("not-owed", reason))

    def stopped(self, case: str) -> None:
        """Left out to save time after a failure. If that failure is a known one, the check is made again in full."""
        self.enter(case, _STOPPED)

    def enter(self, case: str, entry: Entry) -> None:
        known = self.entries.get(case)
        if known is None or _STATUSES.index(entry.status) > _STATUSES.index(known.status):
            self.entries[case] = entry

    def cases(self, *statuses: str) -> list[str]:
        return [case for case, entry in self.entries.items() if entry.status in statuses]

    def reproduce(self, case: str) -> str:
        return f"{self.command} {_REMARK.sub('', case)}" if self.command and case.startswith("--") else self.command

    def close(self, op: str, findings: list[Finding]) -> None:
        """Add a finding for each reason that cases were not checked, and for any failure that no finding lists."""
        for case in self.cases("owed", "stopped"):
            self.enter(case, _STOPPED if findings else _NEVER_RAN)
        if not findings and not self.cases("passed", "failed", "not-checked"):
            why = "; ".join(dict.fromkeys(entry.reason for entry in self.entries.values()))
            self.enter("anything", _NOTHING._replace(detail=why))
        reported = {case for finding in findings for case in finding.failing}
        if unreported := [case for case in self.cases("failed") if case not in reported]:
            if not findings:
                details = {"case": listed(unreported, _MOST_NAMED, "; ")}
                findings.append(
                    Finding.tell(op, "mismatch", None, "a case failed", details, self.reproduce(unreported[0]))
                )
            for finding in findings:
                finding.failing |= dict.fromkeys(unreported, finding.kind)
        findings += self.unchecked_findings(op)

    def unchecked_findings(self, op: str) -> Iterator[Finding]:
        for reason, cases in self._by_reason("not-checked").items():
            first = self.entries[cases[0]]
            details = {"case": listed(cases, _MOST_NAMED, "; "), "true": first.detail, "fix": first.fix}
            details = {name: text for name, text in details.items() if text}
            rest = {"cases": len(cases), "fault": first.fault or slug(f"{NOT_CHECKED} {reason}")}
            finding = Finding.tell(op, NOT_CHECKED, None, reason, details, self.reproduce(cases[0]), **rest)
            finding.failing = dict.fromkeys(cases, finding.fault)
            yield finding

    def _by_reason(self, *statuses: str) -> dict[str, list[str]]:
        grouped: dict[str, list[str]] = {}
        for case in self.cases(*statuses):
            grouped.setdefault(self.entries[case].reason, []).append(case)
        return grouped

    def to_dict(self) -> dict[str, Any]:
        def grouped(*statuses: str) -> list[dict[str, Any]]:
            groups = self._by_reason(*statuses).items()
            return [{"reason": reason, "count": len(own), "cases": own[:_MOST_NAMED]} for reason, own in groups]

        counts = Counter(entry.status for entry in self.entries.values())
        return {
            "passed": counts["passed"],
            "failed": counts["failed"],
            "not_checked": grouped("not-checked", "stopped"),
            "not_owed": grouped("not-owed"),
            "sampled": self.sampled,
        }


@dataclass(kw_only=True)
class Check:
    """What the result of every kind of check has."""

    account: Account = field(default_factory=Account)
    findings: list[Finding] = field(default_factory=list)
    #: They decide nothing, so none may be about a wrong result. Every report shows them, the gate's too.
    warnings: list[str] = field(default_factory=list)
    #: The user's file that was checked. A known finding is about that file alone.
    source: str | None = None
    _closed: bool = field(default=False, repr=False)

    @property
    def subject(self) -> str:
        """What its findings are about."""
        return self.op  # type: ignore[attr-defined]

    def close(self) -> None:
        """The report calls it, once the check is over."""
        if not self._closed:
            self._closed = True
            self.account.close(self.subject, self.findings)

    def count_stopped_as_unchecked(self) -> None:
        """Its failures may be accepted as known, and then nothing else would report the cases that they stopped."""
        stopped = Account(self.account.command)
        for case in self.account.cases("stopped"):
            for account in (self.account, stopped):
                account.not_checked(case, "a known failure keeps other cases from running", "fix that failure")
        self.findings += stopped.unchecked_findings(self.subject)

    @property
    def passed(self) -> bool:
        """With no finding at all, known or not."""
        self.close()
        return not self.findings

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed, "account": self.account.to_dict(), "warnings": self.warnings}


@dataclass
class Unchecked(Check):
    """Something that a command owed, and for which it could not even begin a check."""

    op: str

    @staticmethod
    def of(op: str, reason: str, fix: str, command: str = "", detail: str = "") -> "Unchecked":
        check = Unchecked(op, account=Account(command))
        check.account.not_checked(op, reason, fix, detail)
        return check


def way_of(text: str) -> str:
    """How a case fails, from an error's text: without the paths, addresses and numbers that differ between runs."""
    return " ".join(re.findall(r"[^\W\d]\w*", re.sub(r"\S*[/\\]\S*|\b\d\w*", "", text))[:16])

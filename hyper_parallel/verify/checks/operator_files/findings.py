"""Enters each case in the account, and turns failed ones into findings. Cases that fail alike share one."""

import re
import shlex
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property

from ...ranks import collective_log
from ...results import Finding
from ...results.account import way_of
from ...results.errors import RankFailure
from ...results.identity import slug
from ...results.operators import CaseResult, OperatorCheck
from ...sanitizer.watch import Hazard
from .messages import Checked, Gradient, Mismatch
from .selection import patterns_of

_MAX_NAMED = 20
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_RESET = (
    "a launch must not depend on what the one before left behind: "
    "reset flags in before_custom, and set workspaces up in build_plan"
)

#: After a case's name in the account.
GRADIENTS, TIMING, BASELINE = "gradients", "timing", "baseline"
_NO_BACKWARD = "declare BACKWARD = False"


class Ledger:
    def __init__(self, check: OperatorCheck, command: Sequence[str], narrowing: Sequence[str]) -> None:
        """``narrowing`` are the options, beside the ranks and the case, on which a result depends."""
        self._check, self._command, self._account = check, command, check.account
        self._job = shlex.join([f"--num-cards={check.ranks}", *narrowing])
        self._account.command = shlex.join(command)
        #: What is being checked of a case: its outputs, or else GRADIENTS, TIMING or BASELINE.
        self.aspect = ""
        self._first: dict[Hashable, Finding] = {}
        self._told_by: dict[Hashable, CaseResult | None] = {}
        self._cases: dict[Hashable, list[str]] = {}

    @cached_property
    def _patterns(self) -> dict[int, str]:
        return patterns_of(self._check.cases)

    def name(self, case: CaseResult | None, aspect: str | None = None) -> str:
        """In the account."""
        if case is None:
            return self._job
        aspect = self.aspect if aspect is None else aspect
        return f"{self._job} {shlex.quote(f'--case={self._patterns[case.number]}')}" + f" # {aspect}" * bool(aspect)

    def mismatch(
        self, case: CaseResult, ranks: list[int], mismatch: Mismatch, after_timing: bool, wrong: dict[int, Mismatch]
    ) -> None:
        later = f"on the {_ORDINALS[mismatch.launch]} launch, " if mismatch.launch else ""
        when = "after timing, " if after_timing else later
        others = f" (also on {collective_log.name_ranks(ranks[1:])})" if ranks[1:] else ""
        details = {
            "true": f"{when}{mismatch.path} on rank {ranks[0]} {mismatch.text}{others}",
            "pattern": mismatch.pattern,
            "because": "it happens with no other rank, too" * (mismatch.blame == "computation"),
            "fix": mismatch.fix or (_RESET if when else ""),
        }
        title = "the result is right at first, and wrong later" if when else "the result differs from the golden"
        key = mismatch.path, when, mismatch.fix
        ways: dict[str, list[int]] = {}
        for rank, own in sorted(wrong.items()):
            ways.setdefault(own.way, []).append(rank)
        way = "; ".join(f"on {collective_log.name_ranks(own)}, {way}" for way, own in ways.items())
        self._add(key, case, "mismatch", mismatch.blame, title, details, way)
        if len(self._cases[key]) == 1:
            maps = {rank: own.error_map for rank, own in wrong.items() if own.path == mismatch.path}
            self._first[key].with_error_maps(maps)

    def gradients(self, case: CaseResult, gradients: Sequence[Gradient]) -> None:
        name = self.name(case)
        if wrong := [each for each in gradients if each.status == "wrong"]:
            details = {
                "true": f"the gradient of {wrong[0].name} is wrong: {wrong[0].text}",
                "fix": f"mend the backward; if it is not meant to be the golden's derivative, {_NO_BACKWARD}",
            }
            way = "; ".join(f"{each.name}: {each.way}" for each in wrong)
            self._add("gradient", case, "mismatch", None, "a gradient differs from the golden's", details, way)
        for each in gradients:
            if each.status == "unknown":
                fix = f"write a golden that works in float64 on inputs like a real job's, or {_NO_BACKWARD}"
                self._account.not_checked(name, "a gradient cannot be judged", fix, f"{each.name}: {each.text}")
            elif each.status == "absent":
                why = f"the backward gives none for {each.name}; it is owed if input_factory sets requires_grad"
                self._account.not_owed(f"the gradient of {each.name}", why)
            elif each.status == "right":
                self._account.passed(name)

    def hazard(self, case: CaseResult, hazard: Hazard) -> None:
        alone = self._check.ranks == 1 or hazard.local  # no peer has a part in a race on a rank's own tensor
        blame = hazard.blame(alone) if alone or hazard.kind in ("race", "hang") else None
        self._add(
            (hazard.kind, hazard.key), case, hazard.kind, blame, hazard.title, hazard.details, way_of(hazard.title)
        )

    def failure(self, case: CaseResult | None, failure: RankFailure, of: str | None = None) -> None:
        """``of`` names the function that failed, if it is not the operator's."""
        hung, logs = failure.kind == "hang", failure.collectives
        evidence = collective_log.mismatch(logs) or (collective_log.absence(logs) if hung else None)
        title = ("ranks hang" if hung else "a rank crashes") + " outside any case" * (case is None)
        frames = re.findall(rf'File "{re.escape(self._check.file)}", line (\d+),? in (\S+)', failure.detail)
        where = "" if hung or not frames else f"{self._check.file}, line {frames[-1][0]}, in {frames[-1][1]}"
        details = {"true": failure.summary, "where": where, "because": evidence or ""}
        if case is not None and of is not None:
            how = "hangs" if hung else "raises" if failure.raised else "ends its process"
            reason, fix = f"{of} {how}, so the operator cannot be judged", f"mend {of}, or leave the case out"
            fault = slug(f"{failure.kind} {reason if failure.raised else title}")  # as stored known findings have it
            if self.aspect == GRADIENTS:
                reason, fault = f"{of} {how}, so the gradients cannot be judged", ""
                fix = f"let {of} take inputs in float64, or {_NO_BACKWARD}"
            self.hole(case, reason, fix, "; ".join(filter(None, details.values())), fault)
            return
        if self.aspect == GRADIENTS:
            title += " when the inputs require grad"
        place = failure.kind if hung else failure.detail.rpartition('File "')[2].partition("\n")[0]
        way = "hang" if hung else way_of(failure.summary)
        blame = "communication" if evidence else None
        self._add((place, title), case, failure.kind, blame, title, details, way, failure.detail)

    def hole(self, case: CaseResult, reason: str, fix: str, detail: str = "", fault: str = "") -> None:
        self._account.not_checked(self.name(case), reason, fix, detail, fault)
        if self.aspect != GRADIENTS and case.status != "failed":
            case.status, case.note = "skipped", reason

    def blank(self, case: CaseResult, verdicts: Sequence[Checked]) -> None:
        """A golden with nothing to compare is a hole, unless the case's inputs ask for that."""
        finite = {path: sum(each.finite.get(path, 0) for each in verdicts) for own in verdicts for path in own.finite}
        blank = [path for path, count in finite.items() if not count or any(path in own.all_nan for own in verdicts)]
        if any(own.has_empty_input for own in verdicts):
            return
        if not finite:
            self.nothing_compared(case, "every output is empty on every rank")
        elif blank and not any(own.has_nonfinite_input for own in verdicts):
            fix = "give it inputs inside the operator's domain, with input_factory"
            self.hole(case, "the golden is NaN or infinite throughout", fix, f"{blank[0]} has no finite element")

    def nothing_compared(self, case: CaseResult, detail: str) -> None:
        reason = "no element was compared"
        self.hole(case, reason, "give it inputs that have a finite result", detail, slug(f"nothing-checked {reason}"))

    def regression(self, case: CaseResult, text: str) -> None:
        title = "it is slower than the baseline, beyond the noise"
        self._add("regression", case, "regression", None, title, {"true": text}, "slower", fails=False)

    def confirm(
        self, fails_alone: Callable[[CaseResult], bool], chosen: Sequence[CaseResult], words: list[str]
    ) -> None:
        """An operator with state may fail only after other cases. ``words`` then select them all again."""
        for key, finding in self._first.items():
            case = self._told_by[key]
            is_forward = case is not None and self.name(case, "") in finding.failing
            if (
                finding.kind in ("mismatch", "crash")
                and is_forward
                and case
                and case in chosen[1:]
                and not fails_alone(case)
            ):
                finding.reproduce = shlex.join([*self._command, "--num-cards", str(self._check.ranks), *words])
                finding.details["replay"] = "the case passes alone, so the fault depends on earlier cases, or on timing"

    def findings(self) -> list[Finding]:
        found = []
        for key, first in self._first.items():
            others, details = self._cases[key][1:], dict(first.details)
            if others:
                more = f"; and {len(others) - _MAX_NAMED} more" * (len(others) > _MAX_NAMED)
                details["also in"] = "; ".join(others[:_MAX_NAMED]) + more
            rest = {
                "picture": first.picture,
                "figure": first.figure,
                "cases": len(others) + 1,
                "failing": first.failing,
            }
            found.append(Finding.tell(first.op, first.kind, first.blame, first.title, details, first.reproduce, **rest))
        return found

    def _add(
        self,
        key: Hashable,
        case: CaseResult | None,
        kind: str,
        blame: str | None,
        title: str,
        details: dict[str, str],
        way: str,
        picture: str = "",
        fails: bool = True,
    ) -> None:
        words = [*self._command, "--num-cards", str(self._check.ranks)]
        if case is not None:
            details = {"case": f"{case.name}; input shapes {case.input_shapes}; {self._check.ranks} ranks", **details}
            words += ["--case", str(case.number)]
            if fails:
                case.status, case.note = "failed", case.note or details.get("true", title)
        told = {name: text for name, text in details.items() if text}
        self._first.setdefault(key, Finding(self._check.op, kind, blame, "", shlex.join(words), title, told, picture))
        self._account.failed(self.name(case))
        self._first[key].failing.setdefault(self.name(case), f"{kind}: {way}")
        self._told_by.setdefault(key, case)
        self._cases.setdefault(key, []).append(case.name if case else "")

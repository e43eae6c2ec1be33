"""Turns failed cases into findings. Cases that fail alike share one."""

import re
import shlex
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..errors import RankFailure
from ..ranks import collective_log
from ..results import Finding
from ..results.operators import CaseResult, OperatorCheck
from ..watch import Hazard
from .messages import Mismatch

_MAX_NAMED = 20
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_RESET = (
    "a launch must not depend on what the one before left behind: "
    "reset flags in before_custom, and set workspaces up in build_plan"
)


class Ledger:
    def __init__(self, check: OperatorCheck, command: Sequence[str]) -> None:
        self._check, self._command = check, command
        self._first: dict[Hashable, Finding] = {}
        self._told_by: dict[Hashable, CaseResult | None] = {}
        self._cases: dict[Hashable, list[str]] = {}

    def mismatch(
        self, case: CaseResult, ranks: list[int], mismatch: Mismatch, after_timing: bool, maps: dict[int, Any]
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
        self._add(key, case, "mismatch", mismatch.blame, title, details)
        if len(self._cases[key]) == 1:
            self._first[key].with_error_maps(maps)

    def hazard(self, case: CaseResult, hazard: Hazard) -> None:
        alone = self._check.ranks == 1 or hazard.local  # no peer has a part in a race on a rank's own tensor
        blame = hazard.blame(alone) if alone or hazard.kind in ("race", "hang") else None
        self._add((hazard.kind, hazard.key), case, hazard.kind, blame, hazard.title, hazard.details)

    def failure(self, case: CaseResult | None, failure: RankFailure) -> None:
        hung, logs = failure.kind == "hang", failure.collectives
        evidence = collective_log.mismatch(logs) or (collective_log.absence(logs) if hung else None)
        title = ("ranks hang" if hung else "a rank crashes") + " outside any case" * (case is None)
        frames = re.findall(rf'File "{re.escape(self._check.file)}", line (\d+),? in (\S+)', failure.detail)
        where = "" if hung or not frames else f"{self._check.file}, line {frames[-1][0]}, in {frames[-1][1]}"
        details = {"true": failure.summary, "where": where, "because": evidence or ""}
        if frames and not hung and frames[0][1] in ("golden", "input_factory"):
            title = f"{frames[0][1]} raises, so the operator cannot be judged"
        key = failure.kind if hung else failure.detail.rpartition('File "')[2].partition("\n")[0]
        self._add(key, case, failure.kind, "communication" if evidence else None, title, details, failure.detail)

    def regression(self, case: CaseResult, text: str) -> None:
        title = "it is slower than the baseline, beyond the noise"
        self._add("regression", case, "regression", None, title, {"true": text}, fails=False)

    def nothing_checked(self, case: CaseResult) -> None:
        details = {"true": "every output of every case is empty on every rank"}
        self._add("empty", case, "nothing-checked", None, "no element was compared", details)

    def confirm(
        self, fails_alone: Callable[[CaseResult], bool], chosen: Sequence[CaseResult], words: list[str]
    ) -> None:
        """An operator with state may fail only after other cases. ``words`` then select them all again."""
        for key, finding in self._first.items():
            case = self._told_by[key]
            if finding.kind in ("mismatch", "crash") and case in chosen[1:] and case and not fails_alone(case):
                finding.reproduce = shlex.join([*self._command, "--num-cards", str(self._check.ranks), *words])
                finding.details["replay"] = "the case passes alone, so the fault depends on earlier cases, or on timing"

    def findings(self) -> list[Finding]:
        found = []
        for key, first in self._first.items():
            others, details = self._cases[key][1:], dict(first.details)
            if others:
                more = f"; and {len(others) - _MAX_NAMED} more" * (len(others) > _MAX_NAMED)
                details["also in"] = "; ".join(others[:_MAX_NAMED]) + more
            rest = {"picture": first.picture, "figure": first.figure, "cases": len(others) + 1}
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
        self._told_by.setdefault(key, case)
        self._cases.setdefault(key, []).append(case.name if case else "")

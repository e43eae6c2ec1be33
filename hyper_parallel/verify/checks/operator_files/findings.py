"""From what the ranks saw of one case to its outcome, with the words of each fault and hole."""

import shlex
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ...ranks import collective_log
from ...ranks.collective_log import name_ranks
from ...ranks.pool import GOLDEN, INPUTS
from ...results import Finding
from ...results.account import way_of
from ...results.errors import RankFailure
from ...results.identity import slug
from ...results.operators import CaseResult, OperatorCheck
from ...sanitizer.watch import Hazard, distinct, hazards_of
from ..run import Fault, Outcome
from .messages import Gradient, Mismatch, RankResult

#: After a case's name in the account.
GRADIENTS, TIMING, BASELINE = "gradients", "timing", "baseline"

_ORDINALS = ("first", "second", "third", "fourth", "fifth")
_RESET = (
    "a launch must not depend on what the one before left behind: "
    "read each input anew, reset flags in before_custom, and set workspaces up in build_plan"
)
_NO_BACKWARD = "declare BACKWARD = False"
_NOT_THE_OPERATOR = {INPUTS: "input_factory", GOLDEN: "golden"}


@dataclass
class Reporter:
    check: OperatorCheck
    command: Sequence[str]
    #: None while the file loads or finishes.
    case: CaseResult | None
    #: What is checked of the case: its outputs, or else GRADIENTS, TIMING or BASELINE.
    aspect: str = ""

    def mismatch(self, shown: Mismatch, wrong: dict[int, Mismatch]) -> Fault:
        """``shown`` is the diagnosis of the first of ``wrong``."""
        first, *others = wrong
        later = f"on the {_ORDINALS[shown.launch]} launch, " if shown.launch else ""
        when = "after timing, " if self.aspect == TIMING else later
        also = f" (also on {name_ranks(others)})" if others else ""
        details = {
            "true": f"{when}{shown.path} on rank {first} {shown.text}{also}",
            "pattern": shown.pattern,
            "because": "it happens with no other rank, too" * (shown.blame == "computation"),
            "fix": shown.fix or (_RESET if when else ""),
        }
        title = "the result is right at first, and wrong later" if when else "the result differs from the golden"
        ways: dict[str, list[int]] = {}
        for rank, own in sorted(wrong.items()):
            ways.setdefault(own.way, []).append(rank)
        way = "; ".join(f"on {name_ranks(ranks)}, {way}" for way, ranks in ways.items())
        fault = self._fault((shown.path, when, shown.fix), "mismatch", shown.blame, title, details, way)
        fault.finding.with_error_maps({rank: own.error_map for rank, own in wrong.items() if own.path == shown.path})
        return fault

    def gradients(self, gradients: Sequence[Gradient], is_declared: bool) -> Outcome:
        if all(each.status == "absent" for each in gradients):
            if not is_declared:
                return Outcome.not_owed(
                    "no output carries a gradient, or the backward is not implemented or gives none"
                )
            fix = f"write a custom_op whose outputs require grad when its inputs do, or {_NO_BACKWARD}"
            return Outcome.not_checked("the file declares BACKWARD = True, and no gradient came", fix)
        wrong, unknown = ([each for each in gradients if each.status == status] for status in ("wrong", "unknown"))
        outcome = Outcome()
        if unknown:
            fix = f"write a golden that works in float64 on inputs like a real job's, or {_NO_BACKWARD}"
            outcome = Outcome.not_checked("a gradient cannot be judged", fix, f"{unknown[0].name}: {unknown[0].text}")
        if wrong:
            details = {
                "true": f"the gradient of {wrong[0].name} is wrong: {wrong[0].text}",
                "fix": f"mend the backward; if it is not meant to be the golden's derivative, {_NO_BACKWARD}",
            }
            title, way = "a gradient differs from the golden's", "; ".join(f"{each.name}: {each.way}" for each in wrong)
            outcome.faults.append(self._fault("gradient", "mismatch", None, title, details, way))
        return outcome

    def hazards(self, hazards: list[Hazard]) -> list[Fault]:
        faults = []
        for each in distinct(hazards):
            alone = self.check.ranks == 1 or each.local  # no peer has a part in a race on a rank's own tensor
            blame = each.blame(alone) if alone or each.kind in ("race", "hang") else None
            key, way = (each.kind, each.key), way_of(each.title)
            faults.append(self._fault(key, each.kind, blame, each.title, each.details, way))
            faults[-1].finding.figure = each.figure
        return faults

    def failure(self, failure: RankFailure) -> Outcome:
        if self.case is not None and (hazards := hazards_of(failure)):
            return Outcome(faults=self.hazards(hazards))
        hung, logs = failure.kind == "hang", failure.collectives
        evidence = collective_log.mismatch(logs) or (collective_log.absence(logs) if hung else None)
        title = ("ranks hang" if hung else "a rank crashes") + " outside any case" * (self.case is None)
        where = "" if hung else failure.line_in(self.check.file)
        details = {"true": failure.summary, "where": where, "because": evidence or ""}
        if function := _NOT_THE_OPERATOR.get(failure.during):
            what = f"{function} {'hangs' if hung else 'raises' if failure.raised else 'ends its process'}"
            detail = "; ".join(filter(None, details.values()))
            if self.aspect == GRADIENTS:
                fix = f"let {function} take inputs in float64, or {_NO_BACKWARD}"
                return Outcome.not_checked(f"{what}, so the gradients cannot be judged", fix, detail)
            reason = f"{what}, so the operator cannot be judged"
            fault = slug(f"{failure.kind} {reason if failure.raised else title}")  # as stored known findings have it
            return Outcome.not_checked(reason, f"mend {function}, or leave the case out", detail, fault)
        title += " when the inputs require grad" * (self.aspect == GRADIENTS)
        place = failure.kind if hung else failure.detail.rpartition('File "')[2].partition("\n")[0]
        way, blame = "hang" if hung else way_of(failure.summary), "communication" if evidence else None
        return Outcome(faults=[self._fault((place, title), failure.kind, blame, title, details, way, failure.detail)])

    def regression(self, text: str) -> Fault:
        title = "it is slower than the baseline, beyond the noise"
        return self._fault("regression", "regression", None, title, {"true": text}, "slower")

    def reproduce(self, *words: str) -> str:
        return shlex.join([*self.command, "--num-cards", str(self.check.ranks), *words])

    def _fault(
        self,
        key: Hashable,
        kind: str,
        blame: str | None,
        title: str,
        details: dict[str, str],
        way: str,
        picture: str = "",
    ) -> Fault:
        case, words = self.case, []
        if case is not None:
            details = {"case": f"{case.name}; input shapes {case.input_shapes}; {self.check.ranks} ranks", **details}
            words = ["--case", str(case.number)]
        finding = Finding(self.check.op, kind, blame, "", self.reproduce(*words), title, dict(details), picture)
        return Fault(key, finding, f"{kind}: {way}", case.name if case else "")


def without_faults(results: Sequence[RankResult]) -> Outcome:
    """A golden with nothing to compare is a hole, unless the case's inputs ask for that."""
    finite = {path: sum(each.finite.get(path, 0) for each in results) for own in results for path in own.finite}
    blank = [path for path, count in finite.items() if not count or any(path in own.all_nan for own in results)]
    if any(own.has_empty_input for own in results):
        return Outcome()
    if not finite:
        return nothing_compared("every output is empty on every rank")
    if blank and not any(own.has_nonfinite_input for own in results):
        reason, fix = (
            "the golden is NaN or infinite throughout",
            "give it inputs inside the operator's domain, with input_factory",
        )
        return Outcome.not_checked(reason, fix, f"{blank[0]} has no finite element")
    return Outcome()


def nothing_compared(detail: str) -> Outcome:
    reason, fix = "no element was compared", "give it inputs that have a finite result"
    return Outcome.not_checked(reason, fix, detail, slug(f"nothing-checked {reason}"))


def weaknesses(results: Sequence[RankResult]) -> list[str]:
    """What a case's inputs could not have revealed."""
    found, fingerprints = [], [each.fingerprint for each in results]
    why = results[0].blind_spot if all(each.blind_spot for each in results) else None
    if len(results) > 1 and len(set(fingerprints) - {None}) == 1 and fingerprints[-1] == fingerprints[0]:
        why = why or "every rank has the same inputs, so one rank's block passes for another's"
    if why:
        found.append(f"the inputs could not reveal a misplaced block: {why}")
    if any(each.is_below_atol for each in results):
        found.append("a golden is so small that zeros are within the tolerance that --atol sets")
    return found

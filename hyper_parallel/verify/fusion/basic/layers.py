"""The three layers of one kernel on one number of ranks."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from ...errors import RankFailure
from ...ranks import collective_log
from ...results import LayerResult, PrecisionCheck
from ...specs.kernels import PLAIN_COLLECTIVES as PLAIN_SPECS
from .. import wording
from ..cases import TWICE
from ..declared import Declared
from ..options import DTYPES, Kernel
from ..runner import Part, Pool
from . import accuracy, on_rank
from .blame import Blame, Inquiry, blame_failure, blame_fault
from .calls import Call
from .cases import PLAIN_COLLECTIVES, Case, Plan
from .findings import Lead, Ledger
from .isolation import Isolation
from .judge import Fault
from .trials import Trial, Trials

_NOT_IMPLEMENTED = "the kernel's backward is not implemented"
_IN_A_ROW = 3


@dataclass
class Progress:
    """What one kernel's check has learnt so far, on any number of ranks."""

    result: PrecisionCheck
    ledger: Ledger
    trials: Trials
    #: The cases that have crashed or hung, by layer and name.
    fatal: set[tuple[str, str]] = field(default_factory=set)
    #: Why the kernel has no backward to check, or "" if it has one. None until that is known.
    no_backward: str | None = None


class Layers:
    def __init__(self, progress: Progress, plan: Plan, kernel: Kernel, pool: Pool) -> None:
        self._progress, self._plan, self._ranks = progress, plan, pool.runner(kernel, plan.size)
        self._isolation = Isolation(progress.trials, plan, kernel, pool)
        self._inquiry = Inquiry(self._alone, self._bare, self._again)
        #: Crashes and hangs since a trial last came back, alone and together.
        self._in_a_row = {True: 0, False: 0}
        self._history: list[tuple[torch.dtype, str]] = []

    def run(self, row: LayerResult, case: Case) -> None:
        dtype, alone = DTYPES[row.dtype], row.layer == "computation"
        verdict = case.skipped or self._why_not(row.layer, case, dtype)
        trial = None if verdict else self.attempt(row.layer, case, dtype)
        if trial is None:
            row.cases[case.name] = verdict or self._isolation.refusal or ""
            return
        row.calls += len(trial.parts[0].calls)
        if trial.failure is not None and self._declines_backward(trial):
            row.cases[case.name] = _NOT_IMPLEMENTED
            return
        if trial.failure is not None and trial.only_crashed and case.name == TWICE:
            row.cases[case.name] = f"{wording.ONCE_ONLY}: {trial.failure.summary}"
            return
        row.cases[case.name] = "failed" if trial.failed else "passed"
        if trial.failure is None:
            self._in_a_row[alone] = 0
            if row.layer == "fused":
                self._progress.result.accuracy += accuracy.measure(trial.parts[0], trial.outcomes, row.dtype)
        else:
            self._in_a_row[alone] += 1 + (trial.failure.kind == "hang")
            self._progress.fatal.add((row.layer, case.name))
            self._progress.trials.has_hung |= trial.failure.kind == "hang"
        for text in self._record(trial):
            row.note = row.note or text
        self._history.append((dtype, f"{row.layer}/{case.name}"))

    def attempt(self, layer: str, case: Case, dtype: torch.dtype) -> Trial | None:
        if layer == "computation":
            return self._alone(case, dtype, False)
        if case.name == PLAIN_COLLECTIVES:
            plans = (Plan(spec, Declared(), self._plan.size, 0, False) for spec in PLAIN_SPECS)
            calls = [plan.together(case, dtype, True)[0].calls[0] for plan in plans]
            parts = [Part(tuple(range(self._plan.size)), calls)]
        else:
            parts = self._plan.together(case, dtype, bare=layer == "communication")
        return self._progress.trials.run(self._ranks, layer, case, dtype, parts)

    def _why_not(self, layer: str, case: Case, dtype: torch.dtype) -> str | None:
        if (layer, case.name) in self._progress.fatal or self._in_a_row[layer == "computation"] >= _IN_A_ROW:
            return wording.REPEATED
        if not case.name.startswith("backward") or self._plan.declared.backward:
            return None
        if self._progress.no_backward is None:
            if self._in_a_row[False] >= _IN_A_ROW:
                return wording.REPEATED
            try:
                plain = next(each for each in self._plan.cases if each.name == "backward")
                found = any(self._ranks.ask(on_rank.has_backward, self._plan.together(plain, dtype, False)))
                self._progress.no_backward = "" if found else wording.NO_BACKWARD
            except RankFailure as failure:
                # Whoever wrote an autograd.Function meant it for inputs that require grad.
                is_meant = "autograd/function.py" in failure.detail
                why = f"{wording.FORWARD_ONLY}: {failure.summary}"
                self._progress.no_backward = "" if is_meant else why
        return self._progress.no_backward

    def _declines_backward(self, trial: Trial) -> bool:
        """torch raises NotImplementedError for a dtype or a device that it lacks too, and that is a crash."""
        assert trial.failure is not None
        if not trial.case.name.startswith("backward") or self._plan.declared.backward:
            return False
        summary = trial.failure.summary
        if "You must implement either" in summary or "no autograd formula was registered" in summary:
            self._progress.no_backward = _NOT_IMPLEMENTED
            return True
        return "NotImplementedError" in summary and "raise NotImplementedError" in trial.failure.detail

    def _record(self, trial: Trial) -> Iterator[str]:
        """Yields what went wrong."""
        ledger = self._progress.ledger
        failure = None if trial.hazards else trial.failure  # a deadlock is told by the sanitizer
        for hazard in trial.hazards:
            logs = trial.collectives if hazard.kind == "hang" else []
            because = collective_log.mismatch(logs) or collective_log.absence(logs) or ""
            blame = Blame(hazard.blame(alone=trial.layer == "computation"), because)
            ledger.offer((hazard.kind, hazard.key), self._lead(hazard.kind, trial, blame, hazard=hazard))
            yield hazard.title
        problems: list[Fault | RankFailure] = [*trial.faults, *filter(None, [failure])]
        for problem in problems:
            yield problem.summary if isinstance(problem, RankFailure) else problem.text
            if trial.case.name == PLAIN_COLLECTIVES:
                fault = None if isinstance(problem, RankFailure) else problem
                ledger.offer(
                    PLAIN_COLLECTIVES, self._lead(problem.kind, trial, Blame("communication", ""), fault=fault)
                )
            elif ledger.is_settled(problem.kind, trial.layer) and trial.layer != "computation":
                ledger.count(problem.kind, trial)
            elif isinstance(problem, RankFailure):
                ledger.offer(problem.kind, self._lead(problem.kind, trial, blame_failure(trial, self._inquiry)))
            else:
                key = problem.aspect if problem.aspect == "overwritten" else problem.kind
                ledger.offer(
                    key, self._lead(problem.kind, trial, blame_fault(trial, problem, self._inquiry), fault=problem)
                )

    def _lead(self, kind: str, trial: Trial, blame: Blame, **evidence: object) -> Lead:
        after = [name for dtype, name in self._history if dtype == trial.dtype]
        if kind == "hang" and self._plan.declared.interpreted and not evidence:
            evidence = {"fix": "the sanitizer saw no deadlock, so the ranks may still be computing: raise --timeout"}
        return Lead(kind, trial, self._plan.size, blame, after=after, **evidence)  # type: ignore[arg-type]

    def _alone(self, case: Case, dtype: torch.dtype, bare: bool) -> Trial | None:
        return self._isolation.run(case, dtype, bare, self._wrong_group)

    def _bare(self, case: Case, dtype: torch.dtype) -> Trial:
        parts = self._plan.together(case, dtype, bare=True)
        return self._progress.trials.run(self._ranks, "communication", case, dtype, parts)

    def _again(self, trial: Trial, part: Part[Call]) -> Trial:
        return self._progress.trials.run(self._ranks, trial.layer, trial.case, trial.dtype, [part])

    def _wrong_group(self, trial: Trial, evidence: str) -> None:
        fault = trial.fault("mismatch")
        kind = trial.failure.kind if trial.failure else "mismatch"
        if fault is not None or trial.failure is not None:
            lead = self._lead(
                kind, trial, Blame("communication", evidence), fault=fault, fix=wording.FIXES["sub-groups"]
            )
            lead.after = []
            self._progress.ledger.offer(kind, lead)

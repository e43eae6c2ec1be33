"""The three layers of one kernel on one number of ranks."""

from collections.abc import Iterator

import torch

from ....ranks import collective_log
from ....results.errors import RankFailure
from ....specs.kernels import PLAIN_COLLECTIVES as PLAIN_SPECS
from .. import wording
from ..cases import PLAIN_COLLECTIVES, Task
from ..declared import Declared
from ..options import DTYPES, Kernel
from ..runner import Part, Pool
from .blame import Blame, Inquiry, blame_failure, blame_fault
from .calls import Call
from .cases import Case, Plan, without_gradients
from .findings import Lead, Ledger, way_of_problem
from .isolation import Isolation
from .judge import Fault
from .trials import Trial, Trials


class Layers:
    def __init__(self, trials: Trials, ledger: Ledger, plan: Plan, kernel: Kernel, pool: Pool) -> None:
        self._trials, self._ledger, self._plan, self._ranks = trials, ledger, plan, pool.runner(kernel, plan.size)
        self._isolation = Isolation(trials, plan, kernel, pool)
        self._inquiry = Inquiry(self._isolation.inquire, self._bare, self._again)
        self._history: list[Task] = []
        #: The trial that tells of a kernel that leaves a group of one.
        self._stray: Trial | None = None

    def attempt(self, task: Task) -> Trial:
        case, dtype = without_gradients(task.case) if task.without_gradients else task.case, DTYPES[task.dtype]
        if task.layer == "computation":
            return self._isolation.run(case, dtype)
        if case.name == PLAIN_COLLECTIVES:
            plans = (Plan(spec, Declared(), self._plan.size, 0, False) for spec in PLAIN_SPECS)
            calls = [plan.together(case, dtype, True)[0].calls[0] for plan in plans]
            parts = [Part(tuple(range(self._plan.size)), calls)]
        else:
            parts = self._plan.together(case, dtype, bare=task.layer == "communication")
        return self._trials.run(self._ranks, task.layer, case, dtype, parts)

    def record(self, task: Task, trial: Trial) -> Iterator[str]:
        """Yields what went wrong."""
        ledger = self._ledger
        if task.is_alone and self._isolation.wrong_group is not None:
            yield self._record_wrong_group(task, *self._isolation.wrong_group)
        failure = None if trial.hazards else trial.failure  # a deadlock is told by the sanitizer
        for hazard in trial.hazards:
            logs = trial.collectives if hazard.kind == "hang" else []
            because = collective_log.mismatch(logs) or collective_log.absence(logs) or ""
            blame = Blame(hazard.blame(alone=trial.layer == "computation"), because)
            ledger.count((hazard.kind, hazard.key), task, hazard.way)
            ledger.offer((hazard.kind, hazard.key), self._lead(hazard.kind, task, trial, blame, hazard=hazard))
            yield hazard.title
        problems: list[Fault | RankFailure] = [*trial.faults, *filter(None, [failure])]
        for problem in problems:
            fault = problem if isinstance(problem, Fault) else None
            yield problem.summary if isinstance(problem, RankFailure) else problem.text
            key = "overwritten" if fault and fault.aspect == "overwritten" else problem.kind
            if trial.case.name == PLAIN_COLLECTIVES:
                key, blame = PLAIN_COLLECTIVES, Blame("communication", "")
                ledger.offer(key, self._lead(problem.kind, task, trial, blame, fault=fault))
            elif not ledger.is_settled(key, trial.layer) or trial.layer == "computation":
                blame = blame_fault(trial, fault, self._inquiry) if fault else blame_failure(trial, self._inquiry)
                ledger.offer(key, self._lead(problem.kind, task, trial, blame, fault=fault))
            ledger.count(key, task, way_of_problem(problem, trial.layer))
        self._history.append(task)

    def _record_wrong_group(self, task: Task, first: Trial, evidence: str) -> str:
        """Every case of the layer fails for it. Each still runs on a job of one rank, to show its other faults."""
        if self._stray is None:
            own = self._isolation.in_groups_of_one(task.case, DTYPES[task.dtype])
            self._stray = own if own.failure or own.fault("mismatch") else first
        trial = self._stray
        kind, blame = trial.failure.kind if trial.failure else "mismatch", Blame("communication", evidence)
        lead = self._lead(kind, task, trial, blame, fault=trial.fault("mismatch"), fix=wording.FIXES["sub-groups"])
        lead.after = []
        self._ledger.offer(kind, lead)
        self._ledger.count(kind, task, "leaves its group")
        return evidence

    def _lead(self, kind: str, task: Task, trial: Trial, blame: Blame, **evidence: object) -> Lead:
        after = [each for each in self._history if each.dtype == task.dtype]
        if kind == "hang" and self._plan.declared.interpreted and not any(evidence.values()):
            evidence = {"fix": "the sanitizer saw no deadlock, so the ranks may still be computing: raise --timeout"}
        return Lead(kind, task, trial, blame, after=after, **evidence)  # type: ignore[arg-type]

    def _bare(self, case: Case, dtype: torch.dtype) -> Trial:
        return self._trials.run(self._ranks, "communication", case, dtype, self._plan.together(case, dtype, bare=True))

    def _again(self, trial: Trial, part: Part[Call]) -> Trial:
        return self._trials.run(self._ranks, trial.layer, trial.case, trial.dtype, [part])

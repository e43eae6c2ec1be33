"""The three layers of one kernel on one number of ranks, and the experiments that blame may make with them."""

from dataclasses import replace

from . import scenarios
from .calls import Part
from .cases import LAYERS, Case
from .plan import Plan, Task
from .runner import Runner, Trial

_REPEATS = Case("lag", "", scenarios.repeated_calls, LAYERS)
#: A pipeline of buffers is flushed after this many calls.
_DEEPEST = 3


class Layers:
    """To run alone, each rank is given a group of its own. A kernel that needs the whole job gets a job of one rank."""

    def __init__(self, plan: Plan, runner: Runner) -> None:
        self.plan, self._runner = plan, runner
        #: The size of the job in which the kernel runs alone, once a case has come back from one.
        self._job: int | None = 1 if plan.size == 1 else None
        #: Until then, by dtype: the last job tried, and how it failed.
        self._failed: dict[str, tuple[int, Trial]] = {}
        self._known: dict[tuple[int, Case, str, bool], Trial] = {}
        self._lags: dict[str, bool] = {}
        #: A trial in which the kernel did not keep to a group of one rank, and what shows that.
        self.wrong_group: tuple[Trial, str] | None = None

    def run(self, task: Task) -> Trial:
        if task.layer != "computation":
            return self.together(task.layer, task.case, task.dtype)
        self._choose_job(task.dtype)
        return self._alone_in(self._job or self._failed[task.dtype][0], task.case, task.dtype)

    def together(self, layer: str, case: Case, dtype: str) -> Trial:
        parts = self.plan.together(case, dtype, copying=layer == "communication")
        return self._runner.run(self.plan.size, Trial(layer, case, dtype, parts))

    def again(self, trial: Trial, part: Part) -> Trial:
        return self._runner.run(self.plan.size, Trial(trial.layer, trial.case, trial.dtype, [part]))

    def waiting_at_once(self, trial: Trial) -> Trial:
        parts = [
            Part(members, [replace(call, manner=replace(call.manner, waits_at_once=True)) for call in calls])
            for members, calls in trial.parts
        ]
        return self._runner.run(len(trial.responses), Trial(trial.layer, trial.case, trial.dtype, parts))

    def lags(self, dtype: str) -> bool:
        """Whether what travels is wrong when its values are new, and right once the same call has been repeated."""
        if dtype not in self._lags:
            (part,) = self.plan.together(replace(_REPEATS, scheme=self.plan.cases[0].scheme), dtype, copying=True)
            first, second, third = part.calls[:3]
            trials = (
                self.again(Trial("communication", _REPEATS, dtype, []), Part(part.members, calls))
                for calls in ([first] * _DEEPEST, [first], [second], [third] * _DEEPEST, [third])
            )
            _, settled, new, _, again = trials
            self._lags[dtype] = bool(new.fault("mismatch")) and not (settled.failed or again.failed)
        return self._lags[dtype]

    def as_whole_job(self, trial: Trial) -> Trial:
        """The first group's calls, in a job that has no other rank."""
        members, calls = trial.parts[0]
        part = Part(tuple(range(len(members))), calls)
        return self._runner.run(len(members), Trial(trial.layer, trial.case, trial.dtype, [part]))

    def alone(self, like: Trial) -> Trial | None:
        """For blame. A kernel that crashes or hangs alone on the first case is asked no other."""
        if self.plan.size > 1 and not self.plan.declared.one_rank:
            return None
        self._choose_job(like.dtype)
        if self._job is None:
            return self._failed[like.dtype][1]
        return self._alone_in(self._job, like.case, like.dtype, copying=like.layer == "communication")

    def in_groups_of_one(self, case: Case, dtype: str) -> Trial:
        return self._alone_in(self.plan.size, case, dtype)

    def _alone_in(self, job: int, case: Case, dtype: str, copying: bool = False) -> Trial:
        key = job, case, dtype, copying
        if key not in self._known:
            parts = self.plan.alone(case, dtype, copying, job)
            self._known[key] = self._runner.run(job, Trial("computation", case, dtype, parts))
        return self._known[key]

    def _choose_job(self, dtype: str) -> None:
        if self._job is not None or dtype in self._failed:
            return
        case, declared, size = self.plan.cases[0], self.plan.declared, self.plan.size
        first = self.in_groups_of_one(case, dtype) if declared.subgroups and declared.takes(1) else None
        if first is not None and not first.strayed:
            if not first.failure and not _is_garbled(first):
                self._job = size
                return
            if first.failure and first.failure.kind == "hang":
                self._failed[dtype] = size, first
                return
        lone = self._alone_in(1, case, dtype)
        if first is not None and first.failed and first.strayed:
            self.wrong_group = first, f"given a group of one rank, {first.strayed}"
        elif first is not None and first.failed and not first.refusal and not lone.failed:
            evidence = "it is right on a job of one rank, and wrong on a group of one rank in a larger job"
            self.wrong_group = first, evidence
        elif first is not None and not first.failure:
            self._job = size
            return
        if lone.failure is None:
            self._job = 1
        else:
            self._failed[dtype] = size if self.wrong_group else 1, lone


def _is_garbled(trial: Trial) -> bool:
    """Whether a result has another shape, or is mostly wrong."""
    fault = trial.fault("mismatch")
    return fault is not None and (fault.result.wrong is None or bool(fault.result.wrong.double().mean() > 0.5))

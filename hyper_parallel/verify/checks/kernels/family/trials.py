"""A trial is one case in one layer, run once and judged. Blame may ask for it again, so each is kept."""

from dataclasses import dataclass, replace

from ....results import Accuracy
from ..cases import Task, generator_for, groups_of
from ..declared import Declared
from ..options import DTYPES, Kernel, PrecisionOptions
from ..runner import Attempt, Part, Pool
from .calls import Call
from .draws import Draw
from .judge import Fault, Judge
from .scenarios import calls_of


@dataclass
class Trial(Attempt[Call, tuple[Fault, Call]]):
    accuracy: Accuracy | None = None

    def shows(self, kind: str) -> bool:
        return kind in [self.failure and self.failure.kind, *(fault.kind for fault, _ in self.faults)]


class Trials:
    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool, declared: Declared) -> None:
        self._kernel, self._options, self._pool, self._declared = kernel, options, pool, declared
        self._known: dict[Task, Trial] = {}

    def get(self, task: Task) -> Trial:
        if task not in self._known:
            self._known[task] = self._run(task)
        return self._known[task]

    def alone(self, task: Task) -> Trial | None:
        """The same case on one rank, unless the file rules that out."""
        return self.get(task._replace(layer="computation")) if self._declared.one_rank or task.size == 1 else None

    def _run(self, task: Task) -> Trial:
        case = task.case
        if task.layer == "communication":  # a bias is computation
            task = task._replace(case=replace(case, keywords=tuple(each for each in case.keywords if each != "bias")))
        groups = [each for each in groups_of(case.name, task.ranks) if task.is_alone or self._declared.takes(len(each))]
        trial = Trial([Part(members, self._calls(task, members)) for members in groups])
        self._pool.runner(self._kernel, task.ranks).run(trial)
        if trial.failure is None:
            self._judge(task, trial)
        return trial

    def _calls(self, task: Task, members: tuple[int, ...]) -> list[Call]:
        generator = generator_for(self._options.seed, task.layer, task.case.name, task.size, task.dtype, members)
        bare, positive = task.layer == "communication", self._options.tolerance.standard is not None
        calls = calls_of(
            Draw(self._kernel.spec, task.case, len(members), DTYPES[task.dtype], generator, bare, positive)
        )
        return [replace(call, seeds=None) for call in calls] if task.without_gradients else calls

    def _judge(self, task: Task, trial: Trial) -> None:
        case = task.case
        for part in trial.parts:
            before = None
            for number, call in enumerate(part.calls):
                returned = [trial.outcomes[rank].returned[number] for rank in part.members]
                judge = Judge(case, call, DTYPES[task.dtype], self._options.tolerance, part.members, returned)
                trial.faults += [(fault, call) for fault in judge.faults(before)]
                before = returned
        if task.layer == "fused" and not trial.failed and case.name in ("tails", case.scheme and case.scheme.name):
            trial.accuracy = judge.accuracy()

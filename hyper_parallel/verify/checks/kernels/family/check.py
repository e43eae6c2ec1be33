"""Checks one kernel of the family on each number of ranks and in each dtype."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from ....hosts.mindspore_files import framework_of
from ....results import Finding
from ....results.errors import UsageError
from ..cases import Task
from ..check import Check
from ..options import Kernel, PrecisionOptions
from ..runner import Pool, Program
from . import on_rank
from .cases import Abilities, Case, cases_of, plain_backward
from .findings import Ledger
from .trials import Trial, Trials


class FamilyCheck(Check):
    program = Program(on_rank.prepare, on_rank.make_calls)
    undeclared = Abilities()
    _declared: Abilities

    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool) -> None:
        if framework_of(kernel.source) == "mindspore":
            wanted = f"a kernel file for {kernel.spec.name} must be in torch"
            raise UsageError(f"{kernel.source} is written in MindSpore, and {wanted}")
        super().__init__(kernel, options, pool)
        self._spec, self._ledger = kernel.spec, Ledger(kernel, options)
        self.shares_ranks = kernel.source is None
        self._first: Task | None = None

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self._kernel, self._options, self._pool, self._declared)

    def _tasks(self, size: int, dtypes: Sequence[str], survey: Sequence[int]) -> Iterator[Task]:
        for turn, case in enumerate(cases_of(self._spec, self._declared, size)):
            layers = [layer for layer in reversed(case.layers) if self._options.selects(layer, case.name)]
            if not survey:
                due = [dtypes[turn % len(dtypes)]] if case.once else dtypes
                yield from (Task(size, dtype, layer, case) for dtype in due for layer in layers)
            elif not turn or (size == min(survey) and self._is_due(case, turn)):
                dtype = dtypes[(turn + size + len(self._spec.name)) % len(dtypes)]
                yield from (Task(size, dtype, layer, case) for layer in (layers[:1] if turn else layers))

    def _is_due(self, case: Case, turn: int) -> bool:
        """After its first case, a survey runs each new kind of input fused, on the fewest ranks, and some others."""
        novel = case.keywords or case.name in ("backward", "empty-rank", case.scheme and case.scheme.name)
        return not case.once and (bool(novel) or (turn + len(self._spec.name)) % 6 == 0)

    def _known_cases(self, size: int) -> list[tuple[str, str]]:
        return [(layer, case.name) for case in cases_of(self._spec, self._declared, size) for layer in case.layers]

    def _attempt(self, task: Task) -> Trial:
        self._first = self._first or task
        return self._trials.get(task)

    def _plain_backward(self, task: Task) -> Task:
        return task._replace(case=plain_backward(task.case, self._declared))

    def _record(self, task: Task, attempt: Trial) -> Iterator[str]:
        if attempt.accuracy is not None:
            self._result.accuracy.append(attempt.accuracy)
        return self._ledger.record(task, self._trials)

    def _findings(self) -> list[Finding]:
        # A kernel with state may fail only after other cases, and the reproduce command must then have them.
        for lead in self._ledger.leads.values():
            if lead.task != self._first and lead.kind != "hang":
                self._pool.close()
                fresh = Trials(self._kernel, self._options, self._pool, self._declared)
                lead.needs_history = not fresh.get(lead.task).failed
        return self._ledger.findings(self._sizes.unasked)

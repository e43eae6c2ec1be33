"""Checks one basic kernel on each number of ranks and in each dtype."""

from collections.abc import Iterator, Sequence
from contextlib import closing

from ....hosts import mindspore_files
from ....results import Finding
from ..cases import Task
from ..check import Check
from ..declared import Declared
from ..options import Kernel, PrecisionOptions
from ..runner import Pool, Program
from . import accuracy, on_rank
from .cases import PLAIN_BACKWARD, Case, Plan
from .findings import Lead, Ledger
from .layers import Layers
from .trials import Trial, Trials

#: Communication goes first: its trials tell how long to wait for a kernel that may hang with no peers.
_RUNNING_ORDER = ("communication", "computation", "fused")


class BasicCheck(Check):
    program = Program(on_rank.prepare, on_rank.make_calls)
    undeclared = Declared()

    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool) -> None:
        super().__init__(kernel, options, pool)
        self._ledger = Ledger(kernel, options)
        self._layers: dict[int, Layers] = {}
        if mindspore_files.framework_of(kernel.source) == "mindspore":
            self._result.framework, self._result.emulated = "mindspore", True

    def _tasks(self, size: int, dtypes: Sequence[str], survey: Sequence[int]) -> Iterator[Task]:
        every = self._plan(size).cases
        for dtype in dtypes:
            for layer in _RUNNING_ORDER:
                cases = [case for case in every if layer in case.layers and self._options.selects(layer, case.name)]
                for turn, case in enumerate(cases):
                    if _is_due(case, turn, size, survey, in_turn=dtypes[(turn + size) % len(dtypes)] == dtype):
                        yield Task(size, dtype, layer, case)

    def _known_cases(self, size: int) -> list[tuple[str, str]]:
        return [(layer, case.name) for case in self._plan(size).cases for layer in case.layers]

    def _attempt(self, task: Task) -> Trial:
        if task.size not in self._layers:
            self._layers[task.size] = self._new_layers(task.size)
        return self._layers[task.size].attempt(task)

    def _plain_backward(self, task: Task) -> Task:
        return task._replace(case=PLAIN_BACKWARD)

    def _record(self, task: Task, attempt: Trial) -> Iterator[str]:
        if task.layer == "fused" and attempt.failure is None:
            self._result.accuracy += accuracy.measure(attempt.parts[0], attempt.outcomes, task.dtype)
        return self._layers[task.size].record(task, attempt)

    def _findings(self) -> list[Finding]:
        for lead in self._ledger.leads.values():
            self._confirm_replay(lead)
        return self._ledger.findings(self._sizes.unasked)

    def _plan(self, size: int) -> Plan:
        by_standard = self._options.tolerance.standard is not None
        return Plan(self._kernel.spec, self._declared, size, self._options.seed, by_standard)

    def _new_layers(self, size: int) -> Layers:
        trials = Trials(self._options.tolerance, self._declared.deterministic)
        return Layers(trials, self._ledger, self._plan(size), self._kernel, self._pool)

    def _confirm_replay(self, lead: Lead) -> None:
        """A kernel with state may fail only after other cases, and the reproduce command must then have them."""
        if lead.kind == "hang" or not lead.after:
            return
        for before in ([], lead.after[-1:]):
            with closing(self._pool):
                layers = self._new_layers(lead.task.size)
                if [layers.attempt(task) for task in (*before, lead.task)][-1].failed:
                    lead.needs = before
                    return
        lead.needs = None


def _is_due(case: Case, turn: int, size: int, survey: Sequence[int], in_turn: bool) -> bool:
    """A survey runs a layer's first case everywhere, and spreads the others over the dtypes and group sizes."""
    if not survey or turn == 0:
        return in_turn or not case.once
    if case.name.endswith(("standards", "sub-groups", "very-late-rank", "late-ranks")):
        return size == max(survey) and (in_turn or case.name == "standards")
    return in_turn and size == survey[turn % len(survey)]

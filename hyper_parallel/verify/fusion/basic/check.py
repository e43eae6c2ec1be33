"""Checks one basic kernel on each number of ranks and in each dtype."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

from ...hosts import mindspore_files
from ...results import Finding, LayerResult
from ..cases import LAYERS
from ..check import Check
from ..declared import Declared
from ..options import Kernel, PrecisionOptions
from ..runner import Pool, Program
from . import on_rank
from .cases import Case, Plan
from .findings import Lead, Ledger
from .layers import Layers, Progress
from .trials import Trials

#: Communication goes first: its trials tell how long to wait for a kernel that may hang with no peers.
_RUNNING_ORDER = ("communication", "computation", "fused")


class BasicCheck(Check):
    program = Program(on_rank.prepare, on_rank.make_calls)

    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool) -> None:
        super().__init__(kernel, options, pool)
        self._ledger = Ledger(kernel, options)

    def _run_cases(self, advance: Callable[[float], None]) -> None:
        progress = None
        for size in self._options.sizes:
            with closing(self._pool):
                declared = self._pool.runner(self._kernel, size).load()
                progress = progress or self._begin(declared)
                plan = self._plan(declared, size)
                work = list(self._work(plan))
                layers = Layers(progress, plan, self._kernel, self._pool)
                for row, case in work:
                    layers.run(row, case)
                    advance(1 / len(work) / len(self._options.sizes))
            self._note_how_it_ran(progress.trials)
        for lead in self._ledger.leads.values():
            self._confirm_replay(lead, declared)

    def _findings(self) -> list[Finding]:
        return self._ledger.findings()

    def _note_how_it_ran(self, trials: Trials) -> None:
        self._result.emulated, self._result.warnings = trials.launched, sorted(trials.advice)
        if mindspore_files.framework_of(self._kernel.source) == "mindspore":
            self._result.framework, self._result.emulated = "mindspore", True

    def _plan(self, declared: Declared, size: int) -> Plan:
        by_standard = self._options.tolerance.standard is not None
        return Plan(self._kernel.spec, declared, size, self._options.seed, by_standard)

    def _begin(self, declared: Declared) -> Progress:
        cases = [case for size in self._options.sizes for case in self._plan(declared, size).cases]
        self._options.require_cases([(layer, case.name) for case in cases for layer in case.layers])
        return self._progress(declared, self._ledger)

    def _progress(self, declared: Declared, ledger: Ledger) -> Progress:
        return Progress(self._result, ledger, Trials(self._options.tolerance, declared.deterministic))

    def _work(self, plan: Plan) -> Iterator[tuple[LayerResult, Case]]:
        options, declared = self._options, plan.declared
        dtypes = options.dtypes_for(self._kernel, declared.dtypes)
        for dtype in options.dtypes or declared.dtypes:
            rows = {layer: LayerResult(layer, plan.size, dtype, "skipped") for layer in LAYERS}
            self._result.layers += rows.values()
            for layer in _RUNNING_ORDER:
                if dtype not in dtypes:
                    rows[layer].cases["all"] = f"the file does not list {dtype}"
                elif not plan.fits:
                    rows[layer].cases["all"] = f"no shape in SHAPES divides among {plan.size} ranks"
                else:
                    cases = [case for case in plan.cases if layer in case.layers and options.selects(layer, case.name)]
                    for turn, case in enumerate(cases):
                        if self._is_due(case, turn, plan.size, dtypes, dtype):
                            yield rows[layer], case

    def _is_due(self, case: Case, turn: int, size: int, dtypes: Sequence[str], dtype: str) -> bool:
        """A survey runs a layer's first case everywhere, and spreads the others over the dtypes and group sizes."""
        sizes, in_turn = self._options.sizes, dtypes[(turn + size) % len(dtypes)] == dtype
        if not self._options.survey or turn == 0:
            return in_turn or not case.once
        if case.name.endswith(("standards", "sub-groups", "very-late-rank", "late-ranks")):
            return size == max(sizes) and (in_turn or case.name == "standards")
        return in_turn and size == sizes[turn % len(sizes)]

    def _confirm_replay(self, lead: Lead, declared: Declared) -> None:
        """A kernel with state may fail only after other cases, and the reproduce command must then have them."""
        if lead.kind == "hang" or not lead.after:
            return
        for before in ([], lead.after[-1:]):
            if self._fails_again(lead, declared, [*before, lead.case_id]):
                lead.needs = before
                return
        lead.needs = None

    def _fails_again(self, lead: Lead, declared: Declared, names: Sequence[str]) -> bool:
        plan, progress = self._plan(declared, lead.size), self._progress(declared, Ledger(self._kernel, self._options))
        with closing(self._pool):
            layers = Layers(progress, plan, self._kernel, self._pool)
            for layer, name in (each.split("/") for each in names):
                case = next(case for case in plan.cases if case.name == name)
                trial = layers.attempt(layer, case, lead.trial.dtype)
        return trial is not None and trial.failed

"""Checks one kernel on each number of ranks and in each dtype."""

import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import torch

from ..errors import RankFailure, UsageError
from ..hosts import devices, mindspore_files
from ..ranks import ForkServer
from ..results import Finding, LayerResult, PrecisionCheck
from .cases import LAYERS, Case, Plan
from .declared import Declared
from .findings import Lead, Ledger
from .layers import Layers, Progress
from .options import Kernel, PrecisionOptions
from .runner import Runner
from .trials import Trials

#: Communication goes first: its trials tell how long to wait for a kernel that may hang with no peers.
_RUNNING_ORDER = ("communication", "computation", "fused")


class KernelCheck:
    def __init__(self, kernel: Kernel, options: PrecisionOptions, server: ForkServer) -> None:
        self._kernel, self._options, self._server = kernel, options, server
        self._result = PrecisionCheck(kernel.spec.name, kernel.label, options.device, devices.BACKENDS[options.device])
        self._result.standard, self._result.reason = options.tolerance.standard, options.tolerance.reason

    def run(self, advance: Callable[[float], None] = lambda share: None) -> PrecisionCheck:
        try:
            with one_thread():
                self._run(advance)
        except RankFailure as failure:  # every call's failure is caught where it is made
            title = f"ranks {'hang' if failure.kind == 'hang' else 'crash'} while they load the kernel"
            words = shlex.join(self._kernel.command)
            details = {"true": failure.summary}
            finding = Finding.tell(self._result.op, failure.kind, None, title, details, words, picture=failure.detail)
            self._result.findings.append(finding)
        return self._result

    def _run(self, advance: Callable[[float], None]) -> None:
        progress = None
        for size in self._options.sizes:
            with closing(self._runner(size)) as ranks, closing(self._runner(1)) as lone_job:
                declared = ranks.start()
                progress = progress or self._begin(declared)
                plan = self._plan(declared, size)
                work = list(self._work(plan))
                layers = Layers(progress, plan, ranks, lone_job)
                for row, case in work:
                    layers.run(row, case)
                    advance(1 / len(work) / len(self._options.sizes))
        assert progress is not None
        close_rows(self._result.layers)
        self._result.emulated = progress.trials.launches > 0 and self._options.device == "cpu"
        if mindspore_files.framework_of(self._kernel.source) == "mindspore":
            self._result.framework, self._result.emulated = "mindspore", True
        self._result.warnings = sorted(progress.trials.advice)
        for lead in progress.ledger.leads.values():
            self._confirm_replay(lead, declared)
        self._result.findings = progress.ledger.findings()
        if not self._result.checked and not self._result.findings:
            why = next((row.note for row in self._result.layers if row.note), "no case was selected")
            raise UsageError(f"{self._kernel.label}: nothing could be checked: {why}")

    def _runner(self, size: int) -> Runner:
        return Runner(self._kernel, self._options, self._server, size)

    def _plan(self, declared: Declared, size: int) -> Plan:
        by_standard = self._options.tolerance.standard is not None
        return Plan(self._kernel.spec, declared, size, self._options.seed, by_standard)

    def _begin(self, declared: Declared) -> Progress:
        asked = self._options.dtypes
        if asked and not set(asked) & set(declared.dtypes):
            raise UsageError(f"{self._kernel.label} takes only {', '.join(declared.dtypes)}, not {', '.join(asked)}")
        for dtype in set(asked or declared.dtypes) & set(declared.dtypes):
            self._options.check_tolerance(dtype)
        plans = [self._plan(declared, size) for size in self._options.sizes]
        known = dict.fromkeys(f"{layer}/{case.name}" for plan in plans for case in plan.cases for layer in case.layers)
        for name in self._options.cases:
            if not any(selects([name], *each.split("/")) for each in known):
                names = ", ".join(dict.fromkeys(each.split("/")[1] for each in known))
                raise UsageError(f"no case is called {name!r}. Give a layer, a case or layer/case; the cases: {names}")
        return self._progress(declared)

    def _progress(self, declared: Declared) -> Progress:
        trials = Trials(self._options.tolerance, declared.deterministic)
        return Progress(self._result, Ledger(self._kernel, self._options), trials)

    def _work(self, plan: Plan) -> Iterator[tuple[LayerResult, Case]]:
        options, declared = self._options, plan.declared
        dtypes = [name for name in options.dtypes or declared.dtypes if name in declared.dtypes]
        for dtype in options.dtypes or declared.dtypes:
            rows = {layer: LayerResult(layer, plan.size, dtype, "skipped") for layer in LAYERS}
            self._result.layers += rows.values()
            for layer in _RUNNING_ORDER:
                if dtype not in dtypes:
                    rows[layer].cases["all"] = f"the file does not list {dtype}"
                elif not plan.fits:
                    rows[layer].cases["all"] = f"no shape in SHAPES divides among {plan.size} ranks"
                else:
                    cases = [
                        case for case in plan.cases if layer in case.layers and selects(options.cases, layer, case.name)
                    ]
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
        plan, progress = self._plan(declared, lead.size), self._progress(declared)
        with closing(self._runner(lead.size)) as ranks, closing(self._runner(1)) as lone_job:
            layers = Layers(progress, plan, ranks, lone_job)
            for layer, name in (each.split("/") for each in names):
                case = next(case for case in plan.cases if case.name == name)
                trial = layers.attempt(layer, case, lead.trial.dtype)
        return trial is not None and trial.failed


def close_rows(rows: Sequence[LayerResult]) -> None:
    for row in rows:
        verdicts = list(row.cases.values())
        row.status = next((status for status in ("failed", "passed") if status in verdicts), "skipped")
        if row.status == "skipped":
            row.note = verdicts[0] if verdicts else "no case was selected"


def selects(names: Sequence[str], layer: str, case: str) -> bool:
    return not names or bool({layer, case, f"{layer}/{case}"} & set(names))


@contextmanager
def one_thread() -> Iterator[None]:
    """The goldens are small, and idle threads that spin would take the cores from the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)

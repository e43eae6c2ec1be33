"""Checks one kernel of the family on each number of ranks and in each dtype."""

from collections.abc import Callable, Iterator
from functools import partial

from ...errors import UsageError
from ...hosts.mindspore_files import framework_of
from ...results import Finding, LayerResult
from .. import wording
from ..cases import LAYERS
from ..check import Check
from ..options import DTYPES, Kernel, PrecisionOptions
from ..runner import Pool, Program
from . import on_rank
from .cases import Abilities, Case, cases_of
from .findings import Ledger
from .trials import Site, Trials


class FamilyCheck(Check):
    program = Program(on_rank.prepare, on_rank.make_calls)

    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool) -> None:
        if framework_of(kernel.source) == "mindspore":
            wanted = f"a kernel file for {kernel.spec.name} must be in torch"
            raise UsageError(f"{kernel.source} is written in MindSpore, and {wanted}")
        super().__init__(kernel, options, pool)
        self._spec, self._ledger = kernel.spec, Ledger(kernel, options)

    def _run_cases(self, advance: Callable[[float], None]) -> None:
        abilities = self._pool.runner(self._kernel, self._options.sizes[0]).load()
        assert isinstance(abilities, Abilities)
        new_trials = partial(Trials, self._kernel, self._options, self._pool, abilities.rules_out("ONE_RANK"))
        trials, work = new_trials(), list(self._work(abilities))
        for layer, site in work:
            self._run_case(self._row(layer, site), site, trials)
            self._result.emulated, self._result.warnings = trials.launched, sorted(trials.advice)
            advance(1 / len(work))
        # A kernel with state may fail only after other cases, and the reproduce command must then have them.
        for key, lead in self._ledger.leads.items():
            if lead != work[0] and self._ledger.findings[key].kind != "hang":
                self._pool.close()
                if not new_trials().get(*lead).failed:
                    self._ledger.needs_history(key)

    def _findings(self) -> list[Finding]:
        return list(self._ledger.findings.values())

    def _work(self, abilities: Abilities) -> Iterator[tuple[str, Site]]:
        options = self._options
        dtypes = options.dtypes_for(self._kernel, abilities.dtypes)
        cases = {size: list(cases_of(self._spec, abilities, size)) for size in options.sizes}
        options.require_cases([(layer, case.name) for own in cases.values() for case in own for layer in case.layers])
        for size, own in cases.items():
            for turn, case in enumerate(own):
                layers = [layer for layer in reversed(case.layers) if options.selects(layer, case.name)]
                if not options.survey:
                    due = [dtypes[turn % len(dtypes)]] if case.once else dtypes
                    yield from ((layer, Site(case, size, dtype)) for dtype in due for layer in layers)
                elif not turn or self._is_due(case, turn, size):
                    dtype = dtypes[(turn + size + len(self._spec.name)) % len(dtypes)]
                    yield from ((layer, Site(case, size, dtype)) for layer in (layers[:1] if turn else layers))

    def _is_due(self, case: Case, turn: int, size: int) -> bool:
        """After its first case, a survey runs each new kind of input fused, on the fewest ranks, and some others."""
        if case.once or size != min(self._options.sizes):
            return False
        novel = case.keywords or case.name in ("backward", "empty-rank", case.scheme and case.scheme.name)
        return bool(novel) or (turn + len(self._spec.name)) % 6 == 0

    def _row(self, layer: str, site: Site) -> LayerResult:
        rows, key = self._result.layers, (layer, site.size, site.dtype)
        row = next((row for row in rows if (row.layer, row.ranks, row.dtype) == key), None)
        if row is None:
            rows.append(row := LayerResult(*key, "skipped"))
            rows.sort(key=lambda row: (row.ranks, LAYERS.index(row.layer), list(DTYPES).index(row.dtype)))
        return row

    def _run_case(self, row: LayerResult, site: Site, trials: Trials) -> None:
        name = site.case.name
        verdict = wording.REPEATED if trials.is_given_up(row.layer, site) else site.case.skipped
        trial = None if verdict else trials.get(row.layer, site)
        if trial is None or trial.skipped:
            row.cases[name] = verdict or (trial and trial.skipped) or ""
            return
        row.calls += len(trial.parts[0].calls)
        row.cases[name] = "failed" if trial.failed else "passed"
        if trial.accuracy is not None:
            self._result.accuracy.append(trial.accuracy)
        for text in self._ledger.record(row.layer, site, trials):
            row.note = row.note or text

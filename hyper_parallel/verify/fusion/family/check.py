"""Checks one kernel of the family on each number of ranks and in each dtype, and says which part is at fault."""

import shlex
import zlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from safetensors.torch import save

from ...errors import RankFailure, UsageError
from ...hosts import devices
from ...results import Accuracy, Finding, LayerResult, PrecisionCheck
from ...watch import Hazard, distinct, hazards_of
from ..cases import LAYERS
from ..check import close_rows, one_thread, selects
from ..findings import FIXES, OTHER_TITLES, TITLES
from ..options import DTYPES, PrecisionOptions
from .cases import ROUTINGS, Abilities, Case, cases_of
from .draws import Call, Draw
from .formats import numbers_of
from .judge import Fault, Judge
from .on_rank import ForwardOnly
from .ranks import FamilyKernel, Parts, Pool

_MAX_CRASHES = 4
_FIXES = {
    **FIXES,
    **dict.fromkeys(ROUTINGS, "any count may be 0, and a rank with no rows must still take part in the exchange"),
    "bias": "add the bias once, after the reduction and outside the scales",
    "long-k": FIXES["accumulation"],
}
_BECAUSE = {
    "computation": "the same case fails on a job of one rank",
    "communication": "it fails with weights that only copy, and not on a job of one rank",
    "fusion": "it passes on a job of one rank, and with weights that only copy",
}


class Site(NamedTuple):
    case: Case
    size: int
    dtype: str


@dataclass
class Trial:
    parts: Parts
    faults: list[tuple[Fault, Call]] = field(default_factory=list)
    failure: RankFailure | None = None
    hazards: list[Hazard] = field(default_factory=list)
    accuracy: Accuracy | None = None
    skipped: str | None = None

    @property
    def failed(self) -> bool:
        return bool(self.faults or self.failure or self.hazards)

    def shows(self, kind: str) -> bool:
        return kind in [self.failure and self.failure.kind, *(fault.kind for fault, _ in self.faults)]


class FamilyCheck:
    def __init__(self, kernel: FamilyKernel, options: PrecisionOptions, pool: Pool) -> None:
        self._kernel, self._spec, self._options, self._pool = kernel, kernel.spec, options, pool
        self._result = PrecisionCheck(kernel.spec.name, kernel.label, options.device, devices.BACKENDS[options.device])
        self._result.standard, self._result.reason = options.tolerance.standard, options.tolerance.reason
        self._trials: dict[tuple[str, Site], Trial] = {}
        self._findings: dict[Hashable, Finding] = {}
        self._crashes, self._has_hung = 0, False
        #: Why the kernel cannot be run alone.
        self._needs_peers: str | None = None

    def run(self, advance: Callable[[float], None]) -> PrecisionCheck:
        result = self._result
        rows: dict[tuple[str, int, str], LayerResult] = {}
        try:
            with one_thread():
                work = list(self._work(self._pool.load(self._kernel, self._options.sizes[0])))
                for layer, site in work:
                    key = (layer, site.size, site.dtype)
                    self._run_case(rows.setdefault(key, LayerResult(*key, "skipped")), site)
                    advance(1 / len(work))
        except RankFailure as failure:  # every call's failure is caught where it is made
            title = f"ranks {'hang' if failure.kind == 'hang' else 'crash'} while they load the kernel"
            self._tell("load", failure.kind, None, title, {"true": failure.summary}, [], failure.detail)
        order = list(DTYPES).index
        result.layers = sorted(rows.values(), key=lambda row: (row.ranks, LAYERS.index(row.layer), order(row.dtype)))
        close_rows(result.layers)
        result.findings = list(self._findings.values())
        if not result.checked and not result.findings:
            why = next((row.note for row in result.layers if row.note), "no case was selected")
            raise UsageError(f"{self._kernel.label}: nothing could be checked: {why}")
        return result

    def _work(self, abilities: Abilities) -> Iterator[tuple[str, Site]]:
        options, taken = self._options, abilities.declared.dtypes
        if not abilities.declared.one_rank:
            self._needs_peers = "the file declares ONE_RANK = False"
        dtypes = [name for name in options.dtypes or taken if name in taken]
        if not dtypes:
            raise UsageError(f"{self._kernel.label} takes only {', '.join(taken)}, not {', '.join(options.dtypes)}")
        for dtype in dtypes:
            options.check_tolerance(dtype)
        cases = {size: list(cases_of(self._spec, abilities, size)) for size in options.sizes}
        known = {(layer, case.name): None for own in cases.values() for case in own for layer in case.layers}
        for name in options.cases:
            if not any(selects([name], *each) for each in known):
                names = ", ".join(dict.fromkeys(case for _, case in known))
                raise UsageError(f"no case is called {name!r}. Give a layer, a case or layer/case; the cases: {names}")
        for size, own in cases.items():
            for turn, case in enumerate(own):
                layers = [layer for layer in reversed(case.layers) if selects(options.cases, layer, case.name)]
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

    def _run_case(self, row: LayerResult, site: Site) -> None:
        name, verdict = site.case.name, site.case.skipped
        if (self._has_hung or self._crashes >= _MAX_CRASHES) and (row.layer, site) not in self._trials:
            verdict = "a crash or hang that repeats is not waited for again"
        trial = None if verdict else self._attempt(row.layer, site)
        if trial is None or trial.skipped:
            row.cases[name] = verdict or (trial and trial.skipped) or ""
            return
        row.calls += len(next(iter(trial.parts.values())))
        row.cases[name] = "failed" if trial.failed else "passed"
        if trial.accuracy is not None:
            self._result.accuracy.append(trial.accuracy)
        for text in self._record(row.layer, site, trial):
            row.note = row.note or text

    def _attempt(self, layer: str, site: Site) -> Trial:
        if layer == "computation" and self._needs_peers:
            return Trial({}, skipped=self._needs_peers)
        if (layer, site) not in self._trials:
            trial = self._trials[layer, site] = self._trial(layer, site)
            if trial.failure is not None and layer == "computation" and not self._runs_alone(site):
                cause = trial.failure.summary.partition(" raised ")[2] or trial.failure.summary
                trial.skipped = self._needs_peers = f"the kernel does not run on a group of one rank: {cause}"
            elif trial.failure is not None:
                self._crashes += 1
                self._has_hung |= trial.failure.kind == "hang"
        return self._trials[layer, site]

    def _runs_alone(self, site: Site) -> bool:
        """Whether a crash on one rank says anything: it has run there before, or it crashes alike among others."""
        alone, fused = self._trials["computation", site].failure, self._attempt("fused", site).failure
        if any(
            layer == "computation" and trial.parts and not trial.failure for (layer, _), trial in self._trials.items()
        ):
            return True
        return bool(alone and fused and _error_type(alone) == _error_type(fused))

    def _trial(self, layer: str, site: Site) -> Trial:
        (case, size, name), options = site, self._options
        size, dtype = 1 if layer == "computation" else size, DTYPES[name]
        if layer == "communication":  # a bias is computation
            case = replace(case, keywords=tuple(each for each in case.keywords if each != "bias"))
        # The even and the odd ranks at once, so that no rank's place in its group is its place in the job.
        starts = [(0, 2), (1, 2)] if case.name == "sub-groups" and size > 1 else [(0, 1)]
        trial = Trial({})
        for members in (tuple(range(first, size, step)) for first, step in starts):
            seed = zlib.crc32(f"{options.seed} {layer} {case.name} {site.size} {name} {members}".encode())
            generator, positive = torch.Generator().manual_seed(seed), options.tolerance.standard is not None
            draw = Draw(self._spec, case, len(members), dtype, generator, layer == "communication", positive)
            trial.parts[members] = draw.calls()
        self._pool.load(self._kernel, size)
        try:
            outcomes = self._pool.run(self._kernel, size, trial.parts, self._has_hung or size < site.size)
        except RankFailure as failure:
            if failure.own_errors and isinstance(failure.own_errors[0], ForwardOnly):
                return Trial({}, skipped=f"the kernel takes no inputs that require grad: {failure.own_errors[0]}")
            trial.failure, trial.hazards = failure, hazards_of(failure)
            return trial
        trial.hazards = distinct([hazard for outcome in outcomes for hazard in outcome.hazards])
        self._result.emulated |= options.device == "cpu" and any(outcome.launches for outcome in outcomes)
        for members, calls in trial.parts.items():
            before = None
            for number, call in enumerate(calls):
                returned = [outcomes[rank].returned[number] for rank in members]
                judge = Judge(case, call, dtype, options.tolerance, members, returned)
                trial.faults += [(fault, call) for fault in judge.faults(before)]
                before = returned
        if call.seeds and not trial.failed and all(own.gradients is None for own in returned):
            trial.skipped = "the kernel has no backward of its own"
        elif layer == "fused" and not trial.failed and case.name in ("tails", case.scheme and case.scheme.name):
            trial.accuracy = judge.accuracy()
        return trial

    def _record(self, layer: str, site: Site, trial: Trial) -> Iterator[str]:
        """Yields what went wrong."""
        case = site.case
        words = [f"--num-cards={site.size}", f"--dtype={site.dtype}", f"--case={layer}/{case.name}"]
        call = trial.faults[0][1] if trial.faults else next(iter(trial.parts.values()))[0]
        given = call.given[0]
        shapes = " and ".join(f"{name} {tuple(given[name].shape)}" for name in self._spec.operands[:2])
        ranks = "1 rank" if layer == "computation" else f"{site.size} ranks"
        scheme = f" from {case.scheme.name}" if case.scheme else ""
        story = {"case": f"{layer}/{case.name}; {ranks}; {site.dtype}{scheme}; local {shapes}; {call.label}"}
        for hazard in trial.hazards:
            blame = hazard.blame(alone=layer == "computation")
            self._tell((hazard.kind, hazard.key), hazard.kind, blame, hazard.title, story | hazard.details, words)
            yield hazard.title
        failure = None if trial.hazards else trial.failure  # a deadlock is told by the sanitizer
        faults = {(fault.kind, fault.aspect): (fault, call) for fault, call in reversed(trial.faults)}
        for fault, shown_by in [(Fault(failure.kind, failure.summary), call)] if failure else faults.values():
            yield fault.text
            key = (fault.kind, fault.aspect)
            if key in self._findings:
                self._findings[key].cases += 1
                continue
            part = self._blame(site, fault.kind)
            details = {**story, "true": fault.text, "pattern": fault.pattern, "because": _BECAUSE.get(part or "")}
            details["fix"] = _FIXES.get(fault.aspect) or _FIXES.get(fault.kind) or _FIXES.get(case.name)
            details["saved"] = self._saved(fault, shown_by)
            title = OTHER_TITLES.get(fault.aspect) or OTHER_TITLES.get(fault.kind) or TITLES[part]
            told = {name: text for name, text in details.items() if text}
            self._tell(key, fault.kind, part, title, told, words, failure.detail if failure else "")
            self._findings[key].with_error_maps(fault.error_maps())

    def _blame(self, site: Site, kind: str) -> str | None:
        alone = self._attempt("computation", site)
        if not alone.skipped and alone.shows(kind):
            return "computation"
        if site.case.name.startswith("backward") or alone.skipped:
            return (
                None  # weights that only copy say nothing of a backward, nor clear a computation that never ran alone
            )
        bare = self._attempt("communication", site)
        return "communication" if bare.shows(kind) else None if alone.failed or bare.failed else "fusion"

    def _tell(
        self, key: Hashable, kind: str, blame: str | None, title: str, told: dict, words: list[str], picture: str = ""
    ) -> None:
        command = shlex.join([*self._kernel.command, *words])
        self._findings.setdefault(
            key, Finding.tell(self._spec.name, kind, blame, title, told, command, picture=picture)
        )

    def _saved(self, fault: Fault, call: Call) -> str | None:
        if self._options.save is None or fault.actual is None or fault.golden is None:
            return None
        stem = f"{self._kernel.source.stem if self._kernel.source else self._spec.name}-{fault.aspect or fault.kind}"
        inputs = {
            f"rank{rank}.{name}": numbers_of(torch.as_tensor(value)).contiguous()
            for rank, own in enumerate(call.given)
            for name, value in own.items()
            if isinstance(value, torch.Tensor | list)
        }
        results = {name: {"result": getattr(fault, name).contiguous()} for name in ("actual", "golden")}
        files = {"inputs": inputs, **results}
        return ", ".join(
            str(self._options.save(f"{stem}.{name}.safetensors", save(own))) for name, own in files.items()
        )


def _error_type(failure: RankFailure) -> tuple[str, str]:
    return failure.kind, failure.summary.partition(" raised ")[2].partition(":")[0]

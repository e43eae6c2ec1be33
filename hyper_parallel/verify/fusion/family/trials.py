"""A trial is one case in one layer, run once and judged. Blame may ask for it again, so each is kept."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...errors import RankFailure
from ...results import Accuracy
from .. import wording
from ..cases import TWICE, generator_for, groups_of
from ..options import DTYPES, Kernel, PrecisionOptions
from ..runner import Attempt, Part, Pool
from .calls import Call
from .cases import Case
from .draws import Draw
from .judge import Fault, Judge
from .on_rank import ForwardOnly
from .scenarios import calls_of

_MAX_CRASHES = 4


class Site(NamedTuple):
    case: Case
    size: int
    dtype: str


@dataclass
class Trial(Attempt[Call, tuple[Fault, Call]]):
    accuracy: Accuracy | None = None
    skipped: str | None = None

    def shows(self, kind: str) -> bool:
        return kind in [self.failure and self.failure.kind, *(fault.kind for fault, _ in self.faults)]


class Trials:
    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool, needs_peers: str | None) -> None:
        """``needs_peers`` says why the kernel cannot be run alone, if that is known."""
        self._kernel, self._options, self._pool, self._needs_peers = kernel, options, pool, needs_peers
        self._known: dict[tuple[str, Site], Trial] = {}
        self._crashes, self._has_hung = 0, False
        self.launched = False
        self.advice: set[str] = set()

    def is_given_up(self, layer: str, site: Site) -> bool:
        return (self._has_hung or self._crashes >= _MAX_CRASHES) and (layer, site) not in self._known

    def get(self, layer: str, site: Site) -> Trial:
        if layer == "computation" and self._needs_peers:
            return Trial([], skipped=self._needs_peers)
        if (layer, site) not in self._known:
            trial = self._known[layer, site] = self._run(layer, site)
            if trial.failure is not None and layer == "computation" and not self._runs_alone(site):
                trial.skipped = self._needs_peers = wording.needs_peers(trial.failure)
            elif trial.failure is not None:
                self._crashes += 1
                self._has_hung |= trial.failure.kind == "hang"
        return self._known[layer, site]

    def _runs_alone(self, site: Site) -> bool:
        """Whether a crash on one rank says anything: it has run there before, or it crashes alike among others."""
        alone, fused = self._known["computation", site].failure, self.get("fused", site).failure
        if any(layer == "computation" and each.parts and not each.failure for (layer, _), each in self._known.items()):
            return True
        return bool(alone and fused and _error_type(alone) == _error_type(fused))

    def _run(self, layer: str, site: Site) -> Trial:
        case, size = site.case, 1 if layer == "computation" else site.size
        if layer == "communication":  # a bias is computation
            case = replace(case, keywords=tuple(each for each in case.keywords if each != "bias"))
        groups = groups_of(case.name, size)
        site = site._replace(case=case)
        trial = Trial([Part(members, self._calls(layer, site, members)) for members in groups])
        runner = self._pool.runner(self._kernel, size)
        runner.load()  # a failure here is no case's
        runner.run(trial, briefly=(self._has_hung or size < site.size) and self._pool.knows_the_pace)
        self.launched |= trial.launched
        self.advice |= trial.advice
        if trial.failure is None:
            self._judge(layer, site, trial)
        elif isinstance(error := next(iter(trial.failure.own_errors), None), ForwardOnly):
            return Trial([], skipped=f"{wording.FORWARD_ONLY}: {error}")
        elif trial.only_crashed and case.name == TWICE:
            return Trial([], skipped=f"{wording.ONCE_ONLY}: {trial.failure.summary}")
        return trial

    def _calls(self, layer: str, site: Site, members: tuple[int, ...]) -> list[Call]:
        generator = generator_for(self._options.seed, layer, site.case.name, site.size, site.dtype, members)
        bare, positive = layer == "communication", self._options.tolerance.standard is not None
        return calls_of(Draw(self._kernel.spec, site.case, len(members), DTYPES[site.dtype], generator, bare, positive))

    def _judge(self, layer: str, site: Site, trial: Trial) -> None:
        case = site.case
        for part in trial.parts:
            before = None
            for number, call in enumerate(part.calls):
                returned = [trial.outcomes[rank].returned[number] for rank in part.members]
                judge = Judge(case, call, DTYPES[site.dtype], self._options.tolerance, part.members, returned)
                trial.faults += [(fault, call) for fault in judge.faults(before)]
                before = returned
        everything = [own for outcome in trial.outcomes for own in outcome.returned]
        if call.seeds and not trial.failed and all(own.gradients is None for own in everything):
            trial.skipped = wording.NO_BACKWARD
        elif layer == "fused" and not trial.failed and case.name in ("tails", case.scheme and case.scheme.name):
            trial.accuracy = judge.accuracy()


def _error_type(failure: RankFailure) -> tuple[str, str]:
    return failure.kind, failure.summary.partition(" raised ")[2].partition(":")[0]

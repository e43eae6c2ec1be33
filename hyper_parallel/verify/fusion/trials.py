"""A trial is one case, run once on some ranks and judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from ..errors import RankFailure
from ..ranks.collective_log import Entry, name_ranks
from ..tolerance import Tolerance
from ..watch import Hazard, distinct, hazards_of
from .calls import Part
from .cases import PLAIN_COLLECTIVES, Case
from .judge import Fault, find_faults
from .on_rank import Outcome
from .runner import Runner


@dataclass
class Trial:
    layer: str
    case: Case
    dtype: torch.dtype
    parts: Sequence[Part]
    outcomes: list[Outcome] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    #: What the sanitizer saw.
    hazards: list[Hazard] = field(default_factory=list)
    failure: RankFailure | None = None

    @property
    def failed(self) -> bool:
        return bool(self.faults or self.hazards or self.failure)

    def fault(self, kind: str) -> Fault | None:
        return next((fault for fault in self.faults if fault.kind == kind), None)

    @property
    def is_garbled(self) -> bool:
        """Whether a result has another shape, or is mostly wrong."""
        fault = self.fault("mismatch")
        return fault is not None and (fault.wrong is None or bool(fault.wrong.double().mean() > 0.5))

    @property
    def collectives(self) -> list[list[Entry]]:
        return self.failure.collectives if self.failure else [outcome.collectives for outcome in self.outcomes]

    @property
    def strayed(self) -> str | None:
        """Communication with ranks outside the group that the kernel was given."""
        for part in self.parts:
            for rank in part.members if self.collectives else ():
                for entry in self.collectives[rank]:
                    if not set(entry.ranks) <= set(part.members):
                        return f"rank {rank} entered {entry.name} with {name_ranks(entry.ranks)}, outside its group"
        return None


class Trials:
    """Once the ranks have hung, later trials are waited for only briefly."""

    def __init__(self, tolerance: Tolerance, deterministic: bool) -> None:
        self._tolerance, self._deterministic = tolerance, deterministic
        self.has_hung = False
        self.launches = 0
        self.advice: set[str] = set()

    def run(
        self, runner: Runner, layer: str, case: Case, dtype: torch.dtype, parts: Sequence[Part], briefly: bool = False
    ) -> Trial:
        trial = Trial(layer, case, dtype, parts)
        try:
            unfused = case.name == PLAIN_COLLECTIVES
            trial.outcomes = runner.run(parts, briefly=briefly or self.has_hung, unfused=unfused)
        except RankFailure as failure:
            trial.failure, trial.hazards = failure, distinct(hazards_of(failure))
            return trial
        trial.faults = find_faults(parts, trial.outcomes, self._tolerance, self._deterministic)
        trial.hazards = distinct([hazard for outcome in trial.outcomes for hazard in outcome.hazards])
        self.advice |= {sentence for outcome in trial.outcomes for sentence in outcome.advice}
        self.launches += sum(outcome.launches for outcome in trial.outcomes)
        return trial

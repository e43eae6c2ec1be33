"""A trial is one case, run once on some ranks and judged."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ....ranks.collective_log import Entry, name_ranks
from ....standards.tolerance import Tolerance
from ..cases import PLAIN_COLLECTIVES
from ..runner import Attempt, Part, Runner
from .calls import Call
from .cases import Case
from .judge import Fault, find_faults
from .on_rank import make_unfused_calls


@dataclass(kw_only=True)
class Trial(Attempt[Call, Fault]):
    layer: str
    case: Case
    dtype: torch.dtype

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
    def __init__(self, tolerance: Tolerance, deterministic: bool) -> None:
        self._tolerance, self._deterministic = tolerance, deterministic

    def run(self, runner: Runner, layer: str, case: Case, dtype: torch.dtype, parts: Sequence[Part[Call]]) -> Trial:
        trial = Trial(parts, layer=layer, case=case, dtype=dtype)
        runner.run(trial, make_unfused_calls if case.name == PLAIN_COLLECTIVES else None)
        if trial.failure is None:
            trial.faults = find_faults(parts, trial.outcomes, self._tolerance, self._deterministic)
        return trial

"""Runs a case with the communication taken away, by whichever means the kernel allows."""

from collections.abc import Callable

import torch

from .. import wording
from ..options import Kernel
from ..runner import Pool, Runner
from .cases import Case, Plan
from .trials import Trial, Trials


class Isolation:
    """Each rank is given a group of its own. A kernel that needs the whole job gets a job of one rank instead."""

    def __init__(self, trials: Trials, plan: Plan, kernel: Kernel, pool: Pool) -> None:
        self._trials, self._plan, self._pool = trials, plan, pool
        self._ranks, self._lone_job = pool.runner(kernel, plan.size), pool.runner(kernel, 1)
        self._runner: Runner | None = None
        self._known: dict[tuple[str, torch.dtype, bool], Trial] = {}
        #: Why the kernel cannot be run alone.
        self.refusal: str | None = None

    def run(
        self, case: Case, dtype: torch.dtype, bare: bool, on_wrong_group: Callable[[Trial, str], None]
    ) -> Trial | None:
        if self._runner is None and self.refusal is None:
            self._choose(dtype, on_wrong_group)
        if self._runner is None:
            return None
        key = case.name, dtype, bare
        if key not in self._known:
            self._known[key] = self._on(self._runner, case, dtype, bare)
        return self._known[key]

    def _on(self, runner: Runner, case: Case, dtype: torch.dtype, bare: bool, briefly: bool = False) -> Trial:
        parts = self._plan.alone(case, dtype, bare, runner.size)
        return self._trials.run(runner, "computation", case, dtype, parts, briefly)

    def _choose(self, dtype: torch.dtype, on_wrong_group: Callable[[Trial, str], None]) -> None:
        case, declared = self._plan.cases[0], self._plan.declared
        if self._ranks.size == 1:
            self._runner = self._ranks
            return
        if reason := declared.rules_out("ONE_RANK"):
            self.refusal = reason
            return
        briefly = self._pool.knows_the_pace  # a kernel that needs peers may wait for them for ever
        first = self._on(self._ranks, case, dtype, False, briefly) if declared.subgroups else None
        if first is not None and not first.strayed and not first.failure and not first.is_garbled:
            self._runner = self._ranks
            self._known[case.name, dtype, False] = first
            return
        hung = first is not None and first.failure is not None and first.failure.kind == "hang" and not first.strayed
        lone = first if hung else self._on(self._lone_job, case, dtype, False, briefly and first is not None)
        assert lone is not None
        if first is not None and first.failed and first.strayed:
            on_wrong_group(first, f"given a group of one rank, {first.strayed}")
        elif first is not None and first.is_garbled and not lone.failed:
            on_wrong_group(first, "it is right on a job of one rank, and wrong on a group of one rank in a larger job")
        elif first is not None and not first.failure:
            self._runner = self._ranks
            return
        if lone.failure is None:
            self._runner = self._lone_job
        else:
            self.refusal = wording.needs_peers(lone.failure)

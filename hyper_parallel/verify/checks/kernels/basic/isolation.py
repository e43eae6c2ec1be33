"""Runs a case with the communication taken away, by whichever means the kernel allows."""

import torch

from ..options import Kernel
from ..runner import Pool, Runner
from .cases import Case, Plan
from .trials import Trial, Trials


class Isolation:
    """Each rank is given a group of its own. A kernel that needs the whole job gets a job of one rank instead."""

    def __init__(self, trials: Trials, plan: Plan, kernel: Kernel, pool: Pool) -> None:
        self._trials, self._plan = trials, plan
        self._ranks, self._lone_job = pool.runner(kernel, plan.size), pool.runner(kernel, 1)
        self._runner: Runner | None = self._ranks if plan.size == 1 else None
        #: By dtype, until the first case has come back by one of the means: the last one tried, and how it failed.
        self._failed: dict[torch.dtype, tuple[Runner, Trial]] = {}
        self._known: dict[tuple[Runner, object, str, torch.dtype, bool], Trial] = {}
        #: A trial in which the kernel did not keep to a group of one rank, and what shows that.
        self.wrong_group: tuple[Trial, str] | None = None

    def run(self, case: Case, dtype: torch.dtype, bare: bool = False) -> Trial:
        self._choose(dtype)
        return self._on(self._runner or self._failed[dtype][0], case, dtype, bare)

    def inquire(self, case: Case, dtype: torch.dtype, bare: bool) -> Trial | None:
        """For blame. A kernel that crashes or hangs alone on the first case is asked no other."""
        if self._plan.size > 1 and not self._plan.declared.one_rank:
            return None
        self._choose(dtype)
        return self._failed[dtype][1] if self._runner is None else self.run(case, dtype, bare)

    def in_groups_of_one(self, case: Case, dtype: torch.dtype) -> Trial:
        return self._on(self._ranks, case, dtype, False)

    def _on(self, runner: Runner, case: Case, dtype: torch.dtype, bare: bool) -> Trial:
        key = runner, case.scenario, case.name, dtype, bare
        if key not in self._known:
            parts = self._plan.alone(case, dtype, bare, runner.size)
            self._known[key] = self._trials.run(runner, "computation", case, dtype, parts)
        return self._known[key]

    def _choose(self, dtype: torch.dtype) -> None:
        if self._runner is not None or dtype in self._failed:
            return
        case, declared = self._plan.cases[0], self._plan.declared
        first = self.in_groups_of_one(case, dtype) if declared.subgroups and declared.takes(1) else None
        if first is not None and not first.strayed:
            if not first.failure and not first.is_garbled:
                self._runner = self._ranks
                return
            if first.failure and first.failure.kind == "hang":
                self._failed[dtype] = self._ranks, first
                return
        lone = self._on(self._lone_job, case, dtype, False)
        if first is not None and first.failed and first.strayed:
            self.wrong_group = first, f"given a group of one rank, {first.strayed}"
        elif first is not None and first.failed and not first.refusal and not lone.failed:
            self.wrong_group = (
                first,
                "it is right on a job of one rank, and wrong on a group of one rank in a larger job",
            )
        elif first is not None and not first.failure:
            self._runner = self._ranks
            return
        if lone.failure is None:
            self._runner = self._lone_job
        else:
            self._failed[dtype] = self._ranks if self.wrong_group else self._lone_job, lone

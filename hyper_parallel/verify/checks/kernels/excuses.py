"""Which calls a kernel need not make.

A crash or a hang is a finding. Only a refusal is excused, and only of an unusual call: one on a number of ranks that
nobody asked for, on one rank, with inputs that require grad, or a second backward.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from ...results.errors import Refusal
from .cases import PLAIN_BACKWARD, PLAIN_COLLECTIVES
from .declared import Declared
from .plan import Task
from .refusals import BACKWARD, FORWARD, LOAD, SECOND_BACKWARD
from .runner import Trial
from .sizes import Sizes
from .wording import way_of_failure

NO_BACKWARD = "the kernel has no backward of its own"
#: Each refusal costs new ranks. After this many, with no call taken, the kernel refuses that many ranks in a dtype.
_ENOUGH = 3
_LONGEST_REASON = 200


class Excuses:
    """``run`` runs any task."""

    def __init__(self, declared: Declared, sizes: Sizes, run: Callable[[Task], Trial]) -> None:
        self._declared, self._sizes, self._run = declared, sizes, run
        #: By the number of ranks in a call, and its dtype.
        self._taken: set[tuple[int, str]] = set()
        self._refusals: Counter[tuple[int, str]] = Counter()
        self._first_reasons: dict[int, str] = {}
        #: How ordinary calls were refused. The same refusal on other ranks is not about their number.
        self._ordinary_refusals: set[str] = set()
        #: By dtype, whether the kernel has gradients to check, and why it takes no inputs that require them.
        self._has_gradients: dict[str, bool] = {}
        self._forward_only: dict[str, str] = {}

    def before(self, task: Task) -> str | None:
        """Why the task is not owed, if that is known without running it."""
        if task.case.skipped:
            return task.case.skipped
        if task.is_alone and (declaration := self._declared.rules_out("ONE_RANK")):
            return declaration
        for key in ((task.size, task.dtype), (task.ranks, task.dtype)):
            if self._refusals[key] >= _ENOUGH and key not in self._taken:
                return self._first_reasons[key[0]]
        return self._forward_only.get(task.dtype) if task.case.is_backward else None

    def of_size(self, size: int) -> str | None:
        """Why the kernel has taken no call on this number of ranks, if it has refused some."""
        return None if any(ranks == size for ranks, _ in self._taken) else self._first_reasons.get(size)

    def of_load(self, size: int, refusal: Refusal | None) -> str | None:
        if refusal is None or size != self._sizes.extra:
            return None
        return self._first_reasons.setdefault(size, f"the kernel refuses {size} ranks: {refusal}"[:_LONGEST_REASON])

    def after(self, task: Task, trial: Trial) -> str | None:
        """Why the task is not owed, now that it has run. If there is no reason, it has passed or failed."""
        if not trial.failed:
            if task.case.name != PLAIN_COLLECTIVES.name and not task.case.groups:
                self._taken.add((task.ranks, task.dtype))
            return NO_BACKWARD if task.case.is_backward and not trial.has_gradients else None
        refusal = trial.refusal
        if refusal and (reason := self._of_gradients(task, trial, refusal)):
            return reason[:_LONGEST_REASON]
        if refusal and refusal.by_autograd:
            refusal = None
        if task.is_alone and (reason := self._of_one_rank(task, trial, refusal)):
            return reason
        if refusal is None or trial.failure is None:
            return None
        way = way_of_failure(trial.failure)
        if task.size != self._sizes.extra:
            self._ordinary_refusals.add(way)
        elif way not in self._ordinary_refusals:
            return self._refused(task.size, task.dtype, f"the kernel refuses {task.size} ranks: {refusal}")
        return None

    def _of_gradients(self, task: Task, trial: Trial, refusal: Refusal) -> str | None:
        """A kernel that has gradients may not refuse some of the calls for them, which would hide the others."""
        if refusal.step == SECOND_BACKWARD:
            return f"the kernel does not go backward twice through one call: {refusal}"
        if refusal.step == LOAD or not task.case.is_backward or self._declared.backward:
            return None
        if task.dtype not in self._has_gradients:
            plain = self._run(Task(self._sizes.ordinary[0], task.dtype, "fused", PLAIN_BACKWARD))
            self._has_gradients[task.dtype] = plain.has_gradients or bool(plain.failure and not plain.refusal)
        if self._has_gradients[task.dtype]:
            return None
        is_in_doubt = refusal.step == FORWARD and not refusal.by_autograd
        forward = task._replace(case=replace(task.case, forward_only=True))
        if is_in_doubt and self._run(forward).fails_like(trial):
            return None  # it refuses the dtype, the shape or the ranks
        what = "'s backward is not implemented" if refusal.step == BACKWARD else " takes no inputs that require grad"
        return self._forward_only.setdefault(task.dtype, f"the kernel{what}: {refusal}"[:_LONGEST_REASON])

    def _of_one_rank(self, task: Task, alone: Trial, refusal: Refusal | None) -> str | None:
        """One rank is tried even outside WORLD_SIZES, to tell whose fault a failure among the others is."""
        is_declared = self._declared.takes(1)
        if is_declared and refusal is None:
            return None
        if alone.fails_like(self._run(task._replace(layer="fused"))):
            return None
        if is_declared:
            return self._refused(1, task.dtype, f"the kernel does not run on a group of one rank: {refusal}")
        has_hung = alone.failure is not None and alone.failure.kind == "hang"
        reason = "the kernel fails on one rank, which its WORLD_SIZES leaves out"
        return self._refused(1, task.dtype, reason, _ENOUGH if has_hung else 1)

    def _refused(self, ranks: int, dtype: str, reason: str, times: int = 1) -> str:
        self._refusals[ranks, dtype] += times
        return self._first_reasons.setdefault(ranks, reason[:_LONGEST_REASON])

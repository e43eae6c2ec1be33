"""Which calls a kernel need not make.

A crash or a hang is a finding. Only a refusal is excused, and only of an unusual call: one on a number of ranks that
nobody asked for, on one rank, with inputs that require grad, a second backward, or a derived case. Any error is
excused that comes of a batch, an fp32 operand or an input with no rows, where the file has promised none.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from ...results.errors import Refusal
from .cases import PLAIN_COLLECTIVES
from .choices import BACKWARD as WITH_BACKWARD
from .choices import DTYPE, Choices, name_of, without
from .declared import Declared
from .plan import Plan, Task
from .refusals import BACKWARD, FORWARD, LOAD, SECOND_BACKWARD
from .runner import Trial
from .sizes import Sizes
from .wording import way_of_failure

NO_BACKWARD = "the kernel has no backward of its own"
#: Each refusal costs new ranks. After this many, with no call taken, the kernel refuses that many ranks in a dtype.
_ENOUGH = 3
_LONGEST_REASON = 200
_BATCH = ("batch", None)


class Excuses:
    """``run`` runs any task."""

    def __init__(
        self, declared: Declared, sizes: Sizes, plans: Mapping[int, Plan], run: Callable[[Task], Trial]
    ) -> None:
        self._declared, self._sizes, self._plans, self._run = declared, sizes, plans, run
        #: The choices that the kernel does not take, and how it says so. A batch stands for every batch.
        self._unsupported: dict[tuple[str, object], str] = {}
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
        if task.case.batch and (reason := self._unsupported.get(_BATCH)):
            return reason
        for key in ((task.size, task.dtype), (task.ranks, task.dtype)):
            if self._refusals[key] >= _ENOUGH and key not in self._taken:
                return self._first_reasons[key[0]]
        return self._forward_only.get(task.dtype) if task.case.is_backward else None

    def supported(self, choices: Choices) -> Choices:
        return {key: value for key, value in choices.items() if _choice(key, value) not in self._unsupported}

    def has_gradients(self, dtype: str) -> bool:
        """Whether backward has run, or failed in a way that is no refusal."""
        size = self._sizes.ordinary[0]
        if (case := self._plans[size].plain_backward) is None or dtype in self._forward_only:
            return False
        if dtype not in self._has_gradients:
            plain = self._run(Task(size, dtype, "fused", case))
            self._has_gradients[dtype] = plain.has_gradients or bool(plain.failure and not plain.refusal)
        return self._has_gradients[dtype]

    @property
    def is_narrow(self) -> bool:
        """Whether the kernel has refused a choice other than a batch, an fp32 operand or no rows."""
        return any(value not in (None, "fp32", 0) for _, value in self._unsupported)

    def refuses(self, size: int, dtype: str) -> bool:
        return bool(self._refusals[size, dtype]) and (size, dtype) not in self._taken

    def of_size(self, size: int) -> str | None:
        """Why the kernel has taken no call on this number of ranks, if it has refused some."""
        return None if any(ranks == size for ranks, _ in self._taken) else self._first_reasons.get(size)

    def of_load(self, size: int, refusal: Refusal | None) -> str | None:
        if refusal is None or size not in self._sizes.extra:
            return None
        return self._first_reasons.setdefault(size, f"the kernel refuses {size} ranks: {refusal}"[:_LONGEST_REASON])

    def after(self, task: Task, trial: Trial) -> str | None:
        """Why the task is not owed, now that it has run. If there is no reason, it has passed or failed."""
        if not trial.failed:
            if task.case.name != PLAIN_COLLECTIVES.name and not task.case.groups:
                self._taken.add((task.ranks, task.dtype))
            if task.case.name == "backward" and task.layer == "fused":
                self._has_gradients.setdefault(task.dtype, trial.has_gradients)
            return NO_BACKWARD if task.case.is_backward and not trial.has_gradients else None
        refusal = trial.refusal
        if reason := self._of_choices(task, trial):
            return reason
        if refusal and (reason := self._of_gradients(task, trial, refusal)):
            return reason[:_LONGEST_REASON]
        if refusal and refusal.by_autograd:
            refusal = None
        if task.is_alone and (reason := self._of_one_rank(task, trial, refusal)):
            return reason
        if refusal is None or trial.failure is None:
            return None
        way = way_of_failure(trial.failure)
        if task.size not in self._sizes.extra:
            self._ordinary_refusals.add(way)
        elif way not in self._ordinary_refusals:
            return self._refused(task.size, task.dtype, f"the kernel refuses {task.size} ranks: {refusal}")
        return None

    def _of_choices(self, task: Task, trial: Trial) -> str | None:
        """The choice without which the error goes away is not taken."""
        case, failure = task.case, trial.failure
        if failure is None or not failure.raised or trial.hazards or way_of_failure(failure) in self._ordinary_refusals:
            return None
        error = trial.refusal or failure.summary.partition(" raised ")[2]
        is_refused = case.is_derived and trial.refusal and not trial.refusal.by_autograd
        is_refused = is_refused and (task.size not in self._sizes.extra or (task.size, task.dtype) in self._taken)
        choices = case.choices or ({"batch": case.batch} if case.batch else {})
        for key, value in without(choices, WITH_BACKWARD).items():
            is_optional = self._declared.batched is None if key == "batch" else key.endswith(DTYPE) or value == 0
            if not (is_optional or is_refused) or key == "shape":
                continue
            other = (
                self._plans[task.size].derived(without(choices, key)) if case.is_derived else replace(case, batch=None)
            )
            if not self._run(task._replace(case=other)).fails_like(trial):
                what = "a batch" if key == "batch" else name_of({key: value})
                reason = f"the kernel does not take {what}: {error}"[:_LONGEST_REASON]
                return self._unsupported.setdefault(_choice(key, value), reason)
        return f"the kernel refuses some derived cases: {error}"[:_LONGEST_REASON] if is_refused else None

    def _of_gradients(self, task: Task, trial: Trial, refusal: Refusal) -> str | None:
        """A kernel that has gradients may not refuse some of the calls for them, which would hide the others."""
        if refusal.step == SECOND_BACKWARD:
            return f"the kernel does not go backward twice through one call: {refusal}"
        if refusal.step == LOAD or not task.case.is_backward or self._declared.backward:
            return None
        if self.has_gradients(task.dtype):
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


def _choice(key: str, value: object) -> tuple[str, object]:
    return _BATCH if key == "batch" else (key, value)

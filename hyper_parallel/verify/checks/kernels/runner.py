"""Runs trials on ranks that have a kernel loaded. They are started anew only after a crash or a hang."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ...hosts import mindspore_files
from ...ranks import ForkServer
from ...ranks.crew import Crew, Patience
from ...results.account import way_of
from ...results.errors import RankFailure, Refusal
from ...sanitizer.watch import INTERPRETER, Hazard, distinct, hazards_of, uses_triton
from .declared import Declared
from .messages import Outcome
from .on_rank import load
from .options import Kernel, PrecisionOptions
from .sizes import Sizes

#: How many different hangs are each waited for in full, when no case may be left out.
_HANGS_IN_FULL = 4


class Ordering(Protocol):
    def order(self, place: int) -> Any:
        """What the rank at this place in the group is sent."""


CallT = TypeVar("CallT", bound=Ordering)
FaultT = TypeVar("FaultT")


class Program(NamedTuple):
    """What runs in the ranks."""

    #: Takes the spec, the source, the back end, the device and the seed.
    prepare: Callable[..., Declared]
    #: Takes every group's members, and this rank's orders.
    make_calls: Callable[..., Outcome]


@dataclass
class Part(Generic[CallT]):
    """One group's share of a trial: its ranks, and the calls that they make back to back."""

    members: tuple[int, ...]
    calls: list[CallT]


@dataclass
class Attempt(Generic[CallT, FaultT]):
    """The calls of one trial, and what came of them. The runner fills in all but the faults."""

    parts: Sequence[Part[CallT]]
    #: By rank. There are none after a failure.
    outcomes: list[Outcome] = field(default_factory=list)
    faults: list[FaultT] = field(default_factory=list)
    #: What the sanitizer saw.
    hazards: list[Hazard] = field(default_factory=list)
    failure: RankFailure | None = None

    @property
    def failed(self) -> bool:
        return bool(self.faults or self.hazards or self.failure)

    @property
    def has_gradients(self) -> bool:
        return any(own.gradients is not None for outcome in self.outcomes for own in outcome.returned)

    @property
    def refusal(self) -> Refusal | None:
        ranks = sum(len(part.members) for part in self.parts)
        return None if self.failure is None else refusal_in(self.failure, ranks)

    def fails_like(self, other: "Attempt[Any, Any]") -> bool:
        """With the same error, on whichever rank; or else both with calls that came back wrong."""
        if self.failure is None or other.failure is None:
            return self.failed and other.failed and self.failure is other.failure
        return way_of(self.failure.summary) == way_of(other.failure.summary)


def refusal_in(failure: RankFailure, ranks: int) -> Refusal | None:
    """All the ranks must refuse the same step. But autograd may stop only some, as when only the root multiplies."""
    first = next(iter(failure.own_errors), None)
    if not isinstance(first, Refusal):
        return None
    steps = [(each.step, each.number) for each in failure.own_errors if isinstance(each, Refusal)]
    return first if first.by_autograd or steps.count((first.step, first.number)) >= ranks else None


class Runner:
    """One kernel on one number of ranks."""

    def __init__(self, kernel: Kernel, options: PrecisionOptions, program: Program, crew: Crew, pool: "Pool") -> None:
        self.kernel, self.size = kernel, crew.size
        self._options, self._program, self._crew, self._pool = options, program, crew, pool
        self._triton = uses_triton(kernel.source, kernel.backend)
        self._interpreted = self._triton and options.device == "cpu"
        self._declared: Declared | None = None

    def load(self) -> Declared:
        kernel, device, prepare = self.kernel, self._options.device, self._program.prepare
        if not self._crew.alive:
            framework = mindspore_files.modules_to_preload(kernel.source, device)
            self._crew.start([*framework, prepare.__module__, *[INTERPRETER] * self._interpreted])
            self._declared = None
        if self._declared is None:
            is_ordinary = self.size in (self._pool.sizes.ordinary or [self.size])
            arguments = (kernel.spec, kernel.source, kernel.backend, device, self._options.seed)
            self._declared = self._crew.load(load, prepare, is_ordinary, *arguments)[0]
            self._declared.interpreted = self._interpreted
        return self._declared

    def run(self, attempt: Attempt[Any, Any], make_calls: Callable[..., Outcome] | None = None) -> None:
        """``make_calls`` stands in for the program's."""
        try:
            attempt.outcomes = self._outcomes(make_calls or self._program.make_calls, attempt.parts)
            attempt.hazards = distinct([hazard for outcome in attempt.outcomes for hazard in outcome.hazards])
        except RankFailure as failure:
            attempt.failure, attempt.hazards = failure, distinct(hazards_of(failure))
        self._pool.launched |= any(outcome.launches for outcome in attempt.outcomes)
        self._pool.advice.update(sentence for outcome in attempt.outcomes for sentence in outcome.advice)

    def _outcomes(self, make_calls: Callable[..., Outcome], parts: Sequence[Part[Any]]) -> list[Outcome]:
        """A hang costs the whole timeout, so after the first the wait is many times as long as any trial took."""
        patience, hangs = self._pool.patience, self._pool.hangs
        # Triton compiles anew for a new shape. Its interpreter is slow, and the sanitizer sees a deadlock at once.
        brief = patience.limit(briefly=not self._triton)
        if not self.load().takes(self.size):
            return self._ask(make_calls, parts, brief)
        wait = brief if hangs else patience.timeout
        if hangs and self._options.keep_going:
            # Hundreds of cases may hang. Ranks that stand where they have hung before need hardly be waited for.
            hasty = replace(patience, least=1, factor=3)
            try:
                return self._ask(make_calls, parts, (patience if self._triton else hasty).limit(briefly=True))
            except RankFailure as failure:
                if failure.kind != "hang" or failure.detail in hangs:
                    raise
            wait = patience.timeout if len(hangs) < _HANGS_IN_FULL else brief
        try:
            return self._ask(make_calls, parts, wait)
        except RankFailure as failure:
            hangs.update([failure.detail] if failure.kind == "hang" else [])
            raise

    def _ask(self, make_calls: Callable[..., Outcome], parts: Sequence[Part[Any]], seconds: float) -> list[Outcome]:
        self.load()
        groups = tuple(part.members for part in parts)
        orders = {
            rank: [call.order(place) for call in part.calls]
            for part in parts
            for place, rank in enumerate(part.members)
        }
        return self._crew.ask_within(seconds, make_calls, [(groups, orders.get(rank, [])) for rank in range(self.size)])


class Pool:
    """One crew of each size, for one kernel after another."""

    def __init__(self, server: ForkServer, options: PrecisionOptions, program: Program) -> None:
        self._server, self._options, self._program = server, options, program
        self.patience = Patience(options.timeout)
        self._crews: dict[int, Crew] = {}
        self._runners: dict[int, Runner] = {}
        self.begin(Sizes())

    def begin(self, sizes: Sizes) -> None:
        """Forget what was learnt of the last kernel."""
        self.sizes = sizes
        #: The ranks' stacks in each hang.
        self.hangs: set[str] = set()
        #: Whether Triton kernels have run in the interpreter, and the sanitizer's warnings.
        self.launched = False
        self.advice: set[str] = set()

    def runner(self, kernel: Kernel, size: int) -> Runner:
        if size not in self._crews:
            self._crews[size] = Crew(self._server, size, self._options.device, self.patience)
        if size not in self._runners or self._runners[size].kernel is not kernel:
            self._runners[size] = Runner(kernel, self._options, self._program, self._crews[size], self)
        return self._runners[size]

    def close(self) -> None:
        """The next trial gets new ranks."""
        for crew in self._crews.values():
            crew.close()

"""Runs trials on ranks that have a kernel loaded. They are started anew only after a crash or a hang."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from ..errors import RankFailure
from ..hosts import mindspore_files
from ..ranks import ForkServer
from ..ranks.crew import Crew, Patience
from ..watch import INTERPRETER, Hazard, distinct, hazards_of, uses_triton
from .declared import Declared
from .messages import Outcome
from .options import Kernel, PrecisionOptions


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
    def launched(self) -> bool:
        """Whether Triton kernels have run in the interpreter."""
        return any(outcome.launches for outcome in self.outcomes)

    @property
    def advice(self) -> set[str]:
        """The sanitizer's warnings."""
        return {sentence for outcome in self.outcomes for sentence in outcome.advice}

    @property
    def only_crashed(self) -> bool:
        return self.failure is not None and self.failure.kind == "crash" and not self.hazards


class Runner:
    """One kernel on one number of ranks."""

    def __init__(self, kernel: Kernel, options: PrecisionOptions, program: Program, crew: Crew) -> None:
        self.kernel, self.size = kernel, crew.size
        self._options, self._program, self._crew = options, program, crew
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
            arguments = (kernel.spec, kernel.source, kernel.backend, device, self._options.seed)
            self._declared = self._crew.load(prepare, *arguments)[0]
            self._declared.interpreted = self._interpreted
        return self._declared

    def run(self, attempt: Attempt[Any, Any], briefly: bool, make_calls: Callable[..., Outcome] | None = None) -> None:
        """``make_calls`` stands in for the program's."""
        try:
            attempt.outcomes = self.ask(make_calls or self._program.make_calls, attempt.parts, briefly)
            attempt.hazards = distinct([hazard for outcome in attempt.outcomes for hazard in outcome.hazards])
        except RankFailure as failure:
            attempt.failure, attempt.hazards = failure, distinct(hazards_of(failure))

    def ask(self, function: Callable[..., Any], parts: Sequence[Part[Any]], briefly: bool = False) -> list[Any]:
        """``function`` takes what ``make_calls`` does. ``briefly`` waits only many times as long as any trial took."""
        self.load()
        groups = tuple(part.members for part in parts)
        orders = {
            rank: [call.order(place) for call in part.calls]
            for part in parts
            for place, rank in enumerate(part.members)
        }
        # Triton compiles anew for a new shape. Its interpreter is slow, and the sanitizer sees a deadlock at once.
        briefly &= not self._triton
        return self._crew.ask(function, [(groups, orders.get(rank, [])) for rank in range(self.size)], briefly)


class Pool:
    """One crew of each size, for one kernel after another."""

    def __init__(self, server: ForkServer, options: PrecisionOptions, program: Program) -> None:
        self._server, self._options, self._program = server, options, program
        self._patience = Patience(options.timeout)
        self._crews: dict[int, Crew] = {}
        self._runners: dict[int, Runner] = {}

    @property
    def knows_the_pace(self) -> bool:
        """Until a trial has come back, a kernel that is compiling cannot be told from one that hangs."""
        return self._patience.slowest > 0

    def runner(self, kernel: Kernel, size: int) -> Runner:
        if size not in self._crews:
            self._crews[size] = Crew(self._server, size, self._options.device, self._patience)
        if size not in self._runners or self._runners[size].kernel is not kernel:
            self._runners[size] = Runner(kernel, self._options, self._program, self._crews[size])
        return self._runners[size]

    def close(self) -> None:
        """The next trial gets new ranks."""
        self._patience.slowest = 0
        for crew in self._crews.values():
            crew.close()

"""Runs trials on ranks that have a kernel loaded. A trial is one case, run once and judged."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from ...hosts import mindspore_files
from ...ranks import ForkServer
from ...ranks.collective_log import Entry, name_ranks
from ...ranks.pool import AdaptiveTimeout, RankPool
from ...results.account import way_of
from ...results.errors import RankFailure, Refusal
from ...sanitizer.watch import CPU_MODULES, INTERPRETER, Hazard, confirmed, distinct, hazards_of, uses_triton
from ...specs import OpSpec
from ..branches import Place
from ..options import Options
from . import on_rank
from .calls import Call, Part
from .cases import Case
from .declared import Declared
from .judge import Fault, find_faults
from .messages import Response

_INTERPRETING = "triton/runtime/interpreter.py"


@dataclass(frozen=True)
class Kernel:
    spec: OpSpec
    source: Path | None  # a kernel file, or None for the built-in kernel
    backend: str  # of the built-in kernel
    command: Sequence[str]  # how a shell would check it again
    #: Whose limits its cases keep to.
    chip: str | None = None

    @property
    def label(self) -> str:
        return str(self.source or f"built-in ({self.backend})")


@dataclass
class Trial:
    layer: str
    case: Case
    dtype: str
    parts: Sequence[Part]
    #: By rank. There are none after a failure.
    responses: list[Response] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    #: What the sanitizer saw.
    hazards: list[Hazard] = field(default_factory=list)
    failure: RankFailure | None = None
    #: How many calls the same ranks had made.
    calls_before: int = 0
    #: The chip and the reason, if a call was outside the vendor's limits. Nothing is judged then.
    outside: tuple[str, str] | None = None

    @property
    def failed(self) -> bool:
        return bool(self.faults or self.hazards or self.failure)

    @property
    def is_slow(self) -> bool:
        """Whether the time ran out in Triton's interpreter. The sanitizer sees a deadlock there at once."""
        failure = self.failure
        return failure is not None and failure.kind == "hang" and not self.hazards and _INTERPRETING in failure.detail

    def fault(self, kind: str) -> Fault | None:
        return next((fault for fault in self.faults if fault.kind == kind), None)

    @property
    def has_gradients(self) -> bool:
        return any(own.gradients is not None for response in self.responses for own in response.returned)

    @property
    def refusal(self) -> Refusal | None:
        ranks = sum(len(part.members) for part in self.parts)
        return None if self.failure is None else refusal_in(self.failure, ranks)

    @property
    def collectives(self) -> list[list[Entry]]:
        return self.failure.collectives if self.failure else [response.collectives for response in self.responses]

    @property
    def strayed(self) -> str | None:
        """Communication with ranks outside the group that the kernel was given."""
        for part in self.parts:
            for rank in part.members if self.collectives else ():
                for entry in self.collectives[rank]:
                    if not set(entry.ranks) <= set(part.members):
                        return f"rank {rank} entered {entry.name} with {name_ranks(entry.ranks)}, outside its group"
        return None

    def fails_like(self, other: "Trial") -> bool:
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
    """One pool of each size, for one kernel after another."""

    def __init__(self, server: ForkServer, options: Options) -> None:
        self._server, self._options = server, options
        self._timeout = AdaptiveTimeout(options.timeout, options.keep_going)
        self._pools: dict[int, RankPool] = {}

    def begin(self, kernel: Kernel) -> None:
        device, triton = self._options.device, uses_triton(kernel.source, kernel.backend)
        self._kernel, self._interpreted = kernel, triton and device == "cpu"
        framework = mindspore_files.modules_to_preload(kernel.source, device)
        self._preload = [
            *framework,
            on_rank.__name__,
            *(CPU_MODULES if device == "cpu" else ()),
            *[INTERPRETER] * self._interpreted,
        ]
        self._declared: dict[int, Declared] = {}
        #: The sizes on which an error while the file loads is bad input. None means any.
        self.ordinary: Sequence[int] = ()
        #: Whether Triton kernels have run in the interpreter, and the sanitizer's warnings.
        self.launched, self.advice = False, set[str]()
        #: What has run of the kernel's code, and by size, how many calls the ranks have made since they started.
        self.ran, self._calls = set[Place](), Counter[int]()
        # Triton compiles anew for a new shape. Its interpreter is slow, and the sanitizer sees a deadlock at once.
        self._timeout.is_predictable = not triton
        self._timeout.hangs.clear()
        for pool in self._pools.values():
            pool.forget_loads()

    def load(self, size: int) -> Declared:
        kernel, options = self._kernel, self._options
        for other in self._pools.keys() - {size} if options.device != "cpu" else ():  # a card holds one rank at a time
            self.close(other)
        if size not in self._pools:
            self._pools[size] = RankPool(self._server, size, options.device, self._timeout, self._preload)
        if size not in self._declared:
            arguments = kernel.spec.name, kernel.source, kernel.backend, options.device, options.seed
            self._declared[size] = self._pools[size].load(on_rank.load, *arguments, size in (self.ordinary or [size]))[
                0
            ]
            self._declared[size].interpreted = self._interpreted
        return self._declared[size]

    def run(self, size: int, trial: Trial) -> Trial:
        """Fills in what came of it."""
        requests = {
            rank: [call.request(place) for call in part.calls]
            for part in trial.parts
            for place, rank in enumerate(part.members)
        }
        by_rank = [(tuple(part.members for part in trial.parts), requests.get(rank, [])) for rank in range(size)]
        try:
            declared, pool = self.load(size), self._pools[size]
            trial.calls_before = self._calls[size] if pool.alive else 0
            self._calls[size] = trial.calls_before + len(trial.parts[0].calls)
            with ThreadPoolExecutor(1) as meanwhile:
                for call in (call for part in trial.parts for call in part.calls):
                    meanwhile.submit(call.compute_ahead)
                if declared.takes(size):
                    trial.responses = pool.run_repeatable(on_rank.make_calls, by_rank)
                else:  # it is only tried, and may well hang
                    trial.responses = pool.run_each(on_rank.make_calls, by_rank, self._timeout.short)
        except RankFailure as failure:
            trial.failure, trial.hazards = failure, distinct(hazards_of(failure))
            return trial
        trial.outside = next((response.outside for response in trial.responses if response.outside), None)
        if trial.outside:
            trial.responses = []
            return trial
        for members, calls in trial.parts:
            for response in (trial.responses[rank] for rank in members):
                response.returned = list(map(Call.unturned, calls, response.returned))
                self.ran |= response.ran
        trial.faults = find_faults(trial.parts, trial.responses, self._options.tolerance, declared.deterministic)
        trial.hazards = confirmed([each for own in trial.responses for each in own.hazards], bool(trial.faults))
        if any(each.if_wrong for each in trial.hazards):  # the wrong values are the sanitizer's own poison
            trial.faults = []
        self.launched |= any(response.launches for response in trial.responses)
        self.advice.update(sentence for response in trial.responses for sentence in response.advice)
        return trial

    def close(self, size: int | None = None) -> None:
        """The next trial gets new ranks."""
        for pool in self._pools.values():
            if size in (None, pool.size):
                pool.close()

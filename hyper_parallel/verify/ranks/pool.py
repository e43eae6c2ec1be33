"""The pool of real ranks that every check runs on. It restarts them after a crash or a hang, and imports no torch."""

import pkgutil
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..results.errors import RankFailure, UsageError
from .fork_server import ForkServer
from .processes import ProcessRanks

#: A function to run on the ranks. As ``"module:name"``, the launcher need not import it.
Remote = Callable[..., Any] | str

#: Whose code a rank runs. A failure has it in ``during``.
LOADING, INPUTS, GOLDEN, OPERATOR, VERIFIER = "loading", "inputs", "golden", "operator", "verifier"

_LEAST_LOAD_SECONDS = 120  # importing an operator library is slow
_HANGS_WAITED_IN_FULL = 4
_MAX_OUTPUT_LINES = 100


class Step(NamedTuple):
    """What a generator on a rank yields before each part of its work. The ``yield`` returns every rank's ``shared``."""

    owner: str
    shared: Any = None
    #: The one rank that gets the list, where it is large. The others get None.
    to: int | None = None


@dataclass
class AdaptiveTimeout:
    """A hang costs the whole timeout, so after the first the wait is a multiple of the slowest answer so far."""

    full: float
    #: Every case must get its true result, since a failure may be a known one that must hide no other.
    keep_going: bool = False
    #: False where a request may take far longer than all before it, as when Triton compiles for a new shape.
    is_predictable: bool = True
    slowest: float = 0
    #: The ranks' stacks in each hang.
    hangs: set[str] = field(default_factory=set)

    @property
    def current(self) -> float:
        return self.short if self.hangs and not self.keep_going else self.full

    @property
    def short(self) -> float:
        return self._scaled(3, 20) if self.is_predictable else self.full

    @property
    def probe(self) -> float:
        """Long enough to see whether the ranks stop where they have hung before."""
        return self._scaled(1, 3) if self.is_predictable else self._scaled(3, 20)

    def _scaled(self, least: float, factor: float) -> float:
        return min(self.full, round(max(least, factor * self.slowest)))


class RankPool:
    """A ``RankFailure`` or ``close`` ends the ranks. The next request starts new ones, and repeats every ``load``."""

    def __init__(
        self,
        server: ForkServer,
        size: int,
        device: str,
        timeout: AdaptiveTimeout,
        preload: Sequence[str] = (),
        keeps_output: bool = False,
    ) -> None:
        self.size, self.device, self.timeout = size, device, timeout
        #: The modules that the fork server imports, once for all ranks.
        self.preload = list(preload)
        #: With ``keeps_output``: each line that the ranks printed, and the rank that printed it first.
        self.output: dict[str, int] = {}
        self._server, self._keeps_output = server, keeps_output
        self._ranks: ProcessRanks | None = None
        self._loads: list[tuple[Remote, tuple[Any, ...]]] = []

    @property
    def alive(self) -> bool:
        return self._ranks is not None and self._ranks.alive

    def start(self) -> None:
        """It does nothing while the ranks are alive."""
        if not self.alive:
            self._server.preload(*self.preload)
            self._ranks = ProcessRanks(self._server, self.size, self.device)
            for function, args in self._loads:
                self._load(function, args)

    def load(self, function: Remote, *args: Any) -> list[Any]:
        """Set up state that later requests need. It may take longer than the timeout."""
        self.start()
        answers = self._load(function, args)
        self._loads.append((function, args))
        return answers

    def forget_loads(self) -> None:
        """Before the same ranks load another target."""
        self._loads.clear()

    def run(self, function: Remote, *args: Any, during: str = OPERATOR) -> list[Any]:
        return self.run_each(function, [args] * self.size, during=during)

    def run_each(
        self, function: Remote, by_rank: Sequence[tuple[Any, ...]], seconds: float | None = None, during: str = OPERATOR
    ) -> list[Any]:
        """Call ``function(*by_rank[rank])`` on each rank. A hang within ``seconds`` does not shorten later waits."""
        self.start()
        usual = self._long_wait if during == VERIFIER else self.timeout.current
        began = time.monotonic()
        try:
            answers = self._request(function, by_rank, seconds or usual, during)
        except RankFailure as failure:
            if failure.kind == "hang" and seconds is None:
                self.timeout.hangs.add(failure.detail)
            raise
        self.timeout.slowest = max(self.timeout.slowest, time.monotonic() - began)
        return answers

    def run_repeatable(self, function: Remote, by_rank: Sequence[tuple[Any, ...]]) -> list[Any]:
        """As ``run_each``, for a request that needs no earlier one and takes about as long as the others.

        With ``keep_going`` hundreds may hang. Each is first tried briefly, and again only if it stops at a new place.
        """
        timeout = self.timeout
        if not (timeout.hangs and timeout.keep_going):
            return self.run_each(function, by_rank)
        try:
            return self.run_each(function, by_rank, timeout.probe)
        except RankFailure as failure:
            if failure.kind != "hang" or failure.detail in timeout.hangs:
                raise
        try:
            return self.run_each(
                function, by_rank, timeout.short if len(timeout.hangs) >= _HANGS_WAITED_IN_FULL else None
            )
        except RankFailure as failure:
            timeout.hangs.update([failure.detail] if failure.kind == "hang" else [])
            raise

    def run_steps(self, generator: Remote, *args: Any) -> list[Any]:
        """Run a generator of ``Step`` on each rank, and list what it returns.

        No rank begins a step until all have ended the one before. Each step has its own timeout.
        """
        answers = self.run(_begin, generator, args, during=VERIFIER)
        while isinstance(answers[0], Step):
            step, shared = answers[0], [each.shared for each in answers]
            by_rank = [(shared if step.to in (None, rank) else None,) for rank in range(self.size)]
            answers = self.run_each(_resume, by_rank, during=step.owner)
        return answers

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _long_wait(self) -> float:
        return max(self.timeout.full, _LEAST_LOAD_SECONDS)

    def _load(self, function: Remote, args: tuple[Any, ...]) -> list[Any]:
        return self._request(function, [args] * self.size, self._long_wait, LOADING)

    def _request(self, function: Remote, by_rank: Sequence[tuple[Any, ...]], seconds: float, during: str) -> list[Any]:
        assert self._ranks is not None
        try:
            answers = self._ranks.run_each(_call, [(function, *args) for args in by_rank], seconds)
        except RankFailure as failure:
            # A rank that finds bad usage has found no fault in the code under test.
            if failure.own_errors and isinstance(failure.own_errors[0], UsageError):
                raise failure.own_errors[0] from None
            failure.during, failure.cut_short = during, failure.kind == "hang" and seconds < self.timeout.full
            raise
        for rank, text in enumerate(self._ranks.output() if self._keeps_output else ()):
            for line in text.splitlines()[: max(_MAX_OUTPUT_LINES - len(self.output), 0)]:
                self.output.setdefault(line, rank)
        return answers


# What follows runs on a rank.
_under_way: list[Generator[Step, Any, Any]] = []


def _call(function: Remote, *args: Any) -> Any:
    return (pkgutil.resolve_name(function) if isinstance(function, str) else function)(*args)


def _begin(generator: Remote, args: tuple[Any, ...]) -> Any:
    _under_way[:] = [_call(generator, *args)]
    return _resume(None)


def _resume(shared: list[Any] | None) -> Any:
    try:
        return _under_way[0].send(shared)
    except StopIteration as end:
        return end.value

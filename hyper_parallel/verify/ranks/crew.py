"""Real ranks that serve a check's requests, and how long an answer is waited for."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from ..results.errors import RankFailure, UsageError
from .fork_server import ForkServer
from .processes import ProcessRanks

_LOAD_TIMEOUT = 120  # seconds at least: importing an operator library is slow

T = TypeVar("T")


@dataclass
class Patience:
    """A hang costs the whole timeout. Where one is likely, the wait is many times the slowest answer so far."""

    timeout: float
    least: float = 3
    factor: float = 20
    slowest: float = 0

    def limit(self, briefly: bool) -> float:
        return min(self.timeout, round(max(self.least, self.factor * self.slowest))) if briefly else self.timeout

    @contextmanager
    def learning(self) -> Iterator[None]:
        """Time one request. One that fails says nothing about how long an answer takes."""
        began = time.monotonic()
        yield
        self.slowest = max(self.slowest, time.monotonic() - began)


class Crew:
    """After a ``RankFailure`` the ranks are gone, and their owner starts and loads them anew."""

    def __init__(self, server: ForkServer, size: int, device: str, patience: Patience) -> None:
        self.size, self._server, self._device, self._patience = size, server, device, patience
        self._ranks: ProcessRanks | None = None

    @property
    def alive(self) -> bool:
        return self._ranks is not None and self._ranks.alive

    def start(self, modules: Sequence[str]) -> None:
        """``modules`` are imported once, before the fork."""
        self.close()
        self._server.preload(*modules)
        self._ranks = ProcessRanks(self._server, self.size, self._device)

    def load(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """A request that may take long however quick the others are."""
        return self._run(function, [arguments] * self.size, max(self._patience.timeout, _LOAD_TIMEOUT))

    def ask(self, function: Callable[..., T], by_rank: list[tuple[Any, ...]], briefly: bool = False) -> list[T]:
        return self.ask_within(self._patience.limit(briefly), function, by_rank)

    def ask_within(self, seconds: float, function: Callable[..., T], by_rank: list[tuple[Any, ...]]) -> list[T]:
        with self._patience.learning():
            return self._run(function, by_rank, seconds)

    def output(self) -> list[str]:
        return [] if self._ranks is None else self._ranks.output()

    def close(self) -> None:
        if self._ranks is not None:
            self._ranks.close()

    def _run(self, function: Callable[..., T], by_rank: list[tuple[Any, ...]], timeout: float) -> list[T]:
        assert self._ranks is not None
        try:
            return self._ranks.run_each(function, by_rank, timeout)
        except RankFailure as failure:
            # A rank that finds bad usage has found no fault in the code under test.
            if failure.own_errors and isinstance(failure.own_errors[0], UsageError):
                raise failure.own_errors[0] from None
            raise

"""A rank's side of the shared state: messages to its peers, and waiting that ends when no rank can move."""

import io
import pickle
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .hazards import Deadlock
from .messages import Stall, deadlock
from .shared_state import SharedState

_FIRST_PAUSE, _LONGEST_PAUSE = 1e-4, 1e-2
_STALL_TIMEOUT = 30  # for the other waiting ranks to say what they wait for


class Link:
    def __init__(self, shared: SharedState) -> None:
        self.shared, self.rank = shared, shared.rank
        #: What to do with a message, by its first item.
        self.handlers: dict[str, Callable[..., None]] = {"post": self._receive_post}
        #: Whether this rank is inside the watch that it entered last.
        self.inside = False
        self._outbox: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        self._posts: dict[Hashable, dict[int, Any]] = {}
        self._rendezvous_counts: Counter[Hashable] = Counter()
        self._deadlocks = shared.deadlocks[0]
        self._first_watch = 0  # messages from earlier ones are void

    @property
    def watch(self) -> int:
        return self.shared.entered[self.rank]

    def send(self, rank: int, *message: Any) -> None:
        self._outbox[rank].append(message)

    def flush(self) -> None:
        """Deliver to all ranks at once, so that nobody hears of an effect before its cause."""
        if self._outbox:
            pickled = {rank: pickle.dumps((self.watch, messages)) for rank, messages in self._outbox.items()}
            self._outbox.clear()
            with self.shared:
                for rank, batch in pickled.items():
                    self.shared.deliver(rank, batch)

    def receive(self) -> None:
        if self.shared.mail[self.rank]:
            pickled = self.shared.collect()
            stream = io.BytesIO(pickled)
            while stream.tell() < len(pickled):
                watch, messages = pickle.load(stream)
                for subject, *contents in messages if watch >= self._first_watch else ():
                    self.handlers[subject](*contents)

    def rendezvous(self, *series: Hashable) -> Hashable:
        """A name for the next of a series of barriers or collectives, the same on each rank that takes part."""
        self._rendezvous_counts[series] += 1
        return self.watch, series, self._rendezvous_counts[series]

    def post(self, rendezvous: Hashable, ranks: Iterable[int], value: Any) -> None:
        for rank in ranks:
            if rank != self.rank:
                self.send(rank, "post", rendezvous, self.rank, value)
        self.flush()

    def absent(self, rendezvous: Hashable, ranks: Iterable[int]) -> list[int]:
        posted = self._posts.get(rendezvous, ())
        return [rank for rank in ranks if rank != self.rank and rank not in posted]

    def take(self, rendezvous: Hashable) -> dict[int, Any]:
        return self._posts.pop(rendezvous, {})

    def enter(self) -> bool:
        """Wait for every rank to enter this watch. Returns whether what is known of the past is void."""
        pause = _FIRST_PAUSE
        while min(self.shared.entered) < self.watch:
            pause = _sleep(pause)
        self._rendezvous_counts.clear()
        if max(self.shared.dirty) < self.watch:
            return False
        self._first_watch = self.watch
        self._deadlocks = self.shared.deadlocks[0]
        self._posts.clear()
        return True

    def leave(self) -> None:
        """Wait for every rank to finish this watch, and with that for all their accesses to this rank's memory."""
        self.flush()
        self.shared.finished[self.rank] = self.watch
        self.wait(lambda: min(self.shared.finished) >= self.watch, lambda: [Stall(self.rank, "", "has finished", ())])
        self.receive()

    def wait(
        self, ready: Callable[[], bool], stalls: Callable[[], list[Stall]], certain: Callable[[], bool] = lambda: True
    ) -> None:
        """Sleep until ``ready()``. While ``certain()``, only another rank's move can make it true."""
        shared = self.shared
        self.flush()
        shared.stops[self.rank] += 1
        pause = _FIRST_PAUSE
        try:
            while True:
                stops = sum(shared.stops)
                self.receive()
                if shared.deadlocks[0] == self._deadlocks and ready():
                    return
                shared.stuck_at[self.rank] = stops if certain() else 0
                if shared.deadlocks[0] != self._deadlocks or self._is_deadlocked(stops):
                    raise self._deadlock(stalls())
                pause = _sleep(pause)
        finally:
            shared.stuck_at[self.rank] = 0

    def _is_gone(self, rank: int) -> bool:
        return self.inside and self.shared.gone[rank] >= self.watch

    def _is_deadlocked(self, stops: int) -> bool:
        """Every rank found itself stuck after the last move of any. A rank that moves counts a stop before it rests."""
        shared = self.shared
        resting = all(shared.stuck_at[rank] == stops or self._is_gone(rank) for rank in range(shared.size))
        return resting and sum(shared.stops) == stops

    def _deadlock(self, stalls: list[Stall]) -> Deadlock:
        self._deadlocks += 1
        self.shared.deadlocks[0] = self._deadlocks
        rendezvous, everyone = ("deadlock", self._deadlocks), range(self.shared.size)
        self.post(rendezvous, everyone, stalls)
        give_up, pause = time.monotonic() + _STALL_TIMEOUT, _FIRST_PAUSE
        while True:
            gone = [rank for rank in everyone if self._is_gone(rank)]
            self.receive()
            if set(self.absent(rendezvous, everyone)) <= set(gone) or time.monotonic() > give_up:
                break
            pause = _sleep(pause)
        by_rank = self.take(rendezvous) | {self.rank: stalls}
        left = "has left the call, or raised"
        return Deadlock(
            deadlock([stall for rank in everyone for stall in by_rank.get(rank, [Stall(rank, "", left, ())])])
        )

    def _receive_post(self, rendezvous: Hashable, rank: int, value: Any) -> None:
        self._posts.setdefault(rendezvous, {})[rank] = value


def _sleep(pause: float) -> float:
    time.sleep(pause)
    return min(pause * 1.25, _LONGEST_PAUSE)

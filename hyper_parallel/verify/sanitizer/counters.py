"""Waits on a counter, which says how many adds have come and not whose.

A wait acquires the adds that happened to come first. In another run a different one, such as a fast sender's next,
may take the place of one of them. So a thread also keeps what it would know without such waits, and a pair of accesses
that only they order is suspected. It is a race if each of them can see the same count with no add that follows the
earlier access. Every list here is cut short, and what is cut off is trusted, which can hide a race but not invent one.
"""

import itertools
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from .clocks import Access, Clock, Thread, join, prune

_MAX_ADDS = 64  # before a wait, and as many after it
_MAX_WAITS = 16  # for each thread
#: How many of its rank's launches a wait is followed for.
LAUNCHES_FOLLOWED = 16

_numbers = itertools.count()


class Add(NamedTuple):
    amount: int
    access: Access
    clock: Clock


@dataclass(eq=False)
class CounterWait:
    """A wait that ended on the value ``seen``. Its thread knew ``before``, and has ``gained`` the rest."""

    number: int
    #: The wait, then its copy in the program's other lane.
    waits: list[Access]
    seen: int
    before: Clock
    gained: Clock
    #: The word's value, and all that its writers knew, ahead of ``adds``: those that need not follow the wait.
    base: int
    settled: Clock
    adds: list[Add]

    def substitute_add(self, earlier: Access) -> Access | None:
        """An add that completes the count although ``earlier`` has not happened, if there is one."""
        if earlier.precedes(self.settled):
            return None
        value, others = self.base, []
        for add in self.adds:
            if earlier.precedes(add.clock):
                continue
            if add.access.precedes(self.before):
                value += add.amount
            else:
                others.append(add)
        for add in others:
            value += add.amount
            if (value - self.seen) % (1 << 8 * add.access.width) == 0:
                return add.access
        return None


class AddHistory:
    """The latest adds to one word, and the waits that the next could still be counted by."""

    def __init__(self, value: int) -> None:
        self._base = value
        self._settled: Clock = {}
        self._adds: deque[Add] = deque()
        #: Each with the number of adds that there had been.
        self._open: deque[tuple[CounterWait, int]] = deque(maxlen=_MAX_ADDS)
        self._total = 0

    def __bool__(self) -> bool:
        return bool(self._adds)

    def add(self, add: Add) -> None:
        self._total += 1
        while self._open and self._total - self._open[0][1] > _MAX_ADDS:
            self._open.popleft()
        for count, _ in self._open:
            if not any(wait.precedes(add.clock) for wait in count.waits):
                count.adds.append(add)
        self._adds.append(add)
        if len(self._adds) > _MAX_ADDS:
            oldest = self._adds.popleft()
            self._base, self._settled = self._base + oldest.amount, join(self._settled, oldest.clock)

    def restart(self, value: int, clock: Clock) -> None:
        """After any other write, the order of the writes decides what the word holds."""
        for known in (clock, *(add.clock for add in self._adds)):
            self._settled = join(self._settled, known)
        self._base = value
        self._adds.clear()
        self._open.clear()

    def awaited(self, wait: Access, seen: int, before: Clock, gained: Clock) -> CounterWait:
        paired = (
            each.waits
            for each, _ in reversed(self._open)
            if [(wait.other_lane, wait.site, wait.launch)] == [(own.thread, own.site, own.launch) for own in each.waits]
        )
        waits: list[Access] = next(paired, []) if wait.other_lane else []
        waits.append(wait)
        count = CounterWait(next(_numbers), waits, seen, before, gained, self._base, self._settled, list(self._adds))
        self._open.append((count, self._total))
        return count


def rely_on_counter(thread: Thread, count: CounterWait) -> None:
    firm_clock = thread.clock if thread.firm_clock is None else thread.firm_clock
    thread.clock = join(thread.clock, count.gained)
    _keep(thread, firm_clock, [*thread.counts, count], 0)


def merge_into_launcher(launcher: Thread, firm_clock: Clock, counts: list[CounterWait], launch: int) -> None:
    """At a launch's end, the launcher takes over its programs' waits on counters."""
    _keep(
        launcher,
        prune(firm_clock | {launcher.number: launcher.clock[launcher.number]}),
        counts,
        launch - LAUNCHES_FOLLOWED + 1,
    )


def _keep(thread: Thread, firm_clock: Clock, counts: list[CounterWait], first_launch: int) -> None:
    kept = [count for count in counts[-_MAX_WAITS:] if count.waits[0].launch >= first_launch]
    for count in set(counts).difference(kept):
        firm_clock = join(firm_clock, count.gained)
    thread.firm_clock, thread.counts = firm_clock if kept else None, tuple(kept)

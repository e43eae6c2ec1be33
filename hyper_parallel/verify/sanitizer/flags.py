"""The values that one signal word has held, and the ordering that each carries.

A waiter that comes late would see a later value than it asked for, and be ordered after more than it had a right to:
a fault would hide in one run and show in the next. So a read gets the oldest value that the memory model allows, and
a wait ends on the first value that satisfies it. Every rank keeps its own copy of the history.
"""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field

from .clocks import SET, Access, Clock, join
from .counters import Add, AddHistory

_WORDS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}
_MAX_HISTORY = 4096

# The scope of an atomic's ordering.
UNORDERED, PROGRAM, RANK, SYSTEM = range(4)

Test = Callable[[int], bool]


def word_at(address: int, width: int) -> ctypes._SimpleCData:
    return _WORDS[width].from_address(address)


@dataclass
class Change:
    """One atomic write. The value that a history starts from has no ``access``."""

    value: int
    access: Access | None = None
    clock: Clock = field(default_factory=dict)
    sync_scope: int = UNORDERED
    #: The kernel does not look at the old value.
    blind: bool = False
    #: An earlier write that this one may come before or after, with a different outcome.
    conflict: Access | None = None
    #: It is blind, and adds to the word.
    adds: bool = False
    #: What it releases to every rank whatever its scope: on a GPU, all that came before its launch.
    earlier: Clock | None = None
    #: By the releasing rank and scope: what an acquire of this value learns. Worked out on demand.
    releases: dict[tuple[int, int], Clock] | None = None
    #: This rank's threads that have read the value.
    readers: dict[int, Access] = field(default_factory=dict)

    def seen_by(self, clock: Clock) -> bool:
        return any(reader.precedes(clock) for reader in self.readers.values())

    def known_to(self, clock: Clock) -> bool:
        return self.access is None or self.access.precedes(clock) or self.seen_by(clock)


class Flag:
    def __init__(self, address: int, width: int, value: int) -> None:
        self.word = word_at(address, width)
        self.history = [Change(value, releases={})]
        self.add_history = AddHistory(value)
        self._waits: dict[int, tuple[Access, Test]] = {}
        self._awaited = False
        self._conflicts: list[tuple[Access, Access]] = []

    def oldest(self, clock: Clock) -> int:
        """The place in the history before which a thread can no longer read."""
        place = len(self.history) - 1
        while place and not self.history[place].known_to(clock):
            place -= 1
        return place

    def first(self, clock: Clock, test: Test) -> int | None:
        places = range(self.oldest(clock), len(self.history))
        return next((place for place in places if test(self.history[place].value)), None)

    def acquire(self, place: int, clock: Clock, rank: int, sync_scope: int) -> Clock:
        """What a thread of ``rank`` knows once it has acquired a value."""
        for (source, released), theirs in self._releases(place).items():
            if min(sync_scope, released) >= (RANK if source == rank else SYSTEM):
                clock = join(clock, theirs)
        return clock

    def conflicting_write(self, kind: int, value: int, clock: Clock) -> Access | None:
        """A blind write that a new one does not know of, where the order of the two decides what the word holds."""
        for change in reversed(self.history):
            if change.access is None or change.seen_by(clock):
                break
            overwrites = change.access.kind == SET
            commutes = (kind == SET) == overwrites and (not overwrites or value == change.value)
            if change.blind and not commutes and not change.access.precedes(clock):
                return change.access
            if overwrites:
                break
        return None

    def append(self, change: Change, launcher: Clock) -> list[tuple[Access, Access]]:
        """Add a write. Returns the pairs of accesses between which a signal can be lost."""
        assert change.access is not None
        if change.adds:
            self.add_history.add(Add(change.value - self.history[-1].value, change.access, change.clock))
        else:
            self.add_history.restart(change.value, change.clock)
        self._prune(launcher)
        self.history.append(change)
        if change.conflict is not None and not self._conflicts:
            self._conflicts.append((change.conflict, change.access))
        self._waits = {thread: wait for thread, wait in self._waits.items() if not wait[0].precedes(change.clock)}
        return self._lost(list(self._waits.values()), [change])

    def awaited(self, place: int, access: Access, test: Test | None) -> list[tuple[Access, Access]]:
        """Note that a wait ended on a value. Returns the pairs of accesses between which a signal can be lost."""
        self._awaited = True
        other_lane = self._waits.get(access.other_lane)
        if test is None or (other_lane is not None and other_lane[0].site == access.site):
            return self._lost([], [])
        self._waits[access.thread] = (access, test)
        return self._lost([(access, test)], self.history[place + 1 :])

    def _lost(self, waits: list[tuple[Access, Test]], later: list[Change]) -> list[tuple[Access, Access]]:
        missed = [
            (wait, change.access)
            for wait, test in waits
            for change in later
            if change.access is not None and change.blind and not test(change.value)
        ]
        return missed + self._conflicts if self._awaited else missed

    def _releases(self, place: int) -> dict[tuple[int, int], Clock]:
        start = place
        while self.history[start].releases is None:
            start -= 1
        releases = self.history[start].releases
        assert releases is not None
        for change in self.history[start + 1 : place + 1]:
            assert change.access is not None
            releases = {} if change.access.kind == SET else dict(releases)
            if change.sync_scope >= RANK:
                source = (change.access.rank, change.sync_scope)
                releases[source] = join(change.clock, releases.get(source, {}))
            if change.earlier:
                source = (change.access.rank, SYSTEM)
                releases[source] = join(change.earlier, releases.get(source, {}))
            change.releases = releases
        return releases

    def _prune(self, launcher: Clock) -> None:
        """Drop the values that no thread of this rank can read any more."""
        while len(self.history) > 1 and (len(self.history) >= _MAX_HISTORY or self.history[1].known_to(launcher)):
            self._releases(1)
            del self.history[0]

"""Happens-before, as vector clocks.

A thread is a rank's launcher (its own Python code), one program of a launch, or a queue of non-blocking transfers.
Each rank counts its own ticks, and a clock maps a thread to the last tick known of it. A launcher's entry stands for
its whole rank: launches run one after another, so whoever knows of a launcher's tick knows of every program that ran
before it. That keeps clocks as small as one launch, however many there have been. Clocks are never changed in place.
"""

from typing import Any, NamedTuple

Clock = dict[int, int]
#: The file and line of a statement, then of each call that led to it.
Site = tuple[tuple[str, int], ...]

_RANK_BITS = 12
_RANK_MASK = (1 << _RANK_BITS) - 1
#: With this bit, a program's entry is its last tick before a fence.
FENCED = 1 << 48

# Kinds of access. The last three are atomic: a read, a read that writes, and a write that ignores the old value.
READ, WRITE, POLL, UPDATE, SET = range(5)


class Access(NamedTuple):
    rank: int
    thread: int
    tick: int
    kind: int
    site: Site
    who: str
    verb: str
    #: What the kernel calls the buffer, the size of an element, and the first and one past the last byte.
    name: str
    width: int
    start: int
    stop: int
    #: The thread of the program's other vector lane, or 0.
    other_lane: int
    #: Why a signal that this thread waited for gave it no ordering, if one did not.
    remark: str
    #: Which of its rank's launches made it, counted from 1; 0 for the launcher.
    launch: int
    #: The last wait or barrier of its thread, and its line.
    since: tuple[str, Site] | None = None
    #: Whether it stores a block to symmetric memory, which another program sees in order only after a fence.
    needs_fence: bool = False

    def lacks_fence(self, later: "Access", clock: Clock) -> bool:
        is_known = self.tick <= max(clock.get(self.thread | FENCED, 0), clock.get(self.rank, 0))
        is_own_transfer = later.verb.startswith("read by non-blocking") and (later.rank, later.who) == (
            self.rank,
            self.who,
        )
        is_own = self.thread in (later.thread, later.other_lane) or is_own_transfer
        return self.needs_fence and not is_known and not is_own

    def precedes(self, clock: Clock) -> bool:
        return self.tick <= clock.get(self.thread, 0) or self.tick <= clock.get(self.rank, 0)


class Thread:
    """A source of accesses. A launcher's ``number`` is its rank."""

    other_lane = 0
    remark = ""
    since: tuple[str, Site] | None = None
    #: Its recent waits on counters, and what it would know without them, if there are any.
    counts: tuple[Any, ...] = ()
    firm_clock: Clock | None = None

    def __init__(self, number: int, who: str, clock: Clock) -> None:
        self.number, self.who, self.clock = number, who, clock

    def acquire(self, clock: Clock) -> None:
        self.clock = join(self.clock, clock)
        if self.firm_clock is not None:
            self.firm_clock = join(self.firm_clock, clock)


def thread_number(rank: int, slot: int) -> int:
    return (slot + 1) << _RANK_BITS | rank


def join(clock: Clock, other: Clock) -> Clock:
    later = {thread: tick for thread, tick in other.items() if tick > clock.get(thread, 0)}
    return clock | later if later else clock


def prune(clock: Clock) -> Clock:
    """Drop the entries that their launchers' entries imply."""
    return {
        thread: tick
        for thread, tick in clock.items()
        if thread <= _RANK_MASK or tick > clock.get(thread & _RANK_MASK, 0)
    }

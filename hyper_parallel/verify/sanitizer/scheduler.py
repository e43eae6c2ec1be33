"""The programs of one launch, as greenlets. Each runs until it waits, and they take turns in a seeded order."""

import itertools
import random
import sys
from collections.abc import Callable
from contextvars import copy_context
from types import CodeType, FrameType
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet

from ..hosts.shmem import SymmetricHeap
from ..results.errors import UsageError
from .clocks import FENCED, Clock, Site, Thread, join, prune, thread_number
from .counters import CounterWait, merge_into_launcher
from .messages import Stall, line
from .watcher import Watcher

#: By id: the code of users' kernels and device functions, whose lines a finding names.
KERNEL_CODE: dict[int, CodeType] = {}

Index = tuple[int, int, int]


class Transfer(NamedTuple):
    """The latest unfinished transfer of one queue."""

    tick: int
    peer: int
    transport: str
    queue: int | None


class Program(Thread):
    """One program, or one vector lane of it."""

    #: While the program waits: whether it can go on, and what it waits for.
    ready: Callable[[], bool] | None = None
    waits_for: Callable[[], str]
    #: Set around one atomic by the kernel's rewritten code: its result is unused; it ends a loop on this condition.
    blind = False
    until: tuple[str, Any] | None = None
    #: Inside a polling loop: what it has read, and whether this is a repeat. ``moves`` counts writes and stale reads.
    reads: list[Any] | None = None
    retrying = False
    moves = 0
    #: Of the load under way: Ascend's Triton fills its masked lanes with zeros, unless it is told not to.
    cares_for_padding = True
    #: Whether it has stored a block to symmetric memory since its last fence, and the flag that ``remark`` is about.
    unfenced = False
    remarked_flag: object = None

    def __init__(self, launch: "Launch", slot: int, index: Index, lane: int) -> None:
        who = f"program {index[0] if launch.grid[1:] == (1, 1) else index}"
        number = thread_number(launch.rank, slot)
        super().__init__(number, f"{who}, lane {lane}" if launch.lanes > 1 else who, {})
        self.launch, self.index, self.lane = launch, index, lane
        if launch.lanes > 1:
            self.other_lane = thread_number(launch.rank, slot ^ 1)
        self.greenlet: greenlet | None = None
        self.unfinished: dict[int, Transfer] = {}
        self.queues: dict[tuple[int, str, int | None], int] = {}
        #: By flag: the value last read, and how often in a row.
        self.polls: dict[object, tuple[object, int]] = {}

    def pause(self) -> None:
        self.launch.scheduler.switch()

    def wait(self, ready: Callable[[], bool], waits_for: Callable[[], str]) -> None:
        """Two lanes stop even if they need not, which keeps them in step."""
        if self.other_lane or not ready():
            self.ready, self.waits_for = ready, waits_for
            self.pause()
            self.ready = None


class Launch:
    #: The launch under way, and its program that is running.
    running: Program | None = None

    def __init__(self, watcher: Watcher, grid: Index, lanes: int, mixed: bool, heap: SymmetricHeap | None) -> None:
        self.watcher, self.link, self.rank = watcher, watcher.link, watcher.rank
        self.watched = watcher.observing
        self.grid, self.lanes, self.mixed, self.heap = grid, lanes, mixed, heap
        self.size = grid[0] * grid[1] * grid[2] * lanes
        self.scheduler = getcurrent()
        self._slots = itertools.count(self.size)
        self.start = watcher.release(watcher.launcher)
        self._first_tick = watcher.now = watcher.now + 1
        self._barrier = _Barrier()
        #: On a GPU, the end of a launch acquires what its relaxed atomics have read.
        self.at_end: Clock = {}

    def new_thread(self) -> int:
        return thread_number(self.rank, next(self._slots))

    def run(self, body: Callable[[], None], order: random.Random, on_switch: Callable[[Index], None]) -> None:
        indices: list[Any] = list(enumerate(itertools.product(*map(range, self.grid))))
        order.shuffle(indices)
        turn: Any = (
            Program(self, n * self.lanes + lane, index, lane) for n, index in indices for lane in range(self.lanes)
        )
        launcher = self.watcher.launcher
        acquired: Clock = self.start
        firm_clock: Clock = launcher.firm_clock or self.start
        counts: dict[CounterWait, None] = dict.fromkeys(launcher.counts)
        waiting: list[Program] = []
        try:
            while True:
                moved = False
                for program in turn:
                    if program.ready is None or program.ready():
                        moved = True
                        self._step(program, body, on_switch)
                    if program.greenlet:
                        waiting.append(program)
                    else:
                        others = {t: tick for t, tick in program.clock.items() if t != program.number}
                        acquired, firm_clock = join(acquired, others), join(firm_clock, program.firm_clock or others)
                        counts.update(dict.fromkeys(program.counts))
                if not waiting:
                    break
                turn, waiting = waiting, []
                self.link.receive()
                if not moved:
                    self._block(turn)
        finally:
            Launch.running = None
            self.watcher.now += 1
            acquired, firm_clock = join(acquired, self.at_end), join(firm_clock, self.at_end)
            launcher.clock = prune(acquired | {self.rank: self.watcher.now})
            merge_into_launcher(launcher, firm_clock, list(counts), self.watcher.launches)
            self.watcher.end_launch()
            for program in [*waiting, *(turn if isinstance(turn, list) else ())]:
                if program.greenlet:
                    program.greenlet.throw()

    def barrier(self, program: Program, ranks: tuple[int, ...], name: str, completes: bool) -> None:
        """Meet every program of these ranks. ``completes`` finishes non-blocking transfers too."""
        barrier, link = self._barrier, self.link
        if completes:
            complete(program)
        barrier.clocks.append(self.watcher.release(program) if self.watched else {})
        barrier.in_flight |= bool(program.unfinished)
        if len(barrier.clocks) == self.size:
            self._barrier = _Barrier()
            for clock in barrier.clocks:
                barrier.clock = join(barrier.clock, clock)
            if self.watched and not barrier.in_flight:
                barrier.clock = prune(barrier.clock | {self.rank: self.watcher.now})
                self.watcher.now += 1
            barrier.tick = self.watcher.now
            barrier.rendezvous = link.rendezvous("barrier", ranks)
            link.post(barrier.rendezvous, ranks, barrier.clock)

        def ready() -> bool:
            if barrier.rendezvous is not None and not barrier.over and not link.absent(barrier.rendezvous, ranks):
                for clock in link.take(barrier.rendezvous).values():
                    barrier.clock = join(barrier.clock, clock)
                barrier.over = True
            return barrier.over

        def waits_for() -> str:
            if barrier.rendezvous is None:
                return f"waits in {name}, which only {len(barrier.clocks)} of this rank's {self.size} programs reach"
            return f"waits in {name} for {format_ranks(link.absent(barrier.rendezvous, ranks))}"

        program.wait(ready, waits_for)
        program.since = name, site()
        if self.watched:
            program.clock = barrier.clock | {program.number: barrier.tick}
            program.firm_clock, program.counts = None, ()

    def _step(self, program: Program, body: Callable[[], None], on_switch: Callable[[Index], None]) -> None:
        if program.greenlet is None:
            program.clock = self.start | {program.number: self._first_tick}
            launcher = self.watcher.launcher
            if launcher.firm_clock is not None:
                program.firm_clock, program.counts = (
                    launcher.firm_clock | {self.rank: self.start[self.rank]},
                    launcher.counts,
                )
            program.greenlet = greenlet(body, self.scheduler)
            program.greenlet.gr_context = copy_context()  # numpy 2 keeps its error state there
        Launch.running = program
        on_switch(program.index)
        program.greenlet.switch()

    def _block(self, programs: list[Program]) -> None:
        def stalls() -> list[Stall]:
            ordered = sorted(programs, key=lambda each: each.number)
            return [Stall(self.rank, p.who, p.waits_for(), site(p.greenlet and p.greenlet.gr_frame)) for p in ordered]

        self.link.wait(lambda: any(each.ready is None or each.ready() for each in programs), stalls)


class _Barrier:
    def __init__(self) -> None:
        self.clocks: list[Clock] = []
        self.clock: Clock = {}
        self.rendezvous: Any = None
        self.in_flight = self.over = False
        self.tick = 0


def running() -> Program:
    if Launch.running is None:
        raise UsageError("this call belongs inside a @triton.jit kernel, launched as kernel[grid](...)")
    return Launch.running


def complete(program: Program, only: Callable[[Transfer], bool] = lambda transfer: transfer.queue is None) -> None:
    """Wait for a program's non-blocking transfers. One on a queue of its own must be waited for by that queue."""
    done = {thread: transfer.tick for thread, transfer in program.unfinished.items() if only(transfer)}
    program.acquire(done)
    program.unfinished = {thread: each for thread, each in program.unfinished.items() if thread not in done}
    fence(program)


def fence(program: Program) -> None:
    if program.unfenced:
        known = program.launch.watcher.release(program)
        program.acquire({program.number | FENCED: known[program.number]})
        program.unfenced = False


def site(frame: FrameType | None = None) -> Site:
    """The kernel line that is running, and the calls that led to it."""
    frame = frame or sys._getframe(1)
    lines = []
    while frame is not None:
        if id(frame.f_code) in KERNEL_CODE:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)


def unsupported(what: str) -> UsageError:
    where = site()
    return UsageError(f"{line(where) + ': ' if where else ''}{what} is not supported on emulated ranks")


def format_ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) != 1)} {', '.join(map(str, ranks))}"

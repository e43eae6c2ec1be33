"""One rank's sanitizer. Each access is judged by the rank that owns the memory, so every shadow has one writer."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch

from ..hosts.shmem import Allocation, SymmetricHeap, live_heaps, observe
from . import messages
from .buffers import Buffer, Buffers, bytes_of
from .clocks import POLL, READ, Access, Clock, Site, Thread
from .counters import LAUNCHES_FOLLOWED, CounterWait
from .flags import Change, Flag, word_at
from .hazards import Hazard
from .link import Link
from .shadow import Where

_MAX_HELD_BYTES = 1 << 22  # of offsets that wait to be sent or judged
_MAX_SUSPECTS = 1024

#: What a thread would know without its recent waits on counters, and their numbers.
CounterReliance = tuple[Clock, tuple[int, ...]]


class SuspectedRace(NamedTuple):
    """Two accesses that only waits on counters order."""

    earlier: Access
    later: Access
    place: messages.Place
    start: int
    stop: int


class Watcher:
    def __init__(self, link: Link) -> None:
        self.link, self.rank = link, link.rank
        self.buffers = Buffers(self.rank)
        self.now, self.launches = 1, 0
        self.launcher = Thread(self.rank, "launcher", {self.rank: self.now})
        #: Whether accesses count at the moment.
        self.observing = False
        self.advice: dict[Site, str] = {}
        self._found: dict[Hashable, tuple[Any, Callable[[], Hazard]]] = {}
        self._racing_reads: set[Hashable] = set()
        self._touched: set[Buffer] = set()  # private ones, in this launch
        self._held = 0
        self.counts: WeakValueDictionary[int, CounterWait] = WeakValueDictionary()
        #: Resolved as late as possible, since the deciding add may not have happened yet.
        self._suspects: dict[Hashable, tuple[SuspectedRace, list[CounterWait]]] = {}
        self._previous_suspects: list[tuple[SuspectedRace, list[CounterWait]]] = []
        #: What a peer has done to an allocation that this rank is still making.
        self._early: list[Callable[[], None]] = []
        link.handlers.update(
            access=partial(self._receive, self._judge),
            change=partial(self._receive, self._receive_change),
            suspect=partial(self._receive, lambda _, *fields: self._defer(*fields)),
        )
        for heap in live_heaps():
            self.buffers.open(heap)
            for allocation in heap.allocations:
                self.buffers.allocate(heap, allocation)
        observe(self._heap_changed)

    def begin(self, forget: bool) -> None:
        self.buffers.search_again()
        if forget:
            self._suspects, self._previous_suspects = {}, []
            self.launcher.firm_clock, self.launcher.counts = None, ()
        for buffer in self.buffers.symmetric.values():
            buffer.notice_unseen_writes()
            for copy in buffer.copies.values() if forget else ():
                copy.forget()

    def end(self) -> list[Hazard]:
        """What has been found since the last time. A read that races with the write it misses counts as a race."""
        self.buffers.drop_freed()
        for each in self._previous_suspects:
            self._resolve_suspect(*each)
        self._suspects, self._previous_suspects = (
            {},
            [each for each in self._suspects.values() if not self._resolve_suspect(*each)],
        )
        found = [make_hazard() for key, (_, make_hazard) in self._found.items() if key not in self._racing_reads]
        self._found, self._racing_reads = {}, set()
        return sorted(found, key=lambda hazard: repr(hazard.key))

    def end_launch(self) -> None:
        """Whatever comes next on this rank comes after the launch, so private tensors need no history."""
        for buffer in self._touched:
            buffer.forget()
        self._touched.clear()
        for key, (_, counts) in list(self._suspects.items()):
            if counts[-1].waits[0].launch <= self.launches - LAUNCHES_FOLLOWED:
                self._resolve_suspect(*self._suspects.pop(key))
        self.link.flush()

    def release(self, thread: Thread) -> Clock:
        """What a thread has done and acquired so far, and nothing that it does from now on."""
        clock = thread.clock
        self.now += 1
        thread.clock = clock | {thread.number: self.now}
        return clock

    def describe(
        self, thread: Thread, kind: int, verb: str, site: Site, name: str, width: int, span: range,
        needs_fence: bool = False,
    ) -> Access:  # fmt: skip
        number = thread.number
        return Access(
            self.rank, number, thread.clock[number], kind, site, thread.who, verb, name, width, span.start, span.stop,
            thread.other_lane, thread.remark, 0 if thread is self.launcher else self.launches, thread.since,
            needs_fence,
        )  # fmt: skip

    def touch(self, buffer: Buffer) -> None:
        """Call before a kernel first uses a buffer."""
        if buffer.key is None and buffer not in self._touched:
            self._touched.add(buffer)
            buffer.notice_unseen_writes()

    def record(self, buffer: Buffer, access: Access, thread: Thread, where: Where) -> None:
        clock, reliance = thread.clock, None
        if thread.firm_clock is not None:
            reliance = (
                thread.firm_clock | {thread.number: clock[thread.number]},
                tuple(each.number for each in thread.counts),
            )
        if buffer.owner != self.rank:
            self.link.send(buffer.owner, "access", buffer.key, access, clock, where, reliance)
        elif buffer.key is None and buffer.shadow is None and access.kind in (READ, POLL):
            buffer.reads.append((access, clock, where))
        else:
            self._judge_held_reads(buffer)
            self._judge(buffer, access, clock, where, reliance)
            return
        self._held += 256 + getattr(where, "nbytes", 0)
        if self._held > _MAX_HELD_BYTES:
            self._held = 0
            self.link.flush()
            for each in self._touched:
                self._judge_held_reads(each)

    def mark(self, tensor: torch.Tensor, label: str, poison: np.ndarray) -> None:
        """Declare a tensor uninitialised. The harness gives a label; ``torch.empty`` does not."""
        buffer = self.buffers.of(tensor)
        if buffer is not None and buffer.live and buffer.owner == self.rank and tensor.numel():
            buffer.shadowed().declare(bytes_of(tensor, buffer), tensor.element_size(), unwritten=True)
            buffer.poison, buffer.marked = poison, bool(label)
            for copy in buffer.copies.values():
                copy.label = label

    def flag(self, buffer: Buffer, offset: int, width: int) -> Flag:
        """A word's history, up to date. Under the lock, no peer is between writing the word and saying so."""
        with self.link.shared:
            self.link.receive()
            return buffer.flag(offset, width, word_at(buffer.start + offset, width).value)

    def publish(self, buffer: Buffer, offset: int, old: int, change: Change) -> None:
        """Tell every rank of an atomic write. The caller holds the lock from before the write until it has flushed."""
        for rank in buffer.copies:
            if rank != self.rank:
                fields = (
                    change.value,
                    change.access,
                    change.clock,
                    change.sync_scope,
                    change.blind,
                    change.conflict,
                    change.adds,
                    change.earlier,
                )
                self.link.send(rank, "change", buffer.key, buffer.owner, offset, old, fields)
        self._append(buffer, offset, old, change)

    def report_lost(self, buffer: Buffer, pairs: list[tuple[Access, Access]]) -> None:
        for first, second in pairs:
            key = ("lost", first.site, second.site)
            self.report(key, (first.rank, first.thread), messages.lost_signal, first, second, place_of(buffer))

    def report_outside(self, buffer: Buffer | None, access: Access, count: int) -> None:
        place, live = (place_of(buffer), buffer.live) if buffer else (None, False)
        self.report(
            ("bounds", access.site), (access.thread, access.start), messages.out_of_bounds, access, place, live, count
        )

    def report(self, key: Hashable, order: Any, make_hazard: Callable[..., Hazard], *facts: Any) -> None:
        """Of a fault's repeats, keep the one that sorts first, not the one that happened to run first."""
        if key not in self._found or order < self._found[key][0]:
            self._found[key] = (order, lambda: make_hazard(*facts))

    def _judge(
        self, buffer: Buffer, access: Access, clock: Clock, where: Where, reliance: CounterReliance | None = None
    ) -> None:
        for other, start, stop in buffer.shadowed().visit(access, clock, where, reliance[0] if reliance else None):
            place = place_of(buffer)
            if other is None:
                if access.site and (access.thread != access.rank or buffer.key or buffer.marked):
                    order = (start, access.rank, access.thread)
                    self.report(("unwritten", access.site), order, messages.uninitialised, access, place, start, stop)
                continue
            if other.precedes(clock) and other.lacks_fence(access, clock):
                self._report_race(messages.unfenced, other, access, place, start, stop)
            elif reliance is None or not other.precedes(clock):
                self._report_race(messages.race, other, access, place, start, stop)
            elif access.rank == self.rank:
                self._defer(SuspectedRace(other, access, place, start, stop), reliance[1])
            else:
                self.link.send(
                    access.rank, "suspect", buffer.key, SuspectedRace(other, access, place, start, stop), reliance[1]
                )

    def _report_race(
        self,
        make_hazard: Callable[..., Hazard],
        one: Access,
        other: Access,
        place: messages.Place,
        start: int,
        stop: int,
    ) -> None:
        first, second = sorted(
            [one, other], key=lambda each: (each.kind in (READ, POLL), each.site, each.rank, each.thread)
        )
        self._racing_reads.update([("unwritten", first.site), ("unwritten", second.site)])
        order = (make_hazard is messages.race, start, first.rank, first.thread, second.rank, second.thread)
        self.report(("race", first.site, second.site), order, make_hazard, first, second, place, start, stop)

    def _defer(self, suspect: SuspectedRace, numbers: tuple[int, ...]) -> None:
        known = [count for number in numbers if (count := self.counts.get(number))]
        counts = [count for count in known if suspect.earlier.precedes(count.gained)]
        if counts and len(known) == len(numbers) and len(self._suspects) < _MAX_SUSPECTS:
            self._suspects.setdefault((suspect.earlier.thread, suspect.earlier.tick, *counts), (suspect, counts))

    def _resolve_suspect(self, suspect: SuspectedRace, counts: list[CounterWait]) -> bool:
        """Whether it is a race, which is then reported."""
        adds = [count.substitute_add(suspect.earlier) for count in counts]
        if adds[-1] is None or not all(adds):
            return False
        self._report_race(partial(messages.miscounted, counts[-1].waits[0], adds[-1]), *suspect)
        return True

    def _judge_held_reads(self, buffer: Buffer) -> None:
        reads, buffer.reads = buffer.reads, []
        for read in reads:
            self._judge(buffer, *read)

    def _append(self, buffer: Buffer, offset: int, old: int, change: Change) -> None:
        assert change.access is not None
        flag = buffer.flag(offset, change.access.width, old)
        self.report_lost(buffer, flag.append(change, self.launcher.clock))

    def _receive(self, handle: Callable[..., None], key: Hashable, *contents: Any) -> None:
        if key in self.buffers.symmetric:
            handle(self.buffers.symmetric[key], *contents)
        elif self.buffers.is_pending(key):
            self._early.append(partial(self._receive, handle, key, *contents))

    def _receive_change(self, buffer: Buffer, owner: int, offset: int, old: int, fields: tuple[Any, ...]) -> None:
        self._append(buffer.copies[owner], offset, old, Change(*fields))

    def _heap_changed(self, event: str, heap: SymmetricHeap, allocation: Allocation | None) -> None:
        if allocation is None:
            (self.buffers.open if event == "open" else self.buffers.close)(heap)
        elif event == "free":
            self.buffers.free(heap, allocation)
        else:
            buffer = self.buffers.allocate(heap, allocation)
            if self.observing and buffer.size:
                buffer.shadowed().declare(range(buffer.size), 1, unwritten=True)
            early, self._early = self._early, []
            for message in early:
                message()
            if self.link.inside:
                self.link.receive()
            self.buffers.drop_freed()


def place_of(buffer: Buffer) -> messages.Place:
    return messages.Place(buffer.label, buffer.owner, buffer.heap is not None, buffer.size)

"""A program's atomics, signals and waits: what they read, and the ordering that they give.

Values are the words' bits, as unsigned integers.
"""

import operator
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from . import memory, messages, npu
from .buffers import Buffer
from .clocks import POLL, SET, UPDATE, Access, Clock, join
from .counters import rely_on_counter
from .flags import RANK, SYSTEM, UNORDERED, Change, Flag, Test, word_at
from .memory import Part, Pointers
from .scheduler import Program
from .watcher import place_of

#: A block atomic on more elements than this is data, and orders nothing.
MAX_FLAGS = 1024

COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
}


class MemoryOrder(NamedTuple):
    """How far an atomic acquires, and how far it releases."""

    acquire: int = UNORDERED
    release: int = UNORDERED


class Condition(NamedTuple):
    """What a wait waits for."""

    comparison: str
    value: int
    signed: bool

    def number(self, bits: int, width: int) -> int:
        return bits - (1 << 8 * width) if self.signed and bits >> 8 * width - 1 else bits

    def test(self, width: int) -> Test:
        compare = COMPARISONS[self.comparison]
        return lambda bits: compare(self.number(bits, width), self.value)


def write(
    program: Program, pointers: Pointers, perform: Callable[[np.ndarray], np.ndarray], order: MemoryOrder, verb: str,
    *, overwrites: bool, blind: bool, integer: bool = True, adds: bool = False, known: Clock | None = None,
) -> np.ndarray:  # fmt: skip
    """An atomic that may write. ``perform(mask)`` does it, and gives the old values. ``known`` is released too."""
    launch, watcher = program.launch, program.launch.watcher
    if program.other_lane and pointers.mask.size == 1:
        program.pause()  # for the other lane to catch up
    if not launch.watched:
        return perform(pointers.mask)
    kind = SET if overwrites and blind else UPDATE
    mask, parts = memory.check_bounds(program, pointers, kind, verb)
    count = sum(len(part.offsets) for part in parts)
    if count > 1 and (not integer or count > MAX_FLAGS or (blind and order == MemoryOrder())):
        memory.record(program, pointers, parts, kind, verb)
        return perform(mask)

    with watcher.link.shared if any(part.buffer.key for part in parts) else nullcontext():
        watcher.link.receive()
        result = perform(mask)
        olds: dict[int, int] = {}
        for address, bits in zip(pointers.addresses[mask].tolist(), result.view(f"u{pointers.width}")[mask].tolist()):
            olds.setdefault(address, bits)
        flags = [
            (part, offset, part.buffer.flag(offset, pointers.width, olds[part.buffer.start + offset]))
            for part in parts
            for offset in dict.fromkeys(part.offsets.tolist())
        ]
        for _, _, flag in flags:
            # Whoever ignores the old value cannot count on having come after anybody in particular.
            place = flag.oldest(program.clock) if blind else len(flag.history) - 1
            _acquire(program, flag, place, order.acquire)
        accesses = dict(zip((part.buffer for part in parts), memory.record(program, pointers, parts, kind, verb)))
        clock = watcher.release(program) if order.release else program.clock
        for part, offset, flag in flags:
            access = accesses[part.buffer]._replace(start=offset, stop=offset + pointers.width)
            old, new = flag.history[-1].value, flag.word.value
            if not blind:
                _record_read(program, flag, len(flag.history) - 1, access, order.acquire)
            if blind or new != old or (order.release and not overwrites):
                conflict = flag.conflicting_write(kind, new, clock) if blind else None
                change = Change(new, access, join(clock, known or {}), order.release, blind, conflict, blind and adds)
                change.earlier = launch.start if npu.is_for_gpu() else None
                watcher.publish(part.buffer, offset, old, change)
        watcher.link.flush()
    return result


def poll(
    program: Program,
    pointers: Pointers,
    load: Callable[[np.ndarray], np.ndarray],
    sync_scope: int,
    verb: str,
    integer: bool,
) -> np.ndarray:
    """An atomic that only reads. Reading again and again moves on through the values that the word has held."""
    if program.reads is None:
        program.pause()  # a loop of any other kind may be waiting too
    if not program.launch.watched:
        return load(pointers.mask)
    mask, parts = memory.check_bounds(program, pointers, POLL, verb)
    accesses = memory.record(program, pointers, parts, POLL, verb)
    result, count = load(mask), sum(len(part.offsets) for part in parts)
    if count > 1 and (not integer or count > MAX_FLAGS):
        return result
    bits = result.view(f"u{pointers.width}")
    for buffer, access, flag in _flags(program, parts, accesses):
        place = flag.oldest(program.clock)
        last, times = program.polls.get(flag, (None, 0))
        times = times + 1 if last is flag.history[place] else 1
        if place < len(flag.history) - 1:
            program.moves += 1
            if times > (1 if program.retrying else 3):
                place, times = place + 1, 1
        program.polls[flag] = (flag.history[place], times)
        _acquire(program, flag, place, sync_scope)
        _record_read(program, flag, place, access, sync_scope)
        if program.reads is not None:
            program.launch.watcher.report_lost(buffer, flag.awaited(place, access, None))
        bits[mask & (pointers.addresses == np.uint64(buffer.start + access.start))] = flag.history[place].value
    return result


def wait(
    program: Program, pointer: Pointers, condition: Condition, sync_scope: int, verb: str, timeout: float | None = None
) -> int | None:
    """Wait for one word. Returns the value that ended the wait, or None after ``timeout`` seconds without one."""
    watcher, width = program.launch.watcher, pointer.width
    address, test = int(pointer.addresses.item()), condition.test(width)
    word = word_at(address, width)

    def block(ready: Callable[[], bool]) -> bool:
        if timeout is None:
            program.wait(ready, waits_for)
            return True
        give_up = time.monotonic() + timeout
        program.pause()
        while not ready() and time.monotonic() < give_up:
            time.sleep(1e-4)
            program.pause()
        return ready()

    def waits_for() -> str:
        wanted, held = f"{condition.comparison} {condition.value}", condition.number(word.value, width)
        return f"waits for {describe_word(program, address, width, pointer.name)} to be {wanted}, but it is {held}"

    if not program.launch.watched:
        seen: list[int] = []

        def arrived() -> bool:
            if not seen and test(value := word.value):
                seen.append(value)
            return bool(seen)

        return seen[0] if block(arrived) else None

    parts = memory.check_bounds(program, pointer, POLL, verb)[1]
    if not parts:
        return next(
            bits for step in (0, 1, -1) if test(bits := (condition.value + step) % (1 << 8 * width)) or step < 0
        )
    (access,), buffer = memory.record(program, pointer, parts, POLL, verb), parts[0].buffer
    found: list[tuple[Flag, int]] = []

    def satisfied() -> bool:
        flag = buffer.flags.get((access.start, width))
        if flag and word.value == flag.history[-1].value and flag.first(program.clock, test) is None:
            return False  # spares the lock; what is still in the mail is read before the rank rests
        flag = watcher.flag(buffer, access.start, width)
        place = flag.first(program.clock, test)
        found[:] = [] if place is None else [(flag, place)]
        return place is not None

    if not block(satisfied):
        return None
    flag, place = found[0]
    oldest = flag.oldest(program.clock)
    if flag.add_history and sync_scope:
        gained = flag.acquire(place, {}, access.rank, sync_scope)
        count = flag.add_history.awaited(access, flag.history[place].value, program.clock, gained)
        watcher.counts[count.number] = count
        rely_on_counter(program, count)
    else:
        _acquire(program, flag, place, sync_scope)
    _record_read(program, flag, place, access, sync_scope, since=oldest + 1)
    watcher.report_lost(buffer, flag.awaited(place, access, test if sync_scope and timeout is None else None))
    return flag.history[place].value


def describe_word(program: Program, address: int, width: int, name: str) -> str:
    buffer = program.launch.watcher.buffers.at(address)
    if buffer is None:
        return f"the word at {address:#x}"
    return f"element {(address - buffer.start) // width} of {place_of(buffer).named(name)}"


def _flags(program: Program, parts: list[Part], accesses: list[Access]) -> Iterator[tuple[Buffer, Access, Flag]]:
    for part, access in zip(parts, accesses):
        for offset in dict.fromkeys(part.offsets.tolist()):
            flag = program.launch.watcher.flag(part.buffer, offset, access.width)
            yield part.buffer, access._replace(start=offset, stop=offset + access.width), flag


def _acquire(program: Program, flag: Flag, place: int, sync_scope: int) -> None:
    program.clock = flag.acquire(place, program.clock, program.launch.rank, sync_scope)
    if sync_scope < SYSTEM and npu.is_for_gpu():
        program.launch.at_end = flag.acquire(place, program.launch.at_end, program.launch.rank, SYSTEM)
    if program.firm_clock is not None:
        program.firm_clock = flag.acquire(place, program.firm_clock, program.launch.rank, sync_scope)


def _record_read(
    program: Program, flag: Flag, place: int, access: Access, sync_scope: int, since: int | None = None
) -> None:
    """Note that a program has read a value, and why it was not ordered after the writer, if it was not."""
    flag.history[place].readers.setdefault(access.thread, access)
    if program.remarked_flag is flag:
        program.remark, program.remarked_flag = "", None
    for change in flag.history[place if since is None else since : place + 1]:
        if change.access is None or change.access.precedes(program.clock) or not change.blind:
            continue
        needed = RANK if change.access.rank == access.rank else SYSTEM
        scope = 'scope="gpu"' if needed == RANK else 'scope="sys"'
        if change.sync_scope < needed:
            program.remark = f'the signal at {messages.line(change.access.site)} needs sem="release" and {scope}'
        elif sync_scope < needed:
            program.remark = f'the wait at {messages.line(access.site)} needs sem="acquire" and {scope}'
        program.remarked_flag = flag

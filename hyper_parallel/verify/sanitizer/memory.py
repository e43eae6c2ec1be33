"""A program's loads, stores and bulk transfers: kept within bounds, and shown to the watcher."""

import ctypes
from typing import NamedTuple

import numpy as np

from .buffers import Buffer, Origin
from .clocks import READ, WRITE, Access, Clock, Site, Thread
from .scheduler import Program, Transfer, site
from .shadow import Rows, Where


class Pointers(NamedTuple):
    """The addresses of one operation, in the block's shape; which of them take part; and an element's bytes."""

    addresses: np.ndarray
    mask: np.ndarray
    width: int
    origin: Origin | None

    @property
    def name(self) -> str:
        return self.origin.name if self.origin else ""


class Part(NamedTuple):
    """Those of an operation's elements that lie in one buffer."""

    buffer: Buffer
    offsets: np.ndarray
    span: range


def check_bounds(program: Program, pointers: Pointers, kind: int, verb: str) -> tuple[np.ndarray, list[Part]]:
    """The mask less every element that lies outside its allocation, and the elements that are left, by buffer."""
    watcher, width = program.launch.watcher, pointers.width
    addresses = _chosen(pointers)
    if not addresses.size:
        return pointers.mask, []
    low, high = _extent(addresses, width)
    home = pointers.origin.buffer if pointers.origin else watcher.buffers.at(low)
    for buffer in (home, *home.copies.values()) if home else ():
        if buffer.holds(low, high):
            watcher.touch(buffer)
            return pointers.mask, [
                Part(buffer, addresses - buffer.start, range(low - buffer.start, high - buffer.start))
            ]

    if pointers.origin:
        candidates = list(pointers.origin.buffer.copies.values())
    else:
        candidates = []
        for address in np.unique(addresses).tolist():
            if not (candidates and candidates[-1].holds(address, address + 1)) and (
                found := watcher.buffers.at(address)
            ):
                candidates.append(found)
    parts, allowed = [], np.zeros(len(addresses), bool)
    for buffer in candidates:
        inside = (addresses >= buffer.start) & (addresses <= buffer.start + buffer.size - width)
        if buffer.live and inside.any():
            allowed |= inside
            watcher.touch(buffer)
            offsets = addresses[inside] - buffer.start
            parts.append(Part(buffer, offsets, range(*_extent(offsets, width))))
    if not allowed.all():
        stray = addresses[~allowed]
        _report_outside(
            program, candidates, range(*_extent(stray, width)), len(stray), pointers.name, width, kind, verb
        )
    mask = np.array(pointers.mask)
    mask[pointers.mask] = allowed
    return mask, parts


def record(program: Program, pointers: Pointers, parts: list[Part], kind: int, verb: str) -> list[Access]:
    line = site()
    return [
        _record(program, pointers, buffer, span if len(offsets) == 1 else offsets, span, kind, verb, line)
        for buffer, offsets, span in parts
    ]


def _record(
    program: Program, pointers: Pointers, buffer: Buffer, where: Where, span: range, kind: int, verb: str, line: Site
) -> Access:
    watcher = program.launch.watcher
    # One element alone is taken for a flag.
    needs_fence = kind == WRITE and bool(buffer.key) and len(span) > pointers.width
    access = watcher.describe(program, kind, verb, line, pointers.name, pointers.width, span, needs_fence)
    watcher.record(buffer, access, program, where)
    program.unfenced |= needs_fence
    return access


def plain(program: Program, pointers: Pointers, kind: int, verb: str) -> np.ndarray:
    """Check a load or a store. Returns the mask to do it with."""
    tile = _as_tile(pointers)
    if tile is not None and pointers.origin is not None:
        low, count, step, length = tile
        home, watcher, extent = pointers.origin.buffer, program.launch.watcher, (count - 1) * step + length
        for buffer in (home, *home.copies.values()):
            if buffer.holds(low, low + extent):
                watcher.touch(buffer)
                span = range(low - buffer.start, low - buffer.start + extent)
                where = span if count == 1 else Rows(span[::step], length)
                _record(program, pointers, buffer, where, span, kind, verb, site())
                return pointers.mask
    mask, parts = check_bounds(program, pointers, kind, verb)
    record(program, pointers, parts, kind, verb)
    return mask


def _as_tile(pointers: Pointers) -> tuple[int, int, int, int] | None:
    """The first address, and the count, step and length in bytes of its rows, if the addresses are so regular."""
    addresses, width = _chosen(pointers), pointers.width
    if len(addresses) <= 1:
        return (addresses.item(), 1, width, width) if len(addresses) else None
    jumps = addresses[1:] - addresses[:-1] != width
    count = np.count_nonzero(jumps) + 1
    length, left = divmod(len(addresses), count)
    step = addresses.item(length) - addresses.item(0) if count > 1 else length * width
    if count > 1:
        starts = addresses[::length]
        if left or step <= length * width or np.count_nonzero(starts[1:] - starts[:-1] != step):
            return None
    return addresses.item(0), count, step, length * width


def _chosen(pointers: Pointers) -> np.ndarray:
    everything = np.count_nonzero(pointers.mask) == pointers.mask.size
    return (pointers.addresses.ravel() if everything else pointers.addresses[pointers.mask]).view(np.int64)


def transfer(
    program: Program, target: Pointers, source: Pointers, size: int, verb: str, queue: int | None = None
) -> Clock:
    """Copy bytes, at once. With a ``queue``, the program is not ordered after the copy until it has completed it.

    Returns what is known once the copy is over.
    """
    launch, watcher = program.launch, program.launch.watcher
    starts = [int(each.addresses.item()) for each in (source, target)]
    program.moves += 1
    if not launch.watched or not size or starts[0] == starts[1]:  # an all-gather in place sends to itself too
        ctypes.memmove(starts[1], starts[0], size)
        return program.clock
    thread: Thread = program
    if queue is not None:
        watcher.now += 1
        thread = Thread(queue, program.who, {queue: watcher.now})
    kinds = ((READ, f"read by {verb}"), (WRITE, f"write by {verb}"))
    buffers = [_holder(program, *each, size, *how) for each, how in zip(zip((source, target), starts), kinds)]
    for pointers, start, buffer, (kind, action) in zip((source, target), starts, buffers, kinds):
        if buffer is not None:
            span = range(start - buffer.start, start - buffer.start + size)
            access = watcher.describe(thread, kind, action, site(), pointers.name, pointers.width, span)
            watcher.record(buffer, access, program, span)
    if all(buffers):
        ctypes.memmove(starts[1], starts[0], size)
    return program.clock | thread.clock


def transfer_later(
    program: Program, target: Pointers, source: Pointers, size: int, verb: str, route: tuple[int, str, int | None],
    alone: bool = False,
) -> Clock:  # fmt: skip
    """Start a copy on a route: a peer, a transport and a queue. One that is ``alone`` can be known of by itself."""
    queue = program.launch.new_thread()
    if not alone:
        queue = program.queues.setdefault(route, queue)
    clock = transfer(program, target, source, size, f"non-blocking {verb}", queue)
    if queue in clock:
        program.unfinished[queue] = Transfer(clock[queue], *route)
    return clock


def _holder(program: Program, pointers: Pointers, start: int, size: int, kind: int, verb: str) -> Buffer | None:
    watcher = program.launch.watcher
    home = pointers.origin.buffer if pointers.origin else watcher.buffers.at(start)
    copies = list(home.copies.values()) if home else []
    for buffer in copies:
        if buffer.holds(start, start + size):
            watcher.touch(buffer)
            return buffer
    count = -(-size // pointers.width)
    _report_outside(program, copies, range(start, start + size), count, pointers.name, pointers.width, kind, verb)
    return None


def _report_outside(
    program: Program, near: list[Buffer], span: range, count: int, name: str, width: int, kind: int, verb: str
) -> None:
    watcher = program.launch.watcher
    buffer = min(near, key=lambda each: abs(span.start - each.start - each.size // 2), default=None)
    base = buffer.start if buffer else 0
    access = watcher.describe(program, kind, verb, site(), name, width, range(span.start - base, span.stop - base))
    watcher.report_outside(buffer, access, count)


def _extent(addresses: np.ndarray, width: int) -> tuple[int, int]:
    if len(addresses) == 1:
        return int(addresses[0]), int(addresses[0]) + width
    return int(addresses[addresses.argmin()]), int(addresses[addresses.argmax()]) + width

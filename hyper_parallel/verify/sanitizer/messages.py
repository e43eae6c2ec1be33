"""The message of each hazard."""

import linecache
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .clocks import POLL, READ, WRITE, Access, Site
from .hazards import Hazard

_MAX_STALLS = 8
_SIGNALS = ("notify", "signal_op", "putmem_signal", "int_p", "atomic_xchg")


class Stall(NamedTuple):
    """A thread that is blocked, or has finished."""

    rank: int
    who: str
    what: str
    site: Site


class Place(NamedTuple):
    """A buffer, as a finding names it."""

    label: str
    owner: int
    symmetric: bool
    size: int

    def named(self, *names: str) -> str:
        name = next(filter(None, names), "")
        title = f"{name} ({self.label})" if name and self.label and name != self.label else name or self.label
        return f"rank {self.owner}'s {'symmetric ' if self.symmetric else ''}buffer {title}".rstrip()


def race(first: Access, second: Access, place: Place, start: int, stop: int) -> Hazard:
    """The two accesses come in a fixed order, since the order in which they happened to run means nothing."""
    reads = second.kind in (READ, POLL)
    if first.remark or second.remark:
        fix = first.remark or second.remark
    elif "unawaited" in first.verb + second.verb:
        fix = "call wait() on the collective's handle before the launch"
    elif "non-blocking" in first.verb + second.verb:
        fix = "complete the transfer with quiet() or fence() before the signal, or before its memory is used again"
    elif first.kind == WRITE and second.verb == "wait" and first.launch == second.launch:
        fix = "a plain store orders nothing: signal with notify() or a releasing atomic, and reset before a barrier"
    elif first.verb in _SIGNALS and second.kind == READ and second.launch:
        fix = "a plain load orders nothing: wait for the signal with wait() or an acquiring atomic"
    elif 0 < second.launch < first.launch and reads:
        fix = (
            "a later launch overwrites what a slower rank may still read: put a barrier after the reads or between "
            "the calls, or let calls use two buffers in turn"
        )
    elif first.rank == second.rank:
        fix = "give each program its own part, use atomics, or order them with a signal that the later one waits for"
    elif reads:
        fix = (
            "if the read is meant to see the write, signal after the write and wait before the read; if the write is "
            "meant to come later, as in the next call or turn of a buffer, make it wait until the reader has finished"
        )
    else:
        fix = "give each rank its own part, or put a barrier or a signal and wait between the two"
    details = {
        "memory": f"{_elements(start, stop, min(first.width, second.width))} of {place.named(first.name, second.name)}",
        **_both(first, second),
        "likely fix": fix,
    }
    title = f"nothing orders a write and {'a read' if reads else 'another write'} of the same memory"
    local = not place.symmetric and " by " not in first.verb + second.verb
    key = ("race", *sorted([first.site, second.site]))
    return Hazard("race", title, details, key, local, figure=_timeline(first, second))


def unfenced(first: Access, second: Access, place: Place, start: int, stop: int) -> Hazard:
    hazard = race(first, second, place, start, stop)
    fix = "call libshmem_device.fence() between the store and the signal, which on an NPU is a plain store of one word"
    return replace(hazard, title="a signal can overtake its data", details=hazard.details | {"likely fix": fix})


def unconsumed(site: Site) -> Hazard:
    details = {
        "wait": line(site),
        "because": "the compiler may move later loads and stores before it, or drop it",
        "likely fix": "use the pointer that dl.consume_token(pointer, token) returns for what the wait guards",
    }
    return Hazard("race", "a wait's token is never consumed", details, ("token", site))


def undefined(load: Site, use: Site, how: str, if_wrong: bool) -> Hazard:
    details = {
        "load": f"its masked lanes hold anything on a card, at {line(load)}",
        "use": f"values computed from them {how} at {line(use)}",
        "likely fix": "give the load an `other`, or mask those lanes off again with tl.where",
    }
    title = "the undefined lanes of a masked load are used"
    return Hazard("uninitialised-read", title, details, ("undefined", load), True, if_wrong)


def miscounted(wait: Access, add: Access, first: Access, second: Access, place: Place, start: int, stop: int) -> Hazard:
    hazard = race(first, second, place, start, stop)
    details = {name: text for name, text in hazard.details.items() if name != "likely fix"}
    details["because"] = (
        f"the wait at {line(wait.site)} counts adds, whoever makes them: rank {add.rank}'s {add.verb} at "
        f"{line(add.site)} can take the place of the one that would order the two"
    )
    details["likely fix"] = "give each sender, or each buffer in turn, a counter of its own"
    return replace(hazard, details=details)


def lost_signal(first: Access, second: Access, place: Place) -> Hazard:
    if first.kind == POLL:
        title = "a signal can be overwritten before its waiter has seen it"
        fix = "wait for a growing count with >=, or let the writer wait until the waiter has acknowledged"
    else:
        title = "nothing orders two writes of one signal, so one can erase the other"
        fix = "put a barrier between a reset and the next signal, give each sender a word of its own, or never reset"
        first, second = sorted([first, second], key=lambda access: (access.site, access.rank, access.thread))
    details = {
        "memory": f"{_elements(first.start, first.stop, first.width)} of {place.named(first.name, second.name)}",
        **_both(first, second),
        "likely fix": fix,
    }
    return Hazard(
        "race", title, details, ("lost signal", *sorted([first.site, second.site])), figure=_timeline(first, second)
    )


def uninitialised(access: Access, place: Place, start: int, stop: int) -> Hazard:
    fix = "mask the load to what was written, or fill the buffer first"
    details = {
        "memory": f"{_elements(start, stop, access.width)} of {place.named(access.name)}",
        "access": _access(access),
        "likely fix": fix if access.kind == READ else "zero the buffer first, then let the ranks meet at a barrier",
    }
    return Hazard("uninitialised-read", "memory is read that nothing has written", details, ("unwritten", access.site))


def out_of_bounds(access: Access, place: Place | None, live: bool, outside: int) -> Hazard:
    if place is None:
        memory = "no live tensor or symmetric allocation holds the address"
        described = f"rank {access.rank}, {access.who}: {access.verb} at {line(access.site)}"
    else:
        memory = place.named(access.name)
        memory += f" has {place.size // access.width} elements" if live else " has been freed"
        described = _access(access)
    details = {
        "memory": memory,
        "access": described,
        "outcome": f"blocked for {outside} element{'s' * (outside != 1)}",
        "likely fix": "mask the tail, and check the offsets, the strides and the buffer's size",
    }
    return Hazard("out-of-bounds", "an access goes outside its allocation", details, ("bounds", access.site))


def deadlock(stalls: list[Stall]) -> Hazard:
    """One entry for each rank and line, however many programs wait there."""
    groups: dict[tuple[int, Site], list[Stall]] = {}
    for stall in stalls:
        groups.setdefault((stall.rank, stall.site), []).append(stall)
    details: dict[str, str] = {}
    for first, *others in groups.values():
        text = f"{first.who} {first.what}".strip() + (f", at {line(first.site)}" if first.site else "")
        text += f" (and {len(others)} more on that line)" if others else ""
        name = f"rank {first.rank}"
        if name not in details:
            details[name] = text
        elif details[name].count("; ") < _MAX_STALLS:
            details[name] += f"; {text}"
    details["likely fix"] = "see that each awaited signal is sent with that value, and that all reach each barrier"
    return Hazard("hang", "deadlock: nothing can move", details, ("hang", *sorted({s.site for s in stalls if s.site})))


def line(site: Site) -> str:
    (path, number), *callers = site
    source = linecache.getline(path, number).strip()
    calls = "".join(f", called from {_short(path)}:{number}" for path, number in callers)
    return f"{_short(path)}:{number}{f' `{source}`' if source else ''}{calls}"


def _timeline(*accesses: Access) -> dict[str, Any]:
    earliest = min(filter(None, (each.launch for each in accesses)), default=0)

    def steps(access: Access) -> list[str]:
        launches = [f"launch n+{each}".removesuffix("+0") + " begins" for each in range(access.launch - earliest + 1)]
        since = [f"{access.since[0]} at {line(access.since[1])}"] if access.since and access.since[1] else []
        return [*(launches[-3:] if access.launch else ()), *since, _access(access).partition(": ")[2]]

    lanes = [{"rank": each.rank, "who": each.who, "steps": steps(each)} for each in accesses]
    return {"type": "timeline", "lanes": sorted(lanes, key=lambda lane: (lane["rank"], lane["who"]))}


def _both(first: Access, second: Access) -> dict[str, str]:
    earlier = min(first.launch, second.launch)
    labels = ["", ""]
    if earlier and first.launch != second.launch:
        labels = [f", launch n+{each.launch - earlier}".removesuffix("+0") for each in (first, second)]
    return {"one access": _access(first, labels[0]), "the other": _access(second, labels[1])}


def _access(access: Access, launch: str = "") -> str:
    where = f" at {line(access.site)}" if access.site else ""
    elements = _elements(access.start, access.stop, access.width)
    return f"rank {access.rank}{launch}, {access.who}: {access.verb} of {elements}{where}"


def _elements(start: int, stop: int, width: int) -> str:
    first, last = start // width, (stop - 1) // width
    return f"element {first}" if first == last else f"elements {first} to {last}"


def _short(path: str) -> str:
    with suppress(ValueError, OSError):
        return str(Path(path).relative_to(Path.cwd()))
    return path

"""What a tool that checks memory accesses needs to know about heaps. Not public."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

from hyper_parallel.shmem.allocator import Allocation

#: A ``SymmetricHeap``, which imports this module.
Heap = Any
Event = Literal["open", "allocate", "free", "close"]
Observer = Callable[[Event, Heap, Allocation | None], None]

_heaps: list[Heap] = []
_observers: list[Observer] = []
_thread = threading.local()


def live_heaps() -> list[Heap]:
    """This process's open heaps, oldest first."""
    return list(_heaps)


def observe(observer: Observer) -> Callable[[], None]:
    """Call ``observer(event, heap, allocation)`` after each change. Returns the function that stops it."""
    _observers.append(observer)
    return lambda: _observers.remove(observer)


def announce(event: Event, heap: Heap, allocation: Allocation | None = None) -> None:
    if event == "open":
        _heaps.append(heap)
    elif event == "close":
        _heaps.remove(heap)
    for observer in list(_observers):
        observer(event, heap, allocation)


def in_bookkeeping() -> bool:
    """Whether the collective now running only compares the ranks' allocations. A program may not rely on it."""
    return getattr(_thread, "bookkeeping", False)


@contextmanager
def bookkeeping() -> Iterator[None]:
    _thread.bookkeeping = True
    try:
        yield
    finally:
        _thread.bookkeeping = False

"""Lets rank threads take turns: one runs until it must wait for another.

Threads, because grad mode and the autograd engine keep thread-local state. One at a time, because the run is
then repeatable, a deadlock is seen at once, and process-wide state can be exchanged at each switch.
"""

import ctypes
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Protocol

import torch

from ..results.errors import RankFailure


class Waitable(Protocol):
    done: bool
    waiters: list[int]

    def abandon(self) -> None:
        """Fail it: those that it waits for will never come."""


class _Stopped(BaseException):
    """Unwinds a rank whose run is over."""


def _callers(frame: FrameType) -> str:
    """The last few frames, less torch's and the ranks' own: a loop is mostly caught deep inside what it calls."""
    folders = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
    frames = [each for each in traceback.extract_stack(frame) if not each.filename.startswith(folders)]
    return "".join(traceback.format_list(frames[-4:]))


def _interrupt(thread: threading.Thread) -> None:
    """In Python 3.11, traced code spins while an interrupt is pending in any thread, and one that is blocked outside
    Python never takes its own. Taking one here clears the flag."""
    with suppress(_Stopped):
        for ident in (thread.ident or 0, threading.get_ident()):
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(_Stopped))
        while True:
            time.sleep(0)


class Scheduler:
    def __init__(self, size: int, enter: Callable[[int], None], leave: Callable[[int], None]) -> None:
        self._enter, self._leave = enter, leave
        self._turns = [threading.Lock() for _ in range(size)]
        self._ready = deque(range(size))
        self._waiting: dict[int, Waitable] = {}
        self._finished = threading.Event()
        self._started = threading.Semaphore(0)
        self._stopping = False
        self._last_progress = time.monotonic()
        self.current = 0
        #: Each rank's step. Messages of different steps never meet, so one failed step cannot spoil the next.
        self.steps = [0] * size

    def begin_step(self, step: int) -> None:
        self.steps[self.current] = step
        self._last_progress = time.monotonic()

    def wait(self, awaited: Waitable) -> None:
        rank = self.current
        while not awaited.done:
            awaited.waiters.append(rank)
            self._waiting[rank] = awaited
            self._hand_over(rank)
            self._take_turn(rank)

    def wake(self, awaited: Waitable) -> None:
        awaited.done = True
        for rank in awaited.waiters:
            del self._waiting[rank]
            self._ready.append(rank)
        awaited.waiters.clear()

    def run(self, body: Callable[[int], None], timeout: float) -> None:
        """Run ``body(rank)`` on every rank. ``timeout`` is for one step."""
        for turn in self._turns:
            turn.acquire()
        threads = [threading.Thread(target=self._main, args=(body, rank), daemon=True) for rank in self._ready]
        try:
            for thread in threads:
                thread.start()
                # Under a tracer, Python 3.11 ends a thread that installs it while another thread is doing so.
                self._started.acquire(timeout=timeout)
            self._last_progress = time.monotonic()
            self._turns[self._ready.popleft()].release()
            while not self._finished.wait(min(timeout, 0.25)):
                if time.monotonic() - self._last_progress > timeout:
                    frame = sys._current_frames().get(threads[self.current].ident or 0)
                    stack = _callers(frame) if frame else ""
                    summary = f"rank {self.current} did not finish in {timeout:g} s"
                    raise RankFailure("hang", summary, stack, self.steps[self.current])
        finally:
            self._stop(threads)

    def _main(self, body: Callable[[int], None], rank: int) -> None:
        try:
            self._started.release()
            self._take_turn(rank)
            body(rank)
            self._hand_over(rank)
        except _Stopped:
            pass

    def _take_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self._stopping:
            raise _Stopped
        self.current = rank
        self._enter(rank)

    def _hand_over(self, rank: int) -> None:
        if self._stopping:
            raise _Stopped
        self._leave(rank)
        if not self._ready and self._waiting:
            # Nothing can move. Ranks at later steps may only be waiting for these.
            earliest = min(self.steps[waiter] for waiter in self._waiting)
            for waiter, awaited in list(self._waiting.items()):
                if self.steps[waiter] == earliest and not awaited.done:
                    awaited.abandon()
                    self.wake(awaited)
        if self._ready:
            self._turns[self._ready.popleft()].release()
        else:
            self._finished.set()

    def _stop(self, threads: list[threading.Thread]) -> None:
        if not self._finished.is_set():
            self._stopping = True
            _interrupt(threads[self.current])
            for turn in self._turns:
                if turn.locked():
                    turn.release()
        deadline = time.monotonic() + 1  # a thread that is blocked outside Python stays behind, as a daemon
        for thread in threads:
            if thread.is_alive():
                thread.join(max(deadline - time.monotonic(), 0) if self._stopping else None)

"""Runs the command in a child process, so that its exit status is the one that it chose.

A rule file runs inside the command. It may call ``exit(0)`` from C, or from an exit handler once there is a finding.
"""

import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ...results.errors import UsageError

_FORWARDED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_PR_SET_PDEATHSIG = 1


class _Terminated(KeyboardInterrupt):
    """Unwinds the command, and so ends its ranks. No handler for errors in users' code takes it for one."""


def supervised(command: Callable[[], int]) -> NoReturn:
    """``command`` returns the status."""
    reader, writer = os.pipe()
    parent = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)  # until each side has its handlers
    if (child := os.fork()) == 0:
        os.close(reader)
        _be_child(command, parent, writer)
    os.close(writer)
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        received.append(number)
        with suppress(ProcessLookupError):
            os.kill(child, number)

    for number in _FORWARDED:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.set_blocking(reader, False)  # a process that the user's code forked may still hold the other end
    with suppress(BlockingIOError, IndexError):
        sys.exit(os.read(reader, 1)[0])
    if received:
        sys.exit(128 + received[0])
    how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    raise UsageError(f"the command's process {how} before it had a verdict; a file that it loads or checks ended it")


def _be_child(command: Callable[[], int], parent: int, writer: int) -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    stops: list[tuple[int, float]] = []

    def stop(number: int, frame: object) -> None:
        # A signal to the whole group comes twice, and the second must not cut the clean-up short.
        if not stops or time.monotonic() - stops[-1][1] > 1:
            stops.append((number, time.monotonic()))
            raise _Terminated

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _FORWARDED)
    own, status = os.getpid(), 1
    try:
        status = command()
    except _Terminated:
        pass
    finally:
        status = 128 + stops[0][0] if stops else status
        if os.getpid() == own:
            os.write(writer, bytes([status]))
    sys.exit(status)

"""Runs lanes in forked processes: several at once, and a rule that kills its process cannot take the verdict along.

Only for a process that has started no thread and touched no accelerator, such as the command's.
"""

import gc
import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

import torch

from ..errors import UsageError
from ..results import Finding
from .findings import Found
from .lane import Lane, LaneResult, run_lane

Run = Callable[[Lane, Callable[[float], None]], LaneResult]


def run_in_workers(
    lanes: Sequence[Lane], jobs: int, advance: Callable[[int, float], None], runs: Sequence[Run] = ()
) -> list[LaneResult]:
    """``runs`` has, for each lane, what stands in for ``run_lane``. Each gets a process to itself."""
    results: dict[int, LaneResult] = {}
    waiting = list(range(len(lanes)))[::-1]
    working: dict[Connection, tuple[int, int]] = {}  # to the worker's pid and its lane
    lifeline, keeper = os.pipe()
    try:
        while waiting or working:
            while waiting and len(working) < jobs:
                ours, theirs = Pipe()
                sys.stdout.flush()
                pid = os.fork()
                if pid == 0:
                    os.close(keeper)
                    _work(lanes, runs, theirs, lifeline)
                theirs.close()
                working[ours] = pid, waiting.pop()
                ours.send(working[ours][1])
            for channel in wait(list(working)):
                assert isinstance(channel, Connection)
                pid, index = working[channel]
                try:
                    message = channel.recv()
                except (EOFError, OSError):
                    del working[channel]
                    results[index] = _died(lanes[index], os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                    continue
                if isinstance(message, float):
                    advance(index, message)
                    continue
                if isinstance(message, Exception):
                    raise message
                results[index] = message
                # A user's rule gets a process to itself, and so does whatever follows a failure.
                if waiting and not (message.found or runs) and lanes[index].subject.rule.source is None:
                    working[channel] = pid, waiting.pop()
                    channel.send(working[channel][1])
                else:
                    channel.send(None)
                    del working[channel]
                    os.waitpid(pid, 0)
    finally:
        for pid, _ in working.values():
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        os.close(lifeline)
        os.close(keeper)
    return [results[index] for index in range(len(lanes))]


def _work(lanes: Sequence[Lane], runs: Sequence[Run], channel: Connection, lifeline: int) -> NoReturn:
    def die_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=die_with_parent, daemon=True).start()
        torch.set_num_threads(1)
        gc.freeze()  # the collector would copy every inherited page that it visits
        while (index := channel.recv()) is not None:
            try:
                channel.send((runs[index] if runs else run_lane)(lanes[index], channel.send))
            except UsageError as error:
                channel.send(error)
            except Exception:
                channel.send(RuntimeError(traceback.format_exc()))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)


def _died(lane: Lane, code: int) -> LaneResult:
    subject, command = lane.subject, lane.command
    how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    details = {"true": f"the process that replayed the rule {how}"}
    finding = Finding.tell(
        subject.spec.name, "crash", "layout", "the rule ends its process", details, shlex.join(command)
    )
    return LaneResult(found=[Found(finding.title, (), finding)])

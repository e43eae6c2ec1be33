"""Runs tasks in forked processes: several at once, and a rule that kills its process cannot take the verdict along.

Only for a process that has started no thread and touched no accelerator, such as the command's.
"""

import gc
import mmap
import os
import shlex
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

import torch

from ...files.record import WATCH
from ...results import Finding
from ...results.account import way_of
from ...results.errors import UsageError
from .case import Case
from .findings import Found
from .owed import name_of
from .replay import Replayer
from .task import Task, TaskResult, run_task

_CASE_BYTES = 4096
Run = Callable[[Task, Callable[[float], None]], TaskResult]


def run_in_workers(
    tasks: Sequence[Task], jobs: int, advance: Callable[[int, float], None], runs: Sequence[Run] = ()
) -> list[TaskResult]:
    """``runs`` has, for each task, what stands in for ``run_task``. Each gets a process to itself."""
    results: dict[int, TaskResult] = {}
    waiting = list(range(len(tasks)))[::-1]
    working: dict[Connection, tuple[int, int]] = {}  # to the worker's pid and its task
    parent_pipe, parent_end = os.pipe()
    begun = mmap.mmap(-1, _CASE_BYTES * max(len(tasks), 1))  # shared: the case that each task is at
    try:
        while waiting or working:
            while waiting and len(working) < jobs:
                ours, theirs = Pipe()
                sys.stdout.flush()
                pid = os.fork()
                if pid == 0:
                    os.close(parent_end)
                    _work(tasks, runs, theirs, parent_pipe, begun)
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
                    case = begun[index * _CASE_BYTES : (index + 1) * _CASE_BYTES].partition(b"\0")[0].decode()
                    results[index] = _died(tasks[index], os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), case)
                    continue
                if isinstance(message, float):
                    advance(index, message)
                    continue
                if isinstance(message, Exception):
                    raise message
                results[index] = message
                # A user's rule gets a process to itself, and so does whatever follows a failure.
                if waiting and not (message.found or runs) and tasks[index].subject.rule.source is None:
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
        os.close(parent_pipe)
        os.close(parent_end)
    return [results[index] for index in range(len(tasks))]


def ends_its_process(function: Callable[[], object]) -> bool:
    """Tried in a fork, with its output thrown away."""
    sys.stdout.flush()
    if (pid := os.fork()) == 0:
        try:
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            torch.set_num_threads(1)
            function()
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


def _work(
    tasks: Sequence[Task], runs: Sequence[Run], channel: Connection, parent_pipe: int, begun: mmap.mmap
) -> NoReturn:
    def note(index: int, case: Case) -> None:
        begun.seek(index * _CASE_BYTES)
        begun.write(case.encoded().encode()[: _CASE_BYTES - 1] + b"\0")

    # torch warns the layer of the odd sizes and options that it is given on purpose.
    warnings.filterwarnings("ignore", category=UserWarning, module=r"hyper_parallel\.core")

    def die_with_parent() -> None:
        os.read(parent_pipe, 1)
        os._exit(1)

    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=die_with_parent, daemon=True).start()
        torch.set_num_threads(1)
        gc.freeze()  # the collector would copy every inherited page that it visits
        while (index := channel.recv()) is not None:
            if tasks[index].subject.rule.source and not runs:
                Replayer.on_case = partial(note, index)
            try:
                result = (runs[index] if runs else run_task)(tasks[index], channel.send)
                WATCH.note_mapped()
                channel.send(result)
            except UsageError as error:
                channel.send(error)
            except Exception:
                channel.send(RuntimeError(traceback.format_exc()))
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(0)


def _died(task: Task, code: int, encoded: str) -> TaskResult:
    subject, case = task.subject, None
    with suppress(UsageError):  # it had begun none
        case = Case.decoded(encoded, subject.spec)
    how = f"exited with status {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"
    details = {"case": case.described(subject.spec)} if case else {}
    details["true"] = f"the process that replayed the rule {how}"
    command = shlex.join([*task.command, *(["--case", subject.prefix + encoded] if case else task.scope)])
    finding = Finding.tell(subject.spec.name, "crash", "layout", "the rule ends its process", details, command)
    finding.failing = {name_of(case, subject.prefix): way_of(how)} if case else {}
    return TaskResult(found=[Found(finding.title, (), finding)], ended_early=True, fatal=case)

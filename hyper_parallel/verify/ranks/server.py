"""The fork server's process: it imports torch once, forks ranks on request, and outlives none of them.

It never touches an accelerator. When its client goes away, even by SIGKILL, it kills every rank and removes
the job folder. multiprocessing's own fork server does neither, and re-imports the user's main script.
"""

import faulthandler
import gc
import os
import random
import shutil
import signal
import socket
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from datetime import timedelta
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist

from ..files.record import WATCH
from ..hosts import devices
from ..results.errors import Refusal, one_line
from .collective_log import RECORDER


def serve(descriptor: int, folder: str) -> NoReturn:
    WATCH.install()  # a rank rests on what was imported here
    control = Connection(descriptor)
    statuses: dict[int, int | None] = {}
    modules = 0
    lifeline, keeper = os.pipe()  # ranks see it close if this process is killed
    try:
        while True:
            request, argument = control.recv()
            if request == "fork":
                with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as carrier:
                    channel = socket.recv_fds(carrier, 1, 1)[1][0]
                gc.freeze()  # or each rank's first collection would copy every page of objects
                pid = os.fork()
                if pid == 0:
                    control.close()
                    os.close(keeper)
                    _be_rank(Connection(channel), argument, lifeline)
                os.close(channel)
                statuses[pid] = None
                control.send(pid)
            elif request == "import":
                for name, _, function in (each.partition(":") for each in argument):
                    with suppress(Exception):  # the rank that needs it will say why
                        getattr(import_module(name), function, lambda: None)()
                if len(sys.modules) != modules:
                    modules = len(sys.modules)
                    WATCH.digest_mapped()
                control.send(None)
            elif request == "signal":
                if _reap(statuses, argument, wait=False) is None:
                    os.kill(argument, signal.SIGUSR1)
                control.send(None)
            else:
                control.send(_reap(statuses, argument, wait=request == "kill"))
    except (EOFError, OSError):
        pass
    finally:
        for pid in statuses:
            _reap(statuses, pid, wait=True)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


def _reap(statuses: dict[int, int | None], pid: int, wait: bool) -> int | None:
    """A rank's exit code, or None while it runs. ``wait`` kills it first. Whatever it started goes with it."""
    if statuses[pid] is None:
        if wait:
            os.kill(pid, signal.SIGKILL)
        ended, status = os.waitpid(pid, 0 if wait else os.WNOHANG)
        if ended:
            statuses[pid] = os.waitstatus_to_exitcode(status)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
    return statuses[pid]


def _be_rank(channel: Connection, setting: tuple[Any, ...], lifeline: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        log_path, environment, sys.path[:], directory, RECORDER.path, reads = setting
        log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(log, 1)
        os.dup2(log, 2)
        faulthandler.enable(all_threads=False)
        faulthandler.register(signal.SIGUSR1, all_threads=False)
        threading.Thread(target=_die_with_server, args=(lifeline,), daemon=True).start()
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        WATCH.log_to(reads and os.open(reads, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
        random.seed()
        np.random.seed()
        while True:
            answer = _answer(channel.recv_bytes())
            WATCH.note_mapped(if_due=True)
            channel.send_bytes(answer)
    except (EOFError, OSError):
        WATCH.note_mapped()
        os._exit(0)
    finally:
        os._exit(1)


def _die_with_server(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _answer(request: bytes) -> bytes:
    RECORDER.entries.clear()
    try:
        function, args = cloudpickle.loads(request)
        return cloudpickle.dumps((True, function(*args)))
    except BaseException as error:  # a sys.exit in a kernel is a crash to report too
        is_own = type(error).__module__.startswith(__package__.rpartition(".")[0])
        return cloudpickle.dumps((False, (one_line(error), _trace(error), error if is_own else Refusal.of(error))))


def _trace(error: BaseException) -> str:
    """Without the verifier's own frames, unless there are no others."""
    own, told = os.path.dirname(os.path.dirname(__file__)), traceback.TracebackException.from_exception(error)
    told.stack[:] = [frame for frame in told.stack if not frame.filename.startswith(own)] or told.stack
    return "".join(told.format())


def join_job(rank: int, size: int, device: str, rendezvous: str | tuple[Any, str]) -> Any:
    """``rendezvous`` is a file, which needs no server; or torchrun's launch, and a prefix in its store."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if isinstance(rendezvous, str) or rendezvous[0].is_local:
        devices.listen_on_loopback()
    devices.share_the_machine(device)
    devices.claim(device, devices.local_rank())
    torch.set_num_threads(1)
    # A file for several versions of torch has only the older names.
    warnings.filterwarnings("ignore", r".*(all_gather_into_tensor|reduce_scatter_tensor)` is deprecated", FutureWarning)
    if device == "cpu":
        _wake_without_preempting()
    # The launcher times each request, so the back end must not give up first.
    dist.init_process_group(
        devices.BACKENDS[device],
        store=dist.FileStore(rendezvous, size) if isinstance(rendezvous, str) else rendezvous[0].store(rendezvous[1]),
        rank=rank,
        world_size=size,
        timeout=timedelta(days=1),
    )


def _wake_without_preempting() -> None:
    """gloo's I/O thread spins while a sender holds its lock. If it took the sender's core, it spins for a time slice.

    Threads that start later inherit the policy, which changes nobody's share of the CPU.
    """
    with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

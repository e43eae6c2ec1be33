"""Real ranks: local processes, forked from a server that has torch imported already."""

import atexit
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import cloudpickle

from ..errors import RankFailure, UsageError
from ..hosts import devices
from . import server as server_module

MAX_PROCESSES = 8

_START_TIMEOUT = 180  # an NPU's first communicator is slow
_GRACE = 0.5  # for a dead rank's exit status to arrive after the errors that its death causes in its peers
_LOG_TAIL = 2000

T = TypeVar("T")


class ForkServer:
    """Starts warming up when it is made, and blocks only when ranks are first needed."""

    _shared: ClassVar[dict[int, "ForkServer"]] = {}

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hp-verify-"))
        self._socket, theirs = socket.socketpair()
        self._control = Connection(os.dup(self._socket.fileno()))
        program = (
            "import sys; sys.path[:] = sys.argv[3:]; "
            f"from {server_module.__name__} import serve; serve(int(sys.argv[1]), sys.argv[2])"
        )
        with theirs, open(self.folder / "server.log", "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", program, str(theirs.fileno()), str(self.folder), *map(str, sys.path)],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, "OMP_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                start_new_session=True,  # Ctrl-C is for the client, which then cleans up in order
            )
        self._used = False

    @classmethod
    def shared(cls) -> "ForkServer":
        """One server for this process, until it exits."""
        known = cls._shared.get(os.getpid())
        if known is None or known._process.poll() is not None:
            known = cls._shared[os.getpid()] = cls()
            atexit.register(known.close)
        return known

    def ask(self, request: str, argument: Any, descriptor: int | None = None) -> Any:
        self._used = True
        try:
            self._control.send((request, argument))
            if descriptor is not None:
                socket.send_fds(self._socket, [b"x"], [descriptor])
            return self._control.recv()
        except (EOFError, OSError) as error:
            raise UsageError(f"the fork server has stopped. {_tail(self.folder / 'server.log')}".strip()) from error
        except KeyboardInterrupt:
            self.close()  # its answer would be taken for the next one's
            raise

    def close(self) -> None:
        self._control.close()
        self._socket.close()
        try:
            self._process.wait(10 if self._used else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> "ForkServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ProcessRanks:
    """``size`` processes in one default process group. After a ``RankFailure`` they are all gone."""

    def __init__(self, server: ForkServer, size: int, device: str = "cpu") -> None:
        if not 1 <= size <= MAX_PROCESSES:
            raise UsageError(f"real ranks number from 1 to {MAX_PROCESSES}, not {size}")
        if device not in devices.BACKENDS:
            raise UsageError(f"the device must be one of {', '.join(devices.BACKENDS)}, not {device!r}")
        self.size, self._server = size, server
        self._folder = Path(tempfile.mkdtemp(dir=server.folder))
        self._pids: list[int] = []
        self._channels: list[Connection] = []
        try:
            for rank in range(size):
                ours, theirs = socket.socketpair()
                self._channels.append(Connection(ours.detach()))
                with theirs:
                    self._pids.append(server.ask("fork", str(self._log(rank)), theirs.fileno()))
                with suppress(OSError):
                    self._channels[rank].send((dict(os.environ), sys.path, os.getcwd()))
            store = str(self._folder / "store")
            self.run_each(server_module.join_job, [(rank, size, device, store) for rank in range(size)], _START_TIMEOUT)
        except BaseException as error:
            self.close(politely=False)
            if isinstance(error, RankFailure) and " raised " in error.summary:  # no code under test has run yet
                raise UsageError(f"{size} ranks cannot start on {device}: {error.summary}") from error
            raise

    def run(self, function: Callable[..., T], *args: Any, timeout: float = 60) -> list[T]:
        return self.run_each(function, [args] * self.size, timeout)

    def run_each(self, function: Callable[..., T], arguments: list[tuple[Any, ...]], timeout: float) -> list[T]:
        """Call ``function(*arguments[rank])`` on each rank."""
        if not self._pids:
            raise UsageError("these ranks have ended")
        requests = [cloudpickle.dumps((function, args)) for args in arguments]
        try:
            for rank, (channel, request) in enumerate(zip(self._channels, requests)):
                self._log(rank).write_bytes(b"")
                with suppress(OSError):  # a rank that is already dead is found below
                    channel.send_bytes(request)
            return self._collect(timeout)
        except BaseException:
            self.close(politely=False)
            raise

    def _collect(self, timeout: float) -> list[Any]:
        results: dict[int, Any] = {}
        errors: dict[int, tuple[str, str]] = {}
        pending = {channel: rank for rank, channel in enumerate(self._channels)}
        deadline = time.monotonic() + timeout
        while len(results) < self.size and time.monotonic() < deadline:
            ready = wait(list(pending), 0.1)
            for channel in ready:
                assert isinstance(channel, Connection)
                rank = pending.pop(channel)
                with suppress(EOFError, OSError):
                    succeeded, value = cloudpickle.loads(channel.recv_bytes())
                    (results if succeeded else errors)[rank] = value
            if errors:
                deadline = min(deadline, time.monotonic() + (_GRACE if len(results) + len(errors) < self.size else 0))
            if not ready:
                self._raise_if_dead()
        if len(results) == self.size:
            return [results[rank] for rank in range(self.size)]
        self._raise_if_dead()
        if errors:
            rank, (summary, trace) = next(iter(errors.items()))
            raise RankFailure("crash", f"rank {rank} raised {summary}", f"{_tail(self._log(rank))}\n{trace}".strip())
        late = [rank for rank in range(self.size) if rank not in results]
        self._server.ask("signal", [self._pids[rank] for rank in late])
        time.sleep(0.2)  # while they write their stacks
        stacks = "\n".join(f"rank {rank}: {_stack_top(self._log(rank))}" for rank in late)
        raise RankFailure("hang", f"ranks {late} of {self.size} did not finish in {timeout:g} s", stacks)

    def _raise_if_dead(self) -> None:
        for rank, code in enumerate(self._server.ask("poll", self._pids)):
            if code is not None:
                how = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
                raise RankFailure("crash", f"rank {rank} {how}", _tail(self._log(rank)))

    def _log(self, rank: int) -> Path:
        return self._folder / f"rank{rank}.log"

    def close(self, politely: bool = True) -> None:
        for channel in self._channels:
            channel.close()
        pids, self._pids = self._pids, []
        with suppress(UsageError):  # with the server gone, the ranks have ended themselves
            deadline = time.monotonic() + 5
            while politely and None in self._server.ask("poll", pids) and time.monotonic() < deadline:
                time.sleep(0.005)
            self._server.ask("kill", pids)
        shutil.rmtree(self._folder, ignore_errors=True)

    def __enter__(self) -> "ProcessRanks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _tail(path: Path) -> str:
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(path.stat().st_size - _LOG_TAIL, 0))
        return log.read().decode(errors="replace").strip()
    return ""


def _stack_top(path: Path) -> str:
    frames = _tail(path).rpartition("(most recent call first):")[2].strip("\n").splitlines()
    return "\n" + "\n".join(frames[:5])

"""Real ranks: local processes, forked from a server that has torch imported already."""

import os
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ..errors import RankFailure, UsageError
from ..hosts import devices
from . import collective_log
from .fork_server import ForkServer, tail

MAX_PROCESSES = 8

_START_TIMEOUT = 180  # an NPU's first communicator is slow
_GRACE = 1  # after an error: for peers to clean up, and for a dead rank's exit status to arrive
_STACK_HEADING = "(most recent call first):"
_STACK_DEPTH = 8

T = TypeVar("T")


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
                    self._channels[rank].send((dict(os.environ), sys.path, os.getcwd(), self._calls(rank)))
            store = str(self._folder / "store")
            self.run_each(_join_job, [(rank, size, device, store) for rank in range(size)], _START_TIMEOUT)
        except BaseException as error:
            self.close(politely=False)
            if isinstance(error, RankFailure) and error.raised:  # no code under test has run yet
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
                self._calls(rank).write_bytes(b"")
                with suppress(OSError):  # a rank that is already dead is found below
                    channel.send_bytes(request)
            return self._collect(timeout)
        except BaseException as error:
            if isinstance(error, RankFailure):
                error.collectives = [collective_log.read(self._calls(rank)) for rank in range(self.size)]
            self.close(politely=False)
            raise

    @property
    def alive(self) -> bool:
        return bool(self._pids)

    def output(self) -> list[str]:
        """The end of what each rank printed during the last call."""
        return [tail(self._log(rank)) for rank in range(self.size)]

    def _collect(self, timeout: float) -> list[Any]:
        results: dict[int, Any] = {}
        errors: dict[int, tuple[str, str, Exception | None]] = {}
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
                    if not succeeded:
                        channel.close()  # it exits, so peers that wait for it raise too, and clean up
            if errors:
                deadline = min(deadline, time.monotonic() + (_GRACE if len(results) + len(errors) < self.size else 0))
            if not ready:
                self._raise_if_dead(errors)
        if len(results) == self.size:
            return [results[rank] for rank in range(self.size)]
        self._raise_if_dead(errors)
        if errors:
            # The first to raise is the cause, unless all it says is that it was left waiting.
            order = sorted(errors, key=lambda rank: getattr(errors[rank][2], "follows_from_others", False))
            summary, trace, _ = errors[order[0]]
            detail = f"{tail(self._log(order[0]))}\n{trace}".strip()
            failure = RankFailure("crash", f"rank {order[0]} raised {summary}", detail)
            failure.raised, failure.own_errors = True, [errors[rank][2] for rank in order]
            raise failure
        late = [rank for rank in range(self.size) if rank not in results]
        raise RankFailure("hang", f"ranks {late} of {self.size} did not finish in {timeout:g} s", self._stacks(late))

    def _stacks(self, late: list[int]) -> str:
        """Each rank's stack, with equal ones told once."""
        self._server.ask("signal", [self._pids[rank] for rank in late])
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline and not all(
            _STACK_HEADING in tail(self._log(rank), 1 << 15) for rank in late
        ):
            time.sleep(0.02)
        time.sleep(0.05)  # for the lines after the heading
        alike: dict[str, list[int]] = {}
        for rank in range(self.size):
            alike.setdefault(_stack_top(self._log(rank)) if rank in late else "  returned", []).append(rank)
        return "\n".join(f"{', '.join(f'rank {rank}' for rank in ranks)}:\n{stack}" for stack, ranks in alike.items())

    def _raise_if_dead(self, excused: Collection[int]) -> None:
        for rank, code in enumerate(self._server.ask("poll", self._pids)):
            if code is not None and rank not in excused:
                how = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
                raise RankFailure("crash", f"rank {rank} {how}", tail(self._log(rank)))

    def _log(self, rank: int) -> Path:
        return self._folder / f"rank{rank}.log"

    def _calls(self, rank: int) -> Path:
        return self._folder / f"rank{rank}.calls"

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


def _stack_top(path: Path) -> str:
    _, heading, stack = tail(path, 1 << 15).rpartition(_STACK_HEADING)
    frames = re.findall(r"^  File .*", stack, re.MULTILINE) if heading else []
    own = str(Path(__file__).parent.parent)
    return "\n".join(([frame for frame in frames if own not in frame] or frames)[:_STACK_DEPTH]) or "  gave no stack"


def _join_job(*arguments: Any) -> None:
    from .server import join_job  # in the rank, where torch is loaded already

    join_job(*arguments)

"""Real ranks: processes forked from a server that has torch imported already."""

import re
import secrets
import signal
import socket
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from ..files.record import WATCH
from ..hosts import devices
from ..results.errors import RankFailure, Refusal, UsageError
from .fork_server import ForkServer
from .local import LocalRank
from .torchrun import Coordinator

_MAX_LOCAL_RANKS, MOST_JOINED = 8, 32

_START_TIMEOUT = 180  # an NPU's first communicator is slow
_GRACE = 1  # after an error: for peers to clean up, and for a dead rank's exit status to arrive
_GRACE_OF_REFUSAL = 10  # for the others to refuse too, which on a busy machine they may do much later
_STACK_HEADING = "(most recent call first):"
_STACK_DEPTH, _STACK_BYTES = 8, 1 << 15

T = TypeVar("T")


def joined_ranks() -> int | None:
    """How many ranks torchrun has given this command, if it started it."""
    return Coordinator.current.launch.size if Coordinator.current else None


def most_ranks() -> int:
    """Beyond 32, too few integers have sums that bf16 holds."""
    return min(joined_ranks() or _MAX_LOCAL_RANKS, MOST_JOINED)


class ProcessRanks:
    """``size`` processes in one default process group. After a ``RankFailure`` they are all gone."""

    def __init__(self, server: ForkServer, size: int, device: str = "cpu") -> None:
        if not 1 <= size <= most_ranks():
            raise UsageError(f"real ranks number from 1 to {most_ranks()}, not {size}")
        if device not in devices.BACKENDS:
            raise UsageError(f"the device must be one of {', '.join(devices.BACKENDS)}, not {device!r}")
        self.size, coordinator = size, Coordinator.current
        self._ranks: list[LocalRank] = []
        self._channels: list[Connection] = []
        try:
            variables = {} if coordinator else {"LOCAL_WORLD_SIZE": str(size), **server.cards.variables(device, size)}
            for rank in range(size):
                if coordinator and rank:
                    channel, process = coordinator.start(rank, server.preloaded)
                else:
                    ours, theirs = socket.socketpair()
                    with theirs:
                        own = variables if coordinator else {**variables, "LOCAL_RANK": str(rank)}
                        channel, process = Connection(ours.detach()), LocalRank(server, theirs.fileno(), own)
                self._channels.append(channel)
                self._ranks.append(process)
            rendezvous = (
                coordinator.rendezvous() if coordinator else str(server.folder / f"store-{secrets.token_hex(6)}")
            )
            self.run_each(_join_job, [(rank, size, device, rendezvous) for rank in range(size)], _START_TIMEOUT)
        except BaseException as error:
            self.close(gracefully=False)
            if isinstance(error, RankFailure) and error.raised:  # no code under test has run yet
                raise UsageError(f"{size} ranks cannot start on {device}: {error.summary}") from error
            raise

    def run(self, function: Callable[..., T], *args: Any, timeout: float = 60) -> list[T]:
        return self.run_each(function, [args] * self.size, timeout)

    def run_each(self, function: Callable[..., T], arguments: list[tuple[Any, ...]], timeout: float) -> list[T]:
        """Call ``function(*arguments[rank])`` on each rank."""
        if not self._ranks:
            raise UsageError("these ranks have ended")
        requests = [cloudpickle.dumps((function, args)) for args in arguments]
        self._all_answered = False
        try:
            for process, channel, request in zip(self._ranks, self._channels, requests):
                process.forget()
                with suppress(OSError):  # a rank that is already dead is found below
                    channel.send_bytes(request)
            return self._collect(timeout)
        except BaseException as error:
            if isinstance(error, RankFailure):
                error.collectives = [process.collectives() for process in self._ranks]
            # Ranks that have all answered end by themselves, and a kill would lose what --coverage has measured.
            self.close(gracefully=self._all_answered)
            raise

    @property
    def alive(self) -> bool:
        return bool(self._ranks)

    def output(self) -> list[str]:
        """The end of what each rank printed during the last call."""
        return [process.output() for process in self._ranks]

    def _collect(self, timeout: float) -> list[Any]:
        results: dict[int, Any] = {}
        errors: dict[int, tuple[str, str, Exception | None]] = {}
        pending = {channel: rank for rank, channel in enumerate(self._channels)}
        deadline, first_error = time.monotonic() + timeout, 0.0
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
                first_error = first_error or time.monotonic()
                all_refuse = all(isinstance(own, Refusal) for _, _, own in errors.values())
                grace = _GRACE_OF_REFUSAL if all_refuse else _GRACE
                deadline = min(deadline, first_error + grace * (len(results) + len(errors) < self.size))
            if not ready:
                self._raise_if_dead(errors)
        if len(results) == self.size:
            return [results[rank] for rank in range(self.size)]
        self._all_answered = len(results) + len(errors) == self.size
        self._raise_if_dead(errors)
        if errors:
            # The first to raise is the cause, unless all it says is that it was left waiting.
            order = sorted(errors, key=lambda rank: getattr(errors[rank][2], "follows_from_others", False))
            summary, trace, _ = errors[order[0]]
            detail = f"{self._ranks[order[0]].output()}\n{trace}".strip()
            failure = RankFailure("crash", f"rank {order[0]} raised {summary}", detail)
            failure.raised, failure.own_errors = True, [errors[rank][2] for rank in order]
            raise failure
        late = [rank for rank in range(self.size) if rank not in results]
        raise RankFailure("hang", f"ranks {late} of {self.size} did not finish in {timeout:g} s", self._stacks(late))

    def _stacks(self, late: list[int]) -> str:
        """Each rank's stack, with equal ones shown once."""
        for rank in late:
            self._ranks[rank].print_stack()
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline and not all(
            _STACK_HEADING in self._ranks[rank].output(_STACK_BYTES) for rank in late
        ):
            time.sleep(0.02)
        time.sleep(0.05)  # for the lines after the heading
        alike: dict[str, list[int]] = {}
        for rank in range(self.size):
            alike.setdefault(
                _stack_top(self._ranks[rank].output(_STACK_BYTES)) if rank in late else "  returned", []
            ).append(rank)
        return "\n".join(f"{', '.join(f'rank {rank}' for rank in ranks)}:\n{stack}" for stack, ranks in alike.items())

    def _raise_if_dead(self, excused: Collection[int]) -> None:
        for rank, process in enumerate(self._ranks):
            if rank not in excused and (code := process.exit_code()) is not None:
                how = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
                raise RankFailure("crash", f"rank {rank} {how}", process.output())

    def close(self, gracefully: bool = True) -> None:
        for channel in self._channels:
            channel.close()
        ranks, self._ranks, deadline = self._ranks, [], time.monotonic() + 5
        for process in ranks:
            with suppress(UsageError):  # with their server gone, ranks have ended themselves
                while gracefully and process.exit_code() is None and time.monotonic() < deadline:
                    time.sleep(0.005)
                WATCH.add(process.end())

    def __enter__(self) -> "ProcessRanks":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _stack_top(output: str) -> str:
    _, heading, stack = output.rpartition(_STACK_HEADING)
    frames = re.findall(r"^  File .*", stack, re.MULTILINE) if heading else []
    own = str(Path(__file__).parent.parent)
    return "\n".join(([frame for frame in frames if own not in frame] or frames)[:_STACK_DEPTH]) or "  gave no stack"


def _join_job(*arguments: Any) -> None:
    from .server import join_job  # in the rank, where torch is loaded already

    join_job(*arguments)

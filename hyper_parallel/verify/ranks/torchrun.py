"""Under torchrun: rank 0 runs the command, and each of the other processes starts ranks for it on its own card.

So a crash or a hang ends only ranks that can be started again, and never torchrun's own processes.
"""

import ipaddress
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, ClassVar, NamedTuple

from ..results.errors import UsageError, one_line
from .fork_server import ForkServer
from .local import LocalRank

_MAX_WAIT_SECONDS = 600  # for the other nodes, which may start much later


class Launch(NamedTuple):
    """What torchrun has told this process."""

    rank: int
    size: int
    #: Of its store.
    address: str
    port: int
    #: Whether every rank is on this machine.
    is_local: bool

    @staticmethod
    def found() -> "Launch | None":
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        try:
            rank, size, here, port = (
                int(os.environ[each]) for each in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")
            )
            address = os.environ["MASTER_ADDR"]
            is_local = size == here or ipaddress.ip_address(socket.getaddrinfo(address, port)[0][4][0]).is_loopback
        except (KeyError, ValueError, OSError) as error:
            raise UsageError(f"torchrun's environment is unusable: {one_line(error)}") from error
        return Launch(rank, size, "127.0.0.1" if is_local and not _store_runs() else address, port, is_local)

    def store(self, prefix: str, listener: socket.socket | None = None) -> Any:
        import torch.distributed as dist

        descriptor = listener.detach() if listener else None
        timeout = timedelta(seconds=_MAX_WAIT_SECONDS)
        store = dist.TCPStore(
            self.address, self.port, None, bool(descriptor), timeout, False, master_listen_fd=descriptor
        )
        return dist.PrefixStore(f"hp-verify/{prefix}", store)


class Coordinator:
    """Rank 0's side."""

    current: ClassVar["Coordinator | None"] = None

    def __init__(self, launch: Launch) -> None:
        self.launch, self._key, self._serial = launch, secrets.token_bytes(32), count()
        address = "127.0.0.1" if launch.is_local else _address_towards(launch)
        self._store = launch.store("", None if _store_runs() else _listen(address, launch.port))
        self._listener, self._turn = _listen(address, 0), _turn(self._store, 0)
        self._store.set(self._turn, f"{address} {self._listener.getsockname()[1]} {self._key.hex()}")
        self._agents: dict[int, Connection] = {}
        while len(self._agents) < launch.size - 1:
            agent = self._accept()
            self._agents[agent.recv()] = agent

    def rendezvous(self) -> tuple[Launch, str]:
        """Where one set of ranks finds each other."""
        return self.launch, f"{self._turn}/{next(self._serial)}"

    def start(self, rank: int, preloaded: list[str]) -> tuple[Connection, Any]:
        remote = _RemoteRank(self._agents[rank], rank, next(self._serial))
        remote.send("start", preloaded)
        channel = self._accept()
        remote.receive()
        return channel, remote

    def finish(self, status: int) -> None:
        for agent in self._agents.values():
            with suppress(OSError, EOFError):
                agent.send((None, "exit", (status,)))
                agent.poll(10)  # torchrun ends every process once one has failed, so let each clean up first

    def _accept(self) -> Connection:
        self._listener.settimeout(_MAX_WAIT_SECONDS)
        while True:
            try:
                connection = _connection(self._listener.accept()[0])
            except TimeoutError:
                raise UsageError(
                    f"not all of torchrun's {self.launch.size} processes came in {_MAX_WAIT_SECONDS} s"
                ) from None
            with suppress(AuthenticationError, OSError, EOFError):
                deliver_challenge(connection, self._key)
                answer_challenge(connection, self._key)
                return connection


class _RemoteRank:
    """Has the methods of a ``LocalRank``, which another of torchrun's processes holds."""

    def __init__(self, agent: Connection, rank: int, serial: int) -> None:
        self._agent, self._rank, self._serial = agent, rank, serial

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Any) -> Any:
            self.send(method, *arguments)
            return self.receive()

        return call

    def send(self, method: str, *arguments: Any) -> None:
        with suppress(OSError):
            self._agent.send((self._serial, method, arguments))

    def receive(self) -> Any:
        try:
            return self._agent.recv()
        except (EOFError, OSError) as error:
            raise UsageError(f"torchrun's process of rank {self._rank} has ended") from error


@contextmanager
def coordinating(launch: Launch) -> Iterator[None]:
    """The other processes end with the block, and with its exit status."""
    with _rendezvous_errors():
        own = Coordinator.current = Coordinator(launch)
    status = 2
    try:
        yield
        status = 0
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else bool(leaving.code)
        raise
    finally:
        own.finish(status)


def serve(launch: Launch) -> int:
    """Serve rank 0's requests, and return its exit status."""
    ranks: dict[int, LocalRank] = {}
    with ForkServer() as server, _rendezvous_errors():
        store = launch.store("")
        address, port, key = store.get(_turn(store, launch.rank)).decode().split()

        def connect() -> Connection:
            connection = _connection(socket.create_connection((address, int(port)), _MAX_WAIT_SECONDS))
            answer_challenge(connection, bytes.fromhex(key))
            deliver_challenge(connection, bytes.fromhex(key))
            return connection

        coordinator = connect()
        coordinator.send(launch.rank)
        while True:
            serial, method, arguments = coordinator.recv()
            if method == "exit":
                server.close()
                return arguments[0]
            if method == "start":
                server.preload(*arguments[0])
                with connect() as channel:
                    ranks[serial] = LocalRank(server, channel.fileno(), {})
            coordinator.send(None if method == "start" else getattr(ranks[serial], method)(*arguments))


def _store_runs() -> bool:
    """Otherwise it is for rank 0 to start one."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _turn(store: Any, rank: int) -> str:
    """A script under torchrun may run the command several times."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return f"{attempt}/{store.add(f'{attempt}/rank {rank}', 1)}"


def _listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)


def _address_towards(launch: Launch) -> str:
    """This machine's address on the network that the job uses. Connecting a datagram socket sends nothing."""
    family, kind, _, _, address = socket.getaddrinfo(launch.address, launch.port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]


def _connection(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Connection(connected.detach())


@contextmanager
def _rendezvous_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, RuntimeError, AuthenticationError) as error:
        raise UsageError(f"torchrun's processes cannot reach each other: {one_line(error)}") from error

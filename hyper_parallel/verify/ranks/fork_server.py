"""The client's side of the fork server. It imports no torch, so that the server can load it in the meantime."""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

from ..results.errors import UsageError
from .cards import Reservation


class ForkServer:
    """Starts warming up when it is made, and blocks only when ranks are first needed."""

    _shared: ClassVar[dict[int, "ForkServer"]] = {}

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="hp-verify-"))
        self._socket, theirs = socket.socketpair()
        self._control = Connection(os.dup(self._socket.fileno()))
        program = (
            "import sys; sys.path[:] = sys.argv[3:]; "
            f"from {__package__}.server import serve; serve(int(sys.argv[1]), sys.argv[2])"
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
        self._twin: ForkServer | None = None
        self.cards, self.preloaded = Reservation(), list[str]()

    @classmethod
    def shared(cls) -> "ForkServer":
        """One server for this process, until it exits."""
        known = cls._shared.get(os.getpid())
        if known is None or known._process.poll() is not None:
            known = cls._shared[os.getpid()] = cls()
            atexit.register(known.close)
        return known

    @classmethod
    @contextmanager
    def borrowed(cls) -> Iterator["ForkServer"]:
        """The shared server if it is running, or else one that ends with the block."""
        known = cls._shared.get(os.getpid())
        if known is not None and known._process.poll() is None:
            yield known
        else:
            with cls() as own:
                yield own

    def apart(self) -> "ForkServer":
        """For imports that would spoil the ranks of later checks. Only the shared server has later ones."""
        if self is not self._shared.get(os.getpid()):
            return self
        if self._twin is None or self._twin._process.poll() is not None:
            self._twin = type(self)()
            self._twin.cards = self.cards
            atexit.register(self._twin.close)
        return self._twin

    def preload(self, *modules: str) -> None:
        """Import once what every rank would; ``module:function`` is called too. None may touch a card."""
        self.preloaded = list(dict.fromkeys([*self.preloaded, *modules]))
        self.ask("import", modules)

    def ask(self, request: str, argument: Any, descriptor: int | None = None) -> Any:
        self._used = True
        try:
            self._control.send((request, argument))
            if descriptor is not None:
                socket.send_fds(self._socket, [b"x"], [descriptor])
            return self._control.recv()
        except (EOFError, OSError) as error:
            raise UsageError(f"the fork server has stopped. {tail(self.folder / 'server.log')}".strip()) from error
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
        self.cards.release()

    def __enter__(self) -> "ForkServer":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def tail(path: Path, size: int = 2000) -> str:
    with suppress(OSError), path.open("rb") as log:
        log.seek(max(path.stat().st_size - size, 0))
        return log.read().decode(errors="replace").strip()
    return ""

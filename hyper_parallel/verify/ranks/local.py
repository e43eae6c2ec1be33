"""One rank's process on this machine, and the files in which it leaves its output and its collectives."""

import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..files.record import Recording
from ..results.errors import UsageError
from . import collective_log
from .fork_server import ForkServer, tail


class LocalRank:
    """The process takes its requests from the socket ``descriptor``. ``variables`` add to this environment."""

    def __init__(self, server: ForkServer, descriptor: int, variables: Mapping[str, str]) -> None:
        self._server, self._folder = server, Path(tempfile.mkdtemp(dir=server.folder))
        self._log, self._calls, self._reads = (self._folder / name for name in ("log", "calls", "reads"))
        # Under torchrun the command, and so its recording, may be in another process.
        reads = self._reads if Recording.current or "TORCHELASTIC_RUN_ID" in os.environ else None
        setting = (str(self._log), {**os.environ, **variables}, sys.path, os.getcwd(), self._calls, reads)
        self._pid = server.ask("fork", setting, descriptor)

    def forget(self) -> None:
        for path in (self._log, self._calls):
            path.write_bytes(b"")

    def output(self, size: int = 2000) -> str:
        return tail(self._log, size)

    def collectives(self) -> list[collective_log.Entry]:
        return collective_log.read(self._calls)

    def exit_code(self) -> int | None:
        return self._server.ask("poll", self._pid)

    def print_stack(self) -> None:
        self._server.ask("signal", self._pid)

    def end(self) -> bytes:
        """Returns the log of the files that it read."""
        with suppress(UsageError):  # with the server gone, the rank has ended itself
            self._server.ask("kill", self._pid)
        reads = self._reads.read_bytes() if self._reads.exists() else b""
        shutil.rmtree(self._folder, ignore_errors=True)
        return reads

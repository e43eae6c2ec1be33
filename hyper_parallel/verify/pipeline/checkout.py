"""``layouts --host PATH``. A checkout has our top-level name, so it is replayed in a process of its own."""

import io
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import cloudpickle

from ..checks.job import Progress
from ..checks.options import Options
from ..hosts.upstream.tree import PACKAGE, Tree, find_tree
from ..loading.loader import Given
from ..results import Report
from ..results.errors import UsageError

#: What this project's top-level package is called in that process.
ALIAS = "hp_verifier"

#: An import may take this long, or the timeout of a case if that is longer.
_SECONDS_TO_LOAD = 300
_SECONDS_TO_END = 10
_BYTES_OF_OUTPUT = 2000

_PROGRAM = f"""
import sys
from importlib.util import module_from_spec, spec_from_file_location
sys.path[:] = sys.argv[3:]
spec = spec_from_file_location({ALIAS!r}, sys.argv[1])
sys.modules[spec.name] = module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])
from {ALIAS}.verify.pipeline.checkout_process import serve
serve(int(sys.argv[2]))
"""


def run_in_checkout(given: Given, options: Options, progress: Progress | None) -> Report:
    assert options.host is not None
    tree = find_tree(options.host)
    # Reading a spec may import its module, and that the layer. So the targets wait until the checkout is loaded.
    request = pickle.dumps((tree, cloudpickle.dumps(given), options))
    ours, theirs = Pipe()
    with ours, tempfile.TemporaryFile() as log:
        with theirs:
            process = _start(theirs.fileno(), log.fileno())
        try:
            with suppress(EOFError, OSError):
                ours.send_bytes(request)
                outcome = _outcome(ours, tree, max(options.timeout, _SECONDS_TO_LOAD), progress)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_END)
                if isinstance(outcome, Report):
                    return outcome
                raise outcome
            how = f"status {process.wait()}" if process.wait() >= 0 else f"signal {-process.wait()}"
            log.seek(max(log.seek(0, os.SEEK_END) - _BYTES_OF_OUTPUT, 0))
            output = log.read().decode(errors="replace").strip()
            raise UsageError(f"the checkout at {tree.root} ended its process with {how}. {output}".strip())
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _start(channel: int, log: int) -> subprocess.Popen[bytes]:
    home = Path(__file__).parents[2] / "__init__.py"
    return subprocess.Popen(
        [sys.executable, "-B", "-c", _PROGRAM, str(home), str(channel), *map(str, sys.path)],
        pass_fds=[channel],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env={**os.environ, "OMP_NUM_THREADS": "1", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
        start_new_session=True,  # Ctrl-C is for this process, which then ends that one and its workers
    )


def _outcome(channel: Connection, tree: Tree, seconds_to_load: float, progress: Progress | None) -> Report | Exception:
    if not channel.poll(seconds_to_load):
        raise UsageError(f"the checkout at {tree.root} cannot be imported: that did not end in {seconds_to_load:g} s")
    while True:
        message = Renaming(channel.recv_bytes(), ALIAS, PACKAGE).load()
        if isinstance(message, Report | Exception):
            return message
        if progress is not None:
            progress(*message)


class Renaming(pickle.Unpickler):
    """For messages between our two processes, in which the verifier's classes have different names."""

    def __init__(self, message: bytes, theirs: str, ours: str) -> None:
        super().__init__(io.BytesIO(message))
        self._theirs, self._ours = theirs, ours

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith(f"{self._theirs}.verify"):
            module = self._ours + module.removeprefix(self._theirs)
        return super().find_class(module, name)

"""``--coverage``: coverage.py over a command, its forked workers and all its ranks."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..fingerprints import PACKAGE, fingerprints, with_imports
from ..gating.stamps import stamp
from ..report.files import write_atomically

_SETTINGS = """\
[run]
branch = true
parallel = true
data_file = {folder}/data
patch = subprocess, _exit
disable_warnings = no-data-collected
omit = {package}/verify/*
include =
    {package}/*
    {files}
"""


@contextmanager
def measured(output: Path, targets: Iterable[Path]) -> Iterator[None]:
    """The operator layer and the targets are measured, and the verifier is not."""
    import coverage

    paths = [path for path in targets if path.is_file()]
    files = [_pattern(file) for path in paths for file in with_imports(path)]
    sources = fingerprints(path for path in paths if path.suffix == ".py")
    environment = dict(os.environ)
    with _scratch_folder() as folder:
        settings = Path(folder, "settings")
        text = _SETTINGS.format(folder=folder, package=_pattern(PACKAGE), files="\n    ".join(files))
        settings.write_text(text, encoding="utf-8")
        measurement = coverage.Coverage(data_file=f"{folder}/data", config_file=str(settings))
        measurement.start()
        try:
            yield
        finally:
            measurement.stop()
            os.environ.clear()
            os.environ.update(environment)
        measurement.save()
        whole = coverage.CoverageData(f"{folder}/whole")
        whole.add_arcs({})
        for path in Path(folder).glob("data.*"):
            part = coverage.CoverageData(str(path))
            part.read()
            whole.update(part)
        stamp(whole, sources)
        write_atomically(output, Path(folder, "whole").read_bytes())


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """A shell removes it once this process and its forks are gone, even if they were killed."""
    with tempfile.TemporaryDirectory(prefix="hp-verify-") as folder:
        words = ["sh", "-c", 'read _; sleep 1; rm -rf -- "$0"', folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as shell:
            try:
                yield folder
            finally:
                shell.kill()


def unmeasured(install: Callable[..., None]) -> Callable[..., None]:
    """For a mutant's process. It runs under the rule's file name, and may reach lines that the rule never does."""

    def stop_and_install(*arguments: Any) -> None:
        while "coverage" in sys.modules and (measurement := sys.modules["coverage"].Coverage.current()):
            measurement.stop()
        install(*arguments)

    return stop_and_install


def _pattern(path: Path) -> str:
    """A character that the settings or a pattern would read matches any."""
    return re.sub(r"[][*$,\n]", "?", str(path))

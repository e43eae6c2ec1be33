"""``--coverage``: coverage.py over a command, its forked workers and all its ranks."""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ..files.fingerprints import PACKAGE, library_folders, name_of, project
from ..files.record import recording
from ..files.writing import write_atomically
from .stamps import stamp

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
    """The operator layer and what the run loads of the project are measured, and the verifier is not."""
    import coverage

    folders = dict.fromkeys([project(), *(path.resolve().parent for path in targets if path.is_file())])
    files = [pattern for folder in folders for pattern in _without_libraries(folder, library_folders())]
    environment = dict(os.environ)
    with recording() as record, _scratch_folder() as folder:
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
        sources = record.sources()
        for path in Path(folder).glob("data.*"):
            part = coverage.CoverageData(str(path))
            part.read()
            for name in part.measured_files():  # a module that the run wrote is no part of what it checked
                if Path(name).is_relative_to(PACKAGE) or name_of(Path(name)) in sources:
                    whole.add_arcs({name: part.arcs(name) or ()})
        stamp(whole, sources)
        write_atomically(output, Path(folder, "whole").read_bytes())


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """A shell removes it once this process and its forks are gone, even if they were killed."""
    with tempfile.TemporaryDirectory(prefix="hp-verify-") as folder:
        words = ["sh", "-c", 'read _; sleep 1; rm -rf -- "$0"', folder]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
        ) as shell:
            try:
                yield folder
            finally:
                shell.kill()


def _without_libraries(path: Path, libraries: tuple[str, ...]) -> Iterator[str]:
    """Patterns for all that is there but those. coverage.py's ``omit`` would take this package out with them."""
    folder = os.path.join(path, "")
    if folder.startswith(libraries) or path.is_symlink():
        return
    if any(each.startswith(folder) for each in libraries):
        yield from (pattern for child in sorted(path.iterdir()) for pattern in _without_libraries(child, libraries))
    elif path.is_dir() or path.suffix.lower() == ".py":
        yield _pattern(path) + "/*" * path.is_dir()


def _pattern(path: Path) -> str:
    """A character that the settings or a pattern would read matches any."""
    return re.sub(r"[][*$,\n]", "?", str(path))

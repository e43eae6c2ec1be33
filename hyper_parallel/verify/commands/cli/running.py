"""What every verifying command does around its function: guard the output files, show the report, set the status."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import typer

from ...files.writing import require_writable
from ...gating.known import file as known_file
from ...gating.known.accepting import accept_known, recheck_of, write_known
from ...gating.measuring import measured
from ...report import terminal
from ...report.formats import RENDERERS, write_formats, write_scripts
from ...results import Report
from ...results.errors import UsageError
from ...results.verdict import INCOMPLETE
from .options import OUTPUTS


def load(name: str) -> Any:
    """A function of the public API."""
    # Where torch_npu is installed and CANN is not, its autoload would stop torch itself from importing.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        return getattr(import_module("...", __package__), name)
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(f"this environment is unusable: {error}") from error


def format_paths(given: Mapping[str, Any], *others: str) -> dict[str, Path]:
    """The files that the report's formats, and these other options, are to be written to."""
    return {name: given[name] for name in (*others, *RENDERERS) if name in given}


def guard_outputs(outputs: Mapping[str, Path], inputs: Iterable[str | Path | None]) -> None:
    """``outputs`` is by option name. Each must be writable, and be no input and no other output."""
    taken = {Path(given).resolve(): "a target" for given in inputs if given is not None}
    for name, path in outputs.items():
        if path.resolve() in taken and (path.is_file() or not path.exists()):
            raise UsageError(f"--{name} {path} would overwrite {taken[path.resolve()]}")
        taken[path.resolve()] = f"the file of --{name}"
        require_writable(path)


def verify(function: str, given: dict[str, Any], inputs: Sequence[str | Path | None]) -> NoReturn:
    known, to_write, scripts, coverage = map(given.get, ("known", "write_known", "scripts", "coverage"))
    if known and to_write and known.resolve() != to_write.resolve():
        raise UsageError("--known and --write-known name different files; --write-known alone reads its file too")
    guard_outputs(format_paths(given, "output", "chart", "coverage"), [*inputs, known, to_write])
    for path in filter(None, [scripts and scripts / "script.py", to_write]):
        require_writable(path)
    # Read now, so that a fault in the file does not cost a long run.
    listed = known_file.read_if_present(to_write) if to_write else known_file.read(known) if known else None
    arguments = {name: value for name, value in given.items() if name not in (*OUTPUTS, "scripts")}
    files = [Path(each) for each in inputs if each is not None]
    with terminal.progress_bar() as progress, measured(coverage, files) if coverage else nullcontext():
        arguments |= {"progress": progress} if function != "check_limits" else {}
        arguments |= {"recheck": recheck_of(listed)} if listed and "timeout" in given else {}  # it runs cases
        report: Report = load(function)(**arguments)
    try:
        if to_write is not None:
            write_known(report, to_write)
        elif known is not None:
            accept_known(report, known)
            if any(map(_is_known_option, sys.argv)):  # the very command that ran, so that it upgrades all it excused
                words = [f"--write-{word[2:]}" if _is_known_option(word) else word for word in sys.argv[1:]]
                report.outdated_known = dict.fromkeys(report.outdated_known, shlex.join(["hp-verify", *words]))
        if scripts is not None:
            write_scripts(report, scripts)
        write_formats(report, format_paths(given))
    finally:
        terminal.show_report(report, given["verbose"])
    if report.unfinished and report.verdict == INCOMPLETE:
        raise UsageError("; ".join(report.unfinished))
    raise typer.Exit(0 if report.passed else 1)


def _is_known_option(word: str) -> bool:
    return word.partition("=")[0] == "--known"

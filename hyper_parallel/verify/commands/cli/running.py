"""What every verifying command does around its check: guard the output files, show the report, set the status."""

import os
import shlex
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import typer

from ...files.writing import require_writable
from ...gating.known import accepting as known_findings
from ...gating.known import file as known_file
from ...gating.measuring import measured
from ...report import terminal
from ...report.formats import write_formats
from ...report.scripts import write_scripts
from ...results import Report
from ...results.errors import UsageError
from ...results.verdict import INCOMPLETE
from .outputs import Outputs


def load(name: str) -> Any:
    """A function of the public API."""
    # Where torch_npu is installed and CANN is not, its autoload would stop torch itself from importing.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        return getattr(import_module("...", __package__), name)
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(f"this environment is unusable: {error}") from error


def guard_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[str | Path | None]) -> None:
    """``outputs`` is by option name. Each must be writable, and be no input and no other output."""
    taken = {Path(given).resolve(): "a target" for given in inputs if given is not None}
    for flag, path in outputs.items():
        if path is not None:
            if path.resolve() in taken and (path.is_file() or not path.exists()):
                raise UsageError(f"{flag} {path} would overwrite {taken[path.resolve()]}")
            taken[path.resolve()] = f"the file of {flag}"
            require_writable(path)


def verify(
    check: Callable[..., Report],
    outputs: Outputs,
    inputs: Sequence[str | Path | None],
    others: Mapping[str, Path | None] | None = None,
    scripts: Path | None = None,
) -> NoReturn:
    """``check`` takes ``progress`` and ``recheck``. ``others`` are the files that it writes itself, by option name."""
    known, write_known = outputs.known, outputs.write_known
    if known and write_known and known.resolve() != write_known.resolve():
        raise UsageError("--known and --write-known name different files; --write-known alone reads its file too")
    guard_outputs(
        {**(others or {}), **outputs.by_flag(), "--coverage": outputs.coverage}, [*inputs, known, write_known]
    )
    if scripts is not None:
        require_writable(scripts / "script.py")
    # Read now, so that a fault in the file does not cost a long run.
    if write_known is not None:
        require_writable(write_known)
    listed = known_file.read_if_present(write_known) if write_known else known_file.read(known) if known else None
    targets = [Path(given) for given in inputs if given is not None]
    with terminal.progress_bar() as update, measured(outputs.coverage, targets) if outputs.coverage else nullcontext():
        report = check(progress=update, recheck=listed and known_findings.recheck_of(listed))
    try:
        if write_known is not None:
            known_findings.write_known(report, write_known)
        elif known is not None:
            known_findings.accept_known(report, known)
            if any(map(_is_known_option, sys.argv)):  # the very command that ran, so that it upgrades all it excused
                words = [f"--write-{word[2:]}" if _is_known_option(word) else word for word in sys.argv[1:]]
                report.outdated_known = dict.fromkeys(report.outdated_known, shlex.join(["hp-verify", *words]))
        if scripts is not None:
            write_scripts(report, scripts)
        if any(outputs.paths().values()):
            write_formats(report.to_dict(), outputs.paths())
    finally:
        terminal.show_report(report, outputs.verbose)
    if report.unfinished and report.verdict == INCOMPLETE:
        raise UsageError("; ".join(report.unfinished))
    raise typer.Exit(0 if report.passed else 1)


def _is_known_option(word: str) -> bool:
    return word.partition("=")[0] == "--known"

"""What every verifying command does around its check: guard the output files, show the report, set the status."""

import os
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import typer

from ..errors import UsageError
from ..report import terminal
from ..report.files import require_writable, write_atomically
from ..results import Report


def load(name: str) -> Any:
    """A function of the public API."""
    # Where torch_npu is installed and CANN is not, its autoload would stop torch itself from importing.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        return getattr(import_module("..", __package__), name)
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


def verify(check: Callable[[Callable[[str, float], None]], Report], json_file: Path | None) -> NoReturn:
    """``check`` is given a progress callback."""
    with terminal.progress_bar() as update:
        report = check(update)
    try:
        if json_file is not None:
            write_atomically(json_file, report.to_json())
    finally:
        terminal.show_report(report)
    if report.unfinished and not report.findings:
        raise UsageError("; ".join(report.unfinished))
    raise typer.Exit(0 if report.passed else 1)

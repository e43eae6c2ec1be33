"""The options that say what a command writes. Every verifying command has them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from .options import Json, option


@dataclass
class Formats:
    json: Json = None
    html: Annotated[Path | None, option("--html", "FILE", "Also write one HTML page that works offline.")] = None
    junit: Annotated[Path | None, option("--junit", "FILE", "Also write JUnit XML.")] = None
    markdown: Annotated[Path | None, option("--markdown", "FILE", "Also write a summary for a pull request.")] = None
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also print the tables of what ran.")] = False

    def paths(self) -> dict[str, Path | None]:
        return {name: getattr(self, name) for name in ("json", "html", "junit", "markdown")}

    def by_flag(self) -> dict[str, Path | None]:
        return {f"--{name}": path for name, path in self.paths().items()}


@dataclass
class Outputs(Formats):
    known: Annotated[
        Path | None, option("--known", "FILE", "Accepted findings: they are shown, and do not fail the run.")
    ] = None
    write_known: Annotated[
        Path | None, option("--write-known", "FILE", "Accept this run's findings, by adding them to FILE.")
    ] = None
    coverage: Annotated[
        Path | None, option("--coverage", "FILE", "Write coverage.py's data for rules and kernels, over all ranks.")
    ] = None


def with_outputs(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the fields of its ``outputs`` parameter as options."""
    parameters = dict(inspect.signature(command).parameters)
    kind = parameters.pop("outputs").annotation
    added = [each.replace(kind=each.KEYWORD_ONLY) for each in inspect.signature(kind).parameters.values()]

    @wraps(command)
    def with_options(**given: Any) -> None:
        outputs = kind(**{each.name: given.pop(each.name) for each in added})
        command(**given, outputs=outputs)

    every = [*parameters.values(), *added]
    with_options.__signature__ = inspect.Signature(every)  # type: ignore[attr-defined]
    with_options.__annotations__ = {each.name: each.annotation for each in every}
    return with_options

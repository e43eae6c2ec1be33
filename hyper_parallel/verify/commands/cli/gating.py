"""``gate`` and ``report``."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ...report import terminal
from ...report.formats import write_formats
from ...results.stored import StoredReport
from .options import option
from .outputs import Formats, with_outputs
from .running import guard_outputs, load


@with_outputs
def gate(
    reports: Annotated[
        list[str] | None, typer.Argument(metavar="[REPORT.json]...", help="Default: those of pyproject.toml.")
    ] = None,
    coverage: Annotated[list[str] | None, option("--coverage", "FILE", "coverage.py's data. Repeatable.")] = None,
    config: Annotated[Path | None, option("--config", "FILE", "In place of ./pyproject.toml.")] = None,
    devices: Annotated[
        list[str] | None, option("--require-device", "cpu|cuda|npu", "A check must have passed there. Repeatable.")
    ] = None,
    compare_branch: Annotated[
        str | None, option("--compare-branch", "REF", "Lines that differ from it must be covered.")
    ] = None,
    cobertura: Annotated[Path | None, option("--cobertura", "FILE", "Also write Cobertura XML.")] = None,
    coverage_html: Annotated[
        Path | None, option("--coverage-html", "FOLDER", "Also write coverage.py's pages; --html links to them.")
    ] = None,
    *,
    outputs: Formats,
) -> None:
    """Decide on a merge, from jobs' reports and coverage data."""
    reports, coverage = reports or [], coverage or []
    index = coverage_html and coverage_html / "index.html"
    written = {**outputs.by_flag(), "--cobertura": cobertura, "--coverage-html": index}
    guard_outputs(written, [*reports, *coverage, config or "pyproject.toml"])
    options = {"config": config, "devices": devices or (), "compare_branch": compare_branch}
    _finish(
        load("gate")(reports, coverage=coverage, cobertura=cobertura, coverage_html=coverage_html, **options), outputs
    )


@with_outputs
def report(
    reports: Annotated[list[Path], typer.Argument(metavar="REPORT.json...", help="Several are merged.")],
    *,
    outputs: Formats,
) -> None:
    """Render JSON reports again, in any format. The exit status is 0 once they are written."""
    guard_outputs(outputs.by_flag(), reports)
    stored = load("load_report")(*reports)
    write_formats(stored.content, outputs.paths())
    terminal.show_stored(stored, outputs.verbose)


def stamp(
    files: Annotated[list[Path], typer.Argument(metavar="COVERAGE...", help="As `coverage run` has just written it.")],
) -> None:
    """Record in coverage data which code it was measured on. The gate can then tell when it is stale."""
    from ...gating.coverage_files import stamp_file

    for path in files:
        typer.echo(f"{path}: stamped with {stamp_file(path)} files as they are now")


def _finish(stored: StoredReport, outputs: Formats) -> NoReturn:
    try:
        write_formats(stored.content, outputs.paths())
    finally:
        terminal.show_stored(stored, outputs.verbose)
    raise typer.Exit(0 if stored.passed else 1)

"""The commands that run no cases."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import typer

from ...files.writing import write_atomically
from ...loading.declarations import is_markdown
from ...report import terminal
from ...report.formats import write_formats
from ...results import SCHEMA
from ...results.errors import UsageError
from ...results.report import strict_json
from .options import DOCUMENT, FORMATS, argument, option, repeatable, shared, switch, with_options
from .running import format_paths, guard_outputs, load


@with_options(
    reports=argument("[REPORT.json]...", "Default: those of pyproject.toml.", list[str], None),
    coverage=repeatable("--coverage", "FILE", "coverage.py's data."),
    config=option("--config", "FILE", "In place of ./pyproject.toml.", Path),
    devices=repeatable("--require-device", "cpu|cuda|npu", "A check must have passed there."),
    compare_branch=option("--compare-branch", "REF", "Lines that differ from it must be covered."),
    cobertura=option("--cobertura", "FILE", "Also write Cobertura XML.", Path),
    coverage_html=option("--coverage-html", "FOLDER", "Also write coverage.py's pages; --html links to them.", Path),
    **FORMATS,
)
def gate(given: dict[str, Any]) -> None:
    """Decide on a merge, from jobs' reports and coverage data."""
    index = {"coverage-html": given["coverage_html"] / "index.html"} if "coverage_html" in given else {}
    inputs = [*given.get("reports", ()), *given.get("coverage", ()), given.get("config", "pyproject.toml")]
    guard_outputs(format_paths(given, "cobertura") | index, inputs)
    stored = load("gate")(**{name: value for name, value in given.items() if name not in FORMATS})
    try:
        write_formats(stored, format_paths(given))
    finally:
        terminal.show_report(stored, given["verbose"])
    raise typer.Exit(0 if stored.passed else 1)


@with_options(reports=argument("REPORT.json...", "Several are merged.", list[Path]), **FORMATS)
def report(given: dict[str, Any]) -> None:
    """Render JSON reports again, in any format. The exit status is 0 once they are written."""
    guard_outputs(format_paths(given), given["reports"])
    stored = load("load_report")(*given["reports"])
    write_formats(stored, format_paths(given))
    terminal.show_report(stored, given["verbose"])


@with_options(files=argument("COVERAGE...", "As `coverage run` has just written it.", list[Path]))
def stamp(given: dict[str, Any]) -> None:
    """Record in coverage data which code it was measured on. The gate can then tell when it is stale."""
    from ...gating.coverage_files import stamp_file

    for path in given["files"]:
        typer.echo(f"{path}: stamped with {stamp_file(path)} files as they are now")


@with_options(
    name=argument(
        "[NAME]", "A new operator, such as scaled_product; a case document; or a Triton file.", default="my_op"
    ),
    directory=option("--dir", "FOLDER", "Where to write the files.", Path),
    **shared("operator dtypes standard threshold reason device"),
    **DOCUMENT,
)
def scaffold(given: dict[str, Any]) -> None:
    """Write starter files for a rule, a document or kernels.

    A rule gets its spec and a test. A document gets a pytest file and a report script.
    Triton kernels get an operator file.
    """
    name = given.pop("name")
    if Path(name).suffix.lower() == ".py":
        wrapper = load("scaffold_wrapper")(name, given.get("directory"))
        print(f"Wrote {wrapper}. Write its golden, and check it with:")
        print(f"  hp-verify bench {shlex.quote(str(wrapper))} --correctness-only")
        return
    if is_markdown(Path(name)) or any(map(given.get, ("call", "reference", "adapter"))):
        written, programs = load("scaffold_document")(name, **given), ("pytest", "python")
    else:
        written, programs = load("scaffold")(name, given.get("directory", Path())), ("hp-verify layouts", "pytest")
    print(f"Wrote {written[0]} and {written[1]}. Check them with:")
    for program, path in zip(programs, written):
        print(f"  {program} {shlex.quote(str(path))}")


@with_options(name=argument("[NAME]", "An operator, to list its calls.", str, None), **shared("json"))
def list_operators(given: dict[str, Any]) -> None:
    """List the built-in operators, or one operator's calls."""
    if "name" in given:
        calls = load("list_calls")(given["name"])
        terminal.show_calls(calls)
        _write_rows(given.get("json"), "calls", calls)
        return
    operators = load("list_operators")()
    terminal.show_operators(operators)
    _write_rows(given.get("json"), "operators", operators)


@with_options(
    install_triton=switch("--install-triton", "Install a Triton for kernels on a CPU, and leave any other as it is."),
    **shared("json"),
)
def doctor(given: dict[str, Any]) -> None:
    """Say what this machine can run, and how to mend it."""
    capabilities = load("doctor")(install_triton=given.get("install_triton", False))
    terminal.show_capabilities(capabilities)
    _write_rows(given.get("json"), "capabilities", capabilities)
    for capability in capabilities:
        if capability.required and not capability.available:
            raise UsageError(f"{capability.name}: {capability.detail}")


def _write_rows(path: Path | None, name: str, rows: list[Any]) -> None:
    if path is not None:
        write_atomically(path, strict_json({"schema": SCHEMA, name: list(map(asdict, rows))}))

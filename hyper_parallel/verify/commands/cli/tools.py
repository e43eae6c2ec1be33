"""``scaffold``, ``list`` and ``doctor``: the commands that verify nothing."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ...files.writing import write_atomically
from ...report import terminal
from ...results import SCHEMA
from ...results.errors import UsageError
from . import options as shared
from .running import load


def scaffold(
    name: Annotated[str, typer.Argument(help="A new operator, such as scaled_product; or a case document.")] = "my_op",
    directory: Annotated[Path | None, shared.option("--dir", "FOLDER", "Where to write the files.")] = None,
    operator: shared.As = None,
    call: shared.Call = None,
    reference: shared.Reference = None,
    adapter: shared.Adapter = None,
    input_range: shared.InputRange = None,
    dtype: shared.Dtypes = None,
    standard: shared.Standard = None,
    threshold: shared.Threshold = None,
    reason: shared.Reason = None,
    language: shared.Language = "en",
    device: shared.Device = "cpu",
) -> None:
    """Write starter files for a rule or a case document.

    A rule gets its spec and a test. A document gets a pytest file and a report script.
    """
    if name.lower().endswith((".md", ".markdown")) or call or reference or adapter:
        test, script = load("scaffold_document")(
            name,
            directory,
            operator=operator,
            call=call,
            reference=reference,
            adapter=adapter,
            input_range=input_range,
            dtypes=dtype or (),
            standard=standard,
            threshold=threshold,
            reason=reason,
            language=language,
            device=device,
        )
        written, commands = (test, script), (["pytest", str(test)], ["python", str(script)])
    else:
        rule, test = written = load("scaffold")(name, directory or Path())
        commands = ["hp-verify", "layouts", str(rule)], ["pytest", str(test)]
    print(f"Wrote {written[0]} and {written[1]}. Check them with:")
    for command in commands:
        print(f"  {shlex.join(command)}")


def list_operators(json_file: shared.Json = None) -> None:
    """List the built-in operators."""
    operators = load("list_operators")()
    terminal.show_operators(operators)
    _write_rows(json_file, "operators", operators)


def doctor(json_file: shared.Json = None) -> None:
    """Say what this machine can run."""
    capabilities = load("doctor")()
    terminal.show_capabilities(capabilities)
    _write_rows(json_file, "capabilities", capabilities)
    for capability in capabilities:
        if capability.required and not capability.available:
            raise UsageError(f"{capability.name}: {capability.detail}")


def _write_rows(path: Path | None, name: str, rows: list[Any]) -> None:
    if path is not None:
        write_atomically(path, json.dumps({"schema": SCHEMA, name: [asdict(row) for row in rows]}, indent=2) + "\n")

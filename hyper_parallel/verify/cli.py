"""``hp-verify``: thin commands over ``api``, which is imported only once a command runs."""

import json
import os
import shlex
import signal
import sys
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from . import starter
from .errors import UsageError
from .report import terminal
from .report.files import require_writable, write_atomically
from .results import SCHEMA, Report

app = typer.Typer(
    help="Verify layout rules and fused kernels. Exit status: 0 all passed, 1 a finding, 2 bad usage or input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text)


Targets = Annotated[
    list[str] | None,
    typer.Argument(metavar="[TARGET]...", help="Operator names, rule files or kernel files. Default: all built in."),
]
As = Annotated[str | None, _option("--as", "NAME", "The operator of a rule file that does not name its own.")]
Meshes = Annotated[
    list[str] | None, _option("--mesh", "2x4", "A mesh to replay on, in place of the defaults. Repeatable.")
]
Effort = Annotated[float | None, _option("--effort", "N", "Scale the number of cases. 1 is about two seconds a rule.")]
Jobs = Annotated[
    int | None, _option("--jobs", "N", "Processes for layout replay; 0 stays in this one, for a debugger.")
]
Cards = Annotated[list[int] | None, _option("--num-cards", "N", "Ranks, from 1 to 8. Repeatable. Default: 2 and 4.")]
Dtypes = Annotated[list[str] | None, _option("--dtype", "D", "fp16, bf16 or fp32. Repeatable. Default: all three.")]
Device = Annotated[str, _option("--device", "cpu|cuda|npu", "Where real ranks run.")]
Seed = Annotated[int, _option("--seed", "N", "Chooses the values and the sampled cases.")]
Timeout = Annotated[float, _option("--timeout", "SECONDS", "For one case.")]
Json = Annotated[Path | None, _option("--json", "FILE", "Also write the result as JSON.")]


@app.command()
def run(
    targets: Targets = None,
    operator: As = None,
    mesh: Meshes = None,
    effort: Effort = None,
    jobs: Jobs = None,
    num_cards: Cards = None,
    dtype: Dtypes = None,
    device: Device = "cpu",
    seed: Seed = 0,
    timeout: Timeout = 60,
    json_file: Json = None,
) -> None:
    """Replay layout rules, then check fused kernels on real ranks."""
    _verify(
        lambda api: api.run,
        targets,
        json_file,
        operator=operator,
        meshes=mesh or (),
        effort=effort,
        # Asking for a card's presence loads its runtime, and after that nothing may fork.
        jobs=_jobs(jobs) if device == "cpu" else 0,
        num_cards=num_cards or (),
        dtypes=dtype or (),
        device=device,
        seed=seed,
        timeout=timeout,
    )


@app.command()
def layouts(
    targets: Targets = None,
    operator: As = None,
    mesh: Meshes = None,
    effort: Effort = None,
    jobs: Jobs = None,
    case: Annotated[
        list[str] | None, _option("--case", "CASE", "Replay only this case, from a finding. Repeatable.")
    ] = None,
    missed: Annotated[
        bool, typer.Option("--missed", help="List refused inputs that have a valid output layout.")
    ] = False,
    seed: Seed = 0,
    timeout: Timeout = 60,
    json_file: Json = None,
) -> None:
    """Replay layout rules on simulated ranks."""
    _verify(
        lambda api: api.check_layouts,
        targets,
        json_file,
        operator=operator,
        meshes=mesh or (),
        effort=effort,
        jobs=_jobs(jobs),
        cases=case or (),
        missed=missed,
        seed=seed,
        timeout=timeout,
    )


@app.command()
def precision(
    targets: Targets = None,
    num_cards: Cards = None,
    dtype: Dtypes = None,
    device: Device = "cpu",
    seed: Seed = 0,
    timeout: Timeout = 60,
    json_file: Json = None,
) -> None:
    """Check fused kernels on real ranks: computation, communication, and both."""
    _verify(
        lambda api: api.check_precision,
        targets,
        json_file,
        num_cards=num_cards or (),
        dtypes=dtype or (),
        device=device,
        seed=seed,
        timeout=timeout,
    )


@app.command()
def scaffold(
    name: Annotated[str, typer.Argument(help="The new operator, such as scaled_product.")] = "my_op",
    directory: Annotated[Path, _option("--dir", "FOLDER", "Where to write the files.")] = Path(),
) -> None:
    """Write a rule with its spec, and a test, that pass as written."""
    rule, test = starter.scaffold(name, directory)
    print(f"Wrote {rule} and {test}. Check them with:")
    print(f"  {shlex.join(['hp-verify', 'layouts', str(rule)])}\n  {shlex.join(['pytest', str(test)])}")


@app.command("list")
def list_operators(json_file: Json = None) -> None:
    """List the built-in operators."""
    operators = _api().list_operators()
    terminal.show_operators(operators)
    _write_rows(json_file, "operators", operators)


@app.command()
def doctor(json_file: Json = None) -> None:
    """Say what this machine can run."""
    capabilities = _api().doctor()
    terminal.show_capabilities(capabilities)
    _write_rows(json_file, "capabilities", capabilities)
    for capability in capabilities:
        if capability.required and not capability.available:
            raise UsageError(f"{capability.name}: {capability.detail}")


def _verify(
    choose: Callable[[ModuleType], Callable[..., Report]],
    targets: list[str] | None,
    json_file: Path | None,
    **options: Any,
) -> None:
    if json_file is not None:
        if any(Path(target).resolve() == json_file.resolve() for target in targets or ()):
            raise UsageError(f"--json {json_file} would overwrite a target")
        require_writable(json_file)
    with terminal.progress_bar() as update:
        report = choose(_api())(targets or (), progress=update, **options)
    try:
        if json_file is not None:
            write_atomically(json_file, report.to_json())
    finally:
        terminal.show_report(report)
    raise typer.Exit(0 if report.passed else 1)


def _write_rows(path: Path | None, name: str, rows: list[Any]) -> None:
    if path is not None:
        write_atomically(path, json.dumps({"schema": SCHEMA, name: [asdict(row) for row in rows]}, indent=2) + "\n")


def _jobs(requested: int | None) -> int:
    if requested is not None and requested < 0:
        raise UsageError(f"--jobs must be 0 or more, not {requested}")
    if sys.platform != "linux":  # elsewhere, a fork after importing torch is not safe
        return 0
    return min(len(os.sched_getaffinity(0)), 8) if requested is None else requested


def _api() -> ModuleType:
    # Where torch_npu is installed and CANN is not, its autoload would stop torch itself from importing.
    os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    try:
        from . import api
    except (ImportError, OSError, RuntimeError) as error:
        raise UsageError(f"this environment is unusable: {error}") from error
    return api


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # unwinds, and so ends the ranks
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="hp-verify")
    except UsageError as error:
        print(f"hp-verify: error: {error}", file=sys.stderr)
        sys.exit(2)

"""``hp-verify``: thin commands over the Python API, which is imported only once a command runs."""

import os
import sys
from contextlib import nullcontext

import typer

from ...ranks import torchrun
from ...report.widgets import filter_streams, plain
from ...results.errors import UsageError
from . import tools, verifying
from .supervisor import supervised

app = typer.Typer(
    help="Verify layout rules and fused kernels. Exit status: 0 all passed, 1 a finding, 2 bad usage or input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    verifying.run,
    verifying.layouts,
    verifying.infer,
    verifying.precision,
    verifying.bench,
    verifying.program,
    verifying.compare,
):
    app.command()(command)
for command in (tools.gate, tools.report, tools.stamp, verifying.limits, tools.scaffold):
    app.command()(command)
app.command("list")(tools.list_operators)
app.command()(tools.doctor)


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    filter_streams()
    os.environ.pop("HYPER_PARALLEL_PLATFORM", None)  # it is for programs; rules are replayed on torch tensors
    try:
        supervised(_status)
    except UsageError as error:
        sys.exit(_refuse(error))


def _status() -> int:
    try:
        launch = torchrun.Launch.found()
        if launch and launch.rank:
            return torchrun.serve(launch)
        with torchrun.coordinating(launch) if launch else nullcontext():
            app(prog_name="hp-verify")
    except UsageError as error:
        return _refuse(error)
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def _refuse(error: UsageError) -> int:
    print(f"hp-verify: error: {plain(str(error))}", file=sys.stderr)
    return 2

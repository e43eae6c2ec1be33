"""``run``, ``layouts`` and ``precision``."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ...results.errors import UsageError
from . import options as shared
from .options import option
from .outputs import Outputs, with_outputs
from .running import load, verify

Meshes = Annotated[list[str] | None, option("--mesh", "2x4", "A mesh to replay on, not the defaults. Repeatable.")]
Effort = Annotated[float | None, option("--effort", "N", "Scale the number of cases. 1 is about two seconds a rule.")]
Jobs = Annotated[int | None, option("--jobs", "N", "Processes for layout replay; 0 stays in this one, for a debugger.")]
Cards = Annotated[list[int] | None, option("--num-cards", "N", "Ranks, from 1 to 8. Repeatable. Default: 2 and 4.")]
Host = Annotated[str | None, option("--host", "PATH|torch", "Check an upstream checkout, or PyTorch's DTensor.")]
Scripts = Annotated[
    Path | None, option("--scripts", "FOLDER", "With --host: write a standalone script for each finding.")
]
Mutants = Annotated[bool, typer.Option("--mutants", help="Score each rule by the small changes to it that are caught.")]
Save = Annotated[Path | None, option("--save", "FOLDER", "Write each failing case's tensors there.")]


@with_outputs
def run(
    targets: shared.Targets = None,
    operator: shared.As = None,
    mesh: Meshes = None,
    effort: Effort = None,
    mutants: Mutants = False,
    jobs: Jobs = None,
    num_cards: Cards = None,
    dtype: shared.Dtypes = None,
    backend: shared.Backend = None,
    standard: shared.Standard = None,
    rtol: shared.Rtol = None,
    atol: shared.Atol = None,
    threshold: shared.Threshold = None,
    reason: shared.Reason = None,
    call: shared.Call = None,
    reference: shared.Reference = None,
    adapter: shared.Adapter = None,
    input_range: shared.InputRange = None,
    language: shared.Language = "en",
    save: Save = None,
    device: shared.Device = "cpu",
    seed: shared.Seed = 0,
    timeout: shared.Timeout = 60,
    shard: shared.Shard = None,
    changed_since: shared.ChangedSince = None,
    *,
    outputs: Outputs,
) -> None:
    """Replay layout rules, then check fused kernels on real ranks."""
    # Asking for a card's presence loads its runtime, and after that nothing may fork.
    jobs = _jobs(jobs) if device == "cpu" else 0
    _verify("run", locals())


@with_outputs
def layouts(
    targets: shared.Targets = None,
    operator: shared.As = None,
    mesh: Meshes = None,
    effort: Effort = None,
    mutants: Mutants = False,
    jobs: Jobs = None,
    host: Host = None,
    scripts: Scripts = None,
    case: shared.Cases = None,
    missed: Annotated[
        bool, typer.Option("--missed", help="List refused inputs that have a valid output layout.")
    ] = False,
    seed: shared.Seed = 0,
    timeout: shared.Timeout = 60,
    shard: shared.Shard = None,
    changed_since: shared.ChangedSince = None,
    *,
    outputs: Outputs,
) -> None:
    """Replay layout rules on simulated ranks."""
    if scripts is not None and host is None:
        raise UsageError("--scripts is for the findings on another host; add --host")
    jobs = _jobs(jobs)
    _verify("check_layouts", locals())


@with_outputs
def precision(
    targets: shared.Targets = None,
    operator: shared.As = None,
    num_cards: Cards = None,
    dtype: shared.Dtypes = None,
    backend: shared.Backend = None,
    case: shared.Cases = None,
    standard: shared.Standard = None,
    rtol: shared.Rtol = None,
    atol: shared.Atol = None,
    threshold: shared.Threshold = None,
    reason: shared.Reason = None,
    call: shared.Call = None,
    reference: shared.Reference = None,
    adapter: shared.Adapter = None,
    input_range: shared.InputRange = None,
    language: shared.Language = "en",
    save: Save = None,
    device: shared.Device = "cpu",
    seed: shared.Seed = 0,
    timeout: shared.Timeout = 60,
    shard: shared.Shard = None,
    changed_since: shared.ChangedSince = None,
    *,
    outputs: Outputs,
) -> None:
    """Check kernels, operator files or case documents. Kernels run on real ranks, in three layers."""
    _verify("check_precision", locals())


def _verify(function: str, arguments: dict[str, Any]) -> None:
    """``arguments`` are the command's own. The function names the repeatable ones in the plural."""
    plurals = {"mesh": "meshes", "dtype": "dtypes", "case": "cases"}
    given = {plurals.get(name, name): value for name, value in arguments.items() if value is not None}
    outputs, scripts = given.pop("outputs"), given.pop("scripts", None)
    inputs = [*given.get("targets", ()), given.get("adapter")]
    verify(lambda **run: load(function)(**run, **given), outputs, inputs, scripts=scripts)


def _jobs(requested: int | None) -> int:
    if requested is not None and requested < 0:
        raise UsageError(f"--jobs must be 0 or more, not {requested}")
    if sys.platform != "linux":  # elsewhere, a fork after importing torch is not safe
        return 0
    return min(len(os.sched_getaffinity(0)), 8) if requested is None else requested

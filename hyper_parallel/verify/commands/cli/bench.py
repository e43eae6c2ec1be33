"""``bench``."""

from pathlib import Path
from typing import Annotated

import typer

from . import options as shared
from .options import option
from .outputs import Outputs, with_outputs
from .running import load, verify


@with_outputs
def bench(
    target: Annotated[
        str, typer.Argument(metavar="OPERATOR.py", help="An operator file; or a kernel file or a built-in operator.")
    ],
    num_cards: Annotated[
        int | None, option("--num-cards", "N", "Ranks, from 1 to 8. Default: 2, or torchrun's.")
    ] = None,
    output: Annotated[Path | None, option("--output", "FILE.csv", "The times, a row for each case.")] = None,
    correctness_only: Annotated[bool, typer.Option("--correctness-only", help="Check, and do not time.")] = False,
    cases: Annotated[
        list[str] | None,
        typer.Option("--case", "--select", metavar="S=2048,H=1", help="Only these labels, or this number. Repeatable."),
    ] = None,
    warmup: Annotated[int, option("--warmup", "N", "Runs before the timed ones.")] = 5,
    repeats: Annotated[int, option("--repeats", "N", "Timed runs.")] = 50,
    baseline: Annotated[Path | None, option("--baseline", "OLD.json", "An earlier --json, to compare with.")] = None,
    fail_on_regression: Annotated[
        bool, typer.Option("--fail-on-regression", help="A case slower than the baseline is a finding.")
    ] = False,
    chart: Annotated[Path | None, option("--chart", "FILE.svg", "Time and speed-up by case.")] = None,
    standard: shared.Standard = None,
    rtol: shared.Rtol = None,
    atol: shared.Atol = None,
    threshold: shared.Threshold = None,
    reason: shared.Reason = None,
    backend: shared.Backend = None,
    shapes: Annotated[
        list[str] | None, option("--shape", "MxKxN", "One rank's sizes, for a kernel. Repeatable.")
    ] = None,
    dtype: Annotated[str | None, option("--dtype", "D", "For a kernel: fp16, bf16 (the default) or fp32.")] = None,
    device: shared.Device = "cpu",
    seed: shared.Seed = 0,
    timeout: shared.Timeout = 60,
    shard: shared.Shard = None,
    *,
    outputs: Outputs,
) -> None:
    """Check an operator file, then time it beside its golden. Each case is checked on every rank."""
    given = {name: value for name, value in locals().items() if value is not None and name != "outputs"}
    own = {"--output": output, "--chart": chart}
    verify(lambda **run: load("bench")(**run, **given), outputs, [target, baseline], own)

"""The commands that verify something."""

import os
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import typer

from ...checks.options import Options
from ...report import terminal
from ...report.formats import write_formats
from ...results.errors import UsageError
from .options import (
    DOCUMENT,
    FORMATS,
    OUTPUTS,
    REQUIRED,
    TOLERANCE,
    argument,
    option,
    repeatable,
    shared,
    switch,
    with_options,
)
from .running import format_paths, guard_outputs, load, verify

_REPLAY = shared("targets operator meshes effort mutants jobs")
_PRECISION = shared("num_cards dtypes backend") | TOLERANCE | DOCUMENT | shared("save device")
_COMMON = shared("seed timeout shard changed_since") | OUTPUTS
_UNUSED_SEED = option("--seed", "N", "Only recorded in the report: nothing here is random.", int, 0)


@with_options(**_REPLAY, **_PRECISION, **_COMMON)
def run(given: dict[str, Any]) -> None:
    """Replay layout rules, then check fused kernels on real ranks."""
    verify("run", given | {"jobs": _jobs(given)}, [*given.get("targets", ()), given.get("adapter")])


@with_options(
    **_REPLAY,
    host=option("--host", "PATH|torch|auto", "Check an upstream checkout, PyTorch's DTensor, or auto_redistribute."),
    scripts=option("--scripts", "FOLDER", "With --host: write a standalone script for each finding.", Path),
    **shared("cases"),
    missed=switch("--missed", "List refused inputs that have a valid output layout."),
    **_COMMON,
)
def layouts(given: dict[str, Any]) -> None:
    """Replay layout rules on simulated ranks."""
    if "scripts" in given and given.get("host", "auto") == "auto":
        raise UsageError("--scripts is for the findings on another host; add --host")
    verify("check_layouts", given | {"jobs": _jobs(given)}, given.get("targets", ()))


@with_options(
    target=argument("TARGET", "A file with a spec and no rule, or a function such as torch.roll."),
    output=option("--output", "RULE.py", "Save the rule file, and do not print it.", Path),
    layer=option("--for", "upstream|torch", "Write the rule for that layer."),
    host=option("--host", "PATH", "With --for upstream: the checkout to replay it on."),
    **shared("meshes effort jobs seed timeout"),
    **FORMATS,
)
def infer(given: dict[str, Any]) -> None:
    """Write a verified layout rule from a golden.

    Without --output, the rule file goes to standard output, and the report to standard error.
    """
    guard_outputs(format_paths(given, "output"), [given["target"]])
    arguments = {name: value for name, value in given.items() if name not in FORMATS} | {"jobs": _jobs(given)}
    with redirect_stdout(sys.stdout if "output" in given else sys.stderr):
        with terminal.progress_bar() as progress:
            report = load("infer_rule")(**arguments, progress=progress)
        try:
            write_formats(report, format_paths(given))
        finally:
            terminal.show_report(report, given["verbose"])
    if report.passed:
        print(f"Wrote {given['output']}" if "output" in given else report.inferred.rstrip())
    raise typer.Exit(0 if report.passed else 1)


@with_options(**shared("targets operator cases"), **_PRECISION, **_COMMON)
def precision(given: dict[str, Any]) -> None:
    """Check kernels, operator files or case documents. Kernels run on real ranks, in three layers."""
    verify("check_precision", given, [*given.get("targets", ()), given.get("adapter")])


@with_options(
    target=argument("OPERATOR.py", "An operator file; or a kernel file or a built-in operator."),
    num_cards=option("--num-cards", "N", "Ranks, from 1 to 8. Default: 2, or torchrun's.", int),
    output=option("--output", "FILE.csv", "The times, a row for each case.", Path),
    correctness_only=switch("--correctness-only", "Check, and do not time."),
    cases=repeatable("--case --select", "S=2048,H=1", "Only these labels, or this number."),
    warmup=option("--warmup", "N", "Runs before the timed ones.", int, Options.warmup),
    repeats=option("--repeats", "N", "Timed runs.", int, Options.repeats),
    baseline=option("--baseline", "OLD.json", "An earlier --json, to compare with.", Path),
    fail_on_regression=switch("--fail-on-regression", "A case slower than the baseline is a finding."),
    chart=option("--chart", "FILE.svg", "Time and speed-up by case.", Path),
    **TOLERANCE,
    shapes=repeatable("--shape", "MxKxN", "One rank's sizes, for a kernel."),
    dtype=option("--dtype", "D", "For a kernel: fp16, bf16 (the default) or fp32."),
    **shared("backend device seed timeout shard"),
    **OUTPUTS,
)
def bench(given: dict[str, Any]) -> None:
    """Check an operator file, then time it beside its golden. Each case is checked on every rank."""
    verify("bench", given, [given["target"], given.get("baseline")])


@with_options(
    script=argument("SCRIPT.py", "An ordinary torchrun script."),
    args=argument("[-- ARGS]", "The script's arguments.", list[str], None),
    num_cards=option("--num-cards", "N", "Ranks, from 2 to 8. Default: 2, or torchrun's.", int),
    reference=option("--reference", "OTHER.py", "What to run on one rank, if not the script."),
    reference_args=option("--reference-args", "TEXT", "The arguments on one rank, in place of the script's."),
    steps=option("--steps", "N", "Stop after so many steps of the optimizer.", int),
    own_dtypes=switch("--own-dtypes", "Do not widen to fp64; measure the allowance, as on cards."),
    **shared("device seed timeout"),
    **OUTPUTS,
)
def program(given: dict[str, Any]) -> None:
    """Check a whole script against itself on one rank."""
    verify("check_program", given, [given["script"], given.get("reference")])


@with_options(
    actual=argument("ACTUAL", "A .npy, .npz, .pt, .safetensors or raw .bin file, or a folder."),
    golden=argument("GOLDEN", "The right values. Tensors are paired by name."),
    reference=option("--reference", "PATH", "A trusted result in the actual's precision, for l0-l2 and cann."),
    tensors=repeatable("--tensor", "NAME", "Only this tensor."),
    dtype=option("--dtype", "D", "The dtype of raw files, such as fp16, e4m3 or int8."),
    golden_dtype=option("--golden-dtype", "D", "The raw golden's, if it is wider."),
    shape=option("--shape", "4x8", "The shape of raw files. One size may be -1."),
    format=option("--format", "F", "Whose limits apply, if not the dtype's: hifloat32, e4m3, e5m2, fp4..."),
    wide_golden=switch("--wide-golden", "Let allclose and exact round a golden of a wider float type."),
    **TOLERANCE,
    equal_nan=switch("--equal-nan/--no-equal-nan", "Whether NaN matches NaN in the same place.", True),
    seed=_UNUSED_SEED,
    **OUTPUTS,
)
def compare(given: dict[str, Any]) -> None:
    """Compare two saved tensors, or two sets of them. The default standard is allclose, and snr for FP8 and FP4."""
    inputs = [given[name] for name in ("actual", "golden", "reference") if given.get(name)]
    for name, path in format_paths(given).items():
        if path.is_file() and path.suffix not in (".json", ".html", ".xml", ".md"):
            for folder in (each for each in inputs if Path(each).resolve() in path.resolve().parents):
                raise UsageError(f"--{name} {path} would overwrite a file of {folder}")
    verify("compare_files", given, inputs)


@with_options(
    operator=argument("OPERATOR", "A fused operator, such as all_gather_matmul."),
    chips=repeatable("--chip", "A2|A3|950", "Or a device's name, as Ascend910B3.", default=REQUIRED),
    num_cards=option("--num-cards", "N", "The size of the group.", int, REQUIRED),
    sizes=option(
        "--sizes", "m=M,k=K,n=N", "On one rank, x1 is (m, k) and x2 has n columns. MoE: experts, top_k.", str, REQUIRED
    ),
    dtype=option("--dtype", "D", "Such as fp16, bf16, int8, e4m3 or fp4.", default="bf16"),
    weight_dtype=option("--weight-dtype", "D", "A quantised weight's, if it differs."),
    output_dtype=option("--output-dtype", "D", "A quantised form's result."),
    scales=option("--scales", "tensor|token|mx|block", "A quantised form's scales."),
    backward=switch("--backward", "Also the fused call that backward makes."),
    seed=_UNUSED_SEED,
    **OUTPUTS,
)
def limits(given: dict[str, Any]) -> None:
    """Check one call against an Ascend chip's documented limits. It needs no card."""
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,18})\s*", word) for word in given["sizes"].split(",")]
    sizes = {pair[1].lower(): int(pair[2]) for pair in pairs if pair}
    if len(sizes) != len(pairs):
        raise UsageError(f"--sizes must give each size once, as m=128,k=512,n=256; not {given['sizes']!r}")
    verify("check_limits", given | {"sizes": sizes}, [])


def _jobs(given: dict[str, Any]) -> int:
    """A fork is safe only on Linux, and only until a card's runtime is loaded, which asking for cards does."""
    if sys.platform != "linux" or given.get("device", "cpu") != "cpu":
        return 0
    return given.get("jobs", min(len(os.sched_getaffinity(0)), 8))

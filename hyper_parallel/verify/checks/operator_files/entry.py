"""The pipeline's way in: from operator targets and options to jobs."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ...loading.targets import OperatorTarget
from ...results.errors import UsageError
from ...results.operators import OperatorCheck
from ...results.report import Shard
from ..job import Context, Job
from ..options import Options
from .baseline import LEAST_SAMPLES, Baseline
from .check import OperatorJob, OperatorRun
from .messages import FIXED_TOLERANCE

_BENCH_FLAGS = (
    "backend",
    "dtypes",
    "baseline",
    "warmup",
    "repeats",
    "shapes",
    "correctness_only",
    "fail_on_regression",
)


def plan(targets: Sequence[OperatorTarget], options: Options) -> Iterator[Job]:
    if options.fail_on_regression and options.repeats < LEAST_SAMPLES:
        raise UsageError(f"--fail-on-regression needs at least {LEAST_SAMPLES} timed runs, to measure the noise")
    if options.standard is None and options.threshold is not None:
        raise UsageError("--threshold needs --standard mere-mare, cann or snr")
    if options.standard is None and max(options.rtol or 0, options.atol or 0) > FIXED_TOLERANCE and not options.reason:
        raise UsageError(f"a tolerance looser than {FIXED_TOLERANCE:g} needs a written reason (--reason)")
    baseline = None if options.baseline is None else Baseline(Path(options.baseline))
    is_bench, sizes = options.command == "bench", options.group_sizes()
    shard = Shard.parse(options.shard) if is_bench and options.shard is not None else None  # it divides the cases
    own = options if is_bench else Options()
    built_in = {"backend": own.backend, "shapes": list(map(_shape, own.shapes)), "dtype": next(iter(own.dtypes), None)}
    for target in targets:
        command = options.command_for(own.command, [*target.words, *own.flags(*_BENCH_FLAGS)])
        for size in sizes[:1] if is_bench else sizes:
            job = OperatorJob(target.source, size, options, command, built_in, baseline, shard)
            yield Job(partial(_run, job), target.path)


def _run(job: OperatorJob, context: Context) -> list[OperatorCheck]:
    advance = partial(context.advance, f"{job.command[1]}: {Path(job.target).name}")
    return [OperatorRun(job, context.server, advance).run()]


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})+", text):
        raise UsageError(f"a shape is one rank's sizes, as 64x512x128, not {text!r}")
    return tuple(map(int, re.split("[x,]", text)))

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
from .baseline import Baseline
from .launcher import OperatorOptions, check_operator_file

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
    is_bench, sizes = options.command == "bench", options.group_sizes()
    for target in targets:
        for size in sizes[:1] if is_bench else sizes:
            own = _options(options, size)
            yield Job(partial(_run, target, own, options), target.path)


def _options(options: Options, size: int) -> OperatorOptions:
    own = OperatorOptions(
        size,
        options.device,
        options.seed,
        options.timeout,
        options.tolerance,
        options.cases,
        options.warmup * options.is_timed,
        options.repeats * options.is_timed,
        None if options.baseline is None else Baseline(Path(options.baseline)),
        options.fail_on_regression,
        keep_going=options.keep_going,
    )
    if options.command == "bench":  # its shards divide the cases
        own.shard = None if options.shard is None else Shard.parse(options.shard)
        dtype = next(iter(options.dtypes), None)
        own.built_in = {"backend": options.backend, "shapes": list(map(_shape, options.shapes)), "dtype": dtype}
    return own


def _run(target: OperatorTarget, own: OperatorOptions, options: Options, context: Context) -> list[OperatorCheck]:
    name = "bench" if options.command == "bench" else "precision"
    command = options.command_for(name, [*target.words, *(options.flags(*_BENCH_FLAGS) if name == "bench" else ())])
    advance = partial(context.advance, f"{name}: {Path(target.source).name}")
    return [check_operator_file(target.source, own, command, context.server, advance)]


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})+", text):
        raise UsageError(f"a shape is one rank's sizes, as 64x512x128, not {text!r}")
    return tuple(map(int, re.split("[x,]", text)))

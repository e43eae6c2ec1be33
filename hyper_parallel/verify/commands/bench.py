"""``bench``. It imports no torch: the ranks have it, and the parent only steers them."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..checks.operator_files import OperatorOptions, check_operator_file
from ..checks.operator_files.baseline import Baseline
from ..files.fingerprints import name_of, names_of
from ..files.record import Recording, recorded
from ..files.sources import parsed
from ..files.writing import require_writable, write_atomically
from ..ranks import ForkServer, joined_ranks
from ..ranks.world_sizes import written_sizes
from ..report.chart import timing_chart
from ..report.timing_csv import timing_csv
from ..results import Report, environment
from ..results.errors import UsageError
from .checks import DEFAULT_TIMEOUT, Progress, Recheck, check_seed_and_timeout, common_words, group_sizes, tolerance_of
from .repeating import repeatable
from .shards import parse_shard

WARMUP, REPEATS = 5, 50
_MAX_RUNS = 1_000_000

PathLike = str | os.PathLike[str]


@repeatable
@recorded
def bench(
    target: PathLike,
    *,
    num_cards: int | None = None,
    output: PathLike | None = None,
    correctness_only: bool = False,
    cases: Sequence[str] = (),
    shard: str | None = None,
    warmup: int = WARMUP,
    repeats: int = REPEATS,
    baseline: PathLike | None = None,
    fail_on_regression: bool = False,
    chart: PathLike | None = None,
    standard: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    threshold: float | None = None,
    reason: str | None = None,
    backend: str | None = None,
    shapes: Sequence[str] = (),
    dtype: str | None = None,
    device: str = "cpu",
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    recheck: Recheck | None = None,
) -> Report:
    """Check every case of an operator file on every rank, then time it beside its golden, and write the CSV.

    ``target`` may also be a kernel file or a built-in operator, which take ``shapes``, ``dtype`` and ``backend``.
    """
    check_seed_and_timeout(seed, timeout)
    if not (0 <= warmup <= _MAX_RUNS and 1 <= repeats <= _MAX_RUNS):
        raise UsageError(f"--warmup must be from 0, and --repeats from 1, to {_MAX_RUNS:,}; not {warmup} and {repeats}")
    if correctness_only and (baseline or chart):
        raise UsageError("--baseline and --chart need times, and --correctness-only takes none")
    if fail_on_regression and baseline is None:
        raise UsageError("--fail-on-regression needs --baseline OLD.json")
    if chart is not None and Path(chart).suffix.lower() != ".svg":
        raise UsageError(f"the chart is an SVG file, so its name must end in .svg, unlike {chart}")
    source = _source(target)
    for path in (Path(each) for each in (output, chart) if each is not None):
        if path.resolve() == Path(source).resolve():
            raise UsageError(f"{path} would overwrite the operator file")
        require_writable(path)
    if num_cards is None and isinstance(source, Path) and not joined_ranks():
        num_cards = next((size for size in written_sizes(source) if size > 1), None)
    options = OperatorOptions(
        group_sizes(() if num_cards is None else num_cards, device)[0],
        device,
        seed,
        timeout,
        tolerance_of(standard, rtol, atol, threshold, reason),
        [cases] if isinstance(cases, str) else cases,
        0 if correctness_only else warmup,
        0 if correctness_only else repeats,
        None if baseline is None else Baseline(Path(baseline)),
        fail_on_regression,
        built_in={"backend": backend, "shapes": [_shape(shape) for shape in shapes], "dtype": dtype},
        keep_going=recheck is not None,
    )
    flags = {"backend": backend, "dtype": dtype, "baseline": baseline}
    flags |= {"warmup": warmup if warmup != WARMUP else None, "repeats": repeats if repeats != REPEATS else None}  # type: ignore[dict-item]
    command = [
        *("hp-verify", "bench", f".{os.sep}{source}" if str(source).startswith("-") else str(source)),
        *(f"--{name}={value}" for name, value in flags.items() if value is not None),
        *(f"--shape={shape}" for shape in shapes),
        *["--correctness-only"] * correctness_only,
        *["--fail-on-regression"] * fail_on_regression,
        *common_words(seed, timeout, device),
        *options.tolerance.words(),
    ]
    options.shard = parse_shard(shard, [str(source)], options.size, device, list(options.cases))
    record, done = Recording.running(), 0.0
    record.include([source])

    def advance(share: float) -> None:
        nonlocal done
        done += share
        if progress is not None:
            progress(f"bench: {Path(source).name}", done)

    with ForkServer.borrowed() as server, record.helpers_of(source if isinstance(source, Path) else None) as files:
        check = check_operator_file(source, options, command, server, advance)
    if output is not None:
        write_atomically(Path(output), timing_csv(check))
    if chart is not None:
        write_atomically(Path(chart), timing_chart(check.to_dict()))
    code = {check.op: {"kernel": list(map(name_of, files))}} if files else {}
    report = Report(seed, environment(), operators=[check], code=code, shard=options.shard)
    report.targets, report.only = names_of([source]), list(options.cases)
    return report


def _source(target: PathLike) -> Path | str:
    """A name stays text. A file that is missing or is no Python is refused before any rank starts."""
    if isinstance(target, str) and re.fullmatch(r"\w[\w-]*", target) and not os.path.isfile(target):
        return target
    parsed(Path(target))
    return Path(target)


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9][0-9]{0,8}([x,][1-9][0-9]{0,8})+", text):
        raise UsageError(f"a shape is one rank's sizes, as 64x512x128, not {text!r}")
    return tuple(map(int, re.split("[x,]", text)))

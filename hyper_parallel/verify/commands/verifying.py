"""The commands that run cases. Each makes its ``Options``, and goes through the pipeline."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checks.job import Progress
from ..checks.options import NAMED_HOSTS, Meshes, Options, PathLike, Recheck
from ..files.record import recorded
from ..files.sources import parsed
from ..files.writing import require_writable, write_atomically
from ..gating.known import file as known_file
from ..gating.known.accepting import accept_known, recheck_of
from ..loading.loader import Given
from ..loading.targets import ProgramTarget, bench_target, word_for
from ..pipeline.checkout import run_in_checkout
from ..pipeline.repeating import repeatable
from ..pipeline.stages import run_pipeline
from ..ranks import joined_ranks
from ..ranks.world_sizes import written_sizes
from ..report.chart import timing_chart
from ..report.terminal import as_text
from ..report.timing_csv import timing_csv
from ..results import Report
from ..results.errors import UsageError

if TYPE_CHECKING:
    from ..specs import OpSpec

#: The keywords that ``run`` and ``check_precision`` take besides their own.
_PRECISION_OPTIONS = {
    *("num_cards", "dtypes", "device", "backend", "cases", "save", "recheck"),
    *("standard", "rtol", "atol", "threshold", "reason"),
    *("call", "reference", "adapter", "input_range", "language"),
}
_NOT_OPTIONS_OF_BENCH = ("target", "num_cards", "output", "chart", "dtype")


@repeatable
@recorded
def run(
    targets: Given = (),
    *,
    operator: str | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    mutants: bool = False,
    shard: str | None = None,
    changed_since: str | None = None,
    seed: int = 0,
    timeout: float = Options.timeout,
    jobs: int = 0,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Replay the targets' layout rules, then check the rest on real ranks. ``options`` are ``check_precision``'s.

    With ``changed_since``, a branch or a commit, only the targets that the changes against it can affect are checked.
    """
    return _verify("run", **locals())


@repeatable
@recorded
def check_layouts(
    targets: Given = (),
    *,
    operator: str | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    mutants: bool = False,
    cases: Sequence[str] = (),
    missed: bool = False,
    host: PathLike | None = None,
    shard: str | None = None,
    changed_since: str | None = None,
    seed: int = 0,
    timeout: float = Options.timeout,
    jobs: int = 0,
    progress: Progress | None = None,
    recheck: Recheck | None = None,
) -> Report:
    """Replay the targets' layout rules on simulated ranks: in this process, or in ``jobs`` forked ones.

    ``host`` is "torch" for PyTorch's DTensor, or the path of an upstream checkout. The default is this project's layer,
    and "auto" is that under ``auto_redistribute``.
    """
    return _verify("layouts", options={}, **locals())


@repeatable
@recorded
def check_precision(
    targets: Given = (),
    *,
    operator: str | None = None,
    shard: str | None = None,
    changed_since: str | None = None,
    seed: int = 0,
    timeout: float = Options.timeout,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Check kernels in three layers, operator files and case documents, on real ranks.

    The options are the command's: ``num_cards``, ``dtypes``, ``device``, ``backend``, ``cases`` and ``save``;
    ``standard``, ``rtol``, ``atol``, ``threshold`` and ``reason``; and for a case document ``call``, ``reference``,
    ``adapter``, ``input_range`` and ``language``.
    """
    return _verify("precision", **locals())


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
    warmup: int = Options.warmup,
    repeats: int = Options.repeats,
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
    timeout: float = Options.timeout,
    progress: Progress | None = None,
    recheck: Recheck | None = None,
) -> Report:
    """Check every case of an operator file on every rank, then time it beside its golden, and write the CSV.

    ``target`` may also be a kernel file or a built-in operator, which take ``shapes``, ``dtype`` and ``backend``.
    """
    keywords = {name: value for name, value in locals().items() if name not in _NOT_OPTIONS_OF_BENCH}
    if correctness_only and (baseline or chart):
        raise UsageError("--baseline and --chart need times, and --correctness-only takes none")
    if chart is not None and Path(chart).suffix.lower() != ".svg":
        raise UsageError(f"the chart is an SVG file, so its name must end in .svg, unlike {chart}")
    for path in (Path(each) for each in (output, chart) if each is not None):
        if path.resolve() == Path(target).resolve():
            raise UsageError(f"{path} would overwrite the operator file")
        require_writable(path)
    if num_cards is None and (file := bench_target(target).path) and not joined_ranks():
        num_cards = next((size for size in written_sizes(file) if size > 1), None)
    sizes = () if num_cards is None else num_cards
    report = _verify("bench", [target], {"num_cards": sizes, "dtypes": dtype or ()}, **keywords)
    if output is not None:
        write_atomically(Path(output), timing_csv(report.operators[0]))
    if chart is not None:
        write_atomically(Path(chart), timing_chart(report.operators[0].to_dict()))
    return report


def assert_rule(target: "PathLike | OpSpec", *, known: PathLike | None = None, **options: Any) -> Report:
    """Replay the rule of an operator name, a rule file or a spec, and fail with the findings.

    The options are those of ``check_layouts``, such as ``meshes=["2x4"]``. ``known`` is a file of accepted findings.
    """
    __tracebackhide__ = True
    return _asserted(partial(check_layouts, [target], **options), known)


@repeatable
@recorded
def check_program(
    script: PathLike,
    args: str | Sequence[str] = (),
    *,
    num_cards: int | None = None,
    reference: PathLike | None = None,
    reference_args: str | Sequence[str] | None = None,
    steps: int | None = None,
    own_dtypes: bool = False,
    device: str = "cpu",
    seed: int = 0,
    timeout: float = Options.timeout,
    progress: Progress | None = None,
    recheck: Recheck | None = None,
) -> Report:
    """Run a torchrun script on one rank, or run ``reference``, and then on ``num_cards``, and compare each step.

    ``reference_args`` take the place of ``args`` on one rank. ``own_dtypes`` does not widen the work to fp64.
    """
    path, other = Path(script), None if reference is None else Path(reference)
    for file in filter(None, (path, other)):
        parsed(file)
    one_rank = None if reference_args is None else _words(reference_args)
    target = ProgramTarget((word_for(path),), path, _words(args), other, one_rank)
    sizes = () if num_cards is None else (num_cards,)
    options = Options(
        command="program", num_cards=sizes, steps=steps, own_dtypes=own_dtypes, device=device, seed=seed,
        timeout=timeout, recheck=recheck,
    )  # fmt: skip
    return run_pipeline([target], options, progress)


def assert_program(
    script: PathLike, args: str | Sequence[str] = (), *, known: PathLike | None = None, **options: Any
) -> Report:
    """Check a script against itself on one rank, and fail with the finding. The options are ``check_program``'s."""
    __tracebackhide__ = True
    return _asserted(partial(check_program, script, args, **options), known)


def _asserted(check: Callable[..., Report], known: PathLike | None) -> Report:
    __tracebackhide__ = True
    report = check(recheck=None if known is None else recheck_of(known_file.read(Path(known))))
    if known is not None:
        accept_known(report, known)
    if not report.passed:
        raise AssertionError(f"{report.verdict}\n{as_text(report.new_findings)}")
    return report


def _words(given: str | Sequence[str]) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(given) if isinstance(given, str) else map(str, given))
    except ValueError as error:
        raise UsageError(f"the arguments {given!r} cannot be split: {error}") from error


def _verify(command: str, targets: Any, options: dict[str, Any], progress: Progress | None, **keywords: Any) -> Report:
    for name in options.keys() - _PRECISION_OPTIONS:
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    is_several = isinstance(targets, Iterable) and not isinstance(targets, str)
    given, checked = list(targets) if is_several else [targets], Options(command=command, **keywords, **options)
    if checked.host not in (None, *NAMED_HOSTS):
        return run_in_checkout(given, checked, progress)
    return run_pipeline(given, checked, progress)

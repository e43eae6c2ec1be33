"""``run``, ``layouts`` and ``precision``. The job imports torch, so it is loaded after the fork server has started."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from ..files.record import recorded
from ..ranks import ForkServer
from ..results import Report
from ..results.errors import UsageError
from .checks import DEFAULT_TIMEOUT, Progress, Recheck
from .repeating import repeatable
from .request import PrecisionRequest

if TYPE_CHECKING:
    from ..specs import OpSpec

Targets = Sequence["str | os.PathLike[str] | OpSpec"]
Meshes = Sequence[str | Sequence[int]]


@repeatable
@recorded
def run(
    targets: Targets = (),
    *,
    operator: str | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    mutants: bool = False,
    shard: str | None = None,
    changed_since: str | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    jobs: int = 0,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Replay the targets' layout rules, then check the rest on real ranks. ``options`` are ``check_precision``'s.

    With ``changed_since``, a branch or a commit, only the targets that the changes against it can affect are checked.
    """
    from .job import Job
    from .layout_options import layout_options

    request = PrecisionRequest(**options)
    about = ("run", list(meshes), effort, mutants)
    job = Job(targets, operator, seed, timeout, progress, request, shard, about, changed_since)
    job.choose(["rule", "kernel"])
    replay = layout_options(meshes, effort, jobs, recheck=request.recheck)
    steps = job.precision_steps(survey=not targets)
    # Made first, so that it imports torch while the layouts are replayed.
    with ForkServer.borrowed() if steps else nullcontext() as server:
        job.expect(len(job.rules) + len(steps))
        job.check_layouts(replay, mutants)
        for step in steps:
            assert server is not None
            step(server)
    return job.report


@repeatable
@recorded
def check_layouts(
    targets: Targets = (),
    *,
    operator: str | None = None,
    meshes: Meshes = (),
    effort: float | None = None,
    mutants: bool = False,
    cases: Sequence[str] = (),
    missed: bool = False,
    host: str | os.PathLike[str] | None = None,
    shard: str | None = None,
    changed_since: str | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    jobs: int = 0,
    progress: Progress | None = None,
    recheck: Recheck | None = None,
) -> Report:
    """Replay the targets' layout rules on simulated ranks: in this process, or in ``jobs`` forked ones.

    ``host`` is "torch" for PyTorch's DTensor, or the path of an upstream checkout. The default is this project's layer.
    """
    if mutants and (cases or host is not None):
        raise UsageError("--mutants is for a whole rule on this project's layer, without --case and --host")
    if host is not None:
        common: dict[str, Any] = {"operator": operator, "meshes": meshes, "effort": effort, "cases": cases}
        common |= {"missed": missed, "shard": shard, "seed": seed, "timeout": timeout}
        common |= {"jobs": jobs, "progress": progress, "recheck": recheck, "changed_since": changed_since}
        if host == "torch":
            from .pytorch import check_pytorch

            return check_pytorch(targets, **common)
        from .checkout import check_checkout

        return check_checkout(host, targets, **common)
    from .job import Job
    from .layout_options import layout_options

    about = ("layouts", list(meshes), effort, mutants, list(cases))
    job = Job(targets, operator, seed, timeout, progress, PrecisionRequest(), shard, about, changed_since)
    job.choose(
        ["rule"], lambda target: target.rule is not None, "has no layout rule; check it with `hp-verify precision`"
    )
    job.expect(len(job.rules))
    job.check_layouts(layout_options(meshes, effort, jobs, cases=cases, missed=missed, recheck=recheck), mutants)
    return job.report


@repeatable
@recorded
def check_precision(
    targets: Targets = (),
    *,
    operator: str | None = None,
    shard: str | None = None,
    changed_since: str | None = None,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Check kernels in three layers, operator files and case documents, on real ranks.

    The options are the command's: ``num_cards``, ``dtypes``, ``device``, ``backend``, ``cases`` and ``save``;
    ``standard``, ``rtol``, ``atol``, ``threshold`` and ``reason``; and for a case document ``call``, ``reference``,
    ``adapter``, ``input_range`` and ``language``.
    """
    request = PrecisionRequest(**options)
    with ForkServer.borrowed() as server:
        from .job import Job

        job = Job(targets, operator, seed, timeout, progress, request, shard, (), changed_since)
        job.choose(
            ["kernel"],
            lambda target: target.rule is None or (target.kernel is not None and target.rule.source is None),
            "is not a fused kernel; check a rule with `hp-verify layouts`",
        )
        steps = job.precision_steps(survey=not (targets or request.cases or request.backend or request.device != "cpu"))
        job.expect(len(steps))
        for step in steps:
            step(server)
    return job.report

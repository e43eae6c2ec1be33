"""Divides the check of each rule into lanes that can run side by side, and joins what they find."""

import gc
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..errors import UsageError, one_line
from ..geometry import Layout, Mesh
from ..results import Finding, LayoutCheck
from ..specs import OpSpec, moves
from .case import Case, Combination
from .findings import Found
from .lane import Lane, LaneResult, run_lane
from .replay import Subject
from .values import Problem
from .workers import run_in_workers

DEFAULT_MESHES = tuple(map(Mesh, [(2,), (3,), (2, 2), (2, 3), (4, 1), (2, 2, 2), (3, 1, 2)]))

#: A survey's, for the fused operators with many operands, each of whose calls costs far more than another's.
_SURVEY_MESHES = (Mesh((3,)), Mesh((2, 2)))

#: Fixed, so that the cases do not depend on the number of cores.
_LANES = 2


@dataclass(frozen=True)
class LayoutOptions:
    meshes: Sequence[Mesh] = DEFAULT_MESHES
    #: None surveys a whole library: each operator gets a small effort, by its number of samples.
    effort: float | None = 1
    #: Replay just these, in order, as a finding's command asks.
    cases: Sequence[str] = ()
    missed: bool = False
    #: Forked processes to use; 0 stays in this one.
    jobs: int = 0
    #: With known findings: by operator, their cases. Those are replayed too, and no failure ends a check.
    recheck: Mapping[str, Sequence[str]] | None = None

    def words(self) -> list[str]:
        """What a command needs to choose the same cases again."""
        if self.cases:
            return [word for case in self.cases for word in ("--case", case)]
        meshes = () if tuple(self.meshes) == DEFAULT_MESHES else self.meshes
        effort = [] if self.effort in (None, 1) else ["--effort", str(self.effort)]
        return [*(word for mesh in meshes for word in ("--mesh", str(mesh))), *effort]


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Replay makes small objects by the million, and each full collection walks all of torch."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_garbage_collection()
def check_rules(
    rules: Sequence[tuple[Subject, Sequence[str]]], options: LayoutOptions, advance: Callable[[str, float], None]
) -> list[LayoutCheck]:
    """Each rule comes with the command that would check it again. ``advance`` is told each share of a rule done."""
    divided = [[replace(lane, scope=options.words()) for lane in _lanes(*rule, options)] for rule in rules]
    lanes = [lane for own in divided for lane in own]
    shares = [1 / len(own) for own in divided for _ in own]

    def advance_lane(index: int, share: float) -> None:
        advance(lanes[index].subject.spec.name, share * shares[index])

    if options.jobs:
        results = iter(run_in_workers(lanes, options.jobs, advance_lane))
    else:
        results = (run_lane(lane, partial(advance_lane, index)) for index, lane in enumerate(lanes))
    return [_joined(own[0], [next(results) for _ in own], options) for own in divided]


def _lanes(subject: Subject, command: Sequence[str], options: LayoutOptions) -> list[Lane]:
    spec = subject.spec
    if spec.family == "user":
        _require_working_golden(spec)
    if options.cases:
        return [Lane(subject, command, cases=[Case.decoded(text, spec) for text in options.cases])]
    effort = options.effort or (1 if spec.fusion and spec.fusion.inputs else 0.012 * (1 + len(spec.samples)))
    if subject.budget is not None:
        effort = (options.effort or 1) * subject.budget
    if subject.by_result:  # one lane, since the costly part is to shrink what both would find
        effort = options.effort or (1 if spec.family == moves.FAMILY else 0.03 * (1 + len(spec.samples)))
        return [Lane(subject, command, options.meshes, effort)]
    meshes = options.meshes
    if options.effort is None and spec.fusion and spec.fusion.splits and tuple(meshes) == DEFAULT_MESHES:
        meshes, effort = _SURVEY_MESHES, effort / 2
    count = min(_LANES, len(meshes))
    return [
        Lane(subject, command, meshes[first::count], effort / count, (), options.missed, is_first=not first)
        for first in range(count)
    ]


def _joined(lane: Lane, results: Sequence[LaneResult], options: LayoutOptions) -> LayoutCheck:
    spec = lane.subject.spec
    check = LayoutCheck(spec.name, lane.subject.rule.label, spec.family, host=lane.subject.host.name)
    order = {str(mesh): position for position, mesh in enumerate(options.meshes)}
    check.meshes = sorted(
        (mesh for result in results for mesh in result.meshes), key=lambda mesh: order.get(mesh.mesh, 0)
    )
    check.missed = [advice for result in results for advice in result.missed]

    by_cause: dict[object, Found] = {}
    for found in sorted((found for result in results for found in result.found), key=lambda found: found.order):
        if by_cause.setdefault(found.cause, found) is not found:
            by_cause[found.cause].finding.cases += found.finding.cases
    check.findings = [found.finding for found in by_cause.values()]

    # A named case that is refused on every rank is what its finding asked for.
    if not (check.findings or check.total("sound") or (options.cases and check.total("refused"))):
        check.findings = [_nothing_checked(check, results[0].last_refusal, lane)]
    check.account.passed("meshes")
    return check


def _nothing_checked(check: LayoutCheck, reason: str, lane: Lane) -> Finding:
    refused, can_list = check.total("refused"), not lane.subject.by_result
    details = {
        "true": f"{refused} combinations were refused, and none was accepted and replayed"
        + (f" (the last reason: {reason})" if reason else ""),
        "fix": "accept the layouts for which the local kernel is right" + "; --missed lists them" * can_list,
    }
    title = "the rule refuses everything" if refused else "no case could be replayed"
    return Finding.tell(check.op, "nothing-checked", "layout", title, details, shlex.join([*lane.command, *lane.scope]))


def _require_working_golden(spec: OpSpec) -> None:
    mesh, error = Mesh((1,)), None
    for index, sample in enumerate(spec.samples):
        layouts = tuple(Layout.whole(len(arg.dims), mesh) for arg in sample.tensors)
        problem = Problem(spec, index, Case(mesh, Combination(index, None, layouts)).sizes(spec), mesh, 0)
        if problem.undefined is None and problem.expected:
            return
        error = problem.undefined
    raise UsageError(
        f"the golden of {spec.name} works on none of its samples: {one_line(error) if error else 'no output'}"
    )

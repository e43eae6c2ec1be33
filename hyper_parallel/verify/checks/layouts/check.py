"""Divides the check of each rule into tasks that can run side by side, and merges what they find."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

from ...numerics.geometry import Layout, Mesh
from ...results import LayoutCheck
from ...results.errors import UsageError
from ...specs import moves
from .case import Case, Combination
from .findings import Found
from .merging import merged
from .owed import AGAIN
from .problems import Problem
from .replay import Subject
from .task import Task, TaskResult, run_task
from .workers import run_in_workers

DEFAULT_MESHES = tuple(map(Mesh, [(2,), (3,), (2, 2), (2, 3), (4, 1), (2, 2, 2), (3, 1, 2)]))

#: A survey's, for the fused operators with many operands, each of whose calls costs far more than another's.
_SURVEY_MESHES = (Mesh((3,)), Mesh((2, 2)))

#: Fixed, so that the cases do not depend on the number of cores.
_TASKS = 2
_MOST_RESTARTS, _LATER_TIMEOUT = 64, 10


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
    rules = [(_with_working_samples(subject), command) for subject, command in rules]
    divided = [[_with_options(task, options) for task in _tasks(*rule, options)] for rule in rules]
    tasks = [task for own in divided for task in own]
    shares = [1 / len(own) for own in divided for _ in own]

    def advance_task(index: int, share: float) -> None:
        advance(tasks[index].subject.spec.name, share * shares[index])

    results = _run(tasks, options.jobs, advance_task)
    if options.recheck is not None:
        results = [_past_fatal_cases(*pair, options.jobs) for pair in zip(tasks, results)]
    remaining = iter(results)
    checks = [
        merged(own[0], [next(remaining) for _ in own], options.meshes, options.recheck is not None)
        for own in divided
        if own
    ]
    if rules and not checks:
        raise UsageError(
            f"{options.cases[0]!r} is not a case of {rules[0][0].spec.name}; copy it from a finding's command"
        )
    return checks


def _run(tasks: Sequence[Task], jobs: int, advance: Callable[[int, float], None]) -> list[TaskResult]:
    if jobs:
        return run_in_workers(tasks, jobs, advance)
    return [run_task(task, partial(advance, index)) for index, task in enumerate(tasks)]


def _past_fatal_cases(task: Task, result: TaskResult, jobs: int) -> TaskResult:
    """A hang or a crash may be a known one, so the task starts again without the cases that resemble it."""
    subject, found = task.subject, list[Found]()
    while result.fatal is not None and len(subject.fatal) < _MOST_RESTARTS:
        found += result.found
        subject = replace(subject, fatal=(*subject.fatal, result.fatal), timeout=min(subject.timeout, _LATER_TIMEOUT))
        (result,) = _run([replace(task, subject=subject)], jobs, lambda *_: None)
    return replace(result, found=[*found, *result.found])


def _with_options(task: Task, options: LayoutOptions) -> Task:
    spec, known = task.subject.spec, []
    for name in (options.recheck or {}).get(spec.name, ()):
        with suppress(UsageError):  # it is of another spec, or is no call
            text = name.removeprefix(f"--case {task.subject.prefix}").removesuffix(AGAIN)
            known.append((Case.decoded(text, spec), name.endswith(AGAIN)))
    return replace(task, scope=options.words(), known=sorted(known, key=lambda planned: planned[1]))


def _tasks(subject: Subject, command: Sequence[str], options: LayoutOptions) -> list[Task]:
    spec = subject.spec
    if options.cases:
        own = [text for text in options.cases if "".join(text.rpartition(":")[:2]) == subject.prefix]
        cases = [Case.decoded(text.removeprefix(subject.prefix), spec) for text in own]
        return [Task(subject, command, cases=cases)] if cases else []
    effort = options.effort or (1 if spec.fusion and spec.fusion.inputs else 0.012 * (1 + len(spec.samples)))
    if subject.budget is not None:
        effort = (options.effort or 1) * subject.budget
    if subject.is_black_box:  # one task, since the costly part is to shrink what both would find
        effort = options.effort or (1 if spec.family == moves.FAMILY else 0.03 * (1 + len(spec.samples)))
        return [Task(subject, command, options.meshes, effort)]
    meshes = options.meshes
    if options.effort is None and spec.fusion and spec.fusion.splits and tuple(meshes) == DEFAULT_MESHES:
        meshes, effort = _SURVEY_MESHES, effort / 2
    count = min(_TASKS, len(meshes))
    return [
        Task(subject, command, meshes[first::count], effort / count, (), options.missed, is_first=not first)
        for first in range(count)
    ]


def _with_working_samples(subject: Subject) -> Subject:
    """A golden may hold a size of its own, as ``x.reshape(-1, 6)`` does. Its sample is then tried only as written."""
    spec, mesh = subject.spec, Mesh((1,))
    if spec.family != "user" and not any(sample.is_resized for sample in spec.samples):
        return subject
    kept, errors = [], []
    for index, sample in enumerate(spec.samples):
        case = Case(mesh, Combination(index, None, tuple(Layout.whole(len(arg.dims), mesh) for arg in sample.tensors)))
        sizes = (
            (5, 7, 3, 11, *range(2, len(sample.symbols)))[: len(sample.symbols)]
            if sample.is_resized
            else case.sizes(spec)
        )
        if case.is_too_large(sizes, sample.shapes(sizes)):
            kept.append(sample)
            continue
        problem = Problem(spec, index, sizes, mesh, 0, runner=subject.goldens)
        if problem.undefined or not problem.expected:
            errors.append(str(problem.undefined or "no output"))
        if not (sample.is_resized and problem.undefined):
            kept.append(sample)
    # A hang or an exit is no bad input, and gets its finding.
    if len(errors) == len(spec.samples) and not errors[-1].startswith(("Timeout", "SystemExit")):
        raise UsageError(f"the golden of {spec.name} works on none of its samples: {errors[-1]}")
    return replace(subject, spec=replace(spec, samples=kept))

"""Layout replay as a job of the pipeline: run the tasks of all rules side by side, and merge what they find."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from ...loading.targets import RuleTarget
from ...results import LayoutCheck
from ...results.errors import UsageError
from ..branches import Branch
from ..job import Context, Job
from ..options import Options
from .findings import Found
from .merging import merged
from .planning import meshes_for, steered_task, tasks_for
from .task import Task, TaskResult, run_task
from .workers import run_in_workers

_MOST_RESTARTS, _LATER_TIMEOUT = 64, 10


def plan(targets: Sequence[RuleTarget], options: Options) -> list[Job]:
    if options.missed and targets[0].host.redistributes:
        raise UsageError("--missed is for rules that refuse; this host redistributes instead, and the report says how")
    meshes_for(targets[0].host, options)  # a bad mesh is reported before anything runs
    return [Job(partial(_check_rules, targets, options), weight=len(targets))]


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
def _check_rules(targets: Sequence[RuleTarget], options: Options, context: Context) -> list[LayoutCheck]:
    by_rule = [(target, own) for target in targets if (own := tasks_for(target, options))]
    if not by_rule:
        name = targets[0].spec.name
        raise UsageError(f"{options.cases[0]!r} is not a case of {name}; copy it from a finding's command")
    tasks = [task for _, own in by_rule for task in own]
    shares = [1 / len(own) / len(by_rule) for _, own in by_rule for _ in own]

    def advance(index: int, share: float) -> None:
        context.advance(f"layouts: {tasks[index].subject.spec.name}", share * shares[index])

    results = _run(tasks, options.jobs, advance)
    if options.keep_going:
        results = [_past_fatal_cases(*pair, options.jobs) for pair in zip(tasks, results)]
    remaining, meshes, checks = iter(results), meshes_for(targets[0].host, options), []
    # Rules may share code, and a branch that is for one of them need not run for another.
    ran = {place for result in results for place in result.ran}
    for target, own in by_rule:
        task, done, never_ran = own[0], list(islice(remaining, len(own))), list[Branch]()
        code, has_failed = task.subject.code, any(result.found for result in done) and not options.keep_going
        if code and not (task.cases or options.meshes or (options.effort or 1) < 1 or has_failed):
            if code.never_ran(ran):
                done += _run([steered_task(task)], options.jobs, lambda *_: None)
                ran |= done[-1].ran
            never_ran = code.never_ran(ran)
        check = merged(task, done, meshes, options.keep_going, never_ran)
        for op, files in target.host.rule_files(check.op, target.rule).items():
            context.note_code(op, "rule", files)
        if described := target.host.describe_rule(check.op, target.rule):
            for finding in check.findings:
                finding.details["rule"] = described
        checks.append(check)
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

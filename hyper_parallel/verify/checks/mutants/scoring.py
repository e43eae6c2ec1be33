"""The mutation score of a rule: each mutant is replayed in a process of its own, until its first failure."""

import inspect
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from ...files.fingerprints import name_of
from ...results.errors import UsageError
from ...results.layouts import Mutants, Survivor
from ..layouts.planning import meshes_for
from ..layouts.replay import Subject
from ..layouts.task import Task, TaskResult, run_task
from ..layouts.workers import run_in_workers
from ..options import Options
from .changes import Mutant, mutants_of

_CASE_TIMEOUT = 15  # seconds for one case, since a mutant may loop for ever
_STRICTER, _SAME = "it refuses more", "no answer that was asked for changes"

_Key = tuple[Path, str]
_Advance = Callable[[float], None]


class Scored(NamedTuple):
    subject: Subject
    #: Those of its rule.
    files: Sequence[Path]


@dataclass
class _Traced(TaskResult):
    #: The first line of each function that ran, and each line that did.
    entered: set[tuple[Path, int]] = field(default_factory=set)
    executed: set[tuple[Path, int]] = field(default_factory=set)


def score_mutants(
    rules: Sequence[Scored],
    install: Callable[[Path, Any], None],
    options: Options,
    advance: Callable[[str, float], None],
) -> list[Mutants]:
    """``install`` puts a changed syntax tree in the place of a file.

    Rules may share code. A change there is caught if the replay of any of them fails, and is not tried again.
    """
    if not rules:
        return []
    import_module("torch.distributed.tensor")  # or each mutant's first backward takes a second to import it
    jobs, caught = max(options.jobs, 1), set[_Key]()
    effects: dict[_Key, set[str]] = defaultdict(set)
    tasks = [_task(rule.subject, options) for rule in rules]
    originals = run_in_workers(tasks, jobs, lambda *_: None, [partial(_run_traced, rule.files) for rule in rules])
    of_rules = []
    for rule, task, original in zip(rules, tasks, originals):
        name = rule.subject.spec.name
        if not isinstance(original, _Traced) or _is_caught(original):
            raise UsageError(f"{name} fails without any change, so its mutants cannot be scored")
        of_rules.append(list(_mutants(rule.files, original)))
        reached = [each for each in of_rules[-1] if any((each.path, line) in original.executed for line in each.lines)]
        tried = [each for each in reached if _key(each) not in caught]
        results = _replayed(tried, replace(task, answers=original.answers), install, jobs, partial(advance, name))
        for mutant, result in zip(tried, results):
            if _is_caught(result):
                caught.add(_key(mutant))
            effects[_key(mutant)].update(_differences(original, result))
    return [_score(mutants, caught, effects) for mutants in of_rules]


def _key(mutant: Mutant) -> _Key:
    return mutant.path, mutant.id


def _task(subject: Subject, options: Options) -> Task:
    subject = replace(subject, timeout=min(subject.timeout, _CASE_TIMEOUT))
    return Task(
        subject, ["hp-verify"], meshes_for(subject.host, options), effort=options.effort or 1, stops_at_failure=True
    )


def _mutants(files: Sequence[Path], original: _Traced) -> Iterator[Mutant]:
    for path in files:
        yield from mutants_of(path, {line for file, line in original.entered if file == path}.__contains__)


def _replayed(
    mutants: Sequence[Mutant], task: Task, install: Callable[[Path, Any], None], jobs: int, advance: _Advance
) -> list[TaskResult]:
    def run_mutant(mutant: Mutant, task: Task, advance: _Advance) -> TaskResult:
        install(mutant.path, mutant.tree())
        try:
            result = run_task(task, advance)
        except UsageError:  # it no longer loads, or no longer dispatches
            return TaskResult(failed=True)
        return TaskResult(failed=True) if _is_caught(result) else result

    if not mutants:
        advance(1)
    runs = [partial(run_mutant, mutant) for mutant in mutants]
    return run_in_workers([task] * len(runs), jobs, lambda _, share: advance(share / len(runs)), runs)


def _score(mutants: Sequence[Mutant], caught: set[_Key], effects: Mapping[_Key, set[str]]) -> Mutants:
    score = Mutants()
    for mutant in mutants:
        own = effects.get(_key(mutant))
        if _key(mutant) in caught:
            score.caught += 1
        elif own == {_STRICTER}:
            score.stricter += 1
        else:
            effect = "no call reaches it" if own is None else " and ".join(sorted(own)) or _SAME
            score.survivors.append(Survivor(mutant.id, name_of(mutant.path), mutant.line, mutant.change, effect))
    return score


def _is_caught(result: TaskResult) -> bool:
    """A rule that refuses everything is a finding too."""
    return result.failed or bool(result.found) or not any(mesh.sound for mesh in result.meshes)


def _differences(original: TaskResult, changed: TaskResult) -> Iterator[str]:
    for case in original.answers.keys() & changed.answers.keys():
        before, after = original.answers[case], changed.answers[case]
        if before != after:
            yield _STRICTER if after == "refused" else "it accepts more" if before == "refused" else "an answer differs"


def _run_traced(files: Sequence[Path], task: Task, advance: _Advance) -> TaskResult:
    entered, executed = set(), set()
    # The kernel and the golden may share the rule's files, and are no part of it.
    spec = task.subject.spec
    others = {getattr(inspect.unwrap(each), "__code__", None) for each in (spec.golden, spec.call) if each}

    @cache
    def watched(name: str) -> Path | None:
        return path if (path := Path(name).resolve()) in files else None

    def is_the_rules(frame: FrameType | None) -> bool:
        while frame and watched(frame.f_code.co_filename):
            if frame.f_code in others:
                return False
            frame = frame.f_back
        return True

    def note(frame: FrameType, event: str, argument: Any) -> Any:
        if (path := watched(frame.f_code.co_filename)) is None or (event == "call" and not is_the_rules(frame)):
            return None
        entered.add((path, frame.f_code.co_firstlineno))
        executed.add((path, frame.f_lineno))
        return note

    # This process ends with the task.
    threading.settrace(note)
    sys.settrace(note)
    return _Traced(**vars(run_task(task, advance)), entered=entered, executed=executed)

"""The mutation score of a rule: each mutant is replayed in a process of its own, until its first failure."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

from ..errors import UsageError
from ..fingerprints import name_of
from ..results.layouts import Mutants, Survivor
from .check import LayoutOptions
from .lane import Lane, LaneResult, run_lane
from .mutants import Mutant, mutants_of
from .replay import Subject
from .workers import run_in_workers

_PATIENCE = 15  # seconds for one case, since a mutant may loop for ever


@dataclass
class _Traced(LaneResult):
    #: The file and first line of each function that ran.
    entered: set[tuple[str, int]] = field(default_factory=set)


def score_mutants(
    subject: Subject,
    files: Sequence[Path],
    install: Callable[[Path, Any], None],
    options: LayoutOptions,
    advance: Callable[[float], None],
) -> Mutants:
    """``install`` puts a changed syntax tree in the place of one of ``files``."""
    subject = replace(subject, timeout=min(subject.timeout, _PATIENCE))
    lane = Lane(subject, ["hp-verify"], options.meshes, options.effort or 1, stops_at_failure=True)
    jobs = max(options.jobs, 1)
    (original,) = run_in_workers([lane], jobs, lambda *_: None, [_run_traced])
    if not isinstance(original, _Traced) or _is_caught(original):
        raise UsageError(f"{subject.spec.name} fails without any change, so its mutants cannot be scored")
    entered = {(Path(name).resolve(), line) for name, line in original.entered}
    mutants = [each for path in files for each in mutants_of(path, lambda line: (path, line) in entered)]  # noqa: B023

    def run_mutant(mutant: Mutant, lane: Lane, advance: Callable[[float], None]) -> LaneResult:
        install(mutant.path, mutant.tree())
        try:
            return run_lane(lane, advance)
        except UsageError:  # it no longer loads, or no longer dispatches
            return LaneResult(failed=True)

    runs = [partial(run_mutant, mutant) for mutant in mutants]
    results = run_in_workers([lane] * len(runs), jobs, lambda _, share: advance(share / len(runs)), runs)
    score = Mutants()
    for mutant, result in zip(mutants, results):
        effects = set(_differences(original, result))
        if _is_caught(result):
            score.caught += 1
        elif effects == {_STRICTER}:
            score.stricter += 1
        else:
            effect = " and ".join(sorted(effects)) or "no answer that was asked for changes"
            score.survivors.append(Survivor(mutant.id, name_of(mutant.path), mutant.line, mutant.change, effect))
    return score


_STRICTER = "it refuses more"


def _is_caught(result: LaneResult) -> bool:
    """A rule that refuses everything is a finding too."""
    return result.failed or bool(result.found) or not any(mesh.sound for mesh in result.meshes)


def _differences(original: LaneResult, changed: LaneResult) -> Iterator[str]:
    for case in original.answers.keys() & changed.answers.keys():
        before, after = original.answers[case], changed.answers[case]
        if before != after:
            yield _STRICTER if after == "refused" else "it accepts more" if before == "refused" else "an answer differs"


def _run_traced(lane: Lane, advance: Callable[[float], None]) -> LaneResult:
    entered = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        entered.add((frame.f_code.co_filename, frame.f_code.co_firstlineno))

    # A tracer that returns None hears only of calls. This process ends with the lane.
    threading.settrace(note)
    sys.settrace(note)
    return _Traced(**vars(run_lane(lane, advance)), entered=entered)

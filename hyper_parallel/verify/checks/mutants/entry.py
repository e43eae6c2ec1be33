"""Mutation testing as a job of the pipeline. It comes after layout replay, and scores the rules that passed that."""

from collections.abc import Sequence
from functools import partial

from ...loading.patching import install_unmeasured
from ...loading.targets import RuleTarget
from ...results import LayoutCheck
from ..job import Context, Job
from ..layouts.planning import subject_of
from ..options import Options
from .scoring import Scored, score_mutants

#: For the progress bar: the mutants of a rule take as long as this many replays.
_WEIGHT = 30


def plan(targets: Sequence[RuleTarget], options: Options) -> list[Job]:
    return [Job(partial(_run, targets, options), weight=len(targets) * _WEIGHT)]


def _run(targets: Sequence[RuleTarget], options: Options, context: Context) -> list[LayoutCheck]:
    passed = [(target, check) for target, check in zip(targets, context.report.layouts) if not check.findings]
    rules = [
        Scored(subject_of(each, options), each.host.rule_files(check.op, each.rule)[check.op]) for each, check in passed
    ]

    def advance(name: str, share: float) -> None:
        context.advance(f"mutants: {name}", share / len(rules))

    scores = score_mutants(rules, install_unmeasured, options, advance)
    for (_, check), score in zip(passed, scores):
        check.mutants = score
    return []

"""What a rank does for a document: plan its cases, load its functions, and run one case."""

from collections.abc import Generator
from typing import Any

import torch

from ...ranks.pool import Step
from ...results.documents import DocumentCase, Phrasebook
from ..options import Options
from ..run import Outcome
from . import outputs
from .case_run import CaseRun
from .document import Document, Loaded, Planned
from .outcomes import Reporter
from .phrases import PHRASES, CannotRun
from .plan import Plan
from .program import Program
from .scopes import Scopes
from .tables import dtype_name
from .vocabulary import CALL, REFERENCE


class _Rank:
    options: Options
    plan: Plan
    program: Program
    reporter: Reporter
    #: Why the functions did not load. They may have loaded before a restart.
    problem: CannotRun | None = None


def plan(document: Document, options: Options) -> Planned:
    say, scopes = Phrasebook(PHRASES, options.language), Scopes(document.scripts, document.filename)
    _Rank.options, _Rank.program = options, Program(document, options, scopes)
    _Rank.reporter = Reporter(document.operator, say)
    own = _Rank.plan = Plan(document, options, scopes, say)
    return Planned(
        own.blanks(),
        {dtype_name(each): outputs.limits_of(each, options) for each in own.dtypes if isinstance(each, torch.dtype)},
        [dtype_name(each) for each in own.declared_dtypes or own.dtypes if isinstance(each, torch.dtype)],
        own.bounds is not None,
        own.warnings,
        own.unread,
        own.uncrossed,
        own.own_cases,
    )


def load() -> Loaded:
    program, say = _Rank.program, _Rank.reporter.say
    try:
        program.load()
    except CannotRun as problem:
        _Rank.problem = problem
        return Loaded(program.descriptions, obstacle=problem.explain(say))
    warnings = [
        say("rivals", taken=source.text, others=", ".join(source.rivals), flag=flag)
        for role, flag in ((CALL, "--call"), (REFERENCE, "--reference"))
        if (source := program.sources.get(role)) and source.rivals
    ]
    if _Rank.options.device == "cpu" and program.is_its_own_reference():
        warnings.append(say("identical"))
    return Loaded(program.descriptions, warnings)


def run_case(case_id: str) -> Generator[Step, Any, tuple[DocumentCase, Outcome]]:
    case = _Rank.plan.cases[case_id]
    if _Rank.problem is not None:
        return (blank := case.blank()), _Rank.reporter.not_run(blank, _Rank.problem)
    return (yield from CaseRun(case, _Rank.program, _Rank.plan.bounds, _Rank.options, _Rank.reporter).steps())

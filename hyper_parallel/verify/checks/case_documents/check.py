"""A document's whole run: read it, run its cases, and say what follows."""

import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from ...ranks import ForkServer
from ...results.documents import DocumentCase, DocumentCheck, Phrasebook
from ...results.errors import UsageError
from . import conclusions
from .document import read
from .findings import Outcome, enter, enter_unread, findings_of, name_of
from .host_code import disagreements
from .options import DocumentOptions
from .runner import Runner
from .vocabulary import CALL, REFERENCE
from .words import PHRASES


def check_document(
    path: Path | None, options: DocumentOptions, server: ForkServer, advance: Callable[[float], None] = lambda _: None
) -> DocumentCheck:
    """``path`` need not exist. ``advance`` is given each case's share of the run."""
    document, say = read(path, options), Phrasebook(PHRASES, options.language)
    folder = None if options.cases else document.folder
    if folder is not None and not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write the reports: {folder.resolve()} is not a writable folder")
    with closing(Runner(document, options, server, say)) as runner:
        survey = runner.survey()
        cases = _selected(survey.cases, options.cases)
        loaded = runner.load()
        outcomes = []
        for case in cases:
            if loaded.obstacle:
                case.reason = ". ".join(filter(None, (loaded.obstacle, case.reason)))
            outcomes.append(Outcome(case) if loaded.obstacle else runner.run(case))
            advance(1 / len(cases))
    target = [] if path is None else [os.path.join(".", path) if str(path).startswith("-") else str(path)]
    command = ["hp-verify", "precision", *target, *options.flags()]
    check = DocumentCheck(
        document.operator,
        document.path,
        folder,
        language=options.language,
        device=options.device,
        seed=options.seed,
        call=loaded.descriptions.get(CALL),
        reference=loaded.descriptions.get(REFERENCE),
        standard=options.deciding,
        limits=survey.limits,
        reason=options.reason,
        cases=[outcome.case for outcome in outcomes],
        warnings=[*survey.warnings, *loaded.warnings, *disagreements(document, survey.dtypes, say)],
        findings=findings_of(document.operator, outcomes, command, say),
        source=None if (source := document.path or options.adapter) is None else str(source),
    )
    account = check.account
    account.command = shlex.join(command)
    for case in survey.cases:
        account.not_owed(name_of(case), "left out by --case")  # until it is entered
    for dtype in survey.dtypes:
        if dtype not in survey.limits:
            account.not_owed(f"--dtype={dtype}", "left out by --dtype")
    for outcome in outcomes:
        enter(account, outcome)
    enter_unread(account, survey.unread, is_narrowed=bool(options.cases))
    if conclusions.compared_nothing(check) and not check.tally.not_run:
        account.not_checked("any finite value", "no element was compared", "add a row that has a finite result")
    check.unfinished = conclusions.unfinished(check, say)
    check.key_findings = conclusions.key_findings(check, survey.has_range, say)
    return check


def list_cases(path: Path | None, options: DocumentOptions, server: ForkServer) -> tuple[str, list[DocumentCase]]:
    """The operator's name and its cases. Neither the call nor the reference is loaded, so no card is needed."""
    document = read(path, options)
    with closing(Runner(document, replace(options, device="cpu"), server, Phrasebook(PHRASES, "en"))) as runner:
        return document.operator, runner.survey().cases


def _selected(cases: list[DocumentCase], patterns: Sequence[str]) -> list[DocumentCase]:
    for pattern in patterns:
        if not any(fnmatchcase(case.id, pattern) for case in cases):
            raise UsageError(f"no case is named {pattern!r}; they run from {cases[0].id} to {cases[-1].id}")
    return [case for case in cases if not patterns or any(fnmatchcase(case.id, each) for each in patterns)]

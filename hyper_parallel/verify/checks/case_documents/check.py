"""A document's whole check: read it, run its cases on one rank, and say what follows."""

import os
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from ...ranks import AdaptiveTimeout, ForkServer, RankPool
from ...ranks.pool import GOLDEN, LOADING, VERIFIER
from ...results.account import Account, way_of
from ...results.documents import DocumentCase, DocumentCheck, Phrasebook
from ...results.errors import RankFailure, UsageError
from ..options import Options
from ..run import Outcome, Run, StopRule
from . import conclusions
from .cpp_sources import disagreements
from .document import Document, Loaded, Planned, read
from .listings import Listing
from .options import FLAGS, checked, standard_of
from .outcomes import Reporter, name_of
from .phrases import PHRASES, CannotRun
from .vocabulary import CALL, REFERENCE

_ON_RANK = f"{__package__}.on_rank"
#: By whose code was running, the phrase for a crash or a hang that is not the operator's.
_NOT_THE_OPERATOR = {LOADING: "unloadable", GOLDEN: "reference-ended", VERIFIER: "comparison-ended"}


def check_document(
    path: Path | None, options: Options, server: ForkServer, advance: Callable[[float], None] = lambda _: None
) -> DocumentCheck:
    """``path`` need not exist. ``advance`` is given each case's share of the run."""
    options = checked(options)
    document, say = read(path, options), Phrasebook(PHRASES, options.language)
    folder = None if options.cases else document.folder
    if folder is not None and not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write the reports: {folder.resolve()} is not a writable folder")
    target = [] if path is None else [os.path.join(".", path) if str(path).startswith("-") else str(path)]
    account = Account(shlex.join(["hp-verify", "precision", *target, *options.flags(*FLAGS)]))
    with closing(DocumentRun(document, options, server, account, advance)) as run:
        planned = run.plan(options.device)
        cases, loaded = _selected(planned.cases, options.cases), run.load()
        run.run_cases(cases)
    check = DocumentCheck(
        document.operator,
        document.path,
        folder,
        language=options.language,
        device=options.device,
        seed=options.seed,
        call=loaded.descriptions.get(CALL),
        reference=loaded.descriptions.get(REFERENCE),
        standard=standard_of(options),
        limits=planned.limits,
        reason=options.reason,
        cases=cases,
        account=account,
        warnings=[*planned.warnings, *loaded.warnings, *disagreements(document, planned.dtypes, say)],
        findings=run.findings(),
        source=None if (source := document.path or options.adapter) is None else str(source),
    )
    for name in (name for name in map(name_of, planned.cases) if name not in account.entries):
        account.not_owed(name, "left out by --case")
    for dtype in (dtype for dtype in planned.dtypes if dtype not in planned.limits):
        account.not_owed(f"--dtype={dtype}", "left out by --dtype")
    _enter_unread(account, planned.unread, is_narrowed=bool(options.cases))
    if not options.cases:
        _enter_missing(account, document, planned)
    if conclusions.compared_nothing(check) and not check.tally.not_run:
        account.not_checked("any finite value", "no element was compared", "add a row that has a finite result")
    check.unfinished = conclusions.unfinished(check, say)
    check.key_findings = conclusions.key_findings(check, planned.has_range, say)
    return check


def list_cases(path: Path | None, options: Options, server: ForkServer) -> tuple[str, list[DocumentCase]]:
    """The operator's name and its cases. Neither the call nor the reference is loaded, so no card is needed."""
    document = read(path, options := checked(options))
    with closing(DocumentRun(document, options, server, Account(), lambda _: None)) as run:
        return document.operator, run.plan("cpu").cases


class DocumentRun(Run[DocumentCase]):
    stop_rule = StopRule(hangs=5)

    def __init__(
        self,
        document: Document,
        options: Options,
        server: ForkServer,
        account: Account,
        advance: Callable[[float], None],
    ) -> None:
        super().__init__(account, options.keep_going, advance)
        self._document, self._options, self._say = document, options, Phrasebook(PHRASES, options.language)
        self._reporter = Reporter(document.operator, self._say)
        self._pool = RankPool(server, 1, "cpu", AdaptiveTimeout(options.timeout, options.keep_going), [_ON_RANK])
        #: Why no case can run.
        self._obstacle: str | None = None

    def plan(self, device: str) -> Planned:
        try:
            self._start(device)
            return self._pool.load(f"{_ON_RANK}:plan", self._document, self._options)[0]
        except RankFailure as failure:
            raise UsageError(f"{self._document.filename}: its tables cannot be evaluated: {failure.summary}") from None

    def load(self) -> Loaded:
        try:
            loaded = Loaded() if self._obstacle else self._pool.load(f"{_ON_RANK}:load")[0]
        except RankFailure as failure:
            loaded = Loaded(obstacle=self._say("unloadable", error=_summary(failure)))
        self._obstacle = self._obstacle or loaded.obstacle
        return loaded

    def close(self) -> None:
        self._pool.close()

    def name(self, case: DocumentCase) -> str:
        return name_of(case)

    def run_case(self, case: DocumentCase) -> Outcome:
        if self._obstacle:
            reasons = ". ".join(filter(None, (self._obstacle, case.reason)))
            return self._reporter.not_run(case, CannotRun("as-written", text=reasons))
        ((result, outcome),) = self._pool.run_steps(f"{_ON_RANK}:run_case", case.id)
        vars(case).update(vars(result))
        return outcome

    def on_failure(self, case: DocumentCase, failure: RankFailure) -> Outcome:
        kind, error = failure.kind, _summary(failure)
        if failure.cut_short:
            return Outcome.stopped()
        if failure.during in _NOT_THE_OPERATOR:
            return self._reporter.not_run(case, CannotRun(_NOT_THE_OPERATOR[failure.during], error=error))
        case.device, reason = (
            self._options.device,
            self._say(f"call-{kind}", error=error, seconds=self._options.timeout),
        )
        way = way_of(failure.summary) if kind == "crash" else ""
        return self._reporter.failed(case, kind, f"title-{kind}", reason, way, picture=failure.detail)

    def on_outcome(self, case: DocumentCase, outcome: Outcome) -> None:
        if outcome.status == "stopped":
            case.reason = self._say(
                "not-waited-for" if outcome.failure else "too-many-hangs", count=self.stop_rule.hangs
            )

    def _start(self, device: str) -> None:
        try:
            self._pool.device = device
            self._pool.start()
        except UsageError as error:
            if device not in ("cuda", "npu"):
                raise
            # The tables can still be read, for a report that says what was not run.
            self._obstacle, self._pool.device = self._say("no-device", device=device, error=str(error)), "cpu"


def _summary(failure: RankFailure) -> str:
    return failure.summary.replace("rank 0 ", "the process ", 1)


def _selected(cases: list[DocumentCase], patterns: Sequence[str]) -> list[DocumentCase]:
    for pattern in patterns:
        if not any(fnmatchcase(case.id, pattern) for case in cases):
            raise UsageError(f"no case is named {pattern!r}; they run from {cases[0].id} to {cases[-1].id}")
    return [case for case in cases if not patterns or any(fnmatchcase(case.id, each) for each in patterns)]


def _enter_unread(account: Account, listings: Sequence[Listing], is_narrowed: bool) -> None:
    seen: Counter[str] = Counter()
    lines = "; ".join(f"{each.name} (line {each.rows[0].line})" for each in listings)
    for listing in listings:
        seen[listing.name] += 1
        name = f"the table {listing.name}" + f" ({seen[listing.name]})" * (seen[listing.name] > 1)
        if is_narrowed:
            account.not_owed(name, "left out by --case")
        else:
            fix = (
                "move its rows into TEST_SHAPES, GENERAL_SHAPES or BOUNDARY_VALUES; "
                "or if they are no cases, write <!-- no cases --> on the line above it"
            )
            detail = f"no case that ran has the shapes or the values of {lines}"
            account.not_checked(name, "a table that looks like cases was not read", fix, detail)


def _enter_missing(account: Account, document: Document, planned: Planned) -> None:
    for modes in planned.uncrossed:
        fix = (
            "write make_inputs(row, dtype, modes) in an --adapter; "
            "or if they are no modes, write <!-- no cases --> on the line above"
        )
        detail = f"{modes.name} (line {modes.line}) has {len(modes.values)} modes"
        account.not_checked(f"the modes {modes.name}", "the shapes were not run in each mode", fix, detail)
    if document.total and planned.own_cases < document.total.cases:
        fix = "put the other cases in its tables, or correct the total"
        detail = f"it counts {document.total.cases} (line {document.total.line}), and {planned.own_cases} were read"
        account.not_checked("the total", "the document counts more cases than were read", fix, detail)

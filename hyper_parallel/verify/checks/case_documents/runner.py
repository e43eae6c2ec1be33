"""Steers the rank on which a document's code runs, and replaces it when that code kills or hangs it."""

from typing import Any

from ...ranks import ForkServer, ProcessRanks
from ...ranks.crew import Patience
from ...results.account import way_of
from ...results.documents import FAILED, DocumentCase, Phrasebook
from ...results.errors import RankFailure, UsageError
from .document import Document
from .findings import Fault, Loaded, Outcome, Survey
from .options import DocumentOptions

_LOAD_TIMEOUT = 60  # seconds at least: importing an operator library is slow
#: After one hang, a call gets this long, or so many times the slowest that ended. After so many, none is tried.
_SHORT_WAIT, _SHORT_FACTOR, _MAX_HANGS_IN_A_ROW = 5, 10, 5

_benches: list[Any] = []  # on a rank: its one


def _on_rank(method: str, *arguments: Any) -> Any:
    from .on_rank import Bench  # only a rank needs torch

    try:
        if method == "open":
            return _benches.append(Bench(*arguments))
        return getattr(_benches[-1], method)(*arguments)
    except UsageError as error:
        return UsageError(str(error))


class Runner:
    def __init__(self, document: Document, options: DocumentOptions, server: ForkServer, say: Phrasebook) -> None:
        self._document, self._options, self._server, self._say = document, options, server, say
        self._ranks: ProcessRanks | None = None
        self._patience = Patience(options.timeout, _SHORT_WAIT, _SHORT_FACTOR)
        self._hangs_in_a_row, self._has_hung = 0, False
        self._no_device: str | None = None

    def survey(self) -> Survey:
        try:
            self._open()
            return self._ask("survey")
        except RankFailure as failure:
            raise UsageError(f"{self._document.filename}: its tables cannot be evaluated: {failure.summary}") from None

    def load(self) -> Loaded:
        if self._no_device:
            return Loaded(obstacle=self._no_device)
        try:
            return self._ask("load")
        except RankFailure as failure:
            return Loaded(obstacle=self._say("unloadable", error=_told(failure)))

    def run(self, case: DocumentCase) -> Outcome:
        if self._hangs_in_a_row >= _MAX_HANGS_IN_A_ROW and not self._options.keep_going:
            return self._not_run(case, "too-many-hangs", count=self._hangs_in_a_row)
        if self._ranks is None:
            self.survey()
            if obstacle := self.load().obstacle:
                self.close()
                case.reason = obstacle
                return Outcome(case)
        part: str | Outcome = "reference"
        wait = self._options.timeout
        try:
            part = self._ask("begin", case.id)
            while isinstance(part, str):
                wait = self._patience.limit(briefly=self._has_hung and not self._options.keep_going)
                with self._patience.learning():
                    part = self._ask("proceed", timeout=None if part == "comparison" else wait)
        except RankFailure as failure:
            return self._ended(case, str(part), failure, wait)
        if part.case.device is not None:  # the call was made, and returned
            self._hangs_in_a_row = 0
        return part

    def _ended(self, case: DocumentCase, part: str, failure: RankFailure, wait: float) -> Outcome:
        self._has_hung |= failure.kind == "hang"
        self._hangs_in_a_row = self._hangs_in_a_row + 1 if failure.kind == "hang" else 0
        if failure.kind == "hang" and wait < self._options.timeout:
            return self._not_run(case, "not-waited-for")
        if part != "call":
            return self._not_run(case, f"{part}-ended", error=_told(failure))
        case.status, case.device = FAILED, self._options.device
        case.reason = self._say(f"call-{failure.kind}", error=_told(failure), seconds=wait)
        way = way_of(failure.summary) if failure.kind == "crash" else ""
        return Outcome(case, Fault(failure.kind, f"title-{failure.kind}", picture=failure.detail, way=way))

    def _not_run(self, case: DocumentCase, key: str, **fields: Any) -> Outcome:
        case.reason = self._say(key, **fields)
        return Outcome(case, key=key)

    def _open(self) -> None:
        try:
            self._ranks = ProcessRanks(self._server, 1, self._options.device)
        except UsageError as error:
            if self._options.device not in ("cuda", "npu"):
                raise
            # The tables can still be read, for a report that says what was not run.
            self._no_device = self._say("no-device", device=self._options.device, error=str(error))
            self._ranks = ProcessRanks(self._server, 1)
        self._ask("open", self._document, self._options)

    def _ask(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        assert self._ranks is not None
        try:
            timeout = timeout or max(self._options.timeout, _LOAD_TIMEOUT)
            (answer,) = self._ranks.run(_on_rank, method, *arguments, timeout=timeout)
        except RankFailure:
            self.close()
            raise
        if isinstance(answer, UsageError):
            raise answer
        return answer

    def close(self) -> None:
        ranks, self._ranks = self._ranks, None
        if ranks is not None:
            ranks.close()


def _told(failure: RankFailure) -> str:
    return failure.summary.replace("rank 0 ", "the process ", 1)

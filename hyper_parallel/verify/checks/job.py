"""How the pipeline calls a check: ``plan(targets, options)`` validates the options, and returns jobs to run."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from ..files.fingerprints import name_of
from ..ranks import ForkServer
from ..results import Report
from ..results.account import Check

#: Called with what is being checked, and the share of the command that is done.
Progress = Callable[[str, float], None]


class Context(ExitStack):
    """What the jobs of one command share."""

    def __init__(self, report: Report, progress: Progress | None = None) -> None:
        super().__init__()
        self.report, self._progress, self._done = report, progress, 0.0
        self._server: ForkServer | None = None
        #: The running job's share of the command.
        self.job_share = 1.0

    def start_server(self) -> ForkServer:
        """It takes seconds to import torch, and does that in the background."""
        if self._server is None:
            self._server = self.enter_context(ForkServer.borrowed())
        return self._server

    server = property(start_server)

    def advance(self, label: str, share: float) -> None:
        """``share`` of the running job has just been done."""
        self._done += share * self.job_share
        if self._progress is not None:
            self._progress(label, self._done)

    def note_code(self, op: str, part: str, files: Iterable[Path]) -> None:
        """The files of an operator's "rule" or "kernel", whose coverage the gate measures."""
        known = self.report.code.setdefault(op, {}).setdefault(part, [])
        known += [name for name in map(name_of, files) if name not in known]


class Job(NamedTuple):
    run: Callable[[Context], Iterable[Check]]
    #: The user's file that its ranks load. That file and its helpers are the operator's kernel.
    source: Path | None = None
    #: For the progress bar.
    weight: float = 1

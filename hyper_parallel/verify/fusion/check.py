"""What the check of any kernel does around its cases: begin the result, survive a load that fails, and sum up."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch

from ..errors import RankFailure, UsageError
from ..hosts import devices
from ..results import Finding, LayerResult, PrecisionCheck
from .options import Kernel, PrecisionOptions
from .runner import Pool, Program

_NONE_SELECTED = "no case was selected"


class Check(ABC):
    program: ClassVar[Program]

    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool) -> None:
        self._kernel, self._options, self._pool = kernel, options, pool
        self._result = PrecisionCheck(kernel.spec.name, kernel.label, options.device, devices.BACKENDS[options.device])
        self._result.standard, self._result.reason = options.tolerance.standard, options.tolerance.reason

    def run(self, advance: Callable[[float], None]) -> PrecisionCheck:
        result, unloaded = self._result, []
        with one_thread():
            try:
                self._run_cases(advance)
            except RankFailure as failure:  # every call's failure is caught where it is made
                unloaded.append(self._failure_to_load(failure))
            result.findings = [*self._findings(), *unloaded]
        for row in result.layers:
            _close(row)
            for case, verdict in row.cases.items():
                name = f"--num-cards={row.ranks} --dtype={row.dtype} --case={row.layer}/{case}"
                if verdict in ("passed", "failed"):
                    getattr(result.account, verdict)(name)
                else:
                    result.account.not_owed(name, verdict)
        if not result.checked and not result.findings:
            why = next((row.note for row in result.layers if row.note), _NONE_SELECTED)
            raise UsageError(f"{self._kernel.label}: nothing could be checked: {why}")
        return result

    @abstractmethod
    def _run_cases(self, advance: Callable[[float], None]) -> None:
        """Add the result's rows, with each case's verdict."""

    @abstractmethod
    def _findings(self) -> list[Finding]:
        """Of the cases that have run."""

    def _failure_to_load(self, failure: RankFailure) -> Finding:
        title, command = f"ranks {failure.kind} while they load the kernel", shlex.join(self._kernel.command)
        details = {"true": failure.summary}
        return Finding.tell(self._result.op, failure.kind, None, title, details, command, picture=failure.detail)


def _close(row: LayerResult) -> None:
    verdicts = list(row.cases.values())
    row.status = next((status for status in ("failed", "passed") if status in verdicts), "skipped")
    if row.status == "skipped":
        row.note = verdicts[0] if verdicts else _NONE_SELECTED


@contextmanager
def one_thread() -> Iterator[None]:
    """The goldens are small, and idle threads that spin would take the cores from the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)

"""What the check of any kernel does around its cases: owe them, run them, and keep the account."""

import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, ClassVar

import torch

from ...hosts import devices
from ...ranks.world_sizes import written_sizes
from ...results import Finding, LayerResult, PrecisionCheck
from ...results.errors import RankFailure, UsageError
from .cases import LAYERS, Task
from .declared import Declared
from .excuses import Excuses
from .options import DTYPES, Kernel, PrecisionOptions
from .runner import Attempt, Pool, Program, refusal_in
from .sizes import Sizes, choose_sizes
from .ways import way_of_failure

_NONE_SELECTED = "no case was selected"
_REPEATED = "a crash or hang that repeats is not waited for again"
#: After this many crashes in a row the remaining cases are left out. A hang counts twice.
_IN_A_ROW = 3


class Check(ABC):
    program: ClassVar[Program]
    #: What a file that declares nothing takes.
    undeclared: ClassVar[Declared]
    #: Whether the next kernel may use the same ranks.
    shares_ranks = False

    def __init__(self, kernel: Kernel, options: PrecisionOptions, pool: Pool) -> None:
        self._kernel, self._options, self._pool = kernel, options, pool
        self._result = PrecisionCheck(kernel.spec.name, kernel.label, options.device, devices.BACKENDS[options.device])
        self._result.standard, self._result.reason = options.tolerance.standard, options.tolerance.reason
        self._result.source = None if kernel.source is None else str(kernel.source)
        self._account = self._result.account
        self._account.command = shlex.join(kernel.command)
        self._declared, self._sizes = self.undeclared, Sizes()
        self._rows: dict[tuple[int, str, str], LayerResult] = {}
        self._load_failures: dict[int, RankFailure] = {}
        self._load_findings: dict[str, Finding] = {}
        #: The cases that have crashed or hung, by layer and name; and how many in a row, by size and ranks.
        self._fatal: set[tuple[str, str]] = set()
        self._in_a_row: Counter[tuple[int, int]] = Counter()

    def run(self, advance: Callable[[float], None]) -> PrecisionCheck:
        result = self._result
        with one_thread():
            self._read_declarations()
            work = {size: self._owe(size) for size in self._sizes.every}
            self._note_what_is_left_out()
            excuses = Excuses(self._declared, self._sizes, self._attempt, self._plain_backward)
            total = sum(map(len, work.values()))
            for size, tasks in work.items():
                self._run_size(size, tasks, excuses, lambda: advance(1 / total))
                if not self.shares_ranks:
                    self._pool.close()
            result.findings = [*self._findings(), *self._load_findings.values()]
        result.layers = [_closed(self._rows[key]) for key in sorted(self._rows, key=_row_order)]
        result.emulated, result.warnings = result.emulated or self._pool.launched, sorted(self._pool.advice)
        if not result.checked and not result.findings:
            why = next((why for row in result.layers for why in row.cases.values()), _NONE_SELECTED)
            raise UsageError(f"{self._kernel.label}: nothing could be checked: {why}")
        return result

    @abstractmethod
    def _tasks(self, size: int, dtypes: Sequence[str], survey: Sequence[int]) -> Iterator[Task]:
        """Every case that the options select, in running order; or the turns of a survey over the sizes ``survey``."""

    @abstractmethod
    def _known_cases(self, size: int) -> list[tuple[str, str]]:
        """Each layer and case, selected or not."""

    @abstractmethod
    def _attempt(self, task: Task) -> Attempt[Any, Any]:
        """Run it and judge it."""

    @abstractmethod
    def _plain_backward(self, task: Task) -> Task:
        """The same layer, size and dtype, with gradients on whole tiles."""

    @abstractmethod
    def _record(self, task: Task, attempt: Any) -> Iterator[str]:
        """Keep its accuracy, or add it to the findings. Yields what went wrong."""

    @abstractmethod
    def _findings(self) -> list[Finding]:
        """Of the cases that have run."""

    def _read_declarations(self) -> None:
        """They say which sizes to run on, and are read on the first size on which the file loads."""
        kernel, options = self._kernel, self._options
        written = written_sizes(kernel.source) if kernel.source else []
        sizes = choose_sizes(kernel, options, written)
        self._pool.begin(Sizes())
        self._declared = replace(self.undeclared, world_sizes=written)
        for size in sizes.ordinary:
            with suppress(RankFailure):
                self._declared = self._load(size)
                break
        self._sizes = choose_sizes(kernel, options, self._declared.world_sizes)
        self._pool.begin(self._sizes)
        if len(self._load_failures) < len(sizes.ordinary):
            options.require_cases([each for size in self._sizes.ordinary for each in self._known_cases(size)])

    def _load(self, size: int) -> Declared:
        if size not in self._load_failures:
            try:
                return self._pool.runner(self._kernel, size).load()
            except RankFailure as failure:
                self._load_failures[size] = failure
        raise self._load_failures[size]

    def _owe(self, size: int) -> list[Task]:
        dtypes = self._options.dtypes_for(self._kernel, self._declared.dtypes)
        tasks = list(self._tasks(size, dtypes, ()))
        if size == self._sizes.unasked:
            # Alone it is given the same call as ever, so it comes after the calls that it may refuse.
            tasks = sorted(self._tasks(size, dtypes, [size]), key=lambda task: task.is_alone)
        elif self._options.survey:
            every, tasks = tasks, list(self._tasks(size, dtypes, self._sizes.ordinary))
            due = set(map(self._name, tasks))
            for name in (name for name in map(self._name, every) if name not in due):
                self._account.not_owed(name, "with no target, each case runs in one dtype and on one number of ranks")
        self._account.owe(*map(self._name, tasks))
        return tasks

    def _note_what_is_left_out(self) -> None:
        options, declared, account = self._options, self._declared, self._account
        for size, reason in self._sizes.left_out.items():
            account.not_owed(f"--num-cards={size}", reason)
        for dtype in DTYPES:
            if dtype not in declared.dtypes:
                account.not_owed(f"--dtype={dtype}", f"the file's DTYPES has only {', '.join(declared.dtypes)}")
            elif options.dtypes and dtype not in options.dtypes:
                account.not_owed(f"--dtype={dtype}", "left out by --dtype")
        for layer, case in (each for size in self._sizes.ordinary for each in self._known_cases(size)):
            if not options.selects(layer, case):
                account.not_owed(f"--case={layer}/{case}", "left out by --case")

    def _run_size(self, size: int, tasks: list[Task], excuses: Excuses, advance: Callable[[], None]) -> None:
        is_unasked = size == self._sizes.unasked
        try:
            if any(not task.case.skipped for task in tasks):
                self._load(size)
            for task in tasks:
                self._run_task(task, excuses)
                advance()
        except RankFailure as failure:  # every call's failure is caught where it is made
            if reason := excuses.of_load(size, refusal_in(failure, size)):
                for task in tasks:
                    self._account.not_owed(self._name(task), reason)
            else:
                self._fail_to_load(size, tasks, failure)
        except UsageError as error:
            if not is_unasked:
                raise
            owed = set(self._account.cases("owed"))
            for name in owed.intersection(map(self._name, tasks)):
                fix = "mend that, or declare WORLD_SIZES"
                self._account.not_checked(name, "the kernel cannot be run on an odd number of ranks", fix, str(error))
        if is_unasked and (reason := excuses.of_size(size)):
            self._keep_one_row(size, tasks[0].dtype, reason)

    def _run_task(self, task: Task, excuses: Excuses) -> None:
        name, case, row = self._name(task), task.case.name, self._row(task)
        excuse = excuses.before(task)
        if excuse is None and self._is_given_up(task):
            row.cases[case] = _REPEATED
            self._account.stopped(name)
            return
        if excuse is None:
            attempt = self._attempt(task)
            excuse = excuses.after(task, attempt)
        if excuse is not None:
            row.cases[case] = excuse
            self._account.not_owed(name, excuse)
            return
        row.calls += len(attempt.parts[0].calls)
        if attempt.failure is None:
            self._in_a_row[task.size, task.ranks] = 0
        else:
            self._in_a_row[task.size, task.ranks] += 1 + (attempt.failure.kind == "hang")
            self._fatal.add((task.layer, case))
        problems = list(self._record(task, attempt))
        row.cases[case], row.note = "failed" if problems else "passed", row.note or next(iter(problems), "")
        (self._account.failed if problems else self._account.passed)(name)

    def _is_given_up(self, task: Task) -> bool:
        repeats = (task.layer, task.case.name) in self._fatal or self._in_a_row[task.size, task.ranks] >= _IN_A_ROW
        return repeats and not self._options.keep_going

    def _fail_to_load(self, size: int, tasks: list[Task], failure: RankFailure) -> None:
        title, details = f"ranks {failure.kind} while they load the kernel", {"true": failure.summary}
        if any(each not in self._load_failures for each in self._sizes.ordinary):
            details["fix"] = f"if it is not meant for {size} ranks, declare WORLD_SIZES"
        command = f"{self._account.command} --num-cards={size}"
        told = Finding.tell(self._result.op, failure.kind, None, title, details, command, picture=failure.detail)
        finding = self._load_findings.setdefault(failure.kind, told)
        for name in (self._name(task) for task in tasks if not task.case.skipped):
            self._account.failed(name)
            finding.failing[name] = f"while loading, {way_of_failure(failure)}"
        for task in (task for task in tasks if task.case.skipped):
            self._account.not_owed(self._name(task), task.case.skipped or "")

    def _name(self, task: Task) -> str:
        return task.name(self._options.device)

    def _row(self, task: Task) -> LayerResult:
        """A layer that --case leaves out has a row too."""
        for layer in LAYERS if self._options.cases else [task.layer]:
            self._rows.setdefault((task.size, task.dtype, layer), LayerResult(layer, task.size, task.dtype, "skipped"))
        return self._rows[task.size, task.dtype, task.layer]

    def _keep_one_row(self, size: int, dtype: str, reason: str) -> None:
        """Nothing that passed on a size that the kernel refuses is evidence for the kernel."""
        if not any("failed" in row.cases.values() for row in self._rows.values() if row.ranks == size):
            self._rows = {key: row for key, row in self._rows.items() if row.ranks != size}
            self._rows[size, dtype, "fused"] = LayerResult("fused", size, dtype, "skipped", cases={"all": reason})


def _row_order(key: tuple[int, str, str]) -> tuple[int, int, int]:
    size, dtype, layer = key
    return size, list(DTYPES).index(dtype), LAYERS.index(layer)


def _closed(row: LayerResult) -> LayerResult:
    verdicts = list(row.cases.values())
    row.status = next((status for status in ("failed", "passed") if status in verdicts), "skipped")
    if row.status == "skipped":
        row.note = verdicts[0] if verdicts else _NONE_SELECTED
    return row


@contextmanager
def one_thread() -> Iterator[None]:
    """The goldens are small, and idle threads that spin would take the cores from the ranks."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)

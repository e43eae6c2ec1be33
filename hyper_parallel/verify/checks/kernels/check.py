"""Checks one kernel on each number of ranks and in each dtype: what it owes, and what came of each case."""

import shlex
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch

from ...files.fingerprints import name_of
from ...hosts import devices, mindspore_files
from ...ranks.world_sizes import written_sizes
from ...results import Finding, LayerResult, PrecisionCheck
from ...results.errors import RankFailure, UsageError
from ...standards import compare
from ..branches import Branch
from ..options import Options
from ..run import Outcome, Run, StopRule
from . import accuracy, code
from .calls import fusion_of
from .cases import LAYERS
from .choices import DERIVED, read_choices
from .covering import Covering, Row
from .declared import DTYPES, Declared
from .derivation import Derivation
from .excuses import Excuses
from .findings import Example, Findings
from .formats import AVAILABLE
from .layers import Layers
from .plan import Plan, Task, is_selected
from .runner import Kernel, Runner, Trial, refusal_in
from .sizes import NODE_SIZE, choose_sizes
from .vendor import ChipFound, NothingFits, within_limits
from .wording import way_of_failure

_NONE_SELECTED = "no case was selected"
_REPEATED = "a crash or hang that repeats is not waited for again"
_SLOW = "Triton's interpreter was still computing when the time ran out"
_BRANCH_FIX = "check it with an operator file, and mark it with # pragma: no cover; or declare SHAPES that reach it"
#: A survey takes one in this many of the derived cases.
_SURVEYED = 12


class KernelCheck(Run[Task]):
    stop_rule = StopRule(hangs=2, crashes=3)

    def __init__(self, kernel: Kernel, options: Options, runner: Runner, advance: Callable[[float], None]) -> None:
        result = self._result = PrecisionCheck(kernel.spec.name, kernel.label, *devices.as_reported(options.device))
        super().__init__(result.account, options.keep_going, advance)
        result.standard, result.reason, result.account.command = (
            options.standard,
            options.reason,
            shlex.join(kernel.command),
        )
        result.source = None if kernel.source is None else str(kernel.source)
        if mindspore_files.framework_of(kernel.source) == "mindspore":
            result.framework, result.emulated = "mindspore", True
        self._kernel, self._options, self._runner, self._found = kernel, options, runner, Findings(kernel, options)
        self._rows: dict[tuple[int, str, str], LayerResult] = {}
        self._load_failures: dict[int, RankFailure] = {}
        self._load_findings: dict[str, Finding] = {}
        #: Of "batch", "backward" and "alone", those that the kernel has passed.
        self._has_run: set[str] = set()
        #: Why the vendor's operator last turned a call down.
        self.limit = ""

    def run(self) -> PrecisionCheck:
        result, runner = self._result, self._runner
        with one_thread():
            self._read_declarations()
            work = {size: self._owe(size) for size in self._sizes.every}
            self._note_what_is_left_out()
            rows = self._rows_to_derive()
            for size, tasks in work.items():
                share = len(tasks) / max(sum(map(len, work.values())), 1)
                self._run_size(size, tasks, [row for row in rows if row.size == size], share)
                if self._kernel.source is not None and size != self._sizes.ordinary[0]:  # they would only hold memory
                    runner.close(size)
            self._finish_deriving()
            for key, example in self._found.examples.items():
                self._confirm_replay(example)
                if example.needs == [] and example.task.size not in self._load_failures:
                    self._found.shrink(key, self._layers[example.task.size])
            if self._kernel.source is not None:  # a user's file never shares its ranks
                runner.close()
            result.findings = [*self._found.told(self._sizes.extra), *self._load_findings.values()]
        result.layers = [_closed(self._rows[key]) for key in sorted(self._rows, key=_row_order)]
        result.emulated, result.warnings = result.emulated or runner.launched, sorted(runner.advice)
        if (
            self.limit
            and not result.findings
            and all(row.status != "passed" for row in result.layers if row.layer == "fused")
        ):
            raise NothingFits(
                f"{self._kernel.label}: no case of {result.op} is inside the vendor's limits: {self.limit}"
            )
        if not result.checked and not result.findings:
            why = next((why for row in result.layers for why in row.cases.values()), _NONE_SELECTED)
            raise UsageError(f"{self._kernel.label}: nothing could be checked: {why}")
        return result

    def name(self, case: Task) -> str:
        return case.name(self._options.device)

    def skip_reason(self, case: Task) -> str | None:
        return self._excuses.before(case)

    def series(self, case: Task) -> Hashable:
        return case.size, case.ranks

    def repeat_key(self, case: Task) -> Hashable:
        return case.layer, case.case.name

    def run_case(self, case: Task) -> Outcome:
        trial, row = self._trial(case), self._row(case)
        if trial.outside:
            chip, self.limit = trial.outside
            if self._kernel.chip is None:
                raise ChipFound(chip)
            return Outcome.not_owed(f"outside the vendor's limits on {chip}")
        if not trial.is_slow and (excuse := self._excuses.after(case, trial)) is not None:
            return Outcome.not_owed(excuse)
        if trial.is_slow and self._derivation.may_be_slow:
            return Outcome.not_owed(_SLOW)
        if trial.is_slow:  # it may never end; like a hang, it is not waited for again and again
            return Outcome(Outcome.not_checked(_SLOW, "raise --timeout").entry, failure=trial.failure)
        if not trial.failed:
            self._note_reach(case, trial)
            self._derivation.passed[case] = sum(each.seconds for each in trial.responses)
        row.calls += len(trial.parts[0].calls)
        if case.layer == "fused" and trial.failure is None:
            self._result.accuracy += accuracy.measure(trial)
        problems = list(self._found.record(case, trial, self._layers[case.size]))
        row.note = row.note or next(iter(problems), "")
        return Outcome.failed(trial.failure) if problems else Outcome()

    def on_outcome(self, case: Task, outcome: Outcome) -> None:
        words = {"stopped": _REPEATED, "not-owed": outcome.entry.reason, "not-checked": outcome.entry.reason}
        self._row(case).cases[case.case.name] = words.get(outcome.status, outcome.status)

    def _trial(self, task: Task) -> Trial:
        return self._layers[task.size].run(task)

    def _read_declarations(self) -> None:
        """They say which sizes to run on, and are read on the first size on which the file loads."""
        kernel, options = self._kernel, self._options
        self._runner.begin(kernel)
        written = written_sizes(kernel.source) if kernel.source else []
        tried = choose_sizes(kernel, options, written).ordinary
        declared = Declared(world_sizes=written)
        for size in tried:
            with suppress(RankFailure):
                declared = self._load(size)
                break
        if kernel.chip:
            declared = within_limits(declared, kernel.spec, kernel.chip, options.num_cards)
        self._declared, self._sizes = declared, choose_sizes(kernel, options, declared.world_sizes, declared.limits)
        self._runner.ordinary = self._sizes.ordinary
        self._layers = {
            size: Layers(Plan(kernel.spec, declared, size, options), self._runner) for size in self._sizes.every
        }
        plans = {size: layers.plan for size, layers in self._layers.items()}
        self._excuses = Excuses(declared, self._sizes, plans, self._trial)
        self._covering = Covering(fusion_of(kernel.spec), declared, self._dtypes())
        self._derivation = Derivation(self._covering, plans, self._excuses, self._sizes.ordinary[0], self.keep_going)
        known = self._known_cases()
        unknown = [name for name in options.cases if not any(is_selected([name], *each) for each in known)]
        self._asked = [read_choices(name.removeprefix("fused/")) for name in unknown]
        for name, choices in zip(unknown, self._asked) if len(self._load_failures) < len(tried) else ():
            if not self._covering.allows(choices):
                names = ", ".join(dict.fromkeys(case for _, case in known))
                raise UsageError(f"no case is called {name!r}. Give a layer, a case or layer/case; the cases: {names}")

    def _rows_to_derive(self) -> list[Row]:
        if not is_selected(self._options.cases):
            return []
        rows = self._covering.pairs(self._sizes.every)
        if self._options.survey:
            self.account.not_owed(f"--case={DERIVED}", f"with no target, one derived case in {_SURVEYED} runs")
            return rows[len(self._kernel.spec.name) % _SURVEYED :: _SURVEYED]
        return rows

    def _run_derived(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            if task.size not in self._load_failures:
                self.run_cases([task], 0)

    def _finish_deriving(self) -> None:
        options, sizes = self._options, self._sizes.ordinary
        if is_selected(options.cases) and not options.survey:
            self._run_derived(self._derivation.last_tasks(lambda: bool(self._holes()), sizes))
        for branch in self._holes():
            file, line, _ = branch.place
            name, where = f"{Path(file).name}: {branch.text}", f"{name_of(Path(file))}, line {line}"
            if self._derivation.was_slow or self._excuses.is_narrow:
                self.account.not_owed(name, "a branch that may need a call that was too slow, or was refused")
            else:
                self.account.not_checked(name, "a branch of the kernel never ran", _BRANCH_FIX, where)

    def _holes(self) -> list[Branch]:
        """A failure may have kept code from running, and so may an option."""
        options = self._options
        if self.account.cases("failed") or options.cases or options.dtypes or options.num_cards or options.survey:
            return []
        holes = code.holes(self._declared, self._runner.ran, self._has_run.__contains__)
        return [each for each in holes if not (self._sizes.left_out and code.depends_on_ranks(each))]

    def _note_reach(self, task: Task, trial: Trial) -> None:
        kinds = {"batch": task.case.batch, "backward": trial.has_gradients, "alone": task.is_alone}
        self._has_run |= {kind for kind, has_run in kinds.items() if has_run}
        largest = self._result.largest
        for call in trial.parts[0].calls if task.layer == "fused" else ():
            for dim, length in call.sizes.items():
                largest[dim] = max(
                    largest.get(dim, 0), length * (len(call.reference_inputs) if dim == "experts" else 1)
                )

    def _known_cases(self) -> list[tuple[str, str]]:
        plans = (self._layers[size].plan for size in self._sizes.ordinary)
        named = [(layer, case.name) for plan in plans for case in plan.cases for layer in case.layers]
        return [*named, ("fused", DERIVED)]

    def _load(self, size: int) -> Declared:
        if size not in self._load_failures:
            try:
                return self._runner.load(size)
            except RankFailure as failure:
                self._load_failures[size] = failure
        raise self._load_failures[size]

    def _dtypes(self) -> list[str]:
        """Those asked for that the kernel takes. A looser limit with no reason is refused, before any case runs."""
        asked, taken = self._options.dtypes, self._declared.dtypes
        dtypes = [name for name in asked or taken if name in taken]
        if not dtypes:
            error = NothingFits if self._declared.limits else UsageError
            raise error(f"{self._kernel.label} takes only {', '.join(taken)}, not {', '.join(asked)}")
        for name in dtypes if self._options.standard else ():
            one = torch.ones(1, dtype=DTYPES[name])
            compare(one, one, reference=one, **self._options.tolerance.arguments())
        return dtypes

    def _owe(self, size: int) -> list[Task]:
        plan, dtypes = self._layers[size].plan, self._dtypes()
        tasks = list(plan.tasks(dtypes))
        if size in self._sizes.extra:
            # Alone it is given the same call as ever, so it comes after the calls that it may refuse.
            tasks = sorted(plan.tasks(dtypes, [size]), key=lambda task: task.is_alone)
            if size == NODE_SIZE:  # where every call is dear, and the derived cases ask about sizes
                tasks = [each for each in tasks if each.layer == "fused" and each.case.is_about_ranks]
        elif self._options.survey:
            every, tasks = tasks, list(plan.tasks(dtypes, self._sizes.ordinary))
            due = set(map(self.name, tasks))
            for name in (name for name in map(self.name, every) if name not in due):
                self.account.not_owed(name, "with no target, each case runs in one dtype and on one number of ranks")
        tasks += [Task(size, dtype, "fused", plan.derived(choices)) for dtype in dtypes for choices in self._asked]
        self.account.owe(*map(self.name, tasks))
        return tasks

    def _note_what_is_left_out(self) -> None:
        options, declared, account = self._options, self._declared, self.account
        for size, reason in self._sizes.left_out.items():
            account.not_owed(f"--num-cards={size}", reason)
        for dtype in DTYPES:
            if dtype not in declared.dtypes:
                account.not_owed(
                    f"--dtype={dtype}", declared.limits or f"the file's DTYPES has only {', '.join(declared.dtypes)}"
                )
            elif options.dtypes and dtype not in options.dtypes:
                account.not_owed(f"--dtype={dtype}", "left out by --dtype")
        for name in sorted({*declared.formats} - {*AVAILABLE}) if fusion_of(self._kernel.spec).quantised else ():
            account.not_owed(f"the format {name}", f"torch {torch.__version__} has no dtype for {name}")
        for layer, case in self._known_cases():
            if not is_selected(options.cases, layer, case):
                account.not_owed(f"--case={layer}/{case}", "left out by --case")

    def _run_size(self, size: int, tasks: list[Task], rows: list[Row], share: float) -> None:
        is_extra = size in self._sizes.extra
        try:
            if any(not task.case.skipped for task in tasks) or (rows and not self._declared.shapes):
                self._load(size)
            self.run_cases(tasks, share)
            self._run_derived(self._derivation.tasks(rows))
        except RankFailure as failure:  # every call's failure is caught where it is made
            self._derivation.move(rows)
            if reason := self._excuses.of_load(size, refusal_in(failure, size)):
                for task in tasks:
                    self.account.not_owed(self.name(task), reason)
            else:
                self._fail_to_load(size, tasks, failure)
        except UsageError as error:
            if not is_extra:
                raise
            self._derivation.move(rows)
            for name in set(self.account.cases("owed")).intersection(map(self.name, tasks)):
                fix = "mend that, or declare WORLD_SIZES"
                self.account.not_checked(
                    name,
                    f"the kernel cannot be run on {'an odd number of' if size % 2 else size} ranks",
                    fix,
                    str(error),
                )
        if is_extra and (reason := self._excuses.of_size(size)):
            self._keep_one_row(size, self._dtypes()[0], reason)

    def _confirm_replay(self, example: Example) -> None:
        """A kernel with state may fail only after other cases, and the reproduce command must then have them."""
        if example.kind == "hang" or not example.after:
            return
        for before in ([], example.after[-1:]):
            self._runner.close()
            with closing(self._runner):
                layers = Layers(self._layers[example.task.size].plan, self._runner)
                if [layers.run(task) for task in (*before, example.task)][-1].failed:
                    example.needs = before
                    return
        example.needs = None

    def _fail_to_load(self, size: int, tasks: list[Task], failure: RankFailure) -> None:
        title, details = f"ranks {failure.kind} while they load the kernel", {"true": failure.summary}
        if any(each not in self._load_failures for each in self._sizes.ordinary):
            details["fix"] = f"if it is not meant for {size} ranks, declare WORLD_SIZES"
        command = f"{self.account.command} --num-cards={size}"
        told = Finding.tell(self._result.op, failure.kind, None, title, details, command, picture=failure.detail)
        finding = self._load_findings.setdefault(failure.kind, told)
        for task in tasks:
            if task.case.skipped:
                self.account.not_owed(self.name(task), task.case.skipped)
            else:
                self.account.failed(self.name(task))
                finding.failing[self.name(task)] = f"while loading, {way_of_failure(failure)}"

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

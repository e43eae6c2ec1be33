"""The two phases of an operator file: every case is checked, and only if all pass is any timed."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ...hosts.devices import as_reported
from ...ranks import AdaptiveTimeout, ForkServer, RankPool
from ...results.errors import RankFailure, UsageError
from ...results.operators import CaseResult, OperatorCheck, Timing
from ...results.report import Shard
from ...sanitizer.watch import CPU_MODULES, INTERPRETER, confirmed, uses_triton
from ..options import Options
from ..run import Outcome, Run, StopRule
from . import findings
from .baseline import INCONCLUSIVE, LEAST_SAMPLES, Baseline, judge_change
from .findings import BASELINE, GRADIENTS, TIMING, Reporter
from .messages import FIXED_TOLERANCE, FileInfo, Mismatch, RankResult, wrong_ranks
from .selection import patterns_of, select
from .timing import rates, timed_runs

_ON_RANK = f"{__package__}.on_rank"
_SECONDS_ALONE = 10  # an operator that needs peers may wait for them for ever
_SHARE_OF_TIMING = 0.9  # of the progress


class OperatorJob(NamedTuple):
    #: An operator file, a kernel file, or the name of a built-in operator.
    target: Path | str
    size: int
    options: Options
    #: It checks the target again.
    command: Sequence[str]
    #: The options that only a built-in operator or a kernel file takes.
    built_in: dict[str, Any]
    baseline: Baseline | None
    shard: Shard | None


class _Task(NamedTuple):
    case: CaseResult
    #: Its outputs, or else GRADIENTS, TIMING or BASELINE.
    aspect: str = ""


class OperatorRun(Run[_Task]):
    stop_rule = StopRule(hangs=3, in_a_row=False)

    def __init__(self, job: OperatorJob, server: ForkServer, advance: Callable[[float], None]) -> None:
        target, options, device = job.target, job.options, job.options.device
        rtol, atol = (FIXED_TOLERANCE if limit is None else limit for limit in (options.rtol, options.atol))
        limits = "the dtype's rounding" if options.rtol is options.atol is None else f"rtol {rtol:g}, atol {atol:g}"
        standard = options.standard or limits
        check = OperatorCheck(Path(target).stem, str(target), job.size, *as_reported(device), standard, options.reason)
        check.source, check.account.command = str(target) if isinstance(target, Path) else None, shlex.join(job.command)
        super().__init__(check.account, options.keep_going, advance)
        self._check, self._job, self._options = check, job, options
        self._reporter = partial(Reporter, check, job.command)
        self._load = f"{_ON_RANK}:load", target, job.built_in, device, options.seed
        is_interpreted = device == "cpu" and uses_triton(target, job.built_in["backend"])
        preload = [_ON_RANK, *CPU_MODULES * (device == "cpu"), *[INTERPRETER] * is_interpreted]
        self._new_pool = partial(RankPool, server, device=device, preload=preload, keeps_output=True)
        self._pool = self._new_pool(job.size, timeout=AdaptiveTimeout(options.timeout, options.keep_going))
        narrowing = [f"--{name}={value}" for name in ("backend", "dtype") if (value := job.built_in[name])]
        #: How the name of each case begins.
        self._prefix = shlex.join([f"--num-cards={job.size}", *narrowing])
        self._chosen: list[CaseResult] = []
        #: The numbers of the cases whose gradients are owed.
        self._with_backward: set[int] = set()
        #: By path and launch: whether that mismatch also happens on one rank.
        self._fails_on_one_rank: dict[tuple[str, int], bool] = {}
        #: By warning, the cases whose inputs it is about.
        self._weak: dict[str, list[str]] = {}
        self._has_finite_golden = False

    def run(self) -> OperatorCheck:
        check = self._check
        with self._pool as pool:
            try:
                self._run_phases(_agreed(pool.load(*self._load)))
                if pool.alive:
                    pool.run(f"{_ON_RANK}:finish")
            except RankFailure as failure:
                self.record(self._prefix, self._reporter(None).failure(failure))
        check.findings = self.findings()
        if not self._all_passed or any(finding.kind != "regression" for finding in check.findings):
            for case in check.cases:  # the time of a wrong operator means nothing
                case.timing, case.rates, case.baseline = None, {}, None
        for text, names in self._weak.items():
            which = names[0] if len(names) == 1 else f"{len(names)} cases, such as {names[0]}"
            check.warnings.append(f"in {which}, {text}")
        check.output = [f"rank {rank}: {line}" for line, rank in pool.output.items()]
        check.close()
        return check

    def name(self, task: _Task) -> str:
        case = shlex.quote(f"--case={self._patterns[task.case.number]}")
        return f"{self._prefix} {case}" + f" # {task.aspect}" * bool(task.aspect)

    def run_case(self, task: _Task) -> Outcome:
        work = {"": self._check_outputs, GRADIENTS: self._check_gradients, TIMING: self._time}
        return work[task.aspect](task.case)

    def on_failure(self, task: _Task, failure: RankFailure) -> Outcome:
        # After a golden's hang the wait is short, and a slow operator must not be taken for one that hangs.
        has_hung = any(finding.kind == "hang" for finding in self.findings()) if failure.cut_short else True
        outcome = self._reporter(*task).failure(failure)
        return Outcome.stopped() if outcome.faults and not has_hung else outcome

    def on_outcome(self, task: _Task, outcome: Outcome) -> None:
        case = task.case
        if outcome.faults:
            first = outcome.faults[0].finding
            case.status, case.note = "failed", case.note or first.details.get("true", first.title)
        elif outcome.status == "not-checked" and task.aspect != GRADIENTS:
            case.status, case.note = "skipped", outcome.entry.reason
        elif not task.aspect and outcome.status == "passed":
            case.status = "passed"
        elif not task.aspect:
            case.note = "a hang that repeats is not waited for again"
        # Before the next case, so that a backward that spoils the operator's state shows there.
        if not task.aspect and case.status != "skipped" and case.number in self._with_backward:
            self.run_cases([_Task(case, GRADIENTS)], share=0)

    @property
    def _all_passed(self) -> bool:
        return all(case.status == "passed" for case in self._chosen)

    def _run_phases(self, info: FileInfo) -> None:
        check, options = self._check, self._options
        check.op, check.hardware, check.label_names = info.name, info.hardware, list(info.cases[0].labels)
        check.dtype, check.warnings, self._info = info.dtype, info.warnings, info
        chosen = self._choose_cases()
        numbers = [case.number for case in chosen]
        earlier = self._job.baseline.match(check, numbers) if self._job.baseline else None
        self._pool.load(f"{_ON_RANK}:begin", numbers)
        self.run_cases(list(map(_Task, chosen)), share=1 - _SHARE_OF_TIMING if options.is_timed else 1)
        self._confirm_reproduce_commands()
        # Each case may be empty or NaN by design, but not all that the file has.
        if not self._has_finite_golden and all(case.status == "passed" for case in check.cases):
            hole = findings.nothing_compared("no output of any case has a finite element")
            self.record(self.name(_Task(chosen[0])), hole)
            self.on_outcome(_Task(chosen[0]), hole)
        if options.is_timed:
            self.run_cases([_Task(case, TIMING) for case in chosen if case.status == "passed"], share=0)
        if earlier is not None and (self.keep_going or self._all_passed):
            for case in (case for case in chosen if case.status == "passed" and case.timing):
                self._compare(case, earlier.get(case.number))

    def _choose_cases(self) -> list[CaseResult]:
        options, described = self._options, enumerate(self._info.cases, 1)
        cases = [
            CaseResult(number, dict(own.labels), own.input_shapes, note="not selected") for number, own in described
        ]
        self._check.cases, self._patterns = cases, patterns_of(cases)
        chosen = select(cases, options.cases)
        self._chosen = self._job.shard.take(chosen, "cases") if self._job.shard else chosen
        for case in self._chosen:
            case.note = ""
            self.account.owe(self.name(_Task(case)))
        flags = " and ".join(["--case"] * bool(options.cases) + ["--shard"] * bool(self._job.shard))
        for case in (case for case in cases if case.note):
            self.account.not_owed(self.name(_Task(case)), f"left out by {flags}")
        return self._chosen

    def _results(self, case: CaseResult) -> list[RankResult]:
        return self._pool.run_steps(f"{_ON_RANK}:check_case", case.number, self._options.tolerance)

    def _check_outputs(self, case: CaseResult) -> Outcome:
        check, results = self._check, self._results(case)
        if all(each.no_golden for each in results):
            raise UsageError(results[0].no_golden)
        case.metadata = results[0].metadata
        self._has_finite_golden |= any(any(each.finite.values()) for each in results)
        check.interpreted |= check.device == "cpu" and any(each.launches for each in results)
        check.warnings = list(dict.fromkeys([*check.warnings, *(text for each in results for text in each.advice)]))
        for path, cause in (each for result in results for each in result.fixed.items()):
            self.account.not_owed(f"new values of {path}", f"new values of {path} at each launch, since {cause}")
        for text in findings.weaknesses(results):
            self._weak.setdefault(text, []).append(case.name)
        if why := _why_no_gradients(self._info, {name for each in results for name in each.functions}):
            self.account.not_owed(GRADIENTS, why)
        else:
            self._with_backward.add(case.number)
        outcome = self._judged(_Task(case), results)
        return outcome if outcome.faults else findings.without_faults(results)

    def _judged(self, task: _Task, results: list[RankResult]) -> Outcome:
        reporter = self._reporter(*task)
        is_wrong = any(each.mismatch for each in results)
        hazards = confirmed([hazard for each in results for hazard in each.hazards], is_wrong)
        faults = reporter.hazards(hazards)
        for result in () if any(each.if_wrong for each in hazards) else results:  # else it is the sanitizer's poison
            if (shown := result.diagnosed) and result.mismatch:
                if not (shown.blame or task.aspect or faults) and self._needs_no_peer(task.case, result.mismatch):
                    shown = replace(shown, blame="computation")
                faults.append(reporter.mismatch(shown, wrong_ranks([each.mismatch for each in results])))
        return Outcome(faults=faults)

    def _needs_no_peer(self, case: CaseResult, seen: Mismatch) -> bool:
        """A plan is not built again: its resources and cleanups belong to the job that the user asked for."""
        if self._job.size == 1 or self._info.has_plan:
            return self._job.size == 1
        if (key := (seen.path, seen.launch)) not in self._fails_on_one_rank:
            alone = self._mismatch_on_one_rank(case)
            # Before its diagnosis, a mismatch has a pattern only if it was never written, or is rounding.
            is_alike = alone and (alone.path, alone.launch, bool(alone.pattern)) == (*key, bool(seen.pattern))
            self._fails_on_one_rank[key] = bool(is_alike)
        return self._fails_on_one_rank[key]

    def _mismatch_on_one_rank(self, case: CaseResult) -> Mismatch | None:
        """A file that does not run on one rank, or has other cases there, shows nothing."""
        with self._new_pool(1, timeout=AdaptiveTimeout(_SECONDS_ALONE)) as pool:
            try:
                offered = pool.load(*self._load)[0].cases[case.number - 1 : case.number]
                if [(each.labels, each.input_shapes) for each in offered] != [(case.labels, case.input_shapes)]:
                    return None
                pool.load(f"{_ON_RANK}:begin", [case.number])
                (own,) = pool.run_steps(f"{_ON_RANK}:check_case", case.number, self._options.tolerance)
            except (RankFailure, UsageError):
                return None
        return None if own.hazards else own.mismatch

    def _confirm_reproduce_commands(self) -> None:
        """An operator with state may fail only after other cases. Its command then selects them all again."""
        later = {self.name(_Task(case)): case for case in self._chosen[1:]}
        for name, fault in (next(iter(faults.items())) for faults in self.faults.values()):
            if fault.finding.kind in ("mismatch", "crash") and name in later and self._passes_alone(later[name]):
                words = [f"--case={pattern}" for pattern in self._options.cases]
                fault.finding.reproduce = self._reporter(None).reproduce(*words)
                fault.finding.details["replay"] = (
                    "the case passes alone, so the fault depends on earlier cases, or on timing"
                )

    def _passes_alone(self, case: CaseResult) -> bool:
        self._pool.close()
        try:
            return not any(each.mismatch for each in self._results(case))
        except RankFailure:
            return False

    def _check_gradients(self, case: CaseResult) -> Outcome:
        info, reporter, answers = self._info, self._reporter(case, GRADIENTS), [(0, [], [])]  # type: ignore[var-annotated]
        if not info.has_plan:
            answers = self._pool.run_steps(f"{_ON_RANK}:check_gradients", case.number, self._options.tolerance)
        outputs, gradients, _ = answers[0]
        self._check.gradients |= any(each.status in ("right", "wrong") for each in gradients)
        for name in (each.name for each in gradients if each.status == "absent"):
            why = f"the backward gives none for {name}; it is owed if input_factory sets requires_grad"
            self.account.not_owed(f"the gradient of {name}", why)
        if outputs > 1 and not info.backward:
            why = "a backward may ignore them; BACKWARD = True checks them"
            self.account.not_owed("gradients from later outputs", why)
        outcome = reporter.gradients(gradients, is_declared=bool(info.backward))
        outcome.faults += reporter.hazards(
            confirmed([each for *_, own in answers for each in own], bool(outcome.faults))
        )
        return outcome

    def _time(self, case: CaseResult) -> Outcome:
        """A failure may be a known one. The others are then timed, for a regression or a result that goes wrong."""
        if not (self.keep_going or self._all_passed):
            return Outcome.stopped()
        options, info, pool = self._options, self._info, self._pool
        self._check.warmup, self._check.repeats = options.warmup, options.repeats
        pool.run_steps(f"{_ON_RANK}:open_case", case.number)
        paths, runs = ["golden", "custom", *info.parts], options.warmup + options.repeats
        share = _SHARE_OF_TIMING / (len(self._chosen) * len(paths) * runs)
        golden, custom, *parts = (
            timed_runs(pool, path, runs, lambda done: self.advance(share * done))[options.warmup :] for path in paths
        )
        case.timing = Timing(golden, custom, dict(zip(info.parts, parts)))
        case.rates = rates(case.timing, info.cases[case.number - 1], case.metadata, info.collective, self._job.size)
        return self._judged(_Task(case, TIMING), pool.run_steps(f"{_ON_RANK}:check_after_timing", options.tolerance))

    def _compare(self, case: CaseResult, earlier: Timing | None) -> None:
        assert case.timing is not None
        warn, must_fail = self._check.warnings.append, self._options.fail_on_regression
        if earlier is None:
            return warn(f"{case.name} is not in the baseline, with these input shapes")
        change = case.baseline = judge_change(earlier, case.timing)
        name, verdict = self.name(_Task(case, BASELINE)), change["verdict"]
        text = (
            f"the median is {median(case.timing.custom):,.1f} us, against {change['median_us']:,.1f} us in the "
            f"baseline, with a noise of {change['noise_us']:,.1f} us ({self._check.ran_on})"
        )
        if must_fail and verdict == INCONCLUSIVE[0]:
            fix = f"make the baseline again, with --repeats {LEAST_SAMPLES} or more"
            self.account.not_checked(name, "the baseline has too few runs to show a regression", fix)
        elif verdict in INCONCLUSIVE:
            warn(f"{case.name} was not compared with the baseline: {verdict}")
        elif must_fail:
            self.record(name, Outcome(faults=[self._reporter(case).regression(text)] * (verdict == "regression")))
        elif verdict == "regression":
            warn(f"regression in {case.name}: {text}")


def _agreed(infos: list[FileInfo]) -> FileInfo:
    """Every rank must have loaded the same cases."""
    first, rule = infos[0], "make_cases must return the same cases on every rank"
    for rank, info in enumerate(infos):
        if len(info.cases) != len(first.cases):
            counts = f"rank 0 has {len(first.cases)} cases, and rank {rank} has {len(info.cases)}"
            raise UsageError(f"{info.where}{counts}; {rule}")
        for number, pair in enumerate(zip(first.cases, info.cases), 1):
            for name in ("labels", "input_shapes"):
                ours, theirs = (getattr(case, name) for case in pair)
                if ours != theirs:
                    difference = f"case {number} has {name} {ours} on rank 0, and {theirs} on rank {rank}"
                    raise UsageError(f"{info.where}{difference}; {rule}")
    return first


def _why_no_gradients(info: FileInfo, functions: set[str]) -> str | None:
    """``functions`` are the halves of the user's own ``autograd.Function`` that ran."""
    if info.backward is False:
        return "the file declares BACKWARD = False" if info.is_file else "`precision` checks a kernel's gradients"
    if info.backward:
        return None
    if "backward" in functions:
        return "the operator runs its backward itself, so only what it returns is compared"
    if "forward" not in functions:
        return "the operator has no backward of its own; BACKWARD = True checks its gradients all the same"
    return "a plan's launch cannot be differentiated; return the gradients as outputs" if info.has_plan else None

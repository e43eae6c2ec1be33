"""The two phases of an operator file: every case is checked, and only if all pass is any timed."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from ...hosts import devices
from ...ranks import ForkServer
from ...results.errors import RankFailure, UsageError
from ...results.operators import CaseResult, OperatorCheck, Timing
from ...results.report import Shard
from ...sanitizer.watch import distinct, hazards_of, uses_triton
from ...standards.tolerance import Tolerance
from . import alone, steps
from .baseline import INCONCLUSIVE, LEAST_SAMPLES, Baseline, judge_change
from .findings import BASELINE, GRADIENTS, TIMING, Ledger
from .messages import FIXED_TOLERANCE, Checked, FileInfo, Mismatch
from .rates import rates
from .selection import select
from .workers import Workers

#: The second launch shows what the first left behind. Five use each of up to four buffers in turn, and one again.
_LAUNCHES, _LAUNCHES_WITH_BUFFERS = 2, 5
_MAX_HANGS = 3
_BATCH_SECONDS = 0.5


@dataclass
class OperatorOptions:
    size: int
    device: str = "cpu"
    seed: int = 0
    timeout: float = 60
    tolerance: Tolerance = field(default_factory=Tolerance)
    cases: Sequence[str] = ()
    #: With no repeats, nothing is timed.
    warmup: int = 0
    repeats: int = 0
    baseline: Baseline | None = None
    fail_on_regression: bool = False
    shard: Shard | None = None
    #: For a built-in operator or a kernel file.
    built_in: dict[str, Any] = field(default_factory=lambda: {"backend": None, "shapes": (), "dtype": None})
    #: Run every case, however many crash or hang. A failure may be a known one, which must hide no other.
    keep_going: bool = False

    def __post_init__(self) -> None:
        own = self.tolerance
        if self.fail_on_regression and self.repeats < LEAST_SAMPLES:
            raise UsageError(f"--fail-on-regression needs at least {LEAST_SAMPLES} timed runs, to measure the noise")
        if own.standard is None and own.threshold is not None:
            raise UsageError("--threshold needs --standard mere-mare, cann or snr")
        if own.standard is None and max(own.rtol or 0, own.atol or 0) > FIXED_TOLERANCE and not own.reason:
            raise UsageError(f"a tolerance looser than {FIXED_TOLERANCE:g} needs a written reason (--reason)")


def check_operator_file(
    target: Path | str,
    options: OperatorOptions,
    command: Sequence[str],
    server: ForkServer,
    advance: Callable[[float], None],
) -> OperatorCheck:
    """``target`` is an operator file, a kernel file, or the name of a built-in operator."""
    workers = Workers(server, target, options.built_in, options.size, options.device, options.seed, options.timeout)
    lone = partial(Workers, server, target, options.built_in, 1, options.device, options.seed, alone.PATIENCE)
    with closing(workers):
        return _Launch(target, options, command, workers, lone, advance).run()


class _Launch:
    def __init__(
        self,
        target: Path | str,
        options: OperatorOptions,
        command: Sequence[str],
        workers: Workers,
        lone: Callable[[], Workers],
        advance: Callable[[float], None],
    ) -> None:
        self._options, self._workers, self._lone, self._advance = options, workers, lone, advance
        #: Each mismatch that was looked for on one rank, and whether it was there.
        self._on_one_rank: dict[tuple[str, int], bool] = {}
        own = options.tolerance
        limits = (
            f"{name} {FIXED_TOLERANCE if getattr(own, name) is None else getattr(own, name):g}"
            for name in ("rtol", "atol")
        )
        standard = own.standard or ", ".join(limits)
        self._check = OperatorCheck(
            Path(target).stem,
            str(target),
            options.size,
            options.device,
            devices.BACKENDS[options.device],
            standard,
            own.reason,
        )
        self._check.source = str(target) if isinstance(target, Path) else None
        narrowing = [f"--{name}={value}" for name in ("backend", "dtype") if (value := options.built_in[name])]
        self._ledger = Ledger(self._check, command, narrowing)
        workers.may_hurry = not options.keep_going
        #: By warning, the cases whose inputs it is about.
        self._weak: dict[str, list[str]] = {}
        #: Whether any golden had a finite element; and whether every case so far has passed.
        self._has_compared, self._is_clean = False, True
        interpreted = options.device == "cpu" and uses_triton(target)
        self._launches = _LAUNCHES_WITH_BUFFERS if interpreted else _LAUNCHES

    def run(self) -> OperatorCheck:
        check = self._check
        try:
            self._phases(self._workers.start())
            if self._workers.alive:
                self._workers.ask("finish")
        except RankFailure as failure:
            self._ledger.failure(None, failure)
        check.findings = self._ledger.findings()
        if not self._is_clean or any(finding.kind != "regression" for finding in check.findings):
            for case in check.cases:  # the time of a wrong operator means nothing
                case.timing, case.rates, case.baseline = None, {}, None
        for text, names in self._weak.items():
            which = names[0] if len(names) == 1 else f"{len(names)} cases, such as {names[0]}"
            check.warnings.append(f"in {which}, {text}")
        check.output = [f"rank {rank}: {line}" for line, rank in self._workers.output.items()]
        check.close()
        return check

    def _phases(self, info: FileInfo) -> None:
        check, options = self._check, self._options
        check.op, check.hardware, check.label_names = info.name, info.hardware, list(info.cases[0].labels)
        check.dtype, check.warnings, self._info = info.dtype, info.warnings, info
        if info.has_heap:
            self._launches = _LAUNCHES_WITH_BUFFERS
        check.cases = [
            CaseResult(number, case.labels, case.input_shapes, note="not selected")
            for number, case in enumerate(info.cases, 1)
        ]
        chosen = select(check.cases, options.cases)
        chosen = options.shard.take(chosen, "cases") if options.shard else chosen
        numbers = [case.number for case in chosen]
        earlier = options.baseline.match(check, numbers) if options.baseline else None
        self._owe(chosen)
        self._workers.begin(numbers)
        for case in chosen:
            if self._workers.hangs >= _MAX_HANGS and not options.keep_going:
                case.note = "a hang that repeats is not waited for again"
                check.account.stopped(self._ledger.name(case))
            else:
                self._guarded(case, "", self._check_case)
            self._advance((0.1 if options.repeats else 1) / len(chosen))
        self._ledger.confirm(self._fails_alone, chosen, [f"--case={pattern}" for pattern in options.cases])
        # Each case may be empty or NaN by design, but not all that the file has.
        if not self._has_compared and all(case.status == "passed" for case in check.cases):
            self._ledger.nothing_compared(chosen[0], "no output of any case has a finite element")
            self._is_clean = False
        if options.repeats:
            self._time(chosen, earlier)

    def _owe(self, chosen: list[CaseResult]) -> None:
        account, options = self._check.account, self._options
        for case in chosen:
            case.note = ""
            account.owe(self._ledger.name(case))
        flags = " and ".join(["--case"] * bool(options.cases) + ["--shard"] * bool(options.shard))
        for case in (case for case in self._check.cases if case.note):
            account.not_owed(self._ledger.name(case), f"left out by {flags}")

    def _time(self, chosen: list[CaseResult], earlier: dict[int, Timing] | None) -> None:
        """A failure may be a known one. The others are then timed, for a regression or a result that goes wrong."""
        check, options = self._check, self._options
        for case in [case for case in chosen if case.status == "passed"]:
            if not options.keep_going and not self._is_clean:
                check.account.stopped(self._ledger.name(case, TIMING))
                continue
            check.warmup, check.repeats = options.warmup, options.repeats
            self._guarded(case, TIMING, lambda case: self._time_case(case, 0.9 / len(chosen)))
        if earlier is not None and (options.keep_going or self._is_clean):
            self._compare([case for case in chosen if case.status == "passed"], earlier)

    def _fails_alone(self, case: CaseResult) -> bool:
        self._workers.close()
        try:
            return any(each.mismatch for each in self._verdicts(case))
        except RankFailure:
            return True

    def _guarded(self, case: CaseResult, aspect: str, work: Callable[[CaseResult], None]) -> None:
        self._ledger.aspect = aspect
        try:
            work(case)
        except RankFailure as failure:
            hazards = distinct(hazards_of(failure))
            for hazard in hazards:
                self._ledger.hazard(case, hazard)
            if not hazards:
                self._ledger.failure(case, failure, steps.GOLDEN_STEPS.get(self._workers.request or ""))
        self._ledger.aspect = ""
        self._is_clean &= case.status == "passed"

    def _verdicts(self, case: CaseResult) -> list[Checked]:
        """The launches are counted here, since only some ranks may run a kernel, and all must stay in step."""
        steps.open_case(self._workers, case.number)
        verdicts = steps.check_open_case(self._workers, self._options.tolerance, self._launches)
        if self._launches == _LAUNCHES and any(each.launches or each.has_heap for each in verdicts):
            self._launches = _LAUNCHES_WITH_BUFFERS
            if not any(each.mismatch or each.hazards for each in verdicts):
                return self._verdicts(case)
        return verdicts

    def _check_case(self, case: CaseResult) -> None:
        verdicts = self._verdicts(case)
        if all(verdict.no_golden for verdict in verdicts):
            raise UsageError(verdicts[0].no_golden)
        case.status, case.metadata = "passed", verdicts[0].metadata
        self._has_compared |= any(any(verdict.finite.values()) for verdict in verdicts)
        self._check.interpreted |= self._options.device == "cpu" and any(verdict.launches for verdict in verdicts)
        advice = (sentence for verdict in verdicts for sentence in verdict.advice)
        self._check.warnings = list(dict.fromkeys([*self._check.warnings, *advice]))
        why = verdicts[0].blind_spot if all(verdict.blind_spot for verdict in verdicts) else None
        if (
            len(verdicts) > 1
            and len({verdict.fingerprint for verdict in verdicts} - {None}) == 1
            and verdicts[-1].fingerprint == verdicts[0].fingerprint
        ):
            why = why or "every rank has the same inputs, so one rank's block passes for another's"
        if why:
            self._weak.setdefault(f"the inputs could not reveal a misplaced block: {why}", []).append(case.name)
        if any(verdict.is_below_atol for verdict in verdicts):
            own = self._options.tolerance.atol is not None
            then = "that --atol sets" if own else "of 1e-3, so its errors were held to its own size"
            text = f"a golden is so small that zeros are within the tolerance {then}"
            self._weak.setdefault(text, []).append(case.name)
        self._record(case, verdicts, after_timing=False)
        if case.status == "passed":
            self._ledger.blank(case, verdicts)
        if why := self._why_no_gradients({name for verdict in verdicts for name in verdict.functions}):
            self._check.account.not_owed(GRADIENTS, why)
        elif case.status != "skipped":
            self._guarded(case, GRADIENTS, self._check_gradients)

    def _why_no_gradients(self, functions: set[str]) -> str | None:
        info = self._info
        if info.backward is False:
            return "the file declares BACKWARD = False" if info.is_file else "`precision` checks a kernel's gradients"
        if info.backward:
            return None
        if "backward" in functions:
            return "the operator runs its backward itself, so only what it returns is compared"
        if not ("forward" in functions or info.registers_autograd):
            return "the operator has no backward of its own; BACKWARD = True checks its gradients all the same"
        return "a plan's launch cannot be differentiated; return the gradients as outputs" if info.has_plan else None

    def _check_gradients(self, case: CaseResult) -> None:
        account, outputs = self._check.account, 0
        if not self._info.has_plan:
            outputs, gradients, hazards = steps.check_gradients(self._workers, case.number, self._options.tolerance)
            self._ledger.gradients(case, gradients)
            self._check.gradients |= any(each.status in ("right", "wrong") for each in gradients)
            for hazard in distinct(hazards):
                self._ledger.hazard(case, hazard)
        if self._info.backward and self._ledger.name(case) not in account.entries:
            fix = "write a custom_op whose outputs require grad when its inputs do, or declare BACKWARD = False"
            self._ledger.hole(case, "the file declares BACKWARD = True, and no gradient came", fix)
        elif not outputs:
            account.not_owed(GRADIENTS, "no output carries a gradient, or the backward is not implemented")
        elif outputs > 1 and not self._info.backward:
            account.not_owed("gradients from later outputs", "a backward may ignore them; BACKWARD = True checks them")

    def _record(self, case: CaseResult, verdicts: list[Checked], after_timing: bool) -> None:
        self._check.account.passed(self._ledger.name(case))  # unless a failure is entered too
        for hazard in distinct([hazard for verdict in verdicts for hazard in verdict.hazards]):
            self._ledger.hazard(case, hazard)
        wrong = {rank: verdict.mismatch for rank, verdict in enumerate(verdicts) if verdict.mismatch}
        if wrong:
            # A rank whose error is more than rounding tells the story, and the earliest launch does.
            ranks = sorted(wrong, key=lambda rank: (bool(wrong[rank].fix), wrong[rank].launch))
            goldens = self._workers.ask("golden_at", wrong[ranks[0]].path)
            asked = [(goldens if rank == ranks[0] else None,) for rank in range(len(verdicts))]
            told = self._workers.ask_each("diagnose", asked)[ranks[0]]
            is_open = not (told.blame or after_timing or any(verdict.hazards for verdict in verdicts))
            if is_open and self._needs_no_peer(case, wrong[ranks[0]]):
                told = replace(told, blame="computation")
            self._ledger.mismatch(case, ranks, told, after_timing, wrong)

    def _needs_no_peer(self, case: CaseResult, seen: Mismatch) -> bool:
        """A plan is not built again: its resources and cleanups belong to the job that the user asked for."""
        options, key = self._options, (seen.path, seen.launch)
        if options.size == 1 or self._info.has_plan:
            return options.size == 1
        if key not in self._on_one_rank:
            self._on_one_rank[key] = alone.fails_alike(self._lone(), case, seen, options.tolerance, self._launches)
        return self._on_one_rank[key]

    def _time_case(self, case: CaseResult, share: float) -> None:
        info = self._info
        steps.open_case(self._workers, case.number)
        paths = ["golden", "custom", *info.parts]
        golden, custom, *parts = (self._samples(path, share / len(paths)) for path in paths)
        self._workers.ask("end_timing")
        self._record(case, steps.check_open_case(self._workers, self._options.tolerance, 1), after_timing=True)
        case.timing = Timing(golden, custom, dict(zip(info.parts, parts)))
        declared, extra = info.cases[case.number - 1], case.metadata if isinstance(case.metadata, dict) else {}
        size, flops = (
            next((each for each in (getattr(declared, name), extra.get(name)) if isinstance(each, int | float)), None)
            for name in ("bytes", "flops")
        )
        collective = info.collective or str(extra.get("collective"))
        case.rates = rates(case.timing, size, flops, collective, self._options.size)

    def _samples(self, path: str, share: float) -> list[float]:
        """In batches, so that the timeout is not spent on many slow runs, and progress shows."""
        total, samples, batch = self._options.warmup + self._options.repeats, [], 1  # type: ignore[var-annotated]
        request = "time_golden" if path == "golden" else "time"
        while len(samples) < total:
            runs, began = min(batch, total - len(samples)), time.monotonic()
            samples += map(max, zip(*self._workers.ask(request, path, runs, not samples)))
            target = min(_BATCH_SECONDS, self._options.timeout / 10)
            batch = max(1, min(8 * runs, int(runs * target / (time.monotonic() - began))))
            self._advance(share * runs / total)
        return samples[self._options.warmup :]

    def _compare(self, cases: list[CaseResult], earlier: dict[int, Timing]) -> None:
        self._ledger.aspect = BASELINE
        for case in cases:
            assert case.timing is not None
            if case.number not in earlier:
                self._check.warnings.append(f"{case.name} is not in the baseline, with these input shapes")
                continue
            change = case.baseline = judge_change(earlier[case.number], case.timing)
            name, account = self._ledger.name(case), self._check.account
            if self._options.fail_on_regression and change["verdict"] == INCONCLUSIVE[0]:
                fix = f"make the baseline again, with --repeats {LEAST_SAMPLES} or more"
                account.not_checked(name, "the baseline has too few runs to show a regression", fix)
            elif change["verdict"] in INCONCLUSIVE:
                self._check.warnings.append(f"{case.name} was not compared with the baseline: {change['verdict']}")
            elif self._options.fail_on_regression:
                account.passed(name)
            if change["verdict"] == "regression":
                text = (
                    f"the median is {median(case.timing.custom):,.1f} us, against {change['median_us']:,.1f} us in the "
                    f"baseline, with a noise of {change['noise_us']:,.1f} us ({self._check.ran_on})"
                )
                if self._options.fail_on_regression:
                    self._ledger.regression(case, text)
                else:
                    self._check.warnings.append(f"regression in {case.name}: {text}")
        self._ledger.aspect = ""

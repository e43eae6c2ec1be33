"""The two phases of an operator file: every case is checked, and only if all pass is any timed."""

import shlex
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from ..errors import RankFailure, UsageError
from ..hosts import devices
from ..ranks import ForkServer
from ..results.operators import CaseResult, OperatorCheck, Timing
from ..results.report import Shard
from ..tolerance import Tolerance
from ..watch import distinct, hazards_of, uses_triton
from . import alone
from .baseline import INCONCLUSIVE, LEAST_SAMPLES, Baseline, judge_change
from .findings import Ledger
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
        self._has_plan = False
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
        self._ledger, self._command = Ledger(self._check, command), command
        self._blind: dict[str, list[str]] = {}
        self._elements = 0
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
        check.source, check.account.command = check.file, shlex.join(self._command)
        for case in check.cases:
            name = f"--num-cards={check.ranks} --case={case.number}"
            if case.status == "skipped":
                check.account.not_owed(name, case.note)
            else:
                getattr(check.account, case.status)(name)
        if any(finding.kind != "regression" for finding in check.findings):
            for case in check.cases:  # the time of a wrong operator means nothing
                case.timing, case.rates, case.baseline = None, {}, None
        for why, names in self._blind.items():
            which = names[0] if len(names) == 1 else f"{len(names)} cases, such as {names[0]}"
            check.warnings.append(f"the inputs could not reveal a misplaced block in {which}: {why}")
        check.output = [f"rank {rank}: {line}" for line, rank in self._workers.output.items()]
        return check

    def _phases(self, info: FileInfo) -> None:
        check, options = self._check, self._options
        check.op, check.hardware, check.label_names = info.name, info.hardware, list(info.cases[0].labels)
        check.dtype, check.warnings, self._has_plan = info.dtype, info.warnings, info.has_plan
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
        self._workers.begin(numbers)
        share = (0.1 if options.repeats else 1) / len(chosen)
        for case in chosen:
            case.note = ""
            if self._workers.hangs >= _MAX_HANGS:
                case.note = "a hang that repeats is not waited for again"
            else:
                self._guarded(case, self._check_case)
            self._advance(share)
        self._ledger.confirm(self._fails_alone, chosen, [f"--case={pattern}" for pattern in options.cases])
        if not self._elements and all(case.status == "passed" for case in chosen):
            self._ledger.nothing_checked(chosen[0])
        if not options.repeats or any(case.status != "passed" for case in chosen):
            return
        check.warmup, check.repeats = options.warmup, options.repeats
        for case in chosen:
            self._guarded(case, lambda case: self._time_case(case, info, 0.9 / len(chosen)))
            if case.status != "passed":
                return
        if earlier is not None:
            self._compare(chosen, earlier)

    def _fails_alone(self, case: CaseResult) -> bool:
        self._workers.close()
        try:
            return any(each.mismatch for each in self._verdicts(case))
        except RankFailure:
            return True

    def _guarded(self, case: CaseResult, work: Callable[[CaseResult], None]) -> None:
        try:
            work(case)
        except RankFailure as failure:
            hazards = distinct(hazards_of(failure))
            for hazard in hazards:
                self._ledger.hazard(case, hazard)
            if not hazards:
                self._ledger.failure(case, failure)

    def _verdicts(self, case: CaseResult) -> list[Checked]:
        """The launches are counted here, since only some ranks may run a kernel, and all must stay in step."""
        verdicts = self._workers.ask("check", case.number, self._options.tolerance, self._launches)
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
        self._elements += sum(verdict.elements for verdict in verdicts)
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
            self._blind.setdefault(why, []).append(case.name)
        self._record(case, verdicts, after_timing=False)

    def _record(self, case: CaseResult, verdicts: list[Checked], after_timing: bool) -> None:
        for hazard in distinct([hazard for verdict in verdicts for hazard in verdict.hazards]):
            self._ledger.hazard(case, hazard)
        wrong = {rank: verdict.mismatch for rank, verdict in enumerate(verdicts) if verdict.mismatch}
        if wrong:
            # A rank whose error is more than rounding tells the story, and the earliest launch does.
            ranks = sorted(wrong, key=lambda rank: (bool(wrong[rank].fix), wrong[rank].launch))
            goldens = self._workers.ask("golden_at", wrong[ranks[0]].path)
            asked = [(goldens if rank == ranks[0] else None,) for rank in range(len(verdicts))]
            told = self._workers.ask_each("diagnose", asked)[ranks[0]]
            maps = {rank: own.error_map for rank, own in wrong.items() if own.path == told.path}
            is_open = not (told.blame or after_timing or any(verdict.hazards for verdict in verdicts))
            if is_open and self._needs_no_peer(case, wrong[ranks[0]]):
                told = replace(told, blame="computation")
            self._ledger.mismatch(case, ranks, told, after_timing, maps)

    def _needs_no_peer(self, case: CaseResult, seen: Mismatch) -> bool:
        """A plan is not built again: its resources and cleanups belong to the job that the user asked for."""
        options, key = self._options, (seen.path, seen.launch)
        if options.size == 1 or self._has_plan:
            return options.size == 1
        if key not in self._on_one_rank:
            self._on_one_rank[key] = alone.fails_alike(self._lone(), case, seen, options.tolerance, self._launches)
        return self._on_one_rank[key]

    def _time_case(self, case: CaseResult, info: FileInfo, share: float) -> None:
        self._workers.ask("open_for_timing", case.number)
        paths = ["golden", "custom", *info.parts]
        golden, custom, *parts = (self._samples(path, share / len(paths)) for path in paths)
        self._record(case, self._workers.ask("check_after_timing", self._options.tolerance), after_timing=True)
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
        while len(samples) < total:
            runs, began = min(batch, total - len(samples)), time.monotonic()
            samples += map(max, zip(*self._workers.ask("time", path, runs, not samples)))
            target = min(_BATCH_SECONDS, self._options.timeout / 10)
            batch = max(1, min(8 * runs, int(runs * target / (time.monotonic() - began))))
            self._advance(share * runs / total)
        return samples[self._options.warmup :]

    def _compare(self, cases: list[CaseResult], earlier: dict[int, Timing]) -> None:
        for case in cases:
            assert case.timing is not None
            if case.number not in earlier:
                self._check.warnings.append(f"{case.name} is not in the baseline, with these input shapes")
                continue
            change = case.baseline = judge_change(earlier[case.number], case.timing)
            if change["verdict"] in INCONCLUSIVE:
                self._check.warnings.append(f"{case.name} was not compared with the baseline: {change['verdict']}")
            if change["verdict"] == "regression":
                text = (
                    f"the median is {median(case.timing.custom):,.1f} us, against {change['median_us']:,.1f} us in the "
                    f"baseline, with a noise of {change['noise_us']:,.1f} us ({self._check.ran_on})"
                )
                if self._options.fail_on_regression:
                    self._ledger.regression(case, text)
                else:
                    self._check.warnings.append(f"regression in {case.name}: {text}")

"""Runs a script on one rank and on several, a step at a time, and enters each step in the account."""

import pickle
import shlex
import tempfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, islice
from pathlib import Path
from statistics import median

from ...hosts.devices import as_reported
from ...loading.targets import ProgramTarget, word_for
from ...ranks import collective_log
from ...ranks.pool import AdaptiveTimeout, RankPool
from ...results import Finding
from ...results.account import way_of
from ...results.errors import RankFailure, UsageError
from ...results.identity import slug
from ...results.programs import ModulePlan, ProgramCheck
from ..job import Context, Job
from ..options import Options
from .comparison import Comparison, pool_flat_shards
from .records import GRADIENT, OUTPUT, UPDATED, WEIGHT, Step
from .verdict import NotComparable, Wrong, judge

_ON_RANK = f"{__package__}.on_rank"
#: In fp64: at first; how much more than a step's error the next may have; and the most.
_TOLERANCE, _GROWTH, _LOOSEST = 1e-8, 1000, 1e-5
#: In the program's own dtypes, a larger allowance proves nothing.
_LOOSEST_MEASURED = 0.25
#: A step may take this many times as long as on one rank, which itself gets at least so many seconds.
_SLOWER, _LEAST_SECONDS = 10, 120


class _ReferenceFailure(Exception):
    def __init__(self, failure: RankFailure) -> None:
        self.failure = failure


def plan(targets: Sequence[ProgramTarget], options: Options) -> Iterator[Job]:
    if options.steps is not None and options.steps < 1:
        raise UsageError(f"--steps must be 1 or more, not {options.steps}")
    if (size := options.group_sizes()[0]) < 2:
        raise UsageError("a program is compared with itself on one rank, so --num-cards must be 2 or more")
    return (Job(partial(_run, target, size, options), target.path) for target in targets)


def _run(target: ProgramTarget, size: int, options: Options, context: Context) -> list[ProgramCheck]:
    widens = options.device == "cpu" and not options.own_dtypes
    run = _ProgramRun(target, size, options, context, widens)
    if (crash := run.run()) and widens:  # the script may insist on its dtypes
        run = _ProgramRun(target, size, options, context, widens=False)
        if not run.run():
            run.check.warnings.append(
                f"it ran in its own dtypes, with a wider allowance, since in fp64 {crash.summary}"
            )
    return [run.check]


class _ProgramRun:
    def __init__(self, target: ProgramTarget, size: int, options: Options, context: Context, widens: bool) -> None:
        self._target, self._options, self._context = target, options, context
        reference = target.reference or target.path
        self.check = ProgramCheck(
            target.path.stem, str(target.path), str(reference), size, *as_reported(options.device), widens
        )
        self.check.source = str(target.path)
        words = [*target.words, f"--num-cards={size}", *options.flags("steps", "own_dtypes")]
        words += [f"--reference={word_for(reference)}"] * bool(target.reference)
        if target.reference_arguments is not None:
            words.append(f"--reference-args={shlex.join(target.reference_arguments)}")
        command = options.command_for("program", words)
        self.check.account.command = shlex.join([*command, *["--"] * bool(target.arguments), *target.arguments])
        self._seconds = options.timeout

    def run(self) -> RankFailure | None:
        """Returns the crash that ended either run."""
        check, self._number = self.check, 1
        try:
            with ExitStack() as stack:
                self._compare(stack)
        except _ReferenceFailure as error:
            failure = error.failure
            fix = "give it arguments for one rank with --reference-args, or a script with --reference"
            detail = "; ".join(filter(None, [failure.summary, failure.line_in(check.reference)]))
            reason = "the one-rank run " + ("fails" if failure.kind == "crash" else "does not finish")
            check.account.not_checked(self._case, reason, fix if failure.kind == "crash" else "raise --timeout", detail)
            return failure if failure.kind == "crash" else None
        except RankFailure as failure:
            logs = failure.collectives
            stuck = collective_log.absence(logs) if failure.kind == "hang" else None
            cause = collective_log.mismatch(logs) or stuck
            details = {"true": failure.summary, "collectives": cause or "", "line": failure.line_in(check.script)}
            title = "ranks hang" if failure.kind == "hang" else "a rank crashes"
            self._fail(failure.kind, title, "", details, way_of(failure.summary), failure.detail)
            return failure if failure.kind == "crash" and not cause else None
        return None

    @property
    def _case(self) -> str:
        return f"{self.check.ranks} ranks, step {self._number}"

    def _compare(self, stack: ExitStack) -> None:
        check, account, limit = self.check, self.check.account, self._options.steps
        references = [self._reference(stack, perturbs) for perturbs in [False, True][: 2 - check.is_widened]]
        on_ranks = stack.enter_context(closing(self._steps(self._target.path, self._target.arguments, check.ranks)))
        tolerance, learning_rate = _TOLERANCE, 0.0
        for self._number in count(1):
            true, *perturbed = (next(each)[0] for each in references)
            self._seconds = max(self._options.timeout, _SLOWER * true.seconds)
            ranks = next(on_ranks)
            pool_flat_shards(true, [*ranks, *perturbed])
            learning_rate = max(learning_rate, true.learning_rate)
            both = Comparison(true, ranks, next(iter(perturbed), None), tolerance, learning_rate)
            if any(each.had_dropout for each in ranks):
                account.not_owed("dropout", "dropout is switched off in both runs, since ranks draw other numbers")
            if not self._enter(both) or true.is_last:
                return
            errors = (both.layout(key) for key in (*both.results, *both.keys(GRADIENT)))
            tolerance = max([tolerance, *(_GROWTH * each.error for each in errors if each and check.is_widened)])
            if self._number == limit or tolerance > _LOOSEST:
                why = "left out by --steps" if self._number == limit else "rounding has made the two runs drift apart"
                account.not_owed(f"the steps after {self._number}", why)
                return

    def _enter(self, both: Comparison) -> bool:
        """Whether the next step can be compared."""
        check, account, judged = self.check, self.check.account, [*both.results, *both.keys(GRADIENT)]
        judged = [key for key in judged if both.is_paired(key)]
        self._context.advance(f"program: {check.op}, step {self._number}", 0.5**self._number)
        verdict = judge(both, is_first=self._number == 1)
        is_vague = judged and median(both.allowance(key).relative for key in judged) > _LOOSEST_MEASURED
        if is_vague and verdict is None:
            reason = "rounding in the program's dtypes would hide a fault"
            if check.steps:
                account.not_owed(f"the steps after {check.steps}", reason)
            else:
                account.not_checked(self._case, reason, "run it in fp32, or on a CPU")
            return False
        if verdict is None and self._number == 1 and not judged:
            fix = "use torch.nn modules or a torch.optim optimizer, in the script's own process"
            verdict = NotComparable("the script has no output or gradient to compare", fix)
        if isinstance(verdict, NotComparable):
            account.not_checked(self._case, *verdict)
            return False
        check.gradients |= bool(both.keys(GRADIENT))
        check.tensors += len(judged) + len(both.keys(WEIGHT, UPDATED))
        if isinstance(verdict, Wrong):
            way = f"{way_of(verdict.details['true'])} in {zlib.crc32(repr(sorted(verdict.tensors)).encode()):08x}"
            self._fail("mismatch", verdict.title, verdict.subject, verdict.details, way)
        else:
            account.passed(self._case)
            check.steps += bool(judged)
            if self._number == 1:
                self._note_plan(both)
        return verdict is None

    def _note_plan(self, both: Comparison) -> None:
        step, plans = both.ranks[0], dict[str | None, ModulePlan]()

        def plan_of(name: str | None) -> ModulePlan:
            place = step.places.get(name) if name is not None else None
            label, kind = (place.label, place.kind) if place else ("between the modules", "")
            return plans.setdefault(name, ModulePlan(label, kind, collectives=list(step.collectives.get(name, ()))))

        for key in (key for key in both.keys(OUTPUT) if not key.call and key.name in step.places):
            layout = both.layout(key)
            if not key.is_inference or key.name not in plans:
                plan_of(key.name).outputs.append(str(layout or "each rank's own"))
            if layout is None:
                reason = "no layout explains these outputs, but all that is computed from them is right"
                self.check.account.not_owed(f"the output of {plan_of(key.name).name}", reason)
        for key in both.keys(WEIGHT):
            layout = both.layout(gradient) if both.is_paired(gradient := key._replace(kind=GRADIENT)) else None
            owner, _, name = key.name.rpartition(".")
            plan_of(owner if owner in step.places else None).parameters[name] = str(layout or both.layout(key))
        for caller in step.collectives:
            plan_of(caller)
        self.check.plan = list(plans.values())

    def _fail(self, kind: str, title: str, subject: str, details: dict[str, str], way: str, picture: str = "") -> None:
        check = self.check
        details = {"case": self._case, **{name: text for name, text in details.items() if text}}
        rest = {"picture": picture, "failing": {self._case: way}, "fault": slug(f"{kind} {title} {subject}")}
        title += f": {subject}" * bool(subject)
        check.findings.append(Finding.tell(check.op, kind, None, title, details, check.account.command, **rest))
        check.account.failed(self._case)
        check.account.not_owed("the later steps", "they follow from the finding")

    def _reference(self, stack: ExitStack, perturbs: bool) -> Iterator[list[Step]]:
        """On a CPU it keeps pace with the ranks. A card holds one rank at a time, so there it runs first."""
        target = self._target
        arguments = target.arguments if target.reference_arguments is None else target.reference_arguments
        steps = stack.enter_context(closing(self._steps(target.reference or target.path, arguments, 1, perturbs)))
        if self._options.device == "cpu":
            return steps
        spool, number = stack.enter_context(tempfile.TemporaryFile(dir=self._context.server.folder)), 0  # noqa: SIM115
        for step in islice(steps, self._options.steps):
            pickle.dump(step, spool)
            number += 1
        steps.close()
        spool.seek(0)
        return (pickle.load(spool) for _ in range(number))

    def _steps(
        self, path: Path, arguments: Sequence[str], size: int, perturbs: bool = False
    ) -> Generator[list[Step], None, None]:
        options, preload = self._options, [f"{_ON_RANK}:preload"]
        server = self._context.server.apart()  # the compiler imports Triton, which could then not interpret
        with RankPool(server, size, options.device, AdaptiveTimeout(options.timeout), preload) as pool:
            try:
                pool.load(
                    f"{_ON_RANK}:begin", path, arguments, options.device, options.seed, self.check.is_widened, perturbs
                )
                while True:
                    seconds = max(options.timeout, _LEAST_SECONDS) if size == 1 else self._seconds
                    yield (steps := pool.run_each(f"{_ON_RANK}:next_step", [()] * size, seconds))
                    if steps[0].is_last:
                        return
            except RankFailure as failure:
                raise (_ReferenceFailure(failure) if size == 1 else failure) from None

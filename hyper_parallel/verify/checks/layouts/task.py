"""One worker's part of a check: a rule on some meshes. Its budget counts calls, so it is the same on any machine."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from ...hosts.host import Rule
from ...numerics.geometry import Mesh
from ...results import MeshCounts
from ...results.errors import UsageError
from .case import Case, Combination, distinct_sizings
from .findings import FailureLog, Found
from .missed import missed_rules
from .owed import Owed, name_of, order_of, refusal_of
from .rank_work import Answer
from .replay import ReplayAborted, Replayer, Subject
from .selection import PlannedCase, by_novelty, cost, select, with_few_crashes_first
from .space import Space
from .sweep import aligned, sweep, usual
from .verdict import Outcome

#: At effort 1: combinations put to the rule, and calls summed over ranks.
PROBES = 5000
RANK_CALLS = 9000

_FEWEST_PROBES = 20
_TRIES_A_SAMPLE = 3

_SEVERITY = ("skipped", "refused", "sound", "crashed", "wrong")


@dataclass(frozen=True)
class Task:
    subject: Subject
    command: Sequence[str]  # how a shell would check this rule again
    meshes: Sequence[Mesh] = ()
    effort: float = 1
    cases: Sequence[Case] = ()  # in place of meshes: just these, in order
    missed: bool = False
    #: Of a rule's tasks, one makes the checks that do not depend on the meshes.
    is_first: bool = True
    #: For mutants: keep the rule's answers, end at the first failure, and do not look into it.
    stops_at_failure: bool = False
    #: The options that chose the run's cases, for the command of a finding that can name none.
    scope: Sequence[str] = ()
    #: For mutants: the unchanged rule's answers. Cases that now get another are replayed first.
    answers: Mapping[Case, Answer] = field(default_factory=dict)
    #: The cases of known findings, which are replayed whether or not the sample has them.
    known: Sequence[PlannedCase] = ()


@dataclass
class TaskResult:
    meshes: list[MeshCounts] = field(default_factory=list)
    found: list[Found] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    last_refusal: str = ""
    failed: bool = False
    answers: dict[Case, Answer] = field(default_factory=dict)
    #: The names of the cases that passed.
    passed: set[str] = field(default_factory=set)
    #: For each that failed, the name under which the rule would have refused it.
    refusals: dict[str, str] = field(default_factory=dict)
    owed: Owed = field(default_factory=Owed)
    #: Whether a hang or a crash ended the task, and in which case if that is known.
    ended_early: bool = False
    fatal: Case | None = None


def run_task(task: Task, advance: Callable[[float], None]) -> TaskResult:
    """``advance`` is called with each share of the task that is done."""
    run = _Run(task)
    try:
        run.replay_named(task.cases)
        broken = _broken_promises(task)
        if task.stops_at_failure and next(broken, None):
            advance(1.0)
            return TaskResult(failed=True)
        for position, mesh in enumerate(task.meshes):
            run.cover(mesh, len(task.meshes) - position)
            run.result.failed = run.failures.has_failures
            if task.stops_at_failure and run.result.failed:
                advance(1 - position / len(task.meshes))
                return run.result
            advance(1 / len(task.meshes))
        run.result.found = run.failures.findings() + list(broken)
    except ReplayAborted as error:
        run.result.found = [run.failures.aborted(error)]
        run.result.ended_early, run.result.fatal = True, error.case
    return run.result


def _broken_promises(task: Task) -> Iterator[Found]:
    if task.is_first and task.meshes and not task.subject.host.name:
        from . import promises  # it imports parts of our own layer, which a checkout's process lacks

        if promises.makes_promises(task.subject):
            yield from promises.broken_promises(task.subject, [*task.command, *task.scope])


class _Run:
    def __init__(self, task: Task) -> None:
        subject = task.subject
        self._subject, self._spec, self._task = subject, subject.spec, task
        self._space = Space(subject.spec)
        # A call costs more with a collective in it, or with more than two tensors.
        weight = 2 if subject.spec.fusion else max(1, *(len(sample.tensors) / 2 for sample in subject.spec.samples))
        self._probes = PROBES * task.effort
        self._calls = RANK_CALLS * task.effort / weight
        self._axes_screened_twice: set[int] = set()
        self._last: Replayer | None = None
        self.result = TaskResult()
        self.failures = FailureLog(subject, task.command, task.scope, cases_are_named=bool(task.cases))

    def cover(self, mesh: Mesh, meshes_left: int) -> None:
        """What one mesh leaves of its share of the budget goes to the later ones."""
        if self._subject.is_black_box:
            cases, space = sweep(self._subject, mesh, self._task.meshes, self._task.effort)
            self._replay(Replayer(self._subject, mesh), mesh, cases, {}, space)
            return
        is_checkout = self._subject.is_checkout  # its list of known findings must hold for every seed
        rng = random.Random(f"{0 if is_checkout else self._subject.seed} {mesh}")
        if mesh.ndim > 1 and not self._space.has_learned:
            self._screen(Replayer(self._subject, Mesh((2,))), Mesh((2,)), int(self._probes / 8), rng)
        # Small meshes are cheap and show most faults, so they may take more than an equal share.
        share = min(1, (2 if mesh.shape in ((2,), (2, 2)) else 1) / meshes_left)
        replayer = self._next_replayer(mesh)
        accepted, refused = self._screen(replayer, mesh, max(int(self._probes * share), _FEWEST_PROBES), rng)
        ordered = by_novelty(mesh, accepted, self._suspects(mesh, accepted), rng)
        if is_checkout:
            first = [each for each in self._always_tried(mesh) if each in accepted]
            ordered = list(dict.fromkeys([*first, *with_few_crashes_first(ordered, accepted)]))
        cases = select(self._spec, mesh, ordered, refused, self._calls * share, rng, self._subject.admits)
        self._calls = max(self._calls - cost(mesh, cases), 0)
        verdicts = dict.fromkeys(refused, "refused")
        for combination in refused:
            self.result.passed.add(refusal_of(Case(mesh, combination), self._subject.prefix))
            self.result.owed.refused(Case(mesh, combination))
        counts = self._replay(replayer, mesh, cases, verdicts, self._space.count(mesh), ordered)
        counts.not_replayed = len(accepted.keys() - verdicts.keys())
        if self._task.missed:
            candidates = [Case(mesh, combination) for combination in refused]
            self.result.missed += missed_rules(self._subject, mesh, candidates)

    def replay_named(self, cases: Sequence[Case]) -> None:
        for mesh in dict.fromkeys(case.mesh for case in cases):
            own = [case for case in cases if case.mesh == mesh]
            self.failures.history[mesh] += own
            if len(own) > 1 and not self._subject.is_black_box:
                forward, backward = Replayer(self._subject, mesh).screen(own, both_orders=True)
                if forward != backward:
                    self.failures.add_order_dependent(own[-1])
            count = len({case.combination for case in own})
            self._replay(self._next_replayer(mesh), mesh, [(case, True) for case in own], {}, count)

    def _next_replayer(self, mesh: Mesh) -> Replayer:
        self._last = self._last.then(mesh) if self._last else Replayer(self._subject, mesh)
        return self._last

    def _screen(
        self, replayer: Replayer, mesh: Mesh, quota: int, rng: random.Random
    ) -> tuple[dict[Combination, Answer], list[Combination]]:
        """Ask rank 0's rule about many combinations, so that the ranks' time goes to those that it accepts."""
        drawn = dict.fromkeys([*self._always_tried(mesh), *self._space.draw(mesh, quota, rng)])
        cases = list(filter(self._subject.admits, [Case(mesh, combination) for combination in drawn]))
        self._probes -= len(cases)
        accepted: dict[Combination, Answer] = {}
        refused, learned = [], []
        # A cache key that confuses two calls does so on the first mesh with one axis, or with two.
        both_orders = self._task.is_first and min(mesh.ndim, 2) not in self._axes_screened_twice
        self._axes_screened_twice.add(min(mesh.ndim, 2))
        for case, answer, reverse_answer in zip(cases, *replayer.screen(cases, both_orders)):
            if answer is None:
                raise UsageError(
                    f"the spec's call returned without dispatching {self._spec.name}, so its rule never ran"
                )
            if self._task.stops_at_failure:
                self.result.answers[case] = answer
            if answer != reverse_answer:
                self.failures.add_order_dependent(case)
            elif both_orders:
                self.result.passed.add(order_of(case, self._subject.prefix))
            if answer == reverse_answer == "refused":
                refused.append(case.combination)
            else:
                accepted[case.combination] = answer
                self.failures.history[mesh].append(case)
            # A rule that never looks at Partial accepts every kind, and the rare ones would crowd out the rest.
            if not isinstance(answer, str) and not (self._subject.is_checkout and case.has_rare_reduction()):
                learned.append(case.combination)
        self._space.learn(mesh, learned)
        return accepted, refused

    def _always_tried(self, mesh: Mesh) -> list[Combination]:
        """A rule that accepts anything gives no hint of which combinations matter, and a sample may miss these."""
        return aligned(self._spec) if self._subject.is_checkout and mesh.ndim == 1 else []

    def _suspects(self, mesh: Mesh, accepted: dict[Combination, Answer]) -> set[Combination]:
        """Where a user's rule and the built-in one answer differently. That orders the replays, and judges nothing."""
        suspects = {combination for combination, answer in accepted.items() if isinstance(answer, str)}
        if before := self._task.answers:
            suspects.update(each for each, answer in accepted.items() if before.get(Case(mesh, each)) != answer)
        elif self._subject.rule.make is not None and self._spec.family != "user":
            built_in = Replayer(replace(self._subject, rule=Rule()), mesh)
            answers = built_in.screen([Case(mesh, combination) for combination in accepted], both_orders=False)[0]
            suspects.update(each for each, answer in zip(accepted, answers) if answer != accepted[each])
        return suspects

    def _replay(
        self,
        replayer: Replayer,
        mesh: Mesh,
        cases: list[PlannedCase],
        verdicts: dict[Combination, str],
        space: int,
        accepted: Sequence[Combination] = (),
    ) -> MeshCounts:
        """A combination's verdict is the worst of its cases'."""
        counts = MeshCounts(str(mesh), space)
        self.result.meshes.append(counts)
        smallest: dict[str, Case] = {}
        skipped: list[Case] = []
        owed = (
            () if self._task.cases or self._task.stops_at_failure else self._owed_cases(mesh, cases, skipped, accepted)
        )
        for outcome in chain.from_iterable(map(replayer.replay, chain([cases], owed))):
            case = outcome.case
            if outcome.skip and not outcome.skip.is_broken and verdicts.get(case.combination) == "refused":
                continue  # nothing is owed of a layout that the rule refuses
            self._record(outcome)
            verdicts[case.combination] = max(
                verdicts.get(case.combination, "skipped"), outcome.verdict, key=_SEVERITY.index
            )
            self.result.last_refusal = outcome.note or self.result.last_refusal
            if outcome.verdict == "skipped" and outcome.skip:
                counts.skipped[outcome.skip.reason] = counts.skipped.get(outcome.skip.reason, 0) + 1
                skipped.append(case)
                continue
            counts.replays += 1
            counts.gradients += outcome.ran_backward
            if outcome.added and self._subject.host.redistributes:
                added = ", ".join(outcome.added)
                counts.communication[added] = counts.communication.get(added, 0) + 1
                smallest[added] = min(smallest.get(added, case), case, key=Case.complexity)
            if outcome.verdict != "refused":
                self.failures.history[mesh].append(case)
            if outcome.failure is not None:
                self.failures.add(outcome)
        counts.communication_examples = {added: case.described(self._spec) for added, case in smallest.items()}
        for verdict in verdicts.values():
            if verdict != "skipped":
                setattr(counts, verdict, getattr(counts, verdict) + 1)
        return counts

    def _record(self, outcome: Outcome) -> None:
        result, case, prefix = self.result, outcome.case, self._subject.prefix
        result.owed.note(self._spec, outcome)
        first, again = name_of(case, prefix), name_of(case, prefix, again=True)
        if outcome.verdict == "refused":
            result.passed.update((first, again))
        elif outcome.verdict != "skipped":
            made = [first, again][: 1 + outcome.called_again]
            if outcome.failure is not None:
                result.refusals[made.pop()] = refusal_of(case, prefix)
            result.passed.update(made)

    def _owed_cases(
        self, mesh: Mesh, planned: Sequence[PlannedCase], skipped: Sequence[Case], accepted: Sequence[Combination]
    ) -> Iterator[list[PlannedCase]]:
        """Batches that are run whatever the budget. Each is chosen once the ones before it have been judged."""
        spec, owed, made = self._spec, self.result.owed, dict(planned)

        def not_yet_run(cases: Iterable[PlannedCase]) -> list[PlannedCase]:
            new = {
                case: with_backward
                for case, with_backward in cases
                if made.get(case, -1) < with_backward and self._subject.admits(case)
            }
            made.update(new)
            return list(new.items())

        def at_all_sizes(combination: Combination, with_backward: bool) -> list[PlannedCase]:
            return not_yet_run(
                (Case(mesh, combination, each), with_backward) for each in distinct_sizings(spec, mesh, combination)
            )

        yield not_yet_run(each for each in self._task.known if each[0].mesh == mesh)
        for index in range(len(spec.samples)) if self._task.is_first and mesh == self._task.meshes[0] else ():
            # The last candidates need no screening, which a small budget may have spared the sample.
            candidates = [each for each in accepted if each.sample == index][:_TRIES_A_SAMPLE]
            for combination in [*candidates, *usual(spec, index, mesh)] if owed.lacks(spec, index) else ():
                if owed.lacks(spec, index):
                    yield not_yet_run([(Case(mesh, combination), True)])
        # The golden may take other sizes than those that the budget allowed.
        for case in list(skipped):
            if not owed.done.issuperset(name for name in owed.owed_names(spec, case) if name in owed.undone):
                yield at_all_sizes(case.combination, owed.lacks(spec, case.combination.sample))

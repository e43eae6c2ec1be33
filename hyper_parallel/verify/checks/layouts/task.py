"""One worker's part of a check: a rule on some meshes. Its budget counts calls, so it is the same on any machine."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from ...numerics.geometry import Mesh
from ...results import MeshCounts
from ...specs import moves
from ..branches import Place
from .case import Case, Combination, distinct_sizings
from .columns import combination_of, count_combinations, kinds_in, usual_columns
from .findings import FailureLog, Found
from .missed import missed_rules
from .move_cases import move_cases
from .owed import Owed, name_of, order_of, refusal_of
from .planner import Plan, Planner
from .rank_work import Answer
from .replay import ReplayAborted, Replayer, Subject
from .selection import (
    DERIVED,
    DERIVED_ON_MORE_AXES,
    TO_FINISH,
    TO_FINISH_ONE_AXIS,
    Limits,
    PlannedCase,
    is_first_of_its_axes,
    limits_on,
)
from .verdict import Outcome

_TRIES_A_SAMPLE = 3
#: Of its effort, what a rule that has failed still gets.
_AFTER_A_FAILURE = 0.25

#: In a survey, of what a rule alone may spend to finish a mesh.
_SURVEYS_SHARE_TO_FINISH = 0.5

_SEVERITY = ("skipped", "unsupported", "refused", "sound", "crashed", "wrong")


@dataclass(frozen=True)
class Task:
    subject: Subject
    command: Sequence[str]  # how a shell would check this rule again
    meshes: Sequence[Mesh] = ()
    #: With those of the rule's other task.
    all_meshes: Sequence[Mesh] = ()
    effort: float = 1
    #: Whether every combination on one axis gets a verdict, whatever the effort.
    finishes_one_axis: bool = False
    #: One of many rules: each change to a call is made to one sample only.
    is_survey: bool = False
    #: A failure may be a known one, and then takes nothing from the other cases.
    keeps_going: bool = False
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
    #: The numbers of the derived calls that the rule was asked, and the branches of its code that ran.
    derived: set[int] = field(default_factory=set)
    ran: set[Place] = field(default_factory=set)
    #: Whether the rule is data for the layer's shared expansion, so that its answers on one axis decide the others.
    is_data: bool = False
    owed: Owed = field(default_factory=Owed)
    #: Whether a hang or a crash ended the task, and in which case if that is known.
    ended_early: bool = False
    fatal: Case | None = None


def run_task(task: Task, advance: Callable[[float], None]) -> TaskResult:
    """``advance`` is called with each share of the task that is done."""
    subject, ran = task.subject, set[Place]()
    if subject.code is None or subject.rule.make is None or task.stops_at_failure:
        return _run(task, ran, advance)
    with subject.code.traced(subject.rule.make, ran) as make:
        return _run(replace(task, subject=replace(subject, rule=replace(subject.rule, make=make))), ran, advance)


def _run(task: Task, ran: set[Place], advance: Callable[[float], None]) -> TaskResult:
    run = _Run(task, ran)
    try:
        run.replay_named(task.cases)
        broken = _broken_promises(task)
        if task.stops_at_failure and next(broken, None):
            advance(1.0)
            return TaskResult(failed=True)
        for position, mesh in enumerate(task.meshes):
            run.cover(mesh)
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
    def __init__(self, task: Task, ran: set[Place]) -> None:
        subject = task.subject
        self._subject, self._spec, self._task = subject, subject.spec, task
        self._meshes = task.all_meshes or task.meshes
        one_axis = [mesh for mesh in self._meshes if mesh.ndim == 1 and is_first_of_its_axes(mesh, self._meshes)]
        #: Where the rule is asked first. It is replayed there only if that is one of the meshes.
        self._base = one_axis[0] if one_axis and one_axis[0].size > 1 else Mesh((2,))
        self._base_plan: Plan | None = None
        self._last: Replayer | None = None
        self.result = TaskResult(ran=ran)
        self.failures = FailureLog(subject, task.command, task.scope, cases_are_named=bool(task.cases))
        self._planner = Planner(subject, self.result.ran, task.answers, self._note_answer)

    def cover(self, mesh: Mesh) -> None:
        self._cover(mesh)
        for number, reason in self._subject.remarks.items():
            self.result.owed.remark(self._spec, number, reason)

    def _cover(self, mesh: Mesh) -> None:
        if self._spec.family == moves.FAMILY:
            cases, space = move_cases(self._subject, mesh, self._task.meshes, self._task.effort)
            self._replay(Replayer(self._subject, mesh), mesh, cases, {}, space)
            return
        planner, limits = self._planner, self._scaled(limits_on(mesh, self._meshes), mesh)
        # By chance, so that a survey of such a host takes some of its operators to the costly meshes.
        is_costly = self._subject.is_black_box and mesh.ndim > 1 and mesh != self._meshes[0]
        if is_costly and limits.calls < mesh.size * random.Random(f"{self._spec.name} {mesh}").random():
            self._replay(Replayer(self._subject, mesh), mesh, [], {}, self._count(mesh))
            return
        replayer, is_first = self._next_replayer(mesh), is_first_of_its_axes(mesh, self._meshes)
        plan = self._ask_base(replayer)
        to_finish = self._to_finish(mesh) if is_first else Limits(0, 0)
        if mesh != self._base:
            is_in_reach = planner.questions_to_finish(mesh) <= to_finish.questions
            questions = 2 * to_finish.questions if is_in_reach else limits.questions
            # A cache key that confuses two calls does so on the first mesh with one axis, or with two.
            plan = planner.ask_main(replayer, max(questions, limits.questions), is_first and mesh.ndim < 3)
        planner.choose(mesh, plan, limits, to_finish.calls)
        self._replay_plan(replayer, plan, self._derived_cases(replayer, is_first))
        if self._task.missed and is_first:
            refused = [Case(mesh, each) for each, answer in plan.answers.items() if answer == "refused"]
            self.result.missed += missed_rules(self._subject, mesh, refused)

    def _ask_base(self, replayer: Replayer) -> Plan:
        if self._base_plan is None:
            task, base, is_own = self._task, self._base, self._base in self._task.meshes
            replayer = replayer if replayer.mesh == base else Replayer(self._subject, base)
            questions = max(
                self._scaled(limits_on(base, self._meshes), base).questions, self._to_finish(base).questions
            )
            derived = self._scaled(DERIVED, base).questions * (1 if task.is_first else 0.5)
            self._base_plan = self._planner.ask_base(replayer, questions, derived, task.is_survey, is_own)
            if task.finishes_one_axis and base in self._meshes:
                self.result.is_data = self._planner.is_data(replayer, self._base_plan.answers)
                if any(mesh.ndim > 1 and self._to_finish(mesh).calls for mesh in task.meshes):
                    self._planner.find_facts(replayer, self._base_plan.answers)
        return self._base_plan

    def _derived_cases(self, replayer: Replayer, is_first: bool) -> dict[Case, bool]:
        mesh = replayer.mesh
        if mesh == self._base or (self._base not in self._meshes and mesh == self._meshes[0]):
            return self._planner.derived_cases(replayer, self._scaled(DERIVED, mesh))
        if mesh.ndim == 2 and is_first and not self._task.is_survey:
            return self._planner.derived_cases(replayer, self._scaled(DERIVED_ON_MORE_AXES, mesh))
        return {}

    def _scaled(self, limits: Limits, mesh: Mesh) -> Limits:
        spec, effort = self._spec, self._task.effort * (_AFTER_A_FAILURE if self._has_failed else 1)
        tensors = max(len(sample.tensors) for sample in spec.samples)
        if self._subject.is_black_box:  # such a layer weighs every strategy of one axis against those of the others
            calls = limits.calls * effort / 4 / (2 + tensors) ** (mesh.ndim - 1)
            return Limits(max(calls, 20), calls)
        # A call costs more with a collective in it, or with more than two tensors.
        questions, calls = limits.times(effort)
        return Limits(questions, calls / (2 if spec.fusion else max(1, tensors / 2)))

    def _to_finish(self, mesh: Mesh) -> Limits:
        task, is_settled = self._task, self._has_failed or (self.result.is_data and self._task.is_survey)
        if not task.finishes_one_axis or (is_settled and mesh.ndim > 1):
            return Limits(0, 0)
        if mesh.ndim == 1:
            return TO_FINISH_ONE_AXIS
        return TO_FINISH.times(max(task.effort, _SURVEYS_SHARE_TO_FINISH * task.is_survey))

    @property
    def _has_failed(self) -> bool:
        return self.failures.has_failures and not (self._task.keeps_going or self._subject.host.name)

    def _count(self, mesh: Mesh) -> int:
        return sum(count_combinations(self._spec.calls[number], mesh) for number in self._planner.main)

    def _note_answer(self, case: Case, answers: Sequence[Answer]) -> None:
        result, number = self.result, case.combination.sample
        if self._task.stops_at_failure:
            result.answers[case] = answers[0]
        if answers[0] != answers[-1]:
            self.failures.add_order_dependent(case)
        elif len(answers) > 1:
            result.passed.add(order_of(case, self._subject.prefix))
        if answers[0] != "refused":
            self.failures.history[case.mesh].append(case)
        if number >= len(self._spec.samples):
            result.derived.add(number)
            if answers[0] == "unsupported":
                result.owed.unsupported(self._spec, number)

    def _replay_plan(self, replayer: Replayer, plan: Plan, derived: dict[Case, bool]) -> None:
        mesh, prefix = replayer.mesh, self._subject.prefix
        refused = [each for each, answer in plan.answers.items() if answer in ("refused", "unsupported")]
        if self._task.keeps_going or not self._task.is_survey:  # only known findings need their names
            also = [each for each, answer in self._planner.derived.items() if answer in ("refused", "unsupported")]
            named = (*refused, *also * (mesh == self._base))
            self.result.passed.update(refusal_of(Case(mesh, each), prefix) for each in named)
        for index in {each.sample for each in refused}.intersection(range(len(self._spec.samples))):
            self.result.owed.refused(index)
        verdicts = dict.fromkeys(refused, "refused")
        cases = [*plan.cases.items(), *derived.items()]
        counts = self._replay(replayer, mesh, cases, verdicts, self._count(mesh), plan.accepted)
        left = set(plan.accepted) - verdicts.keys()
        counts.implied, counts.not_replayed = len(left & plan.implied), len(left - plan.implied)
        is_whole = plan.is_exhausted and not counts.not_replayed and "skipped" not in verdicts.values()
        counts.complete = is_whole and min(mesh.shape) > 1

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
            is_counted = bool(self._task.cases) or case.combination.sample in self._planner.main
            if outcome.verdict == "skipped" and not is_counted:
                continue
            if outcome.skip and not outcome.skip.is_broken and verdicts.get(case.combination) == "refused":
                continue  # nothing is owed of a layout that the rule refuses
            self._record(outcome)
            if is_counted or outcome.failure is not None:
                known = verdicts.get(case.combination, "skipped")
                verdicts[case.combination] = max(known, outcome.verdict, key=_SEVERITY.index)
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
        for verdict in (verdict.replace("unsupported", "refused") for verdict in verdicts.values()):
            if verdict != "skipped":
                setattr(counts, verdict, getattr(counts, verdict) + 1)
        return counts

    def _record(self, outcome: Outcome) -> None:
        result, case, prefix = self.result, outcome.case, self._subject.prefix
        result.owed.note(self._spec, outcome)
        first, again = name_of(case, prefix), name_of(case, prefix, again=True)
        if outcome.verdict in ("refused", "unsupported"):
            result.passed.update((first, again))
        elif outcome.verdict != "skipped":
            made = [first, again][: 1 + outcome.called_again]
            if outcome.failure is not None:
                result.refusals[made.pop()] = refusal_of(case, prefix)
            result.passed.update(made)

    def _usual(self, index: int, mesh: Mesh) -> Iterator[Combination]:
        """Inputs that most rules take: one size split over the longest axis, or none."""
        sample, longest = self._spec.samples[index], mesh.shape.index(max(mesh.shape))
        for column in (column for column in usual_columns(self._spec, sample) if not kinds_in(column)):
            columns = [column if axis == longest else (None,) * len(column) for axis in range(mesh.ndim)]
            yield combination_of(index, sample, columns, longest)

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
            for combination in [*candidates, *self._usual(index, mesh)] if owed.lacks(spec, index) else ():
                if owed.lacks(spec, index):
                    yield not_yet_run([(Case(mesh, combination), True)])
        # The golden may take other sizes than those that the budget allowed.
        for case in [case for case in skipped if case.combination.sample < len(spec.samples)]:
            if not owed.done.issuperset(name for name in owed.owed_names(spec, case) if name in owed.undone):
                yield at_all_sizes(case.combination, owed.lacks(spec, case.combination.sample))

"""Puts combinations to a rule without running its kernel, and plans which of its answers to replay."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ...hosts.host import OfPlainKernel, Rank
from ...numerics.geometry import Mesh
from ...results.errors import UsageError
from ...specs.derived import Derived, root_of
from ..branches import Place
from .calls import working_calls
from .case import Case, Combination, distinct_sizings
from .columns import Column, column_of, combination_of, fits, near_columns, usual_columns
from .composition import MOST_AXES, Composition, have_one_order
from .rank_work import Answer, RankWork
from .replay import Replayer, Subject
from .selection import Limits, PlannedCase, replays, within
from .streams import in_turn, unique

Answers = dict[Combination, Answer]

_NOT_TAKEN = ("refused", "unsupported", None)
_CRASHES_A_CALL = 4
#: Derived calls that are checked on every mesh, as samples are.
_MOST_PROMOTED = 8


@dataclass
class Plan:
    """Of one mesh."""

    answers: Answers
    #: Whether nothing was left to ask.
    is_exhausted: bool
    cases: dict[Case, bool] = field(default_factory=dict)
    #: In the order of their replays.
    accepted: list[Combination] = field(default_factory=list)
    implied: set[Combination] = field(default_factory=set)


class Planner:
    def __init__(
        self,
        subject: Subject,
        ran: Collection[Place],
        earlier: Mapping[Case, Answer],
        on_answer: Callable[[Case, Sequence[Answer]], None],
    ) -> None:
        """``ran`` grows as the rule takes new branches. Answers that differ from ``earlier`` ones are replayed first.
        ``on_answer`` gets the answer to each case, in each order in which it was asked."""
        self._subject, self._spec, self._ran, self._earlier = subject, subject.spec, ran, earlier
        self._on_answer = on_answer
        # Another host's list of known findings must hold for every seed.
        self._composition = Composition(self._spec, random.Random(0 if subject.host.name else subject.seed))
        #: The samples, and the derived calls that stand for one, or reach a branch that none does.
        self.main = list(range(len(self._spec.samples)))
        self.derived: Answers = {}
        self._new_branches: dict[Case, None] = {}

    def ask_main(self, replayer: Replayer, questions: float, both_orders: bool, numbers: Sequence[int] = ()) -> Plan:
        mesh = replayer.mesh
        stream = in_turn(*(self._composition.combinations(number, mesh) for number in numbers or self.main))
        answers = self._ask(replayer, islice(stream, int(questions)), both_orders)
        return Plan(answers, next(stream, None) is None and mesh.ndim <= MOST_AXES)

    def ask_base(self, replayer: Replayer, questions: float, derived: float, is_survey: bool, both: bool) -> Plan:
        """On the first mesh, of one axis. What the rule accepts there guides all later questions."""
        plan = self.ask_main(replayer, questions, both)
        self._remember(plan.answers)
        self.derived = self._ask(replayer, islice(unique(self._derived_columns(is_survey)), int(derived)), both)
        self._remember(self.derived)
        if promoted := self._to_promote(plan.answers):
            self.main += promoted
            more = self.ask_main(replayer, questions, both, promoted)
            self._remember(more.answers)
            self.derived = {each: own for each, own in self.derived.items() if each.sample not in promoted}
            plan = Plan(plan.answers | more.answers, plan.is_exhausted and more.is_exhausted)
        return plan

    def is_data(self, replayer: Replayer, answers: Answers) -> bool:
        """Of each call that the rule takes at all."""
        spec, taken = self._spec, {each.sample: each for each, answer in answers.items() if isinstance(answer, tuple)}

        def ask(layer: Rank, work: RankWork, case: Case) -> bool:
            tensors = work.blanks(case, case.shapes(spec))
            return self._subject.host.is_data(layer, *spec.calls[case.combination.sample].bind(tensors))

        cases = [Case(replayer.mesh, each) for each in taken.values()]
        return bool(cases) and not self._subject.host.name and all(replayer.on_first_rank(cases, ask))

    def find_facts(self, replayer: Replayer, answers: Answers) -> None:
        """An answer for even shards alone implies nothing, since an outer axis may leave any length."""
        mesh, plain = replayer.mesh, [each for each, answer in answers.items() if isinstance(answer, OfPlainKernel)]
        cases = [Case(mesh, each, sizing) for each in plain for sizing in distinct_sizings(self._spec, mesh, each)[1:]]
        differing = {
            case.combination
            for case, answer in zip(cases, replayer.screen(cases, both_orders=False)[0])
            if not isinstance(answer, OfPlainKernel) or answer != answers[case.combination]
        }
        self._composition.facts = {(each.sample, column_of(each, 0)) for each in plain if each not in differing}

    def questions_to_finish(self, mesh: Mesh) -> float:
        return sum(self._composition.about_how_many(number, mesh) for number in self.main)

    def choose(self, mesh: Mesh, plan: Plan, limits: Limits, to_finish: float) -> None:
        """Every answer that is not implied gets a replay, if that takes no more than ``to_finish`` calls."""
        answers, composition, crashes = plan.answers, self._composition, Counter[int]()
        accepted = [each for each, answer in answers.items() if answer not in _NOT_TAKEN]
        if mesh.ndim > 1:
            plan.implied = {each for each in accepted if composition.implies(mesh, each, answers[each])}

        def urgency(combination: Combination) -> int:
            answer, case = answers[combination], Case(mesh, combination)
            if case in self._new_branches or self._earlier.get(case, answer) != answer:
                return 0
            if isinstance(answer, str):  # a rule that checks nothing crashes on most inputs, and a few show that
                crashes[combination.sample] += 1
                return 0 if crashes[combination.sample] <= _CRASHES_A_CALL else 4
            if not have_one_order(combination.layouts):
                return 0
            return 3 if combination in plan.implied else 2 if composition.agrees(combination, answer) else 1

        plan.accepted = sorted(accepted, key=urgency)
        owed = [Case(mesh, each) for each in plan.accepted if each not in plan.implied]
        if not (plan.is_exhausted and len(owed) * mesh.size <= to_finish):
            owed = [case for case in owed if case in self._new_branches]
        refused = [each for each, answer in answers.items() if answer == "refused"]
        offered = replays(self._spec, mesh, plan.accepted, refused, self._subject.admits)
        plan.cases = dict.fromkeys(owed, False) | within(limits, mesh, offered)

    def derived_cases(self, replayer: Replayer, limits: Limits) -> dict[Case, bool]:
        """Each call by turns. On several axes, they are products of the columns that it accepts on one."""
        mesh, answers = replayer.mesh, self.derived
        if mesh.ndim > 1:
            taken = dict.fromkeys(each.sample for each, answer in answers.items() if isinstance(answer, tuple))
            streams = [self._composition.combinations(number, mesh, with_refused=False) for number in taken]
            answers = self._ask(replayer, islice(in_turn(*streams), int(limits.questions)), both_orders=False)
        by_call: dict[int, list[Combination]] = {}
        for each in (each for each, answer in answers.items() if answer not in _NOT_TAKEN):
            by_call.setdefault(each.sample, []).append(each)
        turns: list[Iterator[PlannedCase]] = []
        for number, own in by_call.items():
            call = self._spec.calls[number]
            assert isinstance(call, Derived)
            turns += [self._of_derived_call(mesh, call, own, answers)] * (1 + (call.aspect == "argument"))
        urgent = [case for case in self._new_branches if case.mesh == mesh and case.combination in answers]
        return dict.fromkeys(urgent, False) | within(limits, mesh, in_turn(*turns))

    def _of_derived_call(
        self, mesh: Mesh, call: Derived, accepted: Sequence[Combination], answers: Answers
    ) -> Iterator[PlannedCase]:
        parent = call.parent.number if isinstance(call.parent, Derived) else self._spec.samples.index(call.parent)

        def is_as_before(combination: Combination) -> bool:
            return call.keeps_operands and self._composition.agrees(
                combination._replace(sample=parent), answers[combination]
            )

        def has_pieces(combination: Combination) -> bool:
            return Case(mesh, combination).has_partial_input()

        def is_whole(combination: Combination) -> bool:
            return not (combination.has_sharded_input() or has_pieces(combination))

        ordered = sorted(accepted, key=lambda each: (is_whole(each), is_as_before(each)))
        is_plain = all(isinstance(answers[each], OfPlainKernel) for each in ordered)
        if is_plain and call.aspect not in ("argument", "dimensions"):
            # The operator is the same function of its parts. Whether it commutes with a reduction depends on the dtype.
            matters = call.aspect in ("dtype", "values")
            ordered[1:] = [each for each in ordered[1:] if not is_as_before(each) or (matters and has_pieces(each))]
        for place, each in enumerate(ordered):
            yield Case(mesh, each), not (place or is_plain)
        for sizing in ("unit", "uneven") if call.aspect == "size" else ("uneven",) * (not is_plain):
            cases = (Case(mesh, each, sizing) for each in ordered if each.has_sharded_input())
            yield from ((case, False) for case in cases if self._subject.admits(case))

    def _derived_columns(self, each_change_once: bool) -> Iterator[Combination]:
        """The usual columns of each call; those that its sample is accepted with; and their near misses."""
        spec, calls, changes = self._spec, list[Derived](), set[str]()

        def of(call: Derived, columns: Iterable[Column]) -> list[Combination]:
            return [combination_of(call.number, call, [column]) for column in columns if fits(call, column)]

        def as_its_sample(chosen: Iterable[Derived]) -> Iterator[Combination]:
            accepted = self._composition.accepted
            own = (
                of(call, accepted(spec.samples.index(root_of(call)))) for call in chosen if call.aspect == "argument"
            )
            return in_turn(*own)

        first = 0
        for call in working_calls(self._subject, each_change_once):
            if call.change in changes and not first:
                first = len(calls)
                yield from as_its_sample(calls)
            calls.append(call)
            changes.add(call.change)
            yield from of(call, usual_columns(spec, call))
        yield from as_its_sample(calls[first:])
        if not each_change_once:
            yield from in_turn(*(of(call, near_columns(call, usual_columns(spec, call))) for call in calls))

    def _to_promote(self, given: Answers) -> list[int]:
        def is_split(combination: Combination, answer: Answer) -> bool:
            return isinstance(answer, tuple) and combination.has_sharded_input()

        served = {each.sample for each, answer in given.items() if is_split(each, answer)}
        stand_ins: dict[int, int] = {}
        for each in sorted((each for each, answer in self.derived.items() if is_split(each, answer)), key=_number):
            stand_ins.setdefault(self._spec.samples.index(root_of(self._spec.calls[each.sample])), each.sample)
        chosen = [number for index, number in stand_ins.items() if index not in served and self._subject.code]
        asked = (case.combination for case in self._new_branches)
        chosen += [each.sample for each in asked if isinstance(self.derived.get(each), tuple)]
        return list(dict.fromkeys(chosen))[:_MOST_PROMOTED]

    def _remember(self, answers: Answers) -> None:
        self._composition.answers |= {(each.sample, column_of(each, 0)): answer for each, answer in answers.items()}

    def _ask(self, replayer: Replayer, combinations: Iterable[Combination], both_orders: bool) -> Answers:
        subject, mesh, known = self._subject, replayer.mesh, len(self._ran)
        cases = [case for case in (Case(mesh, each) for each in combinations) if subject.admits(case)]
        if subject.is_black_box:  # it takes anything
            return {case.combination: () for case in cases}

        def note_new_branch(case: Case) -> None:
            nonlocal known
            if len(self._ran) > known:
                known, self._new_branches[case] = len(self._ran), None

        answers: Answers = {}
        for case, answer, reverse in zip(cases, *replayer.screen(cases, both_orders, note_new_branch)):
            combination = case.combination
            if answer is None and combination.sample < len(self._spec.samples):
                name = self._spec.name
                raise UsageError(f"the spec's call returned without dispatching {name}, so its rule never ran")
            self._on_answer(case, (answer, reverse)[: 1 + both_orders])
            answers[combination] = answer if answer != "refused" or answer == reverse else reverse
            # A rule that never looks at Partial accepts every kind, and the rare ones would crowd out the rest.
            if isinstance(answer, tuple) and not (subject.is_checkout and case.has_rare_reduction()):
                self._composition.learn(mesh, combination)
        return answers


def _number(combination: Combination) -> int:
    return combination.sample

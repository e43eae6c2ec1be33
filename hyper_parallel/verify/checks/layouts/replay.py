"""Runs cases on the simulated ranks of one mesh. Caches stay warm from case to case, as they do in a program."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from ...hosts.host import Host, Rank, Rule
from ...numerics.geometry import Layout, Mesh
from ...numerics.values import Values
from ...ranks.simulated import SimulatedRanks
from ...results.errors import RankFailure
from ...specs import OpSpec, moves
from ...specs.derived import Derived, has_special_values, root_of
from ..branches import UserCode
from .case import Case
from .goldens import GoldenFailure, GoldenRunner
from .judge import ShardedResult
from .problems import FloatTypes, Problem, Problems, as_array, flatten
from .rank_work import Answer, RankWork, Trace
from .verdict import CANNOT_EXPRESS, TOO_LARGE, Outcome, Skip, decide

#: Calls on all ranks whose results are held at once.
_BATCH_CALLS = 2048
#: The usual cases come first, and a cache that confuses any two confuses two of those.
_MOST_REVERSED = 2000

T = TypeVar("T")


@dataclass(frozen=True)
class Subject:
    """A rule under test, with everything that decides a case's outcome."""

    spec: OpSpec
    rule: Rule
    host: Host
    seed: int = 0
    timeout: float = 60
    #: Begins the name of each case, where an operator has several specs and this is not the first.
    prefix: str = ""
    #: Cases that hung or ended their process. Those that resemble one are left out, so that the others can run.
    fatal: tuple[Case, ...] = ()
    #: Of a user's rule.
    code: UserCode | None = field(default=None, compare=False)
    goldens: GoldenRunner = field(default_factory=GoldenRunner, compare=False)
    #: By number, the derived calls that the golden may accept and does not judge, with the reason.
    remarks: dict[int, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        self.goldens.timeout = self.timeout if self.spec.family == "user" else None

    @property
    def is_black_box(self) -> bool:
        """There is no rule's answer to screen or to correct, so only the result of a call is judged."""
        return self.host.redistributes or self.spec.family == moves.FAMILY

    @property
    def is_checkout(self) -> bool:
        """A rule of an upstream checkout. It may have several faults, and each must be reported, for any seed."""
        return bool(self.host.name) and not self.is_black_box

    @property
    def is_built_in(self) -> bool:
        return self.rule.make is None and not self.host.name and self.spec.family != "user"

    @property
    def keeps_rule_between_meshes(self) -> bool:
        return self.rule.make is not None and not self.host.name

    def admits(self, case: Case) -> bool:
        """Whether the host can express the case's inputs, and the case resembles none that was fatal."""
        if self.fatal and any(self._is_like(case, other) for other in self.fatal):
            return False
        if case.mesh.size > 2 and case.combination.sample >= len(self.spec.samples) and case.has_partial_input():
            tensors = self.spec.calls[case.combination.sample].tensors
            if any(arg.dtype or (arg.values == "pending" and case.mesh.ndim > 1) for arg in tensors):
                return False  # a narrow type would round the pieces; and no operator mixes pending kinds
        if not self.host.name:  # our own layer expresses all, and this is asked of every combination
            return True
        index, _, layouts = case.combination
        return self.host.takes(self.spec.calls[index], layouts, case.mesh, case.shapes(self.spec))

    def _is_like(self, case: Case, fatal: Case) -> bool:
        own, other = (self.spec.calls[each.combination.sample] for each in (case, fatal))
        return root_of(own) is root_of(other) and (own is other or own is not root_of(own)) and case.resembles(fatal)


class ReplayAborted(Exception):
    """A rank hung or crashed in a case."""

    def __init__(self, case: Case, failure: RankFailure) -> None:
        super().__init__(str(failure))
        self.case, self.failure = case, failure


class Replayer:
    #: Called with each case that a rank begins, in a process that the case may end.
    on_case: ClassVar[Callable[[Case], None] | None] = None

    def __init__(self, subject: Subject, mesh: Mesh, variation: int = 0) -> None:
        """Another ``variation`` gives the same cases other values."""
        self._subject, self.mesh, self._spec = subject, mesh, subject.spec
        size, self._members = subject.host.world(mesh)
        self._ranks = SimulatedRanks(size, subject.host.on_turn)
        self._rules: dict[int, Any] = {}
        self._problems = Problems(subject.spec, mesh, subject.seed, subject.goldens)
        self._variation = variation
        #: By call, whether its kernel was last seen to compute in less than fp64.
        self._narrows: dict[int, bool] = {}

    def then(self, mesh: Mesh) -> "Replayer":
        """For the next mesh. A job may have several of one size, and a user's rule then serves them all."""
        following = Replayer(self._subject, mesh, self._variation)
        if mesh.members == self.mesh.members and self._subject.keeps_rule_between_meshes:
            following._ranks, following._rules = self._ranks, self._rules
        return following

    def screen(
        self, cases: Sequence[Case], both_orders: bool, after_each: Callable[[Case], None] = lambda case: None
    ) -> tuple[list[Answer], list[Answer]]:
        """The rule's answer to each case, on rank 0 and without its kernel: in this order, then in the reverse.

        If the cache confuses two cases, one of them comes second each time, and its two answers differ.
        """
        shapes = [case.shapes(self._spec) for case in cases]

        def answers(layer: Rank, work: RankWork) -> tuple[list[Answer], list[Answer]]:
            def ask(indices: Iterable[int]) -> Iterator[Answer]:
                for index in indices:
                    self._begin(index, cases[index])
                    yield work.probe(cases[index], shapes[index])
                    after_each(cases[index])
                layer.clear_cache()

            forward = list(ask(range(len(cases))))
            backward = list(ask(reversed(range(min(len(cases), _MOST_REVERSED) * both_orders))))[::-1]
            return forward, backward + forward[len(backward) :]

        return self._on_ranks(answers, cases, only_first=True)[0]

    def on_first_rank(self, cases: Sequence[Case], function: Callable[[Rank, RankWork, Case], T]) -> list[T]:
        def each(layer: Rank, work: RankWork) -> list[T]:
            results = []
            for index, case in enumerate(cases):
                self._begin(index, case)
                results.append(function(layer, work, case))
            return results

        return self._on_ranks(each, cases, only_first=True)[0]

    def replay(self, cases: Sequence[tuple[Case, bool]]) -> Iterator[Outcome]:
        """Each case's outcome, in order. With its flag set, a case is called again, and then run backward."""
        size = max(_BATCH_CALLS // self.mesh.size, 1)
        for start in range(0, len(cases), size):
            yield from self._replay_batch(cases[start : start + size])

    def _replay_batch(self, batch: Sequence[tuple[Case, bool]]) -> Iterator[Outcome]:
        problems = [self.problem(case) for case, _ in batch]
        # The second call has other values, so that a kernel which keeps an input from the first cannot pass.
        repeats = [
            self.problem(case, again=True)
            if with_backward and not has_special_values(self._spec.calls[case.combination.sample])
            else None
            for case, with_backward in batch
        ]
        backward = [
            isinstance(repeat, Problem) and self._spec.differentiable and repeat.gradients is not None
            for repeat in repeats
        ]
        # A kernel of the user's own may have a backward that its golden lacks.
        without_golden = self._spec.differentiable and self._spec.family == "user" and self._spec.call is not None

        def traces(layer: Rank, work: RankWork) -> list[list[Trace]]:
            made: list[list[Trace]] = []
            for index, ((case, _), problem, repeat) in enumerate(zip(batch, problems, repeats)):
                self._begin(index, case)
                calls = [work.forward(case, problem)] if isinstance(problem, Problem) else []
                if calls and isinstance(repeat, Problem) and not calls[0].raised:
                    # Such a host may take another path when gradients are needed, so the cache gets a call of its own.
                    if not backward[index] or self._subject.is_black_box:
                        calls.append(work.forward(case, repeat))
                    if backward[index] or without_golden:
                        calls.append(work.forward_and_backward(case, repeat))
                made.append(calls)
            return made

        by_rank = self._on_ranks(traces, [case for case, _ in batch])
        for (case, _), problem, repeat, calls in zip(batch, problems, repeats, zip(*by_rank)):
            if isinstance(problem, Skip):
                yield Outcome(case, "skipped", skip=problem)
                continue
            try:  # zip leaves the second call out if any rank did not make it
                own = [problem, repeat] if isinstance(repeat, Problem) else [problem]
                outcome = decide(case, own, list(zip(*calls)))
                if self._computes_in_fp32(outcome):
                    outcome = decide(case, [each.in_fp32() for each in own], list(zip(*calls)))
            except GoldenFailure as failure:  # that of a random operator runs again, on the result
                outcome = Outcome(case, "skipped", skip=Skip.of(failure)._replace(is_broken=True))
            if isinstance(repeat, Skip) and outcome.verdict == "sound":
                outcome.skip = repeat
            yield outcome

    def _computes_in_fp32(self, outcome: Outcome) -> bool:
        """Asked of wrong values only, since watching a kernel is slow. One in a narrower type is held to fp32 too."""
        case, failure, number = outcome.case, outcome.failure, outcome.case.combination.sample
        if not (failure and failure.sharded and failure.claim and failure.symptom == "values"):
            return False
        if self._subject.is_built_in or outcome.problems[0].lowest_precision != torch.float64:
            return False
        if number not in self._narrows or (
            not self._narrows[number] and failure.sharded.is_rounding(failure.claim.layout, torch.float32)
        ):

            def narrowest(layer: Rank, work: RankWork) -> torch.dtype:
                self._begin(0, case)
                call = work.forward_and_backward if failure.stage == "gradient" else work.forward
                with FloatTypes() as float_types:
                    call(case, outcome.problems[-1])
                return float_types.narrowest

            self._narrows[number] = set(self._on_ranks(narrowest, [case])) != {torch.float64}
        return self._narrows[number]

    def valid_layouts(self, cases: Sequence[Case]) -> list[list[list[Layout]] | None]:
        """With no rule: for each case and output, the layouts that describe the plain kernel's results.

        The kernel runs once, and every candidate layout is held to that one result.
        """
        problems = [self.problem(case) for case in cases]

        def on_rank(layer: Rank, work: RankWork) -> list[list[np.ndarray]]:
            made = []
            for index, (case, problem) in enumerate(zip(cases, problems)):
                self._begin(index, case)
                parts = [] if isinstance(problem, Skip) else work.forward(case, problem, with_rule=False).outputs
                made.append([output.local for output in parts])
            return made

        # Torch's own operators never communicate, so they need no ranks.
        needs_ranks = self._spec.family == "user" or self._spec.fusion is not None
        results = zip(*self._on_ranks(on_rank, cases)) if needs_ranks else map(self._without_ranks, cases, problems)
        found: list[list[list[Layout]] | None] = []
        for problem, by_rank in zip(problems, results):
            if isinstance(problem, Skip) or any(len(own) != len(problem.expected) for own in by_rank):
                found.append(None)
                continue
            outputs = zip(zip(*by_rank), problem.expected, [output.dtype for output in problem.outputs])
            found.append([list(ShardedResult(self.mesh, *each, self._spec.exact).true_layouts()) for each in outputs])
        return found

    def _without_ranks(self, case: Case, problem: Problem | Skip) -> list[list[np.ndarray]]:
        if isinstance(problem, Skip):
            return []
        kernel, results = self._spec.call or self._spec.golden, []
        for rank in range(self.mesh.size):
            pieces = [whole.tensor(layout, rank) for whole, layout in zip(problem.inputs, case.combination.layouts)]
            args, kwargs = problem.sample.bind(pieces)
            try:
                outputs = flatten(kernel(*args, **kwargs)) + pieces[: self._spec.in_place]
            except Exception:  # the pieces do not fit together, so no layout is valid
                return [[]]
            results.append([as_array(output) for output in outputs])
        return results

    def problem(self, case: Case, again: bool = False) -> Problem | Skip:
        """The case's problem, or why it must be skipped."""
        if not self._subject.admits(case):
            return Skip(CANNOT_EXPRESS)
        sizes = case.sizes(self._spec)
        if case.is_too_large(sizes, self._spec.calls[case.combination.sample].shapes(sizes)):
            return Skip(TOO_LARGE)
        # A derived call may get no second one, so its first has the fractions that show a truncation.
        call = self._spec.calls[case.combination.sample]
        has_fractions = self._spec.exact and isinstance(call, Derived) and call.aspect in ("argument", "spelling")
        problem = self._problems.get(case.combination.sample, sizes, self._variation ^ again ^ has_fractions)
        return problem if problem.undefined is None else Skip.of(problem.undefined)

    def _begin(self, step: int, case: Case) -> None:
        self._ranks.begin_step(step)
        if self._spec.random:
            # The processes of a job share no seed. And a case draws the same alone as it did among others.
            values = Values(self._subject.seed, self._variation, case.encoded(), dist.get_rank())
            torch.default_generator.manual_seed(int(values.rng.integers(1 << 62)))
        if Replayer.on_case is not None:
            Replayer.on_case(case)

    def _on_ranks(
        self, function: Callable[[Rank, RankWork], T], cases: Sequence[Case], only_first: bool = False
    ) -> list[Any]:
        subject, make = self._subject, self._subject.rule.make
        for rank in range(1 if only_first else self.mesh.size):
            if rank not in self._rules:
                self._rules[rank] = make and make()

        def on_rank() -> T | None:
            if dist.get_rank() not in self._members:
                return None
            rank = self._members.index(dist.get_rank())
            with subject.host.join(self.mesh, self._spec, self._rules[rank]) as layer:
                work = RankWork(layer, rank, self.mesh, self._spec, subject.rule.source, self._ranks.entered)
                return function(layer, work)

        try:
            results = self._ranks.run(on_rank, timeout=subject.timeout, first=1 if only_first else None)
        except RankFailure as failure:
            raise ReplayAborted(cases[failure.step or 0], failure) from failure
        return results if only_first else [results[rank] for rank in self._members]

"""Checks one rule on a list of meshes, within a budget that counts calls and so gives the same result anywhere."""

import gc
import random
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..errors import UsageError, one_line
from ..geometry import Layout, Mesh
from ..hosts import Rule
from ..results import Finding, LayoutCheck, MeshCounts
from ..specs import OpSpec
from .case import Case, Combination
from .findings import Investigation
from .missed import missed_rules
from .rank_work import Answer
from .replay import Replayer, Stuck, Subject
from .selection import Planned, by_promise, cost, select
from .space import Space
from .values import Problem

DEFAULT_MESHES = tuple(map(Mesh, [(2,), (3,), (2, 2), (2, 3), (4, 1), (2, 2, 2), (3, 1, 2)]))

#: At effort 1: combinations put to the rule, and calls summed over ranks.
PROBES = 5000
RANK_CALLS = 8000

_SEVERITY = ("skipped", "refused", "sound", "crashed", "wrong")


@dataclass(frozen=True)
class LayoutOptions:
    meshes: Sequence[Mesh] = DEFAULT_MESHES
    effort: float = 1
    #: Replay just these, in order, as a finding's command asks.
    cases: Sequence[str] = ()
    missed: bool = False


@contextmanager
def _rare_garbage_collection() -> Iterator[None]:
    """Replay makes small objects by the million, and each full collection walks all of torch."""
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_rare_garbage_collection()
def check_rule(
    subject: Subject, options: LayoutOptions, command: Sequence[str], advance: Callable[[float], None] = lambda _: None
) -> LayoutCheck:
    """``command`` is how a shell would check this rule again. ``advance`` is told each share of the work done."""
    _require_working_golden(subject.spec)
    check = _Check(subject, options, command)
    try:
        if options.cases:
            check.replay_given([Case.decoded(text, subject.spec) for text in options.cases])
        else:
            for position, mesh in enumerate(options.meshes):
                check.cover(mesh, len(options.meshes) - position)
                advance(1 / len(options.meshes))
        check.result.findings = check.investigation.findings()
    except Stuck as error:
        check.result.findings = [check.investigation.stuck(error)]
    if (
        not check.result.findings
        and not check.result.total("sound")
        and not (options.cases and check.result.total("refused"))
    ):
        check.result.findings = [check.nothing_checked()]
    return check.result


class _Check:
    def __init__(self, subject: Subject, options: LayoutOptions, command: Sequence[str]) -> None:
        self._subject, self._spec, self._options, self._command = subject, subject.spec, options, command
        self._space = Space(subject.spec)
        # A call costs more with a collective in it, or with more than two tensors.
        weight = 2 if subject.spec.fusion else max(1, *(len(sample.tensors) / 2 for sample in subject.spec.samples))
        self._probes = PROBES * options.effort
        self._calls = RANK_CALLS * options.effort / weight
        self._last_note = ""
        self._axes_screened_twice: set[int] = set()
        self.result = LayoutCheck(subject.spec.name, subject.rule.label, subject.spec.family)
        self.investigation = Investigation(subject, command)

    def cover(self, mesh: Mesh, meshes_left: int) -> None:
        """What one mesh leaves of its share of the budget goes to the later ones."""
        rng = random.Random(f"{self._subject.seed} {mesh}")
        if mesh.ndim > 1 and not self._space.has_learned:
            self._screen(Replayer(self._subject, Mesh((2,))), Mesh((2,)), int(self._probes / 8), rng)
        # Small meshes are cheap and show most faults, so they may take more than an equal share.
        share = min(1, (2 if mesh.shape in ((2,), (2, 2)) else 1) / meshes_left)
        replayer = Replayer(self._subject, mesh)
        accepted, refused = self._screen(replayer, mesh, max(int(self._probes * share), 20), rng)
        ordered = by_promise(mesh, accepted, self._suspects(mesh, accepted), rng)
        cases = select(self._spec, mesh, ordered, refused, self._calls * share, rng)
        self._calls = max(self._calls - cost(mesh, cases), 0)
        verdicts = dict.fromkeys(refused, "refused")
        counts = self._replay(replayer, mesh, cases, verdicts, self._space.count(mesh))
        counts.not_replayed = len(accepted.keys() - verdicts.keys())
        if self._options.missed:
            candidates = [Case(mesh, combination) for combination in refused]
            self.result.missed += missed_rules(self._subject, mesh, candidates)

    def replay_given(self, cases: Sequence[Case]) -> None:
        for mesh in dict.fromkeys(case.mesh for case in cases):
            own = [case for case in cases if case.mesh == mesh]
            self.investigation.history[mesh] += own
            if len(own) > 1:
                forward, backward = Replayer(self._subject, mesh).screen(own, both_orders=True)
                if forward != backward:
                    self.investigation.add_order_dependent(own[-1])
            count = len({case.combination for case in own})
            self._replay(Replayer(self._subject, mesh), mesh, [(case, True) for case in own], {}, count)

    def _screen(
        self, replayer: Replayer, mesh: Mesh, quota: int, rng: random.Random
    ) -> tuple[dict[Combination, Answer], list[Combination]]:
        """Ask rank 0's rule about many combinations, so that the ranks' time goes to those that it accepts."""
        cases = [Case(mesh, combination) for combination in self._space.draw(mesh, quota, rng)]
        self._probes -= len(cases)
        accepted: dict[Combination, Answer] = {}
        refused, learned = [], []
        # A cache key that confuses two calls does so on the first mesh with one axis, or with two.
        both_orders = min(mesh.ndim, 2) not in self._axes_screened_twice
        self._axes_screened_twice.add(min(mesh.ndim, 2))
        for case, answer, reverse_answer in zip(cases, *replayer.screen(cases, both_orders)):
            if answer is None:
                raise UsageError(
                    f"the spec's call returned without dispatching {self._spec.name}, so its rule never ran"
                )
            if answer != reverse_answer:
                self.investigation.add_order_dependent(case)
            if answer == reverse_answer == "refused":
                refused.append(case.combination)
            else:
                accepted[case.combination] = answer
                self.investigation.history[mesh].append(case)
            if not isinstance(answer, str):
                learned.append(case.combination)
        self._space.learn(mesh, learned)
        return accepted, refused

    def _suspects(self, mesh: Mesh, accepted: dict[Combination, Answer]) -> set[Combination]:
        """Where a user's rule and the built-in one answer differently. That orders the replays, and judges nothing."""
        suspects = {combination for combination, answer in accepted.items() if isinstance(answer, str)}
        if self._subject.rule.make is not None and self._spec.family != "user":
            built_in = Replayer(replace(self._subject, rule=Rule()), mesh)
            answers = built_in.screen([Case(mesh, combination) for combination in accepted], both_orders=False)[0]
            suspects.update(each for each, answer in zip(accepted, answers) if answer != accepted[each])
        return suspects

    def _replay(
        self,
        replayer: Replayer,
        mesh: Mesh,
        cases: list[Planned],
        verdicts: dict[Combination, str],
        space: int,
    ) -> MeshCounts:
        """A combination's verdict is the worst of its cases'."""
        counts = MeshCounts(str(mesh), space)
        self.result.meshes.append(counts)
        for outcome in replayer.replay(cases):
            case = outcome.case
            verdicts[case.combination] = max(
                verdicts.get(case.combination, "skipped"), outcome.verdict, key=_SEVERITY.index
            )
            self._last_note = outcome.note or self._last_note
            if outcome.verdict == "skipped":
                counts.skipped[outcome.note] = counts.skipped.get(outcome.note, 0) + 1
                continue
            counts.replays += 1
            counts.gradients += outcome.ran_backward
            if outcome.verdict != "refused":
                self.investigation.history[mesh].append(case)
            if outcome.failure is not None:
                self.investigation.add(outcome)
        for verdict in verdicts.values():
            if verdict != "skipped":
                setattr(counts, verdict, getattr(counts, verdict) + 1)
        return counts

    def nothing_checked(self) -> Finding:
        refused = self.result.total("refused")
        details = {
            "true": f"{refused} combinations were refused, and none was accepted and replayed"
            + (f" (the last reason: {self._last_note})" if self._last_note else ""),
            "fix": "accept the layouts for which the local kernel is right; --missed lists them",
        }
        title = "the rule refuses everything" if refused else "no case could be replayed"
        return Finding.tell(self._spec.name, "nothing-checked", "layout", title, details, shlex.join(self._command))


def _require_working_golden(spec: OpSpec) -> None:
    mesh, error = Mesh((1,)), None
    for index, sample in enumerate(spec.samples):
        layouts = tuple(Layout.whole(len(arg.dims), mesh) for arg in sample.tensors)
        problem = Problem(spec, index, Case(mesh, Combination(index, None, layouts)).sizes(spec), mesh, 0)
        if problem.undefined is None and problem.expected:
            return
        error = problem.undefined
    raise UsageError(
        f"the golden of {spec.name} works on none of its samples: {one_line(error) if error else 'no output'}"
    )


def survey_effort(spec: OpSpec) -> float:
    """The effort for one of hundreds of operators. Most are elementwise and have one sample; the fused ones get it all."""
    return 1 if spec.fusion else 0.015 * (1 + len(spec.samples))

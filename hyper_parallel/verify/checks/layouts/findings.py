"""Turns the failing cases of one rule into findings: one for each cause, at its smallest case."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

from ...numerics.geometry import Layout, Mesh
from ...results import Finding
from ...results.account import way_of
from ...results.identity import slug
from ...specs import Sample
from ...specs.derived import Derived, respellings, root_of
from . import black_box
from .calls import can_be_made
from .case import Case
from .causes import CACHE, UNCOMPUTABLE, Cause, cause_of, failure_signature, nearest, true_layout
from .explain import explain, figure_of, picture_of
from .goldens import GoldenFailure
from .inference import templates
from .inference.facts import Facts
from .owed import name_of, order_of
from .problems import ONE_RANK, Problem, sizes_on_one_rank
from .replay import ReplayAborted, Replayer, Subject
from .script import attach_script
from .shrink import shortest_history, shrink
from .verdict import Failure, Outcome, Skip

#: Failing cases on larger meshes are shrunk before anyone looks for their true layout.
_MAX_RANKS_TO_CLASSIFY = 32

EARLIER_CALL = "earlier-call"
_CACHE_FIX = (
    "put all that infer_layout and get_expand_impl read into the cache values (every layout, flag and shape), "
    "and keep nothing on the rule between calls"
)
_BIND_FIX = "read each argument by its name in the operator's signature, whether it comes by position or by keyword"
_PLACE_FIX = "take a rank's place from the mesh, as get_split_id and get_local_rank do, and not from the job or a group"


@dataclass
class _Group:
    case: Case
    cause: Cause
    count: int
    #: As a finding has them.
    failing: dict[str, str] = field(default_factory=dict)
    #: The case to report, where the user chose the cases. The smallest one still names the fault.
    named_case: Case | None = None


class Found(NamedTuple):
    """A finding, with what it takes to merge it with another task's."""

    cause: object
    order: tuple[int, ...]  # of two with one cause, the lesser is reported
    finding: Finding


class FailureLog:
    def __init__(
        self, subject: Subject, command: Sequence[str], scope: Sequence[str] = (), cases_are_named: bool = False
    ) -> None:
        self._scope, self._cases_are_named = scope, cases_are_named
        self._subject, self._spec, self._command = subject, subject.spec, command
        self._cause_of = black_box.coarse_cause if subject.is_black_box else cause_of
        self._buckets: dict[object, _Group] = {}
        self._by_sample: dict[tuple[Sample, bool], _Group] = {}
        self._alone: dict[Case, tuple[Outcome, Cause | None]] = {}
        self._needed: dict[Case, tuple[str, ...]] = {}
        self._what_is_unusual = cache(self._find_what_is_unusual)
        #: What ran on each mesh, for a failure that needs an earlier call.
        self.history: dict[Mesh, list[Case]] = defaultdict(list)
        self._order_dependent: list[Case] = []
        self._failing_in_order: dict[str, str] = {}

    @property
    def has_failures(self) -> bool:
        return bool(self._buckets or self._order_dependent)

    def add(self, outcome: Outcome) -> None:
        """Keep only the smallest case of each look-alike set, so that memory does not grow with failures."""
        case, failure = outcome.case, outcome.failure
        assert failure is not None
        truth = true_layout(failure) if case.mesh.size <= _MAX_RANKS_TO_CLASSIFY else None
        cause, call = self._cause_of(failure, truth), self._spec.calls[case.combination.sample]
        key, root = (cause, failure.stage, self._trigger(case, cause), self._is_rare(case)), root_of(call)
        known, of_sample = self._buckets.get(key), (root, failure.stage == "rule")
        # Until a sample is right, the calls derived from it say nothing new. On another host it may never be.
        if known is None and call is not root and not self._subject.host.name:
            known = self._by_sample.get(of_sample)
        known = known or self._buckets.setdefault(key, _Group(case, cause, 0))
        if call is root:
            self._by_sample.setdefault(of_sample, known)
        known.count += 1
        known.failing[name_of(case, self._subject.prefix, outcome.called_again)] = failure_signature(outcome, truth)
        known.case = min(known.case, case, key=Case.complexity)

    def add_order_dependent(self, case: Case) -> None:
        self._order_dependent.append(case)
        self._failing_in_order[order_of(case, self._subject.prefix)] = "an answer depends on it"

    def findings(self) -> list[Found]:
        groups: dict[object, _Group] = {}
        needs_history = len(self._order_dependent)
        for bucket in self._buckets.values():
            cause = self._cause_alone(bucket.case)
            if cause is None:
                self._order_dependent.append(bucket.case)
                needs_history += bucket.count
                self._failing_in_order |= bucket.failing
                continue
            case = self._shrunk(bucket.case, cause)
            # On an axis of one rank, a fault that other meshes show can look like a different one.
            wider = case._replace(mesh=case.mesh._replace(shape=tuple(max(size, 2) for size in case.mesh.shape)))
            if wider != case and wider.mesh.size <= _MAX_RANKS_TO_CLASSIFY and (cause := self._cause_alone(wider)):
                case = self._shrunk(wider, cause)
            cause = self._cause_of(self._failure(case), self._confirmed_truth(case))
            # An argument that is misread can make any kind of wrong result. Another host's names stay as they are.
            is_misread = not self._subject.host.name and self._what_is_unusual(case).get("fix") == _BIND_FIX
            known = groups.setdefault(_BIND_FIX if is_misread else self._fault(case, cause), _Group(case, cause, 0))
            known.count += bucket.count
            known.failing |= bucket.failing
            known.named_case = (known.named_case or bucket.case) if self._cases_are_named else None
            if self._order(case) < self._order(known.case):
                known.case, known.cause = case, cause
        found = [Found(key, self._order(group.case), self._finding(group)) for key, group in groups.items()]
        if needs_history:
            found.append(Found((CACHE, None), (2,), self._history_finding(needs_history)))
        return found

    def _order(self, case: Case) -> tuple[int, ...]:
        """A silent wrong answer is more informative than a kernel's error."""
        return self._failure(case).stage == "kernel", self._is_rare(case), *case.complexity()

    def _is_rare(self, case: Case) -> bool:
        """Where one finding stands for several faults, it should show the one that programs meet."""
        return self._subject.is_checkout and case.has_rare_reduction()

    def aborted(self, error: ReplayAborted) -> Found:
        details = {"case": error.case.described(self._spec), "true": error.failure.summary}
        kind = error.failure.kind
        title = "the rule or its kernel does not return" if kind == "hang" else "the replay of this case crashed"
        reproduce = self._reproduce([error.case])
        finding = Finding.tell(self._spec.name, kind, "layout", title, details, reproduce, picture=error.failure.detail)
        finding.failing[name_of(error.case, self._subject.prefix)] = way_of(error.failure.summary)
        if not isinstance(problem := Replayer(self._subject, error.case.mesh).problem(error.case), Skip):
            attach_script(finding, self._subject, [], Outcome(error.case, "crashed", problems=[problem]))
        return Found(title, (0, *error.case.complexity()), finding)

    def _shrunk(self, case: Case, cause: Cause) -> Case:
        unclassified = cause == UNCOMPUTABLE and case.mesh.size > _MAX_RANKS_TO_CLASSIFY

        def same_failure(other: Case) -> bool:
            found = self._cause_alone(other)
            if found is None or found.stage != cause.stage:
                return False
            # On a layer with many faults, a smaller case may raise, which would hide a silently wrong result.
            if self._subject.is_checkout:
                is_silent, was_silent = (self._failure(own).stage != "kernel" for own in (other, case))
                if was_silent and not is_silent and other[:2] != case[:2]:
                    return False
            # A result that is wrong on fewer axes may fit some odd layout once there are more. And the same
            # layouts failing at plainer sizes are the same fault, however it shows there.
            fewer_axes = found == UNCOMPUTABLE and other.mesh.ndim < case.mesh.ndim
            return found == cause or unclassified or fewer_axes or other[:2] == case[:2]

        smaller = shrink(case, self._spec, same_failure)
        found = self._cause_alone(smaller)
        return smaller if found in (cause, None) else self._shrunk(smaller, found or cause)

    def _trigger(self, case: Case, cause: Cause) -> Any:
        """Where no layout is true, what the inputs have in common is all that tells two faults apart."""
        if self._subject.is_black_box:
            return () if cause == CACHE else black_box.needs(case, self._spec)
        return (case.has_partial_input(), case.is_uneven(self._spec)) if cause == UNCOMPUTABLE else None

    def _fault(self, case: Case, cause: Cause) -> object:
        """For a shrunk case. One that still has a plain tensor needs it, whichever way the result is then wrong."""
        if self._subject.is_black_box:
            return cause, self._needs(case, cause)
        needs_plain = None in case.combination.layouts and cause.stage == "output"
        if self._subject.is_checkout and None in case.combination.layouts and cause.stage == "rule":
            return Cause("rule", "plain")  # one fault, at whichever line each input's missing layout is read
        return "plain" if needs_plain else (cause, self._trigger(case, cause))

    def _needs(self, case: Case, cause: Cause) -> tuple[str, ...]:
        """Even shards may have passed by the luck of their values, and then the identity would follow the seed."""
        if case not in self._needed:
            even = case._replace(sizing="even")
            lucky = even != case and cause.stage in ("result", "gradient")
            others = (self._run([even], variation).failure for variation in (2, 4, 6, 8) if lucky)
            fails = any(failure and self._cause_of(failure, None) == cause for failure in others)
            self._needed[case] = self._trigger(even if fails else case, cause)
        return self._needed[case]

    def _name(self, case: Case, cause: Cause) -> str:
        """``_fault`` in words, for the finding's identity. A crash's line moves with every edit, so it is left out."""
        trigger = self._needs(case, cause) if self._subject.is_black_box else None
        if self._fault(case, cause) == "plain":
            return "output-plain-input"
        if self._fault(case, cause) == Cause("rule", "plain"):
            return "rule-plain-input"
        if cause == UNCOMPUTABLE:
            trigger = ("partial",) * case.has_partial_input() + ("uneven",) * case.is_uneven(self._spec)
        return slug(" ".join([cause.stage, cause.detail.partition(" ")[0], *(trigger or ())]))

    def _run(self, cases: Sequence[Case], variation: int = 0) -> Outcome:
        """The last case's outcome, on new ranks that have seen only the others."""
        return self._outcomes(cases, variation)[-1]

    def _outcomes(self, cases: Sequence[Case], variation: int = 0) -> list[Outcome]:
        marked = [(case, position == len(cases) - 1) for position, case in enumerate(cases)]
        replayer, found = None, list[Outcome]()
        for mesh, own in groupby(marked, lambda planned: planned[0].mesh):
            replayer = replayer.then(mesh) if replayer else Replayer(self._subject, mesh, variation)
            found += replayer.replay(list(own))
        return found

    def _cause_alone(self, case: Case) -> Cause | None:
        if case not in self._alone:
            outcome = self._run([case])
            if outcome.failure is not None and outcome.failure.stage == "repeat":
                # The second call has other values. If those fail when they come first, the cache is not at fault.
                swapped = self._run([case], variation=1)
                outcome = swapped if swapped.failure is not None and swapped.failure.stage != "repeat" else outcome
            if self._subject.is_checkout and outcome.failure and re.fullmatch(r"output [1-9]", outcome.failure.subject):
                # An earlier output, such as a few indices, may be right by luck, and the seed must not name the cause.
                others = (self._run([case], variation) for variation in (2, 4, 6))
                outcome = next((own for own in others if own.failure and own.failure.subject == "output 0"), outcome)
            failure = outcome.failure
            small = case.mesh.size <= _MAX_RANKS_TO_CLASSIFY
            cause = None if failure is None else self._cause_of(failure, true_layout(failure) if small else None)
            self._alone[case] = outcome, cause
        return self._alone[case][1]

    def _failure(self, case: Case) -> Failure:
        failure = self._alone[case][0].failure
        assert failure is not None
        return failure

    def _confirmed_truth(self, case: Case) -> Layout | None:
        """A layout may fit a small tensor by luck, so it must fit other values too."""
        failure = self._failure(case)
        if true_layout(failure) is None or failure.sharded is None or failure.claim is None:
            return None
        candidates = list(failure.sharded.true_layouts())
        for variation in range(1, 6):
            outcome = self._run([case], variation)
            other = outcome.failure
            if other is None:  # the claim itself fits these values, so neither it nor a rival is always right
                candidates = [layout for layout in candidates if not set(layout.partial) & {"max", "min", "all"}]
            elif other.sharded is not None and other.subject == failure.subject:
                candidates = [layout for layout in candidates if other.sharded.against(layout) is None]
        return nearest(failure.claim.layout, candidates)

    def _finding(self, group: _Group) -> Finding:
        case = group.named_case or group.case
        outcome, failure, truth = self._alone[case][0], self._failure(case), self._confirmed_truth(case)
        cause = self._cause_of(failure, truth) if group.named_case else group.cause
        if self._subject.is_black_box:
            kind, title, details = black_box.explain(
                self._spec, case, failure, truth, outcome.added, self._needs(case, cause)
            )
        else:
            kind, title, details = explain(self._spec, case, outcome.problems[0], failure, cause, truth)
        details |= self._what_is_unusual(case) | self._inferred(case)
        details = {name: details[name] for name in sorted(details, key=lambda name: name == "fix")}
        figure = figure_of(failure, truth)
        rest = {"figure": figure, "picture": picture_of(figure), "cases": group.count, "failing": group.failing}
        rest["fault"] = self._name(group.case, group.cause)
        finding = Finding.tell(self._spec.name, kind, "layout", title, details, self._reproduce([case]), **rest)
        attach_script(finding, self._subject, [], outcome)
        return finding

    def _inferred(self, case: Case) -> dict[str, str]:
        """Beside a user's own rule. The failing case's sizes may be too small to show anything."""
        subject, number = self._subject, case.combination.sample
        call = self._spec.calls[number]
        if (
            not (subject.rule.make or subject.rule.label == str(subject.rule.source))
            or call.has_group
            or self._spec.random
        ):
            return {}
        sizes = sizes_on_one_rank(self._spec, number)
        problem = Problem(self._spec, number, sizes, ONE_RANK, subject.seed, runner=subject.goldens)
        try:
            text = subject.goldens.run(
                "inference", lambda: templates.exact(Facts(problem, is_random=False, cautious=True), self._spec)
            )
        except GoldenFailure:
            return {}
        return {"inferred": f'for this call, the golden allows "{text}"'} if text else {}

    def _find_what_is_unusual(self, case: Case) -> dict[str, str]:
        """If a plainer way to make the call is right, then that is the cause, and another layout is no fix."""
        spec, call = self._spec, self._spec.calls[case.combination.sample]

        def is_right(other: Case) -> bool:
            """A call that is refused whatever its layouts shows nothing."""
            whole = tuple(own and Layout.whole(len(own.dims), other.mesh) for own in other.combination.layouts)
            if self._run([other]).verdict == "refused":
                return (
                    self._run([other._replace(combination=other.combination._replace(layouts=whole))]).verdict
                    == "sound"
                )
            return all(self._run([other], variation).verdict == "sound" for variation in range(8))  # and not by luck

        if case.mesh.placement and is_right(case._replace(mesh=Mesh(case.mesh.shape))):
            return {"because": "it is right on a mesh that has all the job's ranks in order", "fix": _PLACE_FIX}
        for other in respellings(spec, call) if spec.fusion is None else ():
            if len(other.kwargs) != len(call.kwargs) and can_be_made(self._subject, other):
                respelled = case._replace(combination=case.combination._replace(sample=other.number))
                calls, spec.calls = spec.calls, {other.number: other, **spec.calls}
                try:
                    how = is_right(respelled) and respelled.described(spec).rpartition("called as ")[2]
                finally:
                    spec.calls = calls
                if how:
                    right, wrong = ("position", "keyword")[:: 1 if len(other.kwargs) < len(call.kwargs) else -1]
                    same = f": {how} is not wrong" * how.startswith(spec.name)
                    return {"because": f"right by {right}, wrong by {wrong}{same}", "fix": _BIND_FIX}
        if not isinstance(call, Derived):
            return {}
        fix = {} if call.aspect == "size" else {"fix": f"take account of {call.change}, or refuse such a call"}
        return {"because": f"the call is {spec.name}({root_of(call)}) with {call.change}", **fix}

    def _history_finding(self, count: int) -> Finding:
        """Find the one earlier call that changes the answer."""
        details, reproduce, replayed = {}, shlex.join([*self._command, *self._scope]), []
        suspects = sorted(dict.fromkeys(self._order_dependent), key=Case.complexity)
        for case in suspects[:4]:
            alone = self._run([case])

            def differs(before: Sequence[Case]) -> bool:
                after = self._run([*before, case])  # noqa: B023
                if self._subject.is_black_box:
                    return after.failure is not None
                return (after.verdict, after.claims) != (alone.verdict, alone.claims)  # noqa: B023

            earlier = [other for other in dict.fromkeys(self.history[case.mesh]) if other != case]
            # Which of two confused calls fills the cache depends on the order.
            histories = [earlier, earlier[::-1]]
            if self._subject.keeps_rule_between_meshes:
                histories += [
                    own for mesh, own in self.history.items() if mesh != case.mesh and mesh.size == case.mesh.size
                ]
            enough = next(filter(differs, filter(None, histories)), None)
            if enough is not None:
                history = shortest_history(enough, differs)
                replayed = self._outcomes([*history, case])
                after = replayed[-1]
                if after.failure is None:  # then it is the call alone that a script must show
                    replayed = [alone] if alone.failure else [alone, *replayed]
                details = {
                    "case": case.described(self._spec),
                    "after": history[0].described(self._spec) if len(history) == 1 else f"{len(history)} other calls",
                    "true": f"alone it is {_answer(alone)}; after that call it is {_answer(after)}",
                }
                reproduce = self._reproduce([*history, case]) if len(history) <= 8 else reproduce
                break
        details = details or {"case": suspects[0].described(self._spec), "true": "it fails only among other calls"}
        details["fix"] = black_box.CACHE_FIX if self._subject.is_black_box else _CACHE_FIX
        title = "the answer depends on an earlier call, through the cache"
        rest = {"cases": count, "fault": EARLIER_CALL, "failing": self._failing_in_order}
        finding = Finding.tell(self._spec.name, "wrong-layout", "layout", title, details, reproduce, **rest)
        if len({outcome.case.mesh for outcome in replayed}) == 1:  # a script builds one mesh
            attach_script(finding, self._subject, replayed[:-1], replayed[-1])
        return finding

    def _reproduce(self, cases: Sequence[Case]) -> str:
        return shlex.join(
            [*self._command, *(word for case in cases for word in ("--case", self._subject.prefix + case.encoded()))]
        )


def _answer(outcome: Outcome) -> str:
    claims = ", ".join(claim.described(outcome.case.mesh) if claim else "plain" for claim in outcome.claims)
    why = f" ({outcome.failure.text})" if outcome.failure else ""
    return outcome.verdict + (f", as {claims}" if claims else "") + why

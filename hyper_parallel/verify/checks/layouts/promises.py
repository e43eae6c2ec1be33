"""Holds a built-in fused rule to what its operator promises, beyond never being wrong.

Replay makes only well-formed calls, and lets a rule refuse any of them. So here the usual calls must be accepted, other
ways to write them must get the same answer, and calls with no meaning must be refused. A user's rule promises less.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ...hosts.code import has_own_rule
from ...hosts.host import Rank, is_deliberate
from ...hosts.rule_steps import RuleCall
from ...numerics.geometry import Layout, Mesh
from ...results import Finding
from ...results.errors import one_line
from ...specs import OpSpec
from .case import Case, Combination
from .columns import group_splits, role_of
from .findings import Found
from .rank_work import RankWork
from .replay import Replayer, Subject
from .variations import Variation, Variations

#: A mesh, its group, and whether the other axis shards the group's dimension too, in mesh order.
_SETTINGS = (
    (Mesh((2, 2)), 1, False),
    (Mesh((2, 3)), 1, True),
    (Mesh((2, 1)), 0, True),
    (Mesh((1, 2)), 0, True),
    (Mesh((1, 1)), 1, True),
    (Mesh((1, 1)), 0, False),
)

_REFUSES = "the rule refuses a call that the operator promises to take"
_ACCEPTS = "the rule accepts a call that has no meaning"
_DIFFERS = "two ways to write one call get different answers"
_UNCLEAR = "the rule fails on a call without saying what is wrong with it"

#: A title, and what happened.
Breach = tuple[str, str]


def makes_promises(subject: Subject) -> bool:
    is_registered = subject.rule.make is None and not subject.host.name
    return subject.spec.fusion is not None and is_registered and has_own_rule(subject.spec.name)


def broken_promises(subject: Subject, command: Sequence[str]) -> Iterator[Found]:
    """The first of each title."""
    spec, told = subject.spec, set()
    for mesh, group, joint in _SETTINGS:
        cases = list(_usual_cases(spec, mesh, group, joint))
        # A norm needs the whole sum, so an all-reduce need not take a second axis on k.
        required = not (joint and spec.fusion and spec.fusion.collective == "all_reduce")
        found = Replayer(subject, mesh).on_first_rank(cases, partial(_breaches, spec, required))
        for case, breaches in zip(cases, found):
            for title, text in breaches:
                if title not in told:
                    told.add(title)
                    details = {"case": case.described(spec), "true": text}
                    finding = Finding.tell(spec.name, "wrong-layout", "layout", title, details, shlex.join(command))
                    yield Found(title, (3, len(told)), finding)


def _usual_cases(spec: OpSpec, mesh: Mesh, group: int, joint: bool) -> Iterator[Case]:
    fusion = spec.fusion
    assert fusion is not None
    for index, sample in enumerate(spec.samples):
        for split in group_splits(fusion):
            moved = next(name for name in split.split() if not name.startswith("-"))
            names = [split if axis == group else moved * joint for axis in range(mesh.ndim)]
            layouts = [
                Layout.from_roles(len(arg.dims), tuple(role_of(arg, name) for name in names), (0, 1))
                for arg in sample.tensors
            ]
            yield Case(mesh, Combination(index, group, tuple(layouts)))


def _breaches(spec: OpSpec, required: bool, layer: Rank, work: RankWork, case: Case) -> list[Breach]:
    tensors = work.blanks(case, case.shapes(spec))
    assert case.combination.group is not None
    bound = spec.samples[case.combination.sample].bind(tensors, case.mesh.names[case.combination.group])
    call = RuleCall.of(partial(layer.call, *bound))
    asked: dict[str, Callable[[dict[str, Any]], Any]] = {"rule": call.ask_rule}
    if call.follows_upstream:
        asked["shapes"] = call.ask_shapes
    try:
        usual = {who: ask({}) for who, ask in asked.items()}
    except Exception as error:
        return [(_REFUSES, f"it raises {one_line(error)}")] * required
    if call.follows_upstream:
        asked["upstream"], usual["upstream"] = call.ask_as_upstream, usual["rule"].claims
    found = []
    for variation in Variations(layer, spec, case, call, tensors):
        for who in filter(asked.__contains__, variation.by):
            expected = usual[who]
            if who == "rule" and variation.changes.get("group") is not None:
                expected = expected._replace(group=variation.changes["group"])
            found.append(_breach(variation, partial(asked[who], variation.changes), expected))
    return [breach for breach in found if breach]


def _breach(variation: Variation, ask: Callable[[], Any], expected: Any) -> Breach | None:
    try:
        answer = ask()
    except Exception as error:
        text = f"with {variation.words}, it raises {one_line(error)}"
        if variation.refusal is None:
            return _REFUSES, text
        is_clear = isinstance(error, ValueError) and is_deliberate(error) and re.search(variation.refusal, str(error))
        return None if is_clear else (_UNCLEAR, text)
    if variation.refusal is not None:
        return _ACCEPTS, f"with {variation.words}, it still answers"
    return None if answer == expected else (_DIFFERS, f"with {variation.words}, the answer changes")

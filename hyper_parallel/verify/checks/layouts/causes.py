"""Names the cause of a failure, so that the hundreds of cases of one fault become one finding."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ...numerics.geometry import Layout
from ...results.account import way_of
from .verdict import Failure, Outcome


class Cause(NamedTuple):
    stage: str
    #: For a wrong tensor: how the claim differs from the layout that is true, or "none" if no layout is.
    detail: str = ""


#: The rule accepted what its kernel cannot compute: the result fits no layout, or the kernel raised.
UNCOMPUTABLE = Cause("output", "none")
CACHE = Cause("repeat")


def nearest(claim: Layout | None, candidates: Iterable[Layout]) -> Layout | None:
    """Of the true layouts, the one that needs the least change to the rule."""

    def distance(layout: Layout) -> tuple[int, int]:
        axes = range(len(layout.partial))
        changed = sum(layout.role(axis) != claim.role(axis) for axis in axes) if claim else 0
        return changed, sum(kind is not None for kind in layout.partial)

    return min(candidates, key=distance, default=None)


def true_layout(failure: Failure) -> Layout | None:
    if failure.sharded is None or failure.claim is None or failure.symptom not in ("values", "ndim"):
        return None
    return nearest(failure.claim.layout, failure.sharded.true_layouts())


def cause_of(failure: Failure, truth: Layout | None) -> Cause:
    if failure.stage == "kernel":
        return UNCOMPUTABLE
    if failure.stage == "repeat":
        return CACHE
    if failure.stage == "rule":
        return Cause("rule", f"{failure.symptom} {failure.place}")
    if failure.stage in ("gradient", "ranks", "written"):
        return Cause(failure.stage)
    if failure.symptom != "values":
        return Cause(failure.stage, failure.symptom)
    claim = failure.claim.layout if failure.claim else None
    if truth is None or claim is None:
        return Cause("output", "none" if truth is None else "plain")
    roles = [(claim.role(axis), truth.role(axis)) for axis in range(len(claim.partial))]
    differing = [pair for pair in roles if pair[0] != pair[1]]
    if not differing:
        return Cause("output", "order")
    return Cause("output", "shard" if any(isinstance(role, int) for pair in differing for role in pair) else "partial")


def failure_signature(outcome: Outcome, truth: Layout | None) -> str:
    """For known findings. Any change to the rule's answer, to the true layout or to the error is another way."""
    failure, mesh = outcome.failure, outcome.case.mesh
    assert failure is not None
    if failure.sharded is None or failure.claim is None:
        return f"{failure.stage}: {way_of(failure.text)}"
    claim = failure.claim.layout.described(mesh) if failure.claim.layout else "plain"
    values = np.concatenate([piece.ravel() for piece in failure.sharded.pieces])
    true = truth.described(mesh) if truth else "in no layout"
    if values.size and not (values.any() and np.isfinite(values).any()):
        true = "not finite" if values.any() else "zero"
    return f"{failure.stage} {failure.symptom}: {failure.subject} is {true}, claimed {claim}"

"""Redistribution, as an operator: its first input goes to the layout of its second, and its values stay.

The moves from and to a plain, whole tensor have one input, which has the layout of their distributed end.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..numerics.geometry import Layout
from .spec import OpSpec, Sample
from .torch_calls import X

FAMILY = "redistribution"


def _unchanged(x: Tensor, like: Tensor | None = None) -> Tensor:
    return x.clone()


REDISTRIBUTE = OpSpec("redistribute", _unchanged, [Sample(X, X)], exact=True, operands=("from", "to"), family=FAMILY)
DISTRIBUTE = replace(
    REDISTRIBUTE, name="distribute_tensor", samples=[Sample(X)], operands=("to",), differentiable=False
)
GATHER = replace(DISTRIBUTE, name="full_tensor", operands=("from",))


def ends(spec: OpSpec, layouts: Sequence[Layout | None]) -> tuple[Layout | None, Layout | None]:
    """The source and the target of a move. None is a plain tensor."""
    named = dict(zip(spec.operands, layouts))
    return named.get("from"), named.get("to")

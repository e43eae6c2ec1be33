"""Redistribution, as an operator: its first input goes to the layout of its second, and its values stay."""

from torch import Tensor

from .spec import OpSpec, Sample
from .torch_calls import X

FAMILY = "redistribution"


def _unchanged(x: Tensor, like: Tensor) -> Tensor:
    return x.clone()


REDISTRIBUTE = OpSpec("redistribute", _unchanged, [Sample(X, X)], exact=True, operands=("from", "to"), family=FAMILY)

"""The two fused matmuls on plain MindSpore tensors, with the gradients that MindSpore lacks: each is the other's.

On HCCL they are MindSpore's primitives. Over gloo, or outside the primitives' limits, a collective and a matmul.
"""

import warnings
from typing import Any, NamedTuple

from mindspore import Tensor, ops

from hyper_parallel.platform.mindspore import collectives
from hyper_parallel.platform.mindspore.groups import Group
from hyper_parallel.platform.mindspore.tensors import HALF_TYPES, copied, is_recording, matmul, with_gradient
from hyper_parallel.platform.rank_local import RankLocalDict

_FIRST = RankLocalDict("the one group of MindSpore's fused operators")
_GROUP_SIZES = (2, 4, 8)
_K = range(256, 65535)


class Peers(NamedTuple):
    group: Group | None  # None for a mesh axis of one rank
    #: Whether all have operands of one shape. Otherwise some could be within the limits and others not.
    even: bool = True


def all_gather_matmul(
    x1: Tensor, x2: Tensor, peers: Peers, trans_x2: bool, gather_output: bool
) -> tuple[Tensor, Tensor]:
    needs_x1, needs_x2 = (is_recording() and each._requires_grad for each in (x1, x2))
    kept: list[Tensor] = []

    def forward() -> tuple[Tensor, Tensor]:
        product, gathered = _gather(x1, x2, peers, trans_x2, gather_output or needs_x2)
        if needs_x2:
            kept.append(gathered.data)
        return product, gathered if gather_output else ops.zeros((0,), x1.dtype)

    def backward(of_product: Any, of_gathered: Any) -> tuple[Any, Any]:
        of_x1 = of_x2 = None
        if needs_x1 and of_product is not None:
            of_x1 = _scatter(of_product, x2, peers, not trans_x2)
        if needs_x1 and of_gathered is not None and gather_output:
            own = _sum_of_own_rows(of_gathered, peers.group)
            of_x1 = own if of_x1 is None else of_x1 + own
        if needs_x2 and of_product is not None:
            of_x2 = _weight_gradient(kept[0], of_product, trans_x2)
        return of_x1, of_x2

    return with_gradient(forward, backward, x1, x2)


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, peers: Peers, trans_x2: bool) -> Tensor:
    needs_x2 = x2._requires_grad

    def backward(gradient: Tensor) -> tuple[Tensor, Any]:
        of_x1, whole = _gather(gradient, x2, peers, not trans_x2, needs_x2)
        return of_x1, _weight_gradient(x1, whole, trans_x2) if needs_x2 else None

    return with_gradient(lambda: [_scatter(x1, x2, peers, trans_x2)], backward, x1, x2)[0]


def _gather(x1: Tensor, x2: Tensor, peers: Peers, trans_x2: bool, keep: bool) -> tuple[Tensor, Tensor]:
    group = peers.group
    if group is None:
        gathered = copied(x1)
    elif _is_fused("all_gather_matmul", x1, group, peers.even):
        factors = x1.contiguous(), x2.contiguous()
        return ops.all_gather_matmul(*factors, group, len(group.ranks), gather_output=keep, trans_x2=trans_x2)
    else:
        gathered = collectives.all_gather(x1, group, 0, [x1.shape[0]] * len(group.ranks))
    return matmul(gathered, x2.T if trans_x2 else x2), gathered


def _scatter(x1: Tensor, x2: Tensor, peers: Peers, trans_x2: bool) -> Tensor:
    group = peers.group
    if group is not None and _is_fused("matmul_reduce_scatter", x1, group, peers.even):
        return ops.matmul_reduce_scatter(x1.contiguous(), x2.contiguous(), group, len(group.ranks), trans_x2=trans_x2)
    return _sum_of_own_rows(matmul(x1, x2.T if trans_x2 else x2), group)


def _sum_of_own_rows(whole: Tensor, group: Group | None) -> Tensor:
    if group is None:
        return whole
    size = len(group.ranks)
    return collectives.reduce_scatter(whole, group, 0, [whole.shape[0] // size] * size)


def _weight_gradient(x1: Tensor, of_product: Tensor, trans_x2: bool) -> Tensor:
    return matmul(of_product.T, x1) if trans_x2 else matmul(x1.T, of_product)


def _is_fused(operator: str, x1: Tensor, group: Group, even: bool) -> bool:
    if group.gloo is not None:
        return False
    if x1.dtype not in HALF_TYPES:
        limit = "takes only float16 and bfloat16"
    elif len(group.ranks) not in _GROUP_SIZES:
        limit = "takes only groups of 2, 4 or 8 ranks"
    elif not even:
        limit = "needs shards of one size"
    elif x1.shape[1] not in _K:
        limit = f"takes only a local k from {_K[0]} to {_K[-1]}"
    elif _FIRST.setdefault("group", str(group)) != group:
        limit = "must have the group of all other fused operators, and another came first"
    else:
        return True
    warnings.warn(f"MindSpore's {operator} {limit}; a collective and a matmul run in its place", stacklevel=1)
    return False

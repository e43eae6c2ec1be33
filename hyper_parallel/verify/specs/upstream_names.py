"""The specs by which a checkout of upstream is replayed: ours, and those for names that only upstream has."""

import operator
from dataclasses import replace
from typing import Any

import torch

from . import mindspore_names
from .catalog import built_in_specs
from .moves import DISTRIBUTE, GATHER, REDISTRIBUTE
from .spec import OpSpec, Sample, tensor
from .torch_calls import MASK, TIES, X3, X, specs

_TORCH = [
    *specs("elementwise", "not_equal", Sample(TIES, TIES), Sample(TIES, tensor("b", "ties")), Sample(TIES, 0)),
    *specs("elementwise", "__ne__", Sample(TIES, TIES), Sample(TIES, 0), call=operator.ne),
    *specs("view", "masked_scatter", Sample(X, MASK, X), exact=True),
    *specs("view", "atleast_1d", Sample(X), Sample(tensor("")), exact=True),
    *specs("view", "vstack", Sample([X, tensor("c b")]), Sample([tensor("b"), tensor("b")]), exact=True),
]

#: Upstream reshapes around its collectives, with special cases for leading dimensions of length 1.
_MOVED = X, X3, tensor("1 b c"), tensor("a 1 c"), tensor("a"), tensor("")

_ON_CARDS = "its kernel runs only on an Ascend card, and it has no golden here"
_NO_FUNCTION = "no function of torch dispatches under this name, so no call reaches the rule"

#: Why a name that upstream registers has no spec.
WITHOUT_SPEC = {
    "FlashAttentionScore": _ON_CARDS,
    "npu_fusion_attention": _ON_CARDS,
    "OneHotExt": "its rule calls MindSpore's own operators on the local tensors",
    "CellBackwardHook": "it is MindSpore's hook for backward, and computes nothing",
    "Silu": "MindSpore dispatches this operator as SiLU, so no call reaches the rule",
    "multinomial": "it draws random numbers",
    **dict.fromkeys(("cast", "floor_div", "real_div"), _NO_FUNCTION),
}


def _softmax(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """The functional form hands its dimension on by name, so only the other one reaches a dispatcher by position."""
    return torch.softmax(x, *args, **kwargs) if args else torch.nn.functional.softmax(x, **kwargs)


def upstream_specs() -> dict[str, OpSpec]:
    """By exact name: ``Add`` and ``add`` are two operators there."""
    ours = [replace(spec, call=_softmax) if spec.name == "softmax" else spec for spec in built_in_specs()]
    moves = [
        replace(spec, samples=[Sample(*[each] * len(spec.operands)) for each in _MOVED])
        for spec in (REDISTRIBUTE, DISTRIBUTE, GATHER)
    ]
    return {spec.name: spec for spec in (*_TORCH, *mindspore_names.SPECS, *ours, *moves)}

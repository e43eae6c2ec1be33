"""The fused matmuls with batches, bias and scales, and the all-to-alls, on whole tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .spec import GROUP, Fusion, OpSpec, Sample, tensor

_X1, _BATCH, _X2, _BIAS = tensor("s k"), tensor("b s k"), tensor("k n"), tensor("n")


def scaled(values: Tensor, scale: Tensor | None, block_size: int | None) -> Tensor:
    if scale is None:
        return values
    for dim, entries in enumerate(scale.shape):
        if entries not in (1, values.shape[dim]):
            repeats = block_size or values.shape[dim] // entries
            scale = scale.repeat_interleave(repeats, dim).narrow(dim, 0, values.shape[dim])
    return values * scale


def _product(
    x1: Tensor,
    x2: Tensor,
    group: None = None,
    *,
    bias: Tensor | None = None,
    trans_x2: bool = False,
    x1_scale: Tensor | None = None,
    x2_scale: Tensor | None = None,
    block_size: int | None = None,
    sequence_dim: int = -2,
) -> Tensor:
    weight = scaled(x2, x2_scale, block_size)
    product = scaled(x1, x1_scale, block_size) @ (weight.T if trans_x2 else weight)
    return product if bias is None else product + bias


def _product_and_input(
    x1: Tensor, x2: Tensor, group: None = None, *, gather_output: bool = True, **options: Any
) -> tuple[Tensor, Tensor]:
    taken = {name: value for name, value in options.items() if name in _product.__kwdefaults__}  # type: ignore[operator]
    return _product(x1, x2, **taken), x1 if gather_output else x1.new_empty(0)


def _sum_and_norm(
    x1: Tensor,
    x2: Tensor,
    residual: Tensor,
    gamma: Tensor,
    group: None = None,
    *,
    bias: Tensor | None = None,
    epsilon: float = 1e-6,
    trans_x2: bool = False,
) -> tuple[Tensor, Tensor]:
    total = _product(x1, x2, bias=bias, trans_x2=trans_x2) + residual
    return total, torch.rms_norm(total, gamma.shape, gamma, epsilon)


_MATRICES = [Sample(_X1, _X2, GROUP, bias=_BIAS), Sample(_BATCH, tensor("n k"), GROUP, trans_x2=True)]
_SEQUENCE_FIRST = Sample(tensor("s b k"), _X2, GROUP, bias=_BIAS, sequence_dim=0)
_SEQUENCES = [*_MATRICES, _SEQUENCE_FIRST]
_QUANTISED = [
    Sample(_BATCH, _X2, GROUP, x1_scale=tensor("b s 1"), x2_scale=tensor("1 n"), bias=_BIAS),
    Sample(_X1, _X2, GROUP, x1_scale=tensor(""), x2_scale=tensor("1 1")),
    Sample(
        tensor("s 2*k"),
        tensor("2*n 2*k"),
        GROUP,
        x1_scale=tensor("s k"),
        x2_scale=tensor("n k"),
        block_size=2,
        trans_x2=True,
    ),
]

_GATHER = Fusion("all_gather", splits=("s n", "s"), even=("s",))
_SCATTER = Fusion("reduce_scatter", splits=("k",), even=("s",))
_REDUCE = Fusion("all_reduce", splits=("k",))
_EXCHANGE_FIRST = Fusion("all_to_all", splits=("-n k",), even=("s", "k"))
_EXCHANGE_LAST = Fusion("all_to_all", splits=("s",), even=("s", "n"))


def _linear(name: str, golden: Callable[..., Any], samples: list[Sample], fusion: Fusion) -> OpSpec:
    quantised = samples is _QUANTISED
    operands = ("x1", "x2", *(("x1_scale", "x2_scale") if quantised else ()), "bias")
    return OpSpec(
        name, golden, samples, exact=True, differentiable=not quantised, operands=operands, family="mc2", fusion=fusion
    )


SPECS = [
    _linear(
        "AllGatherLinear",
        _product_and_input,
        [*_SEQUENCES, Sample(_BATCH, _X2, GROUP, gather_output=False)],
        _GATHER,
    ),
    _linear("LinearReduceScatter", _product, _SEQUENCES, _SCATTER),
    _linear("MatmulAllReduce", _product, _MATRICES, _REDUCE),
    OpSpec(
        "MatmulAllReduceAddRmsNorm",
        _sum_and_norm,
        [
            Sample(_X1, _X2, tensor("s n"), tensor("n"), GROUP, bias=_BIAS),
            Sample(_BATCH, tensor("n k"), tensor("b s n"), tensor("n"), GROUP, trans_x2=True, epsilon=0.5),
        ],
        operands=("x1", "x2", "residual", "gamma", "bias"),
        family="mc2",
        fusion=_REDUCE,
    ),
    _linear("AllToAllMatmul", _product_and_input, _SEQUENCES, _EXCHANGE_FIRST),
    _linear("MatmulAllToAll", _product, _SEQUENCES, _EXCHANGE_LAST),
    OpSpec(
        "ReverseAllToAll",
        lambda x, group=None: x,
        [Sample(tensor("s h d"), GROUP)],
        exact=True,
        operands=("x",),
        family="mc2",
        fusion=Fusion("all_to_all", splits=("h",), even=("s", "h")),
    ),
    OpSpec(
        "QkvAllToAll",
        lambda q, k, v, group=None: (q, k, v),
        [Sample(tensor("s 2*h d"), tensor("s h d"), tensor("s h d"), GROUP)],
        exact=True,
        operands=("q", "k", "v"),
        family="mc2",
        fusion=Fusion("all_to_all", splits=("s",), even=("s", "h")),
    ),
    _linear("AllGatherQuantMatmul", _product_and_input, _QUANTISED, _GATHER),
    _linear("QuantMatmulReduceScatter", _product, _QUANTISED, _SCATTER),
    _linear("QuantMatmulAllReduce", _product, _QUANTISED, _REDUCE),
    _linear("AllToAllQuantMatmul", _product_and_input, _QUANTISED, _EXCHANGE_FIRST),
    _linear("QuantMatmulAllToAll", _product, _QUANTISED, _EXCHANGE_LAST),
]

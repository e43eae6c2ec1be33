"""The fused matmuls, with their batches, bias and scales; the all-to-alls of attention heads; the plain collectives."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .collectives import ROWS, Collective
from .fusion import Arguments, Fusion, Operand, Result, Role, Steps, matmul
from .quantised import STORED
from .spec import GROUP, Sample, fused, tensor


def _product(rows: Tensor, own: Arguments) -> Tensor:
    return matmul(rows, own["x2"].mT if own.get("trans_x2") else own["x2"])


def _biased(product: Tensor, own: Arguments) -> Tensor:
    return product if own.get("bias") is None else product + own["bias"]


def _exchange_then_multiply(own: Arguments) -> Steps:
    arrived = yield (own["x1"], own[STORED]) if STORED in own else (own["x1"],)
    moved = arrived[-1] if own.get("gather_output", True) else arrived[-1].new_empty(0)
    return _biased(_product(arrived[0], own), own), moved


def _multiply_then_exchange(own: Arguments) -> Steps:
    return (yield (_biased(_product(own["x1"], own), own),))


def _multiply_then_sum(own: Arguments) -> Steps:
    (total,) = yield (_product(own["x1"], own),)
    return (_biased(total, own),)


def _sum_and_norm(own: Arguments) -> Steps:
    total = (yield from _multiply_then_sum(own))[0] + own["residual"]
    return total, torch.rms_norm(total, own["gamma"].shape, own["gamma"], own.get("epsilon", 1e-6))


def _only_exchange(own: Arguments) -> Steps:
    return (yield (own["x"],))


def _exchange_qkv(own: Arguments) -> Steps:
    return (yield own["q"], own["k"], own["v"])


def _linear(x1: str, x2: str = "k n", *more: Operand) -> tuple[Operand, ...]:
    bias = Operand("bias", "n", Role.TERM, shared=True, optional=True, wide=True)
    return Operand("x1", x1), Operand("x2", x2, Role.WEIGHT), *more, bias


def _quantised(plain: Fusion) -> Fusion:
    operands = _linear("... m k", plain.operands[1].dims)
    forms = [name for name in plain.forms if name != "gather_output"]
    return replace(plain, operands=operands, quantised=True, basic=False, forms=forms)


def _of_matrices(linear: Fusion, inputs: tuple[int, int]) -> Fusion:
    """Upstream's contract: two matrices. Its rules know no bias."""
    forms = [name for name in linear.forms if name != "sequence_dim"]
    layouts: dict[str, Any] = {"inputs": inputs, "rows": "m", "splits": (), "even": ()}
    return replace(linear, operands=_linear("m k"), basic=True, forms=forms, **layouts)


def _moving(exchange: Collective, sizes: str, names: str = "x", **layouts: tuple[str, ...]) -> Fusion:
    return Fusion(
        exchange,
        _only_exchange if names == "x" else _exchange_qkv,
        [Operand(name, " ".join(sizes)) for name in names],
        [Result.MOVED] * len(names),
        sizes=sizes,
        scattered=None if exchange.splits is None else sizes[exchange.splits],
        basic=True,
        **layouts,  # type: ignore[arg-type]
    )


_ALL_GATHER, _REDUCE_SCATTER = Collective("all_gather", joins=ROWS), Collective("reduce_scatter", splits=ROWS)
_ALL_REDUCE = Collective("all_reduce")
_WITH_INPUT = (Result.COMPUTED, Result.MOVED_IF_WANTED)

_TRANSPOSED, _ALONG_ANY = ("trans_x2",), ("trans_x2", "sequence_dim")

_GATHER = Fusion(
    _ALL_GATHER,
    _exchange_then_multiply,
    _linear("b m k"),
    _WITH_INPUT,
    forms=(*_ALONG_ANY, "gather_output"),
    splits=("s n", "s"),
    even=("s",),
)
_SCATTER = Fusion(
    _REDUCE_SCATTER, _multiply_then_sum, _linear("b m k"), forms=_ALONG_ANY, scattered="m", splits=("k",), even=("s",)
)
_REDUCE = Fusion(_ALL_REDUCE, _multiply_then_sum, _linear("... m k"), forms=_TRANSPOSED, basic=True, splits=("k",))
_NORM = Fusion(
    _ALL_REDUCE,
    _sum_and_norm,
    _linear(
        "... m k",
        "k n",
        Operand("residual", "... m n", Role.TERM, shared=True, wide=True),
        Operand("gamma", "n", Role.GAIN, shared=True, wide=True),
    ),
    (Result.COMPUTED, Result.NORM),
    options={"epsilon": 64.0},
    forms=_TRANSPOSED,
    splits=("k",),
)
_EXCHANGE_FIRST = Fusion(
    Collective("all_to_all", ROWS, -1),
    _exchange_then_multiply,
    _linear("... m k", "ranks*k n"),
    _WITH_INPUT,
    forms=_ALONG_ANY,
    scattered="m",
    sums_on_arrival=True,
    splits=("-n k",),
    even=("s", "k"),
)
_EXCHANGE_LAST = Fusion(
    Collective("all_to_all", -1, ROWS),
    _multiply_then_exchange,
    _linear("... m k"),
    forms=_ALONG_ANY,
    scattered="n",
    splits=("s",),
    even=("s", "n"),
)

_X1, _BATCH, _X2, _BIAS = tensor("s k"), tensor("b s k"), tensor("k n"), tensor("n")
_TWO_MATRICES = [Sample(tensor("m k"), _X2, GROUP), Sample(tensor("m k"), tensor("n k"), GROUP, trans_x2=True)]
_MATRICES = [Sample(_X1, _X2, GROUP, bias=_BIAS), Sample(_BATCH, tensor("n k"), GROUP, trans_x2=True)]
_SEQUENCES = [*_MATRICES, Sample(tensor("s b k"), _X2, GROUP, bias=_BIAS, sequence_dim=0)]
_SCALED = [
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

SPECS = [
    fused(
        "AllGatherMatmul",
        _of_matrices(_GATHER, (0, 1)),
        [*_TWO_MATRICES, *(Sample(*each.args, **each.kwargs, gather_output=False) for each in _TWO_MATRICES)],
    ),
    fused("MatmulReduceScatter", _of_matrices(_SCATTER, (1, 0)), _TWO_MATRICES),
    fused("AllGatherLinear", _GATHER, [*_SEQUENCES, Sample(_BATCH, _X2, GROUP, gather_output=False)]),
    fused("LinearReduceScatter", _SCATTER, _SEQUENCES),
    fused("MatmulAllReduce", _REDUCE, _MATRICES),
    fused(
        "MatmulAllReduceAddRmsNorm",
        _NORM,
        [
            Sample(_X1, _X2, tensor("s n"), tensor("n"), GROUP, bias=_BIAS),
            Sample(_BATCH, tensor("n k"), tensor("b s n"), tensor("n"), GROUP, trans_x2=True, epsilon=0.5),
        ],
    ),
    fused("AllToAllMatmul", _EXCHANGE_FIRST, _SEQUENCES),
    fused("MatmulAllToAll", _EXCHANGE_LAST, _SEQUENCES),
    fused(
        "ReverseAllToAll",
        _moving(Collective("all_to_all", 0, 1), "shd", splits=("h",), even=("s", "h")),
        [Sample(tensor("s h d"), GROUP)],
    ),
    fused(
        "QkvAllToAll",
        _moving(Collective("all_to_all", 1, 0), "shd", "qkv", splits=("s",), even=("s", "h")),
        [Sample(tensor("s 2*h d"), tensor("s h d"), tensor("s h d"), GROUP)],
    ),
    fused("AllGatherQuantMatmul", _quantised(_GATHER), _SCALED),
    fused("QuantMatmulReduceScatter", _quantised(_SCATTER), _SCALED),
    fused("QuantMatmulAllReduce", replace(_quantised(_REDUCE), forms=_ALONG_ANY), _SCALED),
    fused("AllToAllQuantMatmul", _quantised(_EXCHANGE_FIRST), _SCALED),
    fused("QuantMatmulAllToAll", _quantised(_EXCHANGE_LAST), _SCALED),
]

#: They have kernels, and no layout rule.
PLAIN_COLLECTIVES = [
    replace(fused(name, _moving(exchange, "mn"), [Sample(tensor("m n"), GROUP)]), family="collectives")
    for name, exchange in (
        ("AllGather", _ALL_GATHER),
        ("AllReduce", _ALL_REDUCE),
        ("ReduceScatter", _REDUCE_SCATTER),
        ("AllToAll", Collective("all_to_all", ROWS, ROWS)),
    )
]

"""MindSpore's operators, by the names and arguments with which they reach a dispatcher.

The goldens are written in torch. The tests hold the arguments, and the values, to the installed MindSpore.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import OpSpec, Sample, tensor
from .torch_calls import INTEGERS, MASK, TIES, X3, X

#: MindSpore's numbers for the types that ``Cast`` is tried with.
_INT64, _FLOAT64 = 35, 44


def both_signs(make: Callable[[int], Sample]) -> tuple[Sample, Sample]:
    """So that a cache key which drops the sign of a dimension is found. In a matrix, 1 and -1 are the same."""
    return make(1), make(-1)


def _specs(family: str, goldens: dict[str, Callable[..., Any]], *samples: Sample, exact: bool = False) -> list[OpSpec]:
    return [OpSpec(name, golden, samples, exact=exact, family=family) for name, golden in goldens.items()]


def _cast(x: Tensor, type_id: int) -> Tensor:
    return x.long() if type_id == _INT64 else x.double()


def _swiglu(x: Tensor, dim: int) -> Tensor:
    gate, value = x.chunk(2, dim)
    return F.silu(gate) * value


def _transposing(a: Tensor, b: Tensor, transpose_a: bool, transpose_b: bool) -> Tensor:
    return (a.mT if transpose_a else a) @ (b.mT if transpose_b else b)


def _arg_max_with_value(x: Tensor, axis: int, keep_dims: bool) -> tuple[Tensor, Tensor]:
    values, indices = x.max(axis, keep_dims)
    return indices, values


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    rstd = (x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def _slice(x: Tensor, begin: Sequence[int], size: Sequence[int]) -> Tensor:
    for dim, (start, length) in enumerate(zip(begin, size)):
        x = x.narrow(dim, start, length)
    return x


def _softmax(x: Tensor, axis: int | tuple[int]) -> Tensor:
    return x.softmax(axis if isinstance(axis, int) else axis[0])


_POSITIVE, _ROW, _COLUMN = tensor("a b", "positive"), tensor("b"), tensor("a 1")
_PAIRS = Sample(X, X), Sample(X, _ROW), Sample(_COLUMN, tensor("1 b"))
_TIED = Sample(TIES, TIES), Sample(TIES, tensor("b", "ties"))

_ELEMENTWISE = [
    *_specs(
        "elementwise",
        {
            "Abs": torch.abs,
            "Contiguous": torch.clone,
            "Cos": torch.cos,
            "Exp": torch.exp,
            "Neg": torch.neg,
            "ReLU": torch.relu,
            "SiLU": F.silu,
            "Sigmoid": torch.sigmoid,
            "Sin": torch.sin,
            "Square": torch.square,
            "Tanh": torch.tanh,
        },
        Sample(X),
    ),
    *_specs("elementwise", {"Log": torch.log, "Rsqrt": torch.rsqrt, "Sqrt": torch.sqrt}, Sample(_POSITIVE)),
    *_specs("elementwise", {"Add": torch.add, "Sub": torch.sub}, *_PAIRS, Sample(X, 6), Sample(6, X), exact=True),
    *_specs("elementwise", {"AddExt": torch.add, "SubExt": torch.sub}, *_PAIRS, Sample(X, X, alpha=2), exact=True),
    *_specs("elementwise", {"AddScalar": torch.add, "SubScalar": torch.sub, "Muls": torch.mul}, Sample(X, 6)),
    *_specs("elementwise", {"Mul": torch.mul, "Maximum": torch.maximum, "Minimum": torch.minimum}, *_PAIRS, exact=True),
    *_specs(
        "elementwise",
        {"Div": torch.div, "RealDiv": torch.div, "FloorDiv": torch.floor_divide, "Mod": torch.fmod},
        *_PAIRS[:2],
    ),
    *_specs(
        "elementwise",
        {
            "Equal": torch.eq,
            "NotEqual": torch.ne,
            "Greater": torch.gt,
            "GreaterEqual": torch.ge,
            "Less": torch.lt,
            "LessEqual": torch.le,
        },
        *_TIED,
    ),
    *_specs(
        "elementwise",
        {"LogicalAnd": torch.logical_and, "LogicalOr": torch.logical_or},
        Sample(MASK, MASK),
        Sample(MASK, tensor("b", "bool")),
    ),
    *_specs("copy", {"Cast": _cast}, Sample(X, _INT64), Sample(INTEGERS, _FLOAT64)),
    *_specs("copy", {"ToDtype": lambda x, dtype: x.to(dtype)}, Sample(X, torch.int64), Sample(INTEGERS, torch.float64)),
]

_MK, _KN, _KM, _NK, _BMK, _BKN, _BKM, _BNK = map(
    tensor, ("m k", "k n", "k m", "n k", "b m k", "b k n", "b k m", "b n k")
)
_PRODUCTS = [
    *_specs(
        "matmul",
        {"MatMulExt": torch.matmul},
        *[Sample(*pair) for pair in ((_MK, _KN), (_BMK, _KN), (_BMK, _BKN), (_MK, _BKN), (_MK, tensor("k")))],
        exact=True,
    ),
    *_specs(
        "matmul",
        {"MatMul": _transposing},
        Sample(_MK, _KN, False, False),
        Sample(_MK, _NK, False, True),
        Sample(_KM, _KN, True, False),
        exact=True,
    ),
    *_specs("matmul", {"BatchMatMulExt": torch.bmm}, Sample(_BMK, _BKN), exact=True),
    *_specs(
        "matmul",
        {"BatchMatMul": _transposing},
        Sample(_BMK, _BKN, False, False),
        Sample(_BKM, _BNK, True, True),
        exact=True,
    ),
    *_specs(
        "matmul",
        {"Dense": F.linear},
        Sample(_MK, _NK, tensor("n")),
        Sample(_MK, _NK, None),
        Sample(_BMK, _NK, tensor("n")),
        exact=True,
    ),
]

_REDUCTIONS = [
    *_specs(
        "reduction",
        {
            "SumExt": lambda x, dim, keepdim=False, dtype=None: x.sum(dim, keepdim),
            "MeanExt": lambda x, dim, keepdim=False, dtype=None: x.mean(dim, keepdim),
        },
        Sample(X, None, False, None),
        Sample(X, 0, False, None),
        Sample(X3, (0, -1), True, None),
        Sample(X, 1),  # the method passes only what it was given
        *both_signs(lambda dim: Sample(X3, dim, False, None)),
    ),
    *_specs(
        "reduction",
        {"ReduceMax": torch.amax},
        Sample(X, 0, False),
        Sample(X3, (0, -1), True),
        Sample(X, (), False),
        *both_signs(lambda dim: Sample(X3, dim, False)),
    ),
    *_specs(
        "reduction",
        {"ArgMaxWithValue": _arg_max_with_value},
        Sample(X, 0, False),
        Sample(X, 1, True),
        Sample(X, -1, False),
        *both_signs(lambda dim: Sample(X3, dim, False)),
    ),
    *_specs(
        "reduction",
        {"TopkExt": torch.topk},
        Sample(X, 1, -1, True, True),
        Sample(X, 1, 0, False, True),
        *both_signs(lambda dim: Sample(X3, 1, dim, True, True)),
    ),
    *_specs(
        "reduction",
        {"CumsumExt": lambda x, dim, dtype: x.cumsum(dim)},
        Sample(X, 0, None),
        Sample(X, -1, None),
        *both_signs(lambda dim: Sample(X3, dim, None)),
    ),
]

_SIX, _ROWS = tensor("a 6"), tensor("n", "index", below="a")
_SIXES, _SQUARES = tensor("a 6 6"), tensor("a b b")
_VIEWS = [
    *_specs(
        "view",
        {"Concat": torch.cat},
        Sample([X, tensor("c b")], 0),
        Sample([X, tensor("a c")], -1),
        *both_signs(lambda dim: Sample([X3, X3], dim)),
    ),
    *_specs("view", {"ExpandDims": torch.unsqueeze}, Sample(X, 0), Sample(X, 1), Sample(X, -1)),
    *_specs("view", {"Tile": torch.tile}, Sample(X, (1, 2)), Sample(X, (2, 1, 1))),
    *_specs("view", {"Transpose": torch.permute}, Sample(X, (1, 0)), Sample(X3, (2, 0, 1))),
    *_specs("view", {"TransposeExtView": torch.transpose}, Sample(X, 0, 1), Sample(X3, -1, 0), Sample(X3, 1, 0)),
    *_specs(
        "view",
        {"Reshape": lambda x, *shape: x.reshape(*shape)},
        Sample(X, (-1,)),
        Sample(tensor("12 2"), (6, 2, 2)),
        Sample(tensor("4 6"), (6, 4)),
        Sample(tensor("6 1 4"), (1, 6, 4, 1)),
    ),
    *_specs("view", {"Slice": _slice}, Sample(tensor("6 4"), (0, 0), (6, 2)), Sample(tensor("6 4"), (0, 1), (6, 2))),
    *_specs(
        "view",
        {"SliceExt": lambda x, dim, start, end, step: x.movedim(dim, 0)[start:end:step].movedim(0, dim)},
        Sample(_SIX, 1, 1, 5, 2),
        Sample(tensor("6 b"), -2, 0, 3, 1),
        *both_signs(lambda dim: Sample(_SIXES, dim, 0, 3, 1)),
    ),
    *_specs(
        "view",
        {"Split": lambda x, axis, output_num: x.tensor_split(output_num, axis)},
        Sample(_SIX, 1, 2),
        Sample(tensor("6 b"), 0, 1),
        *both_signs(lambda dim: Sample(_SIXES, dim, 2)),
    ),
    *_specs(
        "view",
        {"SplitTensor": torch.split, "SplitTensorView": torch.split},
        Sample(_SIX, 4, -1),
        Sample(tensor("6 b"), 2, 0),
        *both_signs(lambda dim: Sample(_SIXES, 2, dim)),
    ),
    *_specs(
        "view",
        {"SplitWithSize": torch.split, "SplitWithSizeView": torch.split},
        Sample(_SIX, [1, 5], -1),
        Sample(tensor("6 b"), [2, 4], 0),
        *both_signs(lambda dim: Sample(_SIXES, [2, 4], dim)),
    ),
    *_specs(
        "view",
        {"IndexSelect": torch.index_select},
        Sample(X, 0, _ROWS),
        Sample(X, -1, tensor("n", "index", below="b")),
        *both_signs(lambda dim: Sample(_SQUARES, dim, tensor("n", "index", below="b"))),
    ),
    *_specs(
        "view",
        {"GatherD": torch.gather},
        Sample(X, 1, tensor("a n", "index", below="b")),
        Sample(X, -2, tensor("n b", "index", below="a")),
        *both_signs(lambda dim: Sample(_SQUARES, dim, tensor("a b b", "index", below="b"))),
    ),
    *_specs(
        "view",
        {"GatherNd": lambda x, indices: x[indices.unbind(-1)]},
        Sample(X, tensor("n 1", "index", below="a")),
        Sample(tensor("a a c"), tensor("n 2", "index", below="a")),
        Sample(tensor("a a"), tensor("2", "index", below="a")),
    ),
    OpSpec(
        "ScatterUpdate",
        lambda x, indices, updates: x.index_copy_(0, indices, updates),
        [Sample(X, tensor("1", "index", below="a"), tensor("1 b"))],
        family="view",
    ),
]

_LAYERS = [
    *_specs(
        "layer",
        {"Softmax": _softmax},
        Sample(X, (-1,)),
        Sample(X, 0),
        *both_signs(lambda dim: Sample(X3, dim)),
        *both_signs(lambda dim: Sample(X3, (dim,))),
    ),
    *_specs(
        "layer",
        {"Swiglu": _swiglu},
        Sample(tensor("a 12"), -1),
        Sample(tensor("4 b"), 0),
        *both_signs(lambda dim: Sample(tensor("a 12 12"), dim)),
    ),
    *_specs("layer", {"RmsNorm": _rms_norm}, Sample(X, _ROW, 1e-6), Sample(X3, tensor("b c"), 1e-6)),
    *_specs(
        "layer",
        {"Embedding": F.embedding},
        Sample(tensor("a", "index", below="v"), tensor("v d"), None, None, 2.0, False),
        Sample(tensor("a b", "index", below="v"), tensor("v d"), None, None, 2.0, False),
    ),
]

SPECS = [*_ELEMENTWISE, *_PRODUCTS, *_REDUCTIONS, *_VIEWS, *_LAYERS]

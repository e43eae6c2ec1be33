"""Elementwise operators, copies and casts, the ``*_like`` factories, and dropout."""

import operator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .spec import OpSpec, Sample, tensor
from .torch_calls import INTEGERS, MASK, SCALAR, TIES, X3, X, specs

_elementwise = partial(specs, "elementwise")
_ROW, _COLUMN, _POSITIVE = tensor("b"), tensor("a 1"), tensor("a b", "positive")
_NON_FINITE = tensor("a b", "non-finite")

_TENSORS = (
    Sample(X, X),
    Sample(X, _ROW),
    Sample(_COLUMN, tensor("1 b")),
    Sample(X, SCALAR),
    Sample(_ROW, tensor("c a b")),
)
_NUMBERS = Sample(X, 6), Sample(X, -1.5)
_WRITABLE = Sample(X, X), Sample(X, _COLUMN), Sample(X, -6)


def _with_in_place(names: str, *samples: Sample, **options: Any) -> list[OpSpec]:
    return _elementwise(" ".join(f"{name} {name}_" for name in names.split()), *samples, **options)


def _binary(names: str, *extra: Sample, **options: Any) -> list[OpSpec]:
    in_place = " ".join(f"{name}_" for name in names.split())
    return [*_elementwise(names, *_TENSORS, *extra, **options), *_elementwise(in_place, *_WRITABLE, **options)]


def _dropped(x: Tensor, p: float = 0.5, training: bool = True, *, result: Tensor | None) -> Tensor:
    """Inputs are never zero, so the zeros of the result are its mask."""
    return x.clone() if not training or result is None else x * (result != 0) / (1 - p)


def _drawn(x: Tensor, *, result: Tensor | None) -> Tensor:
    return torch.zeros_like(x) if result is None else result


def _filled(x: Tensor, *, result: Tensor | None) -> Tensor:
    return x.copy_(_drawn(x, result=result))


_UNARY = [
    *_with_in_place("abs square reciprocal sin cos tan asin acos cosh frac", Sample(X)),
    *_with_in_place("exp exp2 expm1 tanh sigmoid sinh asinh atan erf erfc floor ceil round trunc sign", Sample(X)),
    *_with_in_place("sqrt rsqrt log log2 log10 log1p", Sample(_POSITIVE)),
    *_with_in_place("neg", Sample(X), Sample(INTEGERS), Sample(SCALAR), exact=True),
    *_with_in_place("logical_not", Sample(MASK), Sample(TIES), differentiable=False),
    *_with_in_place("bitwise_not", Sample(INTEGERS)),
    *_elementwise("__invert__", Sample(MASK), call=operator.invert),
    *_elementwise("isnan isinf isfinite isneginf isposinf", Sample(X), Sample(_NON_FINITE)),
    *_elementwise("nan_to_num", Sample(X), Sample(_NON_FINITE, 0.5, 6.0, -7.0)),
    *_elementwise("signbit logit erfinv acosh atanh negative", Sample(X)),
    *_elementwise("celu tanhshrink softshrink hardshrink", Sample(X)),
    *_elementwise("elu_", Sample(X), call=F.elu_),
    *_elementwise("_threshold", Sample(X, 0.5, -3.0), call=F.threshold),
    *_with_in_place("relu", Sample(X), Sample(X3)),
    *_elementwise("silu mish hardswish hardsigmoid elu selu softplus softsign relu6", Sample(X)),
    *_elementwise("gelu", Sample(X), Sample(X, approximate="tanh")),
    *_elementwise("leaky_relu", Sample(X, 0.25)),
    *_elementwise("hardtanh", Sample(X, -1.0, 2.0)),
    *_elementwise("log_sigmoid", Sample(X), call=F.logsigmoid),
    *_elementwise(
        "i0 sinc sgn angle isreal deg2rad rad2deg special_i0e special_i1 special_i1e special_ndtr", Sample(X)
    ),
    *_elementwise("digamma lgamma special_entr special_erfcx special_log_ndtr special_ndtri", Sample(_POSITIVE)),
    *_elementwise("polygamma", Sample(1, _POSITIVE)),
    *_elementwise("mvlgamma", Sample(_POSITIVE, 1)),
]

_BINARY = [
    *_binary("add sub", *_NUMBERS, Sample(X, X, alpha=-2), Sample(INTEGERS, 6), Sample(SCALAR, 6), exact=True),
    *_elementwise("rsub", Sample(X, _ROW, alpha=-2), Sample(X, 6), exact=True),
    *_elementwise("__rsub__", Sample(X, 6), call=lambda x, number: number - x, exact=True),
    *_binary("mul", *_NUMBERS, Sample(X, 0), Sample(X, MASK), exact=True),
    *_binary("div", *_NUMBERS, Sample(X, X, rounding_mode="floor"), Sample(INTEGERS, 4)),
    *_with_in_place("true_divide", Sample(X, _ROW)),
    *_with_in_place("remainder fmod floor_divide", Sample(X, _ROW), Sample(X, 1.5)),
    *_with_in_place("atan2", Sample(X, _ROW)),
    *_with_in_place("pow", Sample(X, 2), Sample(_POSITIVE, _ROW), Sample(_POSITIVE, -0.5)),
    *_elementwise("__floordiv__", Sample(X, _ROW), call=operator.floordiv),
    *_elementwise("__rfloordiv__", Sample(X), call=lambda x: 3 // x),
    *_elementwise("__rmod__", Sample(X), call=lambda x: 3 % x),
    *_elementwise("__rpow__", Sample(X), call=lambda x: 3**x),
    *_elementwise("__rdiv__", Sample(X), call=lambda x: 3 / x),
    *_elementwise("maximum minimum", *_TENSORS[:3], Sample(TIES, TIES), exact=True),
    *_elementwise(
        "logaddexp isclose fmax fmin copysign hypot xlogy greater less subtract multiply divide", Sample(X, _ROW)
    ),
    *_elementwise("logaddexp2 ldexp nextafter polar complex", Sample(X, _ROW)),
    *_elementwise("float_power special_xlog1py", Sample(_POSITIVE, tensor("b", "positive"))),
    *_elementwise(
        "heaviside igamma igammac special_zeta", Sample(_POSITIVE, tensor("b", "positive")), differentiable=False
    ),
    *_elementwise("gcd lcm bitwise_left_shift bitwise_right_shift", Sample(INTEGERS, tensor("b", "index", below=4))),
    *_with_in_place("clamp_min clamp_max", Sample(X, 0.5), Sample(X, _ROW)),
    *_with_in_place("clamp clip", Sample(X, -1, 2), Sample(X, max=0.5), Sample(X, _ROW, _COLUMN)),
    *_with_in_place("addcmul addcdiv", Sample(X, X, _ROW, value=-2)),
    *_with_in_place("lerp", Sample(X, X, 0.25), Sample(X, _ROW, _COLUMN)),
]

_LOGIC = [
    *_with_in_place(
        "eq ne gt ge lt le",
        Sample(TIES, TIES),
        Sample(TIES, tensor("b", "ties")),
        Sample(TIES, 0),
        differentiable=False,
    ),
    *_elementwise("__eq__", Sample(TIES, TIES), Sample(TIES, 0), call=operator.eq),
    *_with_in_place("logical_and logical_or logical_xor", Sample(MASK, MASK), Sample(MASK, tensor("b", "ties"))),
    *_with_in_place("bitwise_and bitwise_or bitwise_xor", Sample(INTEGERS, INTEGERS), Sample(INTEGERS, 6)),
    *_elementwise("__and__ __or__ __xor__", Sample(MASK, MASK)),
    *_elementwise("__iand__ __ior__ __ixor__", Sample(MASK, MASK), in_place=True),
    *_elementwise(
        "where",
        Sample(MASK, X, X),
        Sample(tensor("b", "bool"), X, _COLUMN),
        Sample(MASK, X, 6.0),
        Sample(MASK, -6.0, _ROW),
        exact=True,
    ),
    *_with_in_place(
        "masked_fill",
        Sample(X, MASK, 6),
        Sample(X, tensor("b", "bool"), -torch.inf),
        Sample(X, MASK, SCALAR),
        exact=True,
    ),
]

_copies = partial(specs, "copy")
_COPIES = [
    *_copies("clone contiguous cpu", Sample(X), Sample(MASK), Sample(SCALAR), exact=True),
    *_copies("positive", Sample(X), exact=True),
    *_copies("detach", Sample(X), exact=True),
    *_copies("float double half bfloat16 long int short byte bool", Sample(X), Sample(INTEGERS), Sample(MASK)),
    *_copies(
        "to",
        *[Sample(X, to) for to in (torch.float32, torch.int64, torch.bool, "cpu")],
        Sample(INTEGERS, torch.float64),
    ),
    *_copies("type", Sample(X, torch.float32), Sample(X, torch.int32)),
    *_copies("type_as", Sample(X, tensor("c")), Sample(X, tensor("c", "integer")), Sample(INTEGERS, tensor("c"))),
    *_copies("copy_", Sample(X, X), Sample(X, _ROW), Sample(INTEGERS, X), Sample(X, INTEGERS)),
    *_copies("fill_", Sample(X, 6), Sample(X, SCALAR), exact=True),
    *_copies("zero_", Sample(X), exact=True),
    *_copies("tril triu", Sample(X), Sample(X3, -1), exact=True),
    *_copies("zeros_like ones_like", Sample(X), Sample(X, dtype=torch.int32), exact=True),
    *_copies("full_like", Sample(X, 6), exact=True),
    *_copies("empty_like", Sample(X), call=lambda x: torch.empty_like(x).zero_(), exact=True),
    *_copies("new_zeros new_ones", Sample(X, (3, 2)), exact=True),
    *_copies("new_empty", Sample(X), call=lambda x: x.new_empty(3, 2).zero_(), exact=True),
    *_copies("new_full", Sample(X, (3, 2), 6), exact=True),
    *specs("random", "dropout", Sample(X), Sample(X3, 0.75), Sample(X, training=False), golden=_dropped, random=True),
    *specs("random", "normal_ uniform_", Sample(X), golden=_filled, random=True, differentiable=False),
    *specs("random", "rand_like randn_like", Sample(X), golden=_drawn, random=True),
]

SPECS = [*_UNARY, *_BINARY, *_LOGIC, *_COPIES]

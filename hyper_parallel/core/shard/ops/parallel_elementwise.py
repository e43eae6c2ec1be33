"""Elementwise operators. Any dimension may be sharded; they differ only in the reductions that pass through."""

from collections.abc import Callable, Sequence
from typing import Any

from hyper_parallel.core.shard.ops.factors import (
    Factors,
    Flow,
    Operand,
    factor_rule,
    falling,
    keeps,
    linear,
    moves,
    rising,
)


def pointwise(operands: Sequence[Any], flows: Sequence[Flow] = (), inplace: Any = False) -> Factors:
    inputs = {operand: operand.labels for operand in operands if isinstance(operand, Operand)}
    in_place = inplace.sign != 0 if isinstance(inplace, Operand) else bool(inplace)
    return Factors(inputs, [max(inputs.values(), key=len)], flows=flows, in_place=in_place)


def _rule(names: str, also: str = "") -> Callable[[Any], Any]:
    """Each of ``names`` with its in-place form, and each of ``also`` alone."""
    return factor_rule(" ".join([also, *(f"{name} {name}_" for name in names.split())]), numbers=True)


def _scaled(member: Operand, sign: int) -> list[Flow]:
    """A factor of known sign keeps or swaps max and min. Not for integers, where a losing piece could wrap around."""
    return [(rising if sign > 0 else falling)(member, affine=True)] if sign and member.is_float else []


@_rule(
    "abs sqrt rsqrt square reciprocal log log2 log10 log1p sin cos tan asin acos cosh frac logical_not bitwise_not "
    "pow remainder fmod floor_divide atan2 eq ne gt ge lt le "
    "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
    also="isclose fmax fmin copysign hypot xlogy logit erfinv acosh atanh signbit isneginf isposinf greater less "
    "nan_to_num celu _threshold tanhshrink softshrink hardshrink elu_ "
    "isnan isinf isfinite gelu silu mish hardswish hardsigmoid leaky_relu elu selu softplus softsign log_sigmoid "
    "__invert__ __eq__ __and__ __or__ __xor__ __iand__ __ior__ __ixor__ __floordiv__ __rfloordiv__ __rmod__ __rpow__ "
    "__rdiv__ digamma lgamma polygamma mvlgamma igamma igammac i0 sinc sgn angle isreal deg2rad rad2deg gcd lcm "
    "bitwise_left_shift bitwise_right_shift ldexp float_power heaviside nextafter polar complex special_entr "
    "special_erfcx special_i0e special_i1 special_i1e special_log_ndtr special_ndtr special_ndtri special_xlog1py "
    "special_zeta",
)
def _nonlinear(*operands: Any, inplace: Any = False, **options: Any) -> Factors:
    return pointwise([*operands, *options.values()], inplace=inplace)


@_rule("exp exp2 expm1 tanh sigmoid sinh asinh atan erf floor ceil round trunc sign relu", also="relu6 hardtanh")
def _non_decreasing(input: Operand, *settings: Any, inplace: Any = False, **options: Any) -> Factors:
    return pointwise([input], [rising(input)], inplace)


@_rule("erfc")
def _non_increasing(input: Operand) -> Factors:
    return pointwise([input], [falling(input)])


@_rule("neg", also="negative")
def _neg(input: Operand) -> Factors:
    return pointwise([input], [linear(input), *_scaled(input, -1)])


@_rule("add")
def _add(input: Operand, other: Operand, *, alpha: Operand | None = None, sign: int = 1) -> Factors:
    flows = [linear(input, other), *_scaled(input, 1), *_scaled(other, sign * (alpha.sign if alpha else 1))]
    return pointwise([input, other], flows)


@_rule("sub", also="subtract")
def _sub(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Factors:
    return _add(input, other, alpha=alpha, sign=-1)


@_rule("", also="rsub __rsub__")
def _rsub(input: Operand, other: Operand, *, alpha: Operand | None = None) -> Factors:
    return _add(other, input, alpha=alpha, sign=-1)


@_rule("mul", also="multiply")
def _mul(input: Operand, other: Operand) -> Factors:
    scaled = [*_scaled(input, other.sign), *_scaled(other, input.sign)]
    # Pieces of opposite sign times infinity add up to NaN.
    flows = [linear(input), linear(other), keeps("prod", input, other), *scaled]
    return pointwise([input, other], flows if input.is_finite and other.is_finite else [])


@_rule("div true_divide", also="divide")
def _div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Factors:
    flows = [linear(input), keeps("prod", input, other), *_scaled(input, other.sign)]
    return pointwise([input, other], flows if rounding_mode is None and (other.dtype is not None or other.sign) else [])


@_rule("addcmul")
def _addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Any = 1) -> Factors:
    return pointwise([input, tensor1, tensor2], [linear(input, tensor1), linear(input, tensor2)])


@_rule("addcdiv")
def _addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Any = 1) -> Factors:
    return pointwise([input, tensor1, tensor2], [linear(input, tensor1)])


@_rule("lerp")
def _lerp(input: Operand, end: Operand, weight: Operand) -> Factors:
    return pointwise([input, end, weight], [linear(input, end)])


def extreme(kind: str, input: Operand, other: Operand) -> Factors:
    return pointwise([input, other], [keeps(kind, input, other), rising(input), rising(other)])


@_rule("clamp_min", also="maximum")
def _maximum(input: Operand, other: Operand | None = None, *, min: Operand | None = None) -> Factors:
    return extreme("max", input, other or min or input)


@_rule("clamp_max", also="minimum")
def _minimum(input: Operand, other: Operand | None = None, *, max: Operand | None = None) -> Factors:
    return extreme("min", input, other or max or input)


@_rule("clamp clip")
def _clamp(input: Operand, min: Operand | None = None, max: Operand | None = None) -> Factors:
    return pointwise([input, min, max], [rising(operand) for operand in (input, min, max) if operand])


@_rule("", also="logaddexp logaddexp2")
def _logaddexp(input: Operand, other: Operand) -> Factors:
    return pointwise([input, other], [rising(input), rising(other)])


@_rule("", also="where")
def _where(*args: Operand, **named: Operand) -> Factors:
    operands = [*args, *(named[name] for name in ("condition", "input", "self", "other") if name in named)]
    if len(operands) != 3:
        raise ValueError("where(condition) alone has a shape that depends on every rank's values")
    # torch.where(condition, a, b) and a.where(condition, b) arrive under one name.
    conditions = [operand for operand in operands[:2] if operand.is_bool]
    chosen = [operand for operand in operands if operand not in conditions]
    return pointwise(operands, [moves(*chosen)] if len(conditions) == 1 else [])


@_rule("masked_fill")
def _masked_fill(input: Operand, mask: Operand, value: Operand) -> Factors:
    return pointwise([input, mask, value], [moves(input, value)])

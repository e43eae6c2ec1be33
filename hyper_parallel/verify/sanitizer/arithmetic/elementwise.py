"""Casts, operators, comparisons and math functions."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from .formats import NARROW, PACKED, numbers, rounded

# Ascend's Triton takes half types in these; the stock one refuses them.
_MATH = ("ceil", "cos", "erf", "exp", "exp2", "floor", "log", "log2", "rsqrt", "sin", "sqrt", "sqrt_rn", "div_rn")

Method = Callable[..., TensorHandle]


def install() -> None:
    builder = InterpreterBuilder
    for name in ("binary_op", "unary_op", "create_clampf", "create_fabs", "create_erf", "create_rsqrt"):
        setattr(builder, name, _in_fp32(getattr(builder, name)))
    builder.binary_op = _comparisons_give_int1(builder.binary_op)
    builder.cast_impl = _cast(builder.cast_impl)
    builder.create_fp_to_fp = _between_floats
    builder.create_fma = _fma(builder.create_fma)
    builder.create_print = _print(builder.create_print)
    builder.create_descriptor_load = _padded_with_nan(builder.create_descriptor_load)
    for name in _MATH:
        _accept_half_types(getattr(tl.math, name))


def _in_fp32(stock: Method) -> Method:
    def method(self: Any, first: TensorHandle, *rest: Any) -> TensorHandle:
        dtype = first.dtype.scalar
        if dtype.name not in NARROW:
            return stock(self, first, *rest)
        wide = [
            TensorHandle(numbers(each), tl.float32) if isinstance(each, TensorHandle) else each
            for each in (first, *rest)
        ]
        with np.errstate(all="ignore"):
            result = stock(self, *wide)
        return result if result.data.dtype == bool else rounded(result.data, dtype)

    return method


def _comparisons_give_int1(stock: Method) -> Method:
    """The interpreter leaves them the type of their operands, and would take the booleans for such floats."""

    def binary_op(self: Any, lhs: TensorHandle, rhs: TensorHandle, op: Any) -> TensorHandle:
        result = stock(self, lhs, rhs, op)
        if result.data.dtype.kind == "b":
            result.dtype = tl.int1
        return result

    return binary_op


def _cast(stock: Method) -> Method:
    def cast_impl(self: Any, source: TensorHandle, dtype: Any) -> TensorHandle:
        if dtype.scalar.name in NARROW:
            return rounded(numbers(source), dtype.scalar)
        if source.dtype.scalar.name in PACKED:
            source = TensorHandle(numbers(source), tl.float32)
        return stock(self, source, dtype)

    return cast_impl


def _between_floats(self: Any, source: TensorHandle, dtype: Any, rounding: Any) -> TensorHandle:
    return rounded(numbers(source), dtype.scalar, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)


def _fma(stock: Method) -> Method:
    def create_fma(self: Any, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        if z.dtype.scalar.name not in PACKED:
            return stock(self, x, y, z)
        with np.errstate(all="ignore"):
            product = np.multiply(numbers(x), numbers(y), dtype=np.float64)
            return rounded(_sum_rounded_to_odd(product, numbers(z).astype(np.float64)), z.dtype.scalar)

    return create_fma


def _sum_rounded_to_odd(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum in fp32, odd wherever it is inexact, so that rounding it further is rounding the true sum once."""
    total = first + second
    share = total - first
    lost = (first - (total - share)) + (second - share)
    single = total.astype(np.float32)
    error = (total - single) + lost
    even_and_inexact = (np.abs(error) > 0) & np.isfinite(single) & (single.view(np.uint32) % 2 == 0)
    return np.where(even_and_inexact, np.nextafter(single, np.copysign(np.inf, error).astype(np.float32)), single)


def _print(stock: Callable[..., None]) -> Callable[..., None]:
    def create_print(self: Any, prefix: str, as_hex: bool, values: list[TensorHandle], signed: Any) -> None:
        if not as_hex:
            values = [
                TensorHandle(numbers(each), tl.float32) if each.dtype.scalar.name in PACKED else each for each in values
            ]
        stock(self, prefix, as_hex, values, signed)

    return create_print


def _padded_with_nan(stock: Method) -> Method:
    def create_descriptor_load(self: Any, descriptor: Any, indices: Any, *hints: Any) -> TensorHandle:
        dtype = descriptor.base.get_element_ty()
        if descriptor.padding != ir.PADDING_OPTION.PAD_NAN or dtype.name not in PACKED:
            return stock(self, descriptor, indices, *hints)
        pointers, inside = descriptor.materialize_pointers(indices)
        padding = rounded(np.full(inside.data.shape, np.nan), dtype)
        return self.create_masked_load(pointers, inside, padding, *hints, False)

    return create_descriptor_load


def _accept_half_types(function: Any) -> None:
    """Triton keeps the types that a math function accepts in the closure of one of its decorators."""
    while hasattr(function, "__wrapped__"):
        inspect.getclosurevars(function).nonlocals.get("dtypes", []).extend(["fp16", "bf16"])
        function = function.__wrapped__

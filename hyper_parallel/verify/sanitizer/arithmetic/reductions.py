"""Products, reductions and scans. As in torch, narrow floats are accumulated in fp32 and rounded at the end."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from .formats import NARROW, numbers, rounded


def install() -> None:
    InterpreterBuilder.create_dot = _dot(InterpreterBuilder.create_dot)
    if hasattr(interpreter, "_mxfp_value_handle_to_float32"):  # it has dot_scaled from 3.8
        interpreter._mxfp_value_handle_to_float32 = _scaled_operand(interpreter._mxfp_value_handle_to_float32)
    # A user's own combining function needs nothing: it runs on the patched operators.
    for owner, name in [(ReduceOps, "sum"), (ReduceOps, "min_max"), (ScanOps, "cumsum"), (ScanOps, "cumprod")]:
        setattr(owner, name, _accumulated_in_fp32(getattr(owner, name)))


def _dot(stock: Callable[..., TensorHandle]) -> Callable[..., TensorHandle]:
    def create_dot(self: Any, a: TensorHandle, b: TensorHandle, total: TensorHandle, *options: Any) -> TensorHandle:
        if not a.dtype.scalar.is_floating():
            return stock(self, a, b, total, *options)
        with np.errstate(all="ignore"):
            return rounded(numbers(a) @ numbers(b) + numbers(total), total.dtype.scalar)

    return create_dot


def _scaled_operand(stock: Callable[[TensorHandle], np.ndarray]) -> Callable[[TensorHandle], np.ndarray]:
    return lambda handle: numbers(handle) if handle.dtype.scalar.name in NARROW else stock(handle)


def _accumulated_in_fp32(stock: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = tensor.dtype
        if dtype.name not in NARROW:
            return stock(self, tensor, *args, **kwargs)

        def narrowed(result: Any) -> Any:
            if result.dtype != tl.float32:  # an index
                return result
            return tl.tensor(rounded(result.handle.data, dtype), _retyped(result, dtype))

        wide = tl.tensor(TensorHandle(numbers(tensor.handle), tl.float32), _retyped(tensor, tl.float32))
        with np.errstate(all="ignore"):
            results = stock(self, wide, *args, **kwargs)
        return [narrowed(each) for each in results] if isinstance(results, list | tuple) else narrowed(results)

    return method


def _retyped(tensor: Any, dtype: Any) -> Any:
    return tensor.type.with_element_ty(dtype) if tensor.type.is_block() else dtype

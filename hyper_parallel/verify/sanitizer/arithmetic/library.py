"""``libdevice``'s mathematics, which the interpreter lacks. Each result is computed in fp64 and rounded once."""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

from .formats import numbers, rounded

_NUMPY: dict[str, Any] = {
    "acos": np.arccos, "acosh": np.arccosh, "asin": np.arcsin, "asinh": np.arcsinh, "atan": np.arctan,
    "atan2": np.arctan2, "atanh": np.arctanh, "cbrt": np.cbrt, "copysign": np.copysign, "cosh": np.cosh,
    "expm1": np.expm1, "fmod": np.fmod, "hypot": np.hypot, "isinf": np.isinf, "isnan": np.isnan, "log10": np.log10,
    "log1p": np.log1p, "nearbyint": np.rint, "pow": np.power, "rint": np.rint, "sinh": np.sinh, "tan": np.tan,
    "tanh": np.tanh, "trunc": np.trunc,
}  # fmt: skip


def library_function(name: str) -> Callable[..., Any] | None:
    if name not in _NUMPY:
        return getattr(tl.math, name, None)

    def function(*operands: Any) -> Any:
        tensors = interpreter_semantic.broadcast_tensors(*map(interpreter_semantic.to_tensor, operands))
        floats = [each.dtype for each in tensors if each.dtype.is_floating()]
        if not floats or len(tensors) != _NUMPY[name].nin:
            raise TypeError(f"libdevice.{name} takes {_NUMPY[name].nin} floating-point operands")
        with np.errstate(all="ignore"):
            values = _NUMPY[name](*(numbers(each.handle).astype(np.float64) for each in tensors))
        handle = TensorHandle(values, tl.int1) if values.dtype == bool else rounded(values, floats[0])
        marks = [each.handle.undefined for each in tensors if getattr(each.handle, "undefined", None) is not None]
        handle.undefined = np.maximum.reduce(marks) if marks else None
        kind = tensors[0].type
        return tl.tensor(handle, kind.with_element_ty(handle.dtype) if kind.is_block() else handle.dtype)

    return function

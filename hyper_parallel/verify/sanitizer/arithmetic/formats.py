"""Between the interpreter's bit patterns and the numbers that they stand for."""

from typing import Any

import ml_dtypes
import numpy as np
from triton.runtime.interpreter import TensorHandle

# The floats that numpy lacks, by Triton's names.
PACKED: dict[str, Any] = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
    "fp8e4b15": None,
}
NARROW = {**PACKED, "fp16": np.float16}
_FLOATS = {**NARROW, "fp32": np.float32, "fp64": np.float64}


def numbers(handle: TensorHandle) -> np.ndarray:
    """A handle's values. Floats of fewer than 32 bits come as fp32, which holds them all."""
    name = handle.dtype.scalar.name
    return handle.data.view(_format(name)).astype(np.float32) if name in NARROW else handle.data


def rounded(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> TensorHandle:
    """``values`` in a Triton float type. As in torch, only e4m3fn saturates: the others overflow to inf or NaN."""
    target = _format(dtype.name)
    with np.errstate(all="ignore"):
        if toward_zero:
            result = _truncated(values, target)
        else:
            values = values.astype(np.float32, copy=False) if dtype.name in NARROW else values
            result = (_clipped(values, target) if dtype.name == "fp8e4nv" else values).astype(target)
    return TensorHandle(_bits(result) if dtype.name in PACKED else result, dtype)


def _format(name: str) -> Any:
    if _FLOATS[name] is None:
        raise NotImplementedError(f"{name} is not supported on a CPU: torch has no such type")
    return _FLOATS[name]


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def _clipped(values: np.ndarray, target: Any) -> np.ndarray:
    largest = float(ml_dtypes.finfo(target).max)
    return np.clip(values, -largest, largest)


def _truncated(values: np.ndarray, target: Any) -> np.ndarray:
    keeps_infinity = np.isinf(np.float32(np.inf).astype(target).astype(np.float32))
    values = np.where(np.isinf(values) & keeps_infinity, values, _clipped(values, target))
    nearest = values.astype(target)
    too_far = np.abs(nearest.astype(values.dtype)) > np.abs(values)
    return np.where(too_far, np.nextafter(nearest, np.zeros_like(nearest)), nearest)

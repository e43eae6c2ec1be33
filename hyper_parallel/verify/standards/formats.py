"""Floating-point formats: their precision and range, and rounding to them."""

from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np


class Grid(NamedTuple):
    """The values that a format can hold."""

    mantissa_bits: int
    smallest_normal: float
    largest: float


def numpy_dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


@cache
def grid(name: str) -> Grid | None:
    """None for integers and bool."""
    if name == "hifloat32":
        return Grid(11, 2.0**-126, (2 - 2.0**-11) * 2.0**127)
    if "float" not in name:
        return None
    info = ml_dtypes.finfo(numpy_dtype(name))
    return Grid(int(info.nmant), float(info.smallest_normal), float(info.max))


def holds(wide: str, narrow: str) -> bool:
    """Whether ``wide`` is ``narrow``, or a float type with more precision and no less range."""
    outer, inner = grid(wide), grid(narrow)
    if wide == narrow or outer is None or inner is None:
        return wide == narrow
    return outer.mantissa_bits > inner.mantissa_bits and outer.largest >= inner.largest


def round_to(values: np.ndarray, name: str) -> np.ndarray:
    """Round through float32, as torch does. A format without infinity saturates, and comes back in float32."""
    single = values.astype(np.float32)
    if "fn" not in name:
        return single.astype(numpy_dtype(name), copy=False)
    largest = float(ml_dtypes.finfo(numpy_dtype(name)).max)
    rounded = single.clip(-largest, largest).astype(numpy_dtype(name)).astype(np.float32)
    return np.where(np.isfinite(values), rounded, single)  # float4 would turn NaN into zero

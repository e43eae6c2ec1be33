"""How far rounding alone can take a correct fused matmul from the exact result.

A correct kernel accumulates each rank's product in fp32, in any order, and rounds it to the dtype. It may
round again at each hop between ranks, in any order. Nothing here was tuned to make a kernel pass.
"""

from math import inf
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)

_FP32_UNIT = torch.finfo(torch.float32).eps / 2


def rounding_bound(terms: Tensor, steps: int, partials: Tensor, roundings: int, dtype: torch.dtype) -> Tensor:
    """The largest possible error of each element.

    ``terms`` is the sum of the absolute terms, which are accumulated in fp32 in ``steps`` additions. ``partials``
    is the sum of the ranks' absolute products, each of which is rounded to ``dtype`` at most ``roundings`` times.
    """
    limits = torch.finfo(dtype)
    accumulation = ((1 + _FP32_UNIT) ** steps - 1) * terms
    hops = ((1 + limits.eps / 2) ** roundings - 1) * (partials + accumulation)
    return accumulation + hops + 2 * roundings * limits.smallest_normal  # subnormals may be flushed


def outside(actual: Array, golden: Array, bound: Any) -> Array:
    """Marks each element beyond the bound, or unequal if that is None. NaN and infinity must match in place.

    It takes numpy arrays too, which are quicker for the tiny tensors of layout replay.
    """
    differs = (actual != golden) & ((actual == actual) | (golden == golden))
    if bound is None:
        return differs
    error = abs(actual - golden)
    return differs & ~((error <= bound) & (error < inf))

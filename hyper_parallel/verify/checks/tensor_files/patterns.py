"""The pattern of a failed tensor's error, such as "only the last 8 columns".

torch is imported late, since a comparison of numpy files that passes never needs it.
"""

import numpy as np

from ...standards import Comparison
from ...standards.formats import grid, round_to
from ...standards.operands import Operand

#: Reading a pattern takes several float64 copies of the whole tensor.
MOST_ELEMENTS = 1 << 21


def pattern(actual: Operand, golden: Operand, comparison: Comparison) -> str | None:
    if not comparison.metrics.differing or not 1 < actual.size <= MOST_ELEMENTS or actual.extent != actual.shape:
        return None
    import torch

    from ...numerics.comparison import result_of

    whole = (slice(0, actual.extent[0]),)
    values, expected = actual.stored(whole), golden.stored(whole)
    with np.errstate(all="ignore"):
        if actual.dtype not in (golden.dtype, "float64"):
            expected = round_to(expected, actual.dtype)
        wide = np.float64 if grid(actual.dtype) else np.int64
        ours, theirs = (torch.from_numpy(each.astype(wide)) for each in (values, expected))
    if actual.dtype in ("float32", "float16", "bfloat16"):  # it tells the diagnosis how much of an error is rounding
        ours = ours.to(getattr(torch, actual.dtype))
    return result_of(comparison, ours, theirs).pattern()


def failure_signature(comparison: Comparison, found: str | None) -> str:
    """How it fails, for known findings. ``found`` is its pattern, which a large tensor does not have."""
    metrics = comparison.metrics
    if metrics.differing is None:
        return f"{comparison.dtype} of shape {comparison.shape}"
    if found is None:
        return "NaN or infinity" if metrics.nonfinite_mismatched else "other values" if metrics.cosine else "zeros"
    from ...numerics.diagnosis import way_of_pattern

    return way_of_pattern(found)

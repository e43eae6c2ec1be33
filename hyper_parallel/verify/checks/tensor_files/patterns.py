"""The pattern of a failed tensor's error, such as "only the last 8 columns"."""

import numpy as np

from ...standards import Comparison
from ...standards.formats import grid, round_to
from ...standards.limits import RELATIVE_EPSILON, TURBO_ALLCLOSE
from ...standards.operands import Operand

#: Reading a pattern takes several float64 copies of the whole tensor.
MOST_ELEMENTS = 1 << 21


def pattern(actual: Operand, golden: Operand, comparison: Comparison) -> str | None:
    if not comparison.metrics.differing or not 1 < actual.size <= MOST_ELEMENTS or actual.extent != actual.shape:
        return None
    import torch  # a comparison of numpy files that passes never needs it

    from ...numerics.diagnosis import diagnose

    whole = (slice(0, actual.extent[0]),)
    values, expected = actual.stored(whole), golden.stored(whole)
    with np.errstate(all="ignore"):
        if actual.dtype != golden.dtype and actual.dtype != "float64":
            expected = round_to(expected, actual.dtype)
        floating = grid(actual.dtype) is not None
        wrong = None if floating else values != expected
        values, expected = values.astype(np.float64), expected.astype(np.float64)
        if wrong is None:
            wrong = ~np.isclose(values, expected, *_tolerance(comparison), equal_nan=True)
    # The dtype tells the diagnosis how much of a difference is rounding.
    dtype = getattr(torch, actual.dtype) if actual.dtype in ("float32", "float16", "bfloat16") else torch.float64
    return diagnose(torch.from_numpy(values).to(dtype), torch.from_numpy(expected), torch.from_numpy(wrong))


def way(comparison: Comparison, found: str | None) -> str:
    """How it fails, for known findings. ``found`` is its pattern, which a large tensor does not have."""
    metrics = comparison.metrics
    if metrics.differing is None:
        return f"{comparison.dtype} of shape {comparison.shape}"
    if found is None:
        return "NaN or infinity" if metrics.nonfinite_mismatched else "other values" if metrics.cosine else "zeros"
    from ...numerics.diagnosis import way_of_pattern

    return way_of_pattern(found)


def _tolerance(comparison: Comparison) -> tuple[float, float]:
    """The rtol and atol beyond which an element counts as wrong, under a standard that may have none."""
    limits = comparison.limits
    if not limits or "rtol" in limits:
        return limits.get("rtol", 0), limits.get("atol", 0)
    if "mare" in limits:
        rtol = limits["mare" if (comparison.metrics.mare or 0) >= limits["mare"] else "mere"]
        return rtol, limits.get("small_error", rtol * RELATIVE_EPSILON)
    return TURBO_ALLCLOSE.get(comparison.format, TURBO_ALLCLOSE["float16"])

"""The public functions: one pass over the tensors, then every standard's verdict."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..results.errors import UsageError
from ..results.metrics import Comparison, Metrics
from .formats import grid, holds, round_to
from .limits import (
    CANN,
    DUAL,
    STANDARDS,
    TOLERANCES,
    RtolAtol,
    canonical_format,
    canonical_standard,
    is_poor_reference,
    usual_standard,
)
from .operands import Operand, operand
from .request import LimitError, Request
from .rules import Judge, Limits, Ruling, published_limits
from .scan import Scan


def compare(
    actual: Any,
    golden: Any,
    standard: str | None = "allclose",
    *,
    reference: Any = None,
    format: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    threshold: float | None = None,
    equal_nan: bool = True,
    reason: str | None = None,
    same_dtype: bool = False,
) -> Comparison:
    """Judge ``actual`` against ``golden``. A wrong tensor gives a failed result; only bad usage raises.

    Args:
        standard: One of ``STANDARDS``. None takes the usual one for the format: snr for FP8 and FP4.
        reference: A trusted result in the actual's precision, for l0 to l2 and cann's small-value rule.
        format: The format whose limits apply, where the dtype does not tell: "hifloat32", "e4m3", "fp4".
        rtol, atol: In place of the limits of allclose or turbo-allclose.
        threshold: In place of T for mere-mare and cann, or of the floor in dB for snr.
        equal_nan: Whether NaN matches NaN in the same place.
        reason: Why a limit is looser than the published one. Required then, and shown in the summary.
        same_dtype: Fail if the golden is of a wider float type, rather than take it as a high-precision golden.
    """
    ours, theirs = operand(actual, "actual"), operand(golden, "golden")
    baseline = None if reference is None else operand(reference, "reference")
    named = None if format is None else canonical_format(format)
    floating = grid(ours.element) is not None
    format = named if named and floating else ours.element
    standard = usual_standard(format) if standard is None else canonical_standard(standard)
    request = Request(standard, rtol, atol, threshold, reason)
    if standard in DUAL and baseline is None and floating:
        raise UsageError(f"{standard} needs a reference: a trusted result in the same precision as the actual")
    result = partial(
        Comparison,
        standard=standard,
        reason=request.reason,
        shape=ours.shape,
        dtype=ours.dtype,
        golden_dtype=theirs.dtype,
        format=format,
    )

    incomparable = _why_incomparable(ours, theirs, baseline, format, bool(named), same_dtype or standard == "bit-exact")
    if incomparable:
        summary = f"fails {standard}: {incomparable}"
        return result(False, summary=summary, metrics=Metrics(ours.size), verdicts=dict.fromkeys(STANDARDS, False))
    limits = request.limits(format) if floating else {}
    # Integers must be equal, whichever the standard.
    rules = {name: name if floating else "exact" for name in STANDARDS}
    published = {name: published_limits(rule, format) for name, rule in rules.items()}
    if baseline is None and floating:
        published |= dict.fromkeys(DUAL)
    if ours.dtype != theirs.dtype:
        published["bit-exact"] = None
    if not ours.size:
        verdicts: dict[str, bool | None] = {name: None if published[name] is None else True for name in STANDARDS}
        summary = f"passes {standard}: both tensors are empty, with shape {ours.shape}"
        return result(True, summary=summary, metrics=Metrics(), verdicts=verdicts, limits=limits)

    asked = [limits, *(published[name] for name in TOLERANCES)]
    tolerances = list(dict.fromkeys(RtolAtol(**each) for each in asked if each and "rtol" in each))
    scan = Scan(ours, theirs, baseline if floating else None, format, tolerances, equal_nan)
    judge = Judge(scan.run(), format, tolerances, ours.size)
    ruling = judge.rule(rules[standard], limits)
    index = None if ruling.worst < 0 else tuple(int(i) for i in np.unravel_index(ruling.worst, ours.extent))
    if index and ours.extent == (1,) and not ours.shape:
        index = ()
    return result(
        ruling.passed,
        summary=_summary(scan, judge, request, ruling, index),
        metrics=_metrics(judge, limits, published["allclose"]),
        verdicts={
            name: None if each is None else judge.rule(rules[name], each).passed for name, each in published.items()
        },
        limits=limits,
        worst_index=index,
    )


def assert_meets(actual: Any, golden: Any, standard: str | None = "allclose", **options: Any) -> Comparison:
    """``compare``, with an AssertionError if the tensor fails."""
    __tracebackhide__ = True
    comparison = compare(actual, golden, standard, **options)
    if not comparison.passed:
        raise AssertionError(comparison.summary)
    if comparison.metrics.is_all_non_finite:  # a test may intend that
        warnings.warn("both tensors are NaN or infinite throughout, so no value was compared", stacklevel=2)
    return comparison


class _Unset(float):
    """A default that can be told from the same number written by the caller."""


_FLOAT16_DEFAULT = _Unset(1e-3)


def compare_precision(
    cal: Any,
    ref: Any,
    rtol: float = _FLOAT16_DEFAULT,
    atol: float = _FLOAT16_DEFAULT,
    *,
    equal_nan: bool = True,
    reason: str | None = None,
) -> Comparison:
    """Assert that ``cal`` has the dtype and shape of ``ref``, and that |cal - ref| <= atol + rtol * |ref|.

    Left out, the tolerances are 1e-3 for float16, 5e-3 for bfloat16 and 1e-5 for float32. A looser one needs
    ``reason``. Integers and bool must be equal. Any other dtype is a ValueError: ``assert_meets`` takes those.
    """
    __tracebackhide__ = True
    ours, theirs = operand(cal, "cal"), operand(ref, "ref")
    if ours.dtype == theirs.dtype and grid(ours.element) and ours.dtype not in ("float16", "bfloat16", "float32"):
        raise LimitError(f"unsupported dtype {ours.dtype}: compare_precision has no tolerance for it; use assert_meets")
    own: dict[str, Any] = {
        name: value for name, value in (("rtol", rtol), ("atol", atol)) if not isinstance(value, _Unset)
    }
    return assert_meets(ours, theirs, equal_nan=equal_nan, reason=reason, same_dtype=True, **own)


def _why_incomparable(
    ours: Operand, theirs: Operand, baseline: Operand | None, format: str, named: bool, same_dtype: bool
) -> str | None:
    """Why the values cannot be compared at all."""
    if ours.shape != theirs.shape:
        return f"shape mismatch: actual is {ours.shape} and golden is {theirs.shape}, and nothing broadcasts"
    both_real_or_complex = ours.extent == theirs.extent and ("complex" in ours.dtype) == ("complex" in theirs.dtype)
    if ours.dtype != theirs.dtype and (same_dtype or not both_real_or_complex or not holds(theirs.element, format)):
        return f"dtype mismatch: actual is {ours.dtype} and golden is {theirs.dtype}"
    if not holds(ours.element, format):
        return f"dtype mismatch: actual is {ours.dtype}, which cannot hold {format}"
    if baseline is None:
        return None
    if baseline.shape != theirs.shape:
        raise UsageError(f"the reference's shape is {baseline.shape}, and the golden's is {theirs.shape}")
    if baseline.dtype != ours.dtype and not (
        named and baseline.extent == ours.extent and holds(baseline.element, format)
    ):
        return f"dtype mismatch: actual is {ours.dtype} and the same-precision reference is {baseline.dtype}"
    return None


def _metrics(judge: Judge, limits: Limits, allclose: Limits | None) -> Metrics:
    rounded, precise = judge.tallies.rounded, judge.tallies.precise
    mismatched = rounded.nonfinite_mismatched.total
    counts = Metrics(
        judge.size,
        differing=rounded.differing + mismatched,
        nonfinite_matched=rounded.nonfinite_matched,
        nonfinite_mismatched=mismatched,
        # The deciding tolerance comes first, and then allclose's.
        outside_tolerance=rounded.outside[0].total + mismatched if "rtol" in limits or allclose else None,
    )
    if not rounded.finite:
        return counts
    cosine = max(-1.0, min(1.0, precise.cosine)) if precise.differing else 1.0
    ratios: dict[str, Any] = judge.ratios()
    reference = judge.tallies.reference_precise
    return replace(
        counts,
        mere=rounded.mere,
        mare=rounded.relative_peak[0],
        rmse=precise.rmse,
        snr_db=precise.snr_db,
        max_ulp=rounded.max_ulp,
        cosine=cosine if precise.actual_norm and precise.golden_norm else None,
        max_abs_error=rounded.abs_peak[0],
        mean_abs_error=rounded.abs_sum / rounded.finite,
        small_values=rounded.small if judge.format in CANN else None,
        small_value_errors=rounded.small_wrong.total if judge.format in CANN else None,
        reference_snr_db=None if reference is None else reference.snr_db,
        **ratios,
    )


def _summary(scan: Scan, judge: Judge, request: Request, ruling: Ruling, index: tuple[int, ...] | None) -> str:
    standard, tally = request.standard, judge.tallies.rounded
    parts = [f"{'passes' if ruling.passed else 'fails'} {standard} ({scan.format}): {ruling.figures}"]
    if index is not None and (judge.tallies.precise.differing or tally.differing or not ruling.passed):
        actual, golden = scan.actual.item(ruling.worst), scan.golden.item(ruling.worst)
        if scan.rounds_golden and standard != "snr" and standard not in DUAL:
            with np.errstate(all="ignore"):
                golden = round_to(np.array([golden], float), scan.actual.element).item()
        digits = 17 if scan.actual.element == "float64" else 9
        actual, golden = (f"{value:.{digits}g}" if isinstance(value, float) else value for value in (actual, golden))
        parts.append(f"worst{f' at {list(index)}' if index else ''}: actual {actual}, golden {golden}")
    if tally.nonfinite_matched:
        parts.append(f"NaN or infinity matches in {tally.nonfinite_matched:,}")
    reference = judge.tallies.reference_precise
    if reference is not None and is_poor_reference(reference.snr_db, scan.format):
        parts.append(f"the reference's own SNR is only {reference.snr_db:.1f} dB")
    if request.reason:
        parts.append(f"reason for the limits: {request.reason}")
    return "; ".join(parts)

"""A call's outputs against the reference's, one by one. This happens on a rank."""

from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy as np
import torch

from ...numerics import trees
from ...numerics.comparison import finite_count, result_of, snr_db
from ...numerics.diagnosis import way_of_pattern
from ...results.documents import Phrasebook
from ...standards import Comparison, compare
from ..options import Options
from .options import standard_of
from .phrases import CannotRun
from .tables import dtype_name

Outputs = list[torch.Tensor | None]

#: Of an output's usual size: what float32 arithmetic leaves behind, however small the result.
_ROUNDING_NOISE = 2**-18
_FEW = 64
_NEARER_DB = 1


@dataclass
class Verdict:
    actuals: Outputs
    comparisons: list[Comparison] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    #: For each fault, how it fails: in English, and with no figure.
    ways: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: What the errors look like.
    pattern: str | None = None
    #: Every fault is rounding noise, at goldens so near zero that a relative error means nothing.
    is_cancellation: bool = False


def flattened(result: Any) -> Outputs:
    leaves = trees.leaves(trees.plain(result, sort_keys=True))
    for each in leaves:
        if not isinstance(each, torch.Tensor | np.ndarray | np.generic | Number | None):
            raise TypeError(f"the result is a {type(each).__name__}, not a tensor or several")
    return [each if isinstance(each, torch.Tensor | None) else torch.from_numpy(np.array(each)) for each in leaves]


def cpu_copies(outputs: Outputs) -> Outputs:
    """Nothing that runs later can change them."""
    return trees.map_tensors(lambda each: each.detach().to("cpu", copy=True), outputs)


def finite_share(outputs: Outputs) -> float:
    """Of the output that has the least of it."""
    return min((finite_count(each) / each.numel() for each in trees.tensors(outputs) if each.numel()), default=1.0)


def all_zero(outputs: Outputs) -> bool:
    """Few operators take 8-bit floats."""
    return not any((each.float() if each.itemsize == 1 else each).ne(0).any() for each in trees.tensors(outputs))


def limits_of(dtype: torch.dtype, options: Options) -> dict[str, float]:
    """A ``UsageError`` if the options do not suit this dtype."""
    one = torch.ones(1).to(dtype)
    return _compare(one, one, one, options).limits


def judge(
    actuals: Outputs, goldens: Outputs, precise: Outputs | None, dtype: Any, options: Options, say: Phrasebook
) -> Verdict:
    """``precise`` is the reference in float64, where the standard asks for one."""
    verdict = Verdict(actuals)
    if all(each is None for each in goldens):
        raise CannotRun("no-output")
    if len(actuals) != len(goldens):
        verdict.faults.append(say("output-count", actual=len(actuals), golden=len(goldens)))
        verdict.ways.append(f"{len(actuals)} outputs")
        return verdict
    excused = 0
    for position, (actual, golden) in enumerate(zip(actuals, goldens)):
        label = say("output", number=position + 1) if len(goldens) > 1 else ""
        if actual is None or golden is None:
            if actual is not golden:
                verdict.faults.append(label + say("call-none" if actual is None else "reference-none"))
                verdict.ways.append(f"output {position + 1}: {'None' if actual is None else 'not None'}")
            continue
        types = {"actual": dtype_name(actual.dtype), "golden": dtype_name(golden.dtype)}
        if actual.dtype != golden.dtype:
            if not _may_differ(actual.dtype, golden.dtype, dtype):
                verdict.faults.append(label + say("output-dtype", **types))
                verdict.ways.append(f"output {position + 1}: {types['actual']}")
                continue
            verdict.notes.append(say("wider-reference", **types))
            actual = actual if actual.is_floating_point() else actual.to(golden.dtype)
        best = precise[position] if precise and actual.is_floating_point() else None
        baseline = None if best is None else golden.to(actual.dtype)
        comparison = _compare(actual, golden if best is None else best.double(), baseline, options)
        verdict.comparisons.append(comparison)
        if not comparison.passed:
            verdict.faults.append(label + comparison.summary)
            way = f"the shape {tuple(actual.shape)}"
            if actual.shape == golden.shape:
                pattern = result_of(comparison, actual, golden).pattern()
                verdict.pattern, way = verdict.pattern or pattern, way_of_pattern(pattern)
                excused += best is None and _is_cancellation(actual, golden, options)
            verdict.ways.append(f"output {position + 1}: {way}")
    verdict.is_cancellation = 0 < excused == len(verdict.faults)
    return verdict


def is_more_exact(actuals: Outputs, goldens: Outputs, precise: Outputs) -> bool:
    """Whether the call is much nearer than the reference to ``precise``, and no output is further."""
    if not len(actuals) == len(goldens) == len(precise):
        return False
    gains = []
    for actual, golden, best in zip(actuals, goldens, precise):
        if actual is None or golden is None or best is None or not actual.shape == golden.shape == best.shape:
            return False
        ours, theirs = (snr_db(each, best) for each in (actual, golden))
        gains.append(0 if ours == theirs else ours - theirs)
    return min(gains) >= 0 and max(gains) >= _NEARER_DB


def _compare(actual: Any, golden: Any, baseline: Any, options: Options) -> Comparison:
    limits: dict[str, Any] = {**options.tolerance.arguments(), "standard": standard_of(options)}
    return compare(actual, golden, reference=baseline, **limits)


def _may_differ(actual: torch.dtype, golden: torch.dtype, asked: Any) -> bool:
    """A reference may keep more precision than the operator, but the operator no less than the case's dtype."""
    if actual.is_floating_point != golden.is_floating_point or golden.itemsize <= actual.itemsize:
        return False
    if actual.is_floating_point:
        return actual == asked or (actual == torch.float32 and asked != torch.float64)
    return golden == torch.int64 and actual in (asked, torch.int32) and actual != torch.bool


def _is_cancellation(actual: torch.Tensor, golden: torch.Tensor, options: Options) -> bool:
    if standard_of(options) not in ("mere-mare", "cann") or not actual.is_floating_point():
        return False
    ours, theirs = actual.double(), golden.to(actual.dtype).double()
    sizes = theirs[theirs.isfinite()].abs()
    if not sizes.numel():
        return False
    usual = float(sizes.kthvalue(max(3 * sizes.numel() // 4, 1)).values)
    if sizes.numel() < _FEW:  # they may all be near zero, and then say nothing of the usual size
        usual = max(usual, 1.0)
    format = torch.finfo(actual.dtype)
    noise = max(usual * _ROUNDING_NOISE, format.smallest_normal * format.eps)
    quiet = torch.where((ours - theirs).abs() <= noise, theirs, ours).to(actual.dtype)
    return _compare(quiet, golden, None, options).passed

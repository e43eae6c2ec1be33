"""Holds one rank's nested result to its golden."""

import zlib
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ..precision.diagnosis import Surroundings, diagnose, looks_like_rounding, misplaced_block
from ..standards import compare
from ..tolerance import Tolerance
from . import nested
from .messages import FIXED_TOLERANCE, Mismatch
from .resources import holds_poison

_SAMPLE = 1 << 16


@dataclass
class Wrong:
    """A mismatch, with the tensors that stay in the rank until it is diagnosed."""

    mismatch: Mismatch
    actual: Tensor | None = None
    golden: Tensor | None = None
    marks: Tensor | None = None

    def diagnosed(self, rank: int, goldens: list[Any]) -> Mismatch:
        if self.actual is None or self.golden is None or self.marks is None or self.mismatch.pattern:
            return self.mismatch
        around = Surroundings(rank, goldens if all(isinstance(each, Tensor) for each in goldens) else ())
        moved = misplaced_block(self.actual, self.golden, self.marks, around)
        pattern = diagnose(self.actual, self.golden, self.marks, around)
        return replace(self.mismatch, pattern=pattern or "", blame="communication" if moved else None)


def judge(actual: Any, golden: Any, precise: Any, tolerance: Tolerance, launch: int) -> Wrong | None:
    """``precise`` is the golden in a wider type, for the dual benchmark; otherwise None."""
    if difference := nested.difference_in_form(actual, golden):
        return Wrong(Mismatch(difference[0], difference[1], launch))
    ours, wide = dict(nested.leaves(actual)), dict(nested.leaves(precise))
    for path, expected in nested.leaves(golden):
        value = ours[path]
        if isinstance(expected, Real) and not isinstance(expected, Integral):
            value, expected = (torch.tensor(each, dtype=torch.float64) for each in (value, expected))
        if not isinstance(expected, Tensor):
            if not torch.as_tensor(value == expected).all():
                return Wrong(Mismatch(path, f"is {value!r}, and the golden is {expected!r}", launch))
        elif wrong := _tensor(path, value, expected, wide.get(path), tolerance, launch):
            return wrong
    return None


def _tensor(path: str, actual: Tensor, golden: Tensor, precise: Any, tolerance: Tolerance, launch: int) -> Wrong | None:
    fixed = tolerance.standard is None
    if fixed:
        limits = {"rtol": FIXED_TOLERANCE, "atol": FIXED_TOLERANCE, "reason": "fixed", **tolerance.arguments()}
        # The common case costs one pass: collectives that only move data give the golden's very bits.
        if (actual.dtype, actual.device) == (golden.dtype, golden.device) and torch.equal(actual, golden):
            return None
        comparison = compare(actual, golden, "allclose", equal_nan=False, same_dtype=True, **limits)
    elif isinstance(precise, Tensor):
        comparison = compare(actual, precise, reference=golden, **tolerance.arguments())
    else:
        comparison = compare(actual, golden, **tolerance.arguments())
    if comparison.passed:
        return None
    mismatch = Mismatch(path, comparison.summary.removesuffix("; reason for the limits: fixed"), launch)
    if comparison.metrics.differing is None or actual.is_complex():
        return Wrong(mismatch)
    unwritten = int((holds_poison(actual, launch) & (actual != golden.to(actual.device))).sum())
    actual, golden = actual.cpu(), golden.cpu()
    if actual.is_floating_point():
        unit = max(torch.finfo(actual.dtype).eps, FIXED_TOLERANCE)
        marks = ~torch.isclose(actual.double(), golden.double(), rtol=unit, atol=FIXED_TOLERANCE)
        marks = marks if marks.any() else actual.double() != golden.double()
    else:
        marks = actual != golden
    if unwritten and actual.dtype != torch.bool:
        where = diagnose(actual, golden, marks) or ""
        mismatch.pattern = (
            f"{unwritten} of {actual.numel()} elements hold the poison of uninitialised memory: "
            f"they were never written, or were computed from memory that was not{f' ({where})' if where else ''}"
        )
    elif tolerance.standard != "snr" and comparison.verdicts["snr"] and looks_like_rounding(actual, golden):
        mismatch.pattern = f"the error looks like rounding alone: its SNR is {comparison.metrics.snr_db:.1f} dB"
        mismatch.fix = (
            "a tolerance on each element is unfair to sums of signed values; --standard snr would judge it fairly"
        )
    return Wrong(mismatch, actual, golden, marks)


def blind_spot(inputs: list[Tensor], golden: list[Tensor], ranks: int, tolerance: Tolerance) -> str | None:
    """Why these inputs could not reveal a misplaced block, if they could not."""
    largest = [
        tensor.detach().float().abs().max() for tensor in golden if tensor.is_floating_point() and tensor.numel()
    ]
    if tolerance.standard is None and any(0 < each <= (tolerance.atol or FIXED_TOLERANCE) for each in largest):
        return "a golden is so small that zeros are within the tolerance; --standard snr would judge it"
    if ranks == 1:
        return None
    sized = [tensor for tensor in inputs if tensor.numel() > 1]
    if sized and all(map(_is_constant, sized)):
        return "every input is one value throughout"
    results = [tensor for tensor in golden if tensor.numel() >= 2 * ranks]
    if results and all(any(_repeats(tensor, dim, ranks) for dim in range(tensor.ndim)) for tensor in results):
        return "the golden repeats itself from block to block"
    return None


def fingerprint(inputs: list[Tensor]) -> int | None:
    """Equal on ranks that have equal inputs."""
    samples = [tensor.detach().reshape(-1)[:: max(tensor.numel() // _SAMPLE, 1)] for tensor in inputs if tensor.numel()]
    data = [sample.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy() for sample in samples]
    return zlib.crc32(b"".join(each.tobytes() for each in data)) if data else None


def _is_constant(tensor: Tensor) -> bool:
    return torch.equal(tensor, tensor[(0,) * tensor.ndim].expand(tensor.shape))


def _repeats(tensor: Tensor, dim: int, ranks: int) -> bool:
    if tensor.shape[dim] < ranks or tensor.shape[dim] % ranks:
        return False
    first, *others = tensor.chunk(ranks, dim)
    return all(torch.equal(first, other) for other in others)

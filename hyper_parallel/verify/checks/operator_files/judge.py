"""Holds one rank's nested result to its golden."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from ...numerics.diagnosis import Surroundings, diagnose, looks_like_rounding, misplaced_block, way_of_pattern
from ...numerics.error_map import error_map
from ...results.account import way_of
from ...standards import compare
from ...standards.tolerance import Tolerance
from . import nested
from .messages import FIXED_TOLERANCE, Mismatch
from .resources import holds_poison

_SAMPLE = 1 << 16
#: No error may exceed this share of the golden's largest value, or four roundings of it, even within atol.
_LARGEST_SHARE = 0.01
#: A golden that moves by this share of itself when its inputs move by one rounding is only noise about zero.
_NOISE_SHARE = 0.25


@dataclass
class Wrong:
    """A mismatch, with the tensors that stay in the rank until it is diagnosed."""

    mismatch: Mismatch
    actual: Tensor | None = None
    golden: Tensor | None = None
    marks: Tensor | None = None
    #: It is within the tolerance, but far from a small golden. ``is_rounding`` decides.
    is_doubt: bool = False

    @property
    def way(self) -> str:
        """Alike on every machine: the place, the launch and the pattern, with no figure."""
        own = self.mismatch
        how = way_of(own.text) if self.marks is None else way_of_pattern(self.diagnosed(0, []).pattern)
        return f"{own.path}{' later' * bool(own.launch)}: {how}"

    def is_rounding(self, nudged: Sequence[Any]) -> bool:
        """``nudged`` are the goldens of inputs that were moved by one rounding."""
        assert self.actual is not None and self.golden is not None
        others = [dict(nested.leaves(each)).get(self.mismatch.path) for each in nudged]
        alike = [each for each in others if isinstance(each, Tensor) and each.shape == self.golden.shape]
        moved = max((_largest(each.cpu().double() - self.golden.double()) for each in alike), default=0.0)
        error = _largest(self.actual.double() - self.golden.double())
        return moved >= _NOISE_SHARE * _largest(self.golden) or error <= _most_error(self.golden) + 4 * moved

    def diagnosed(self, rank: int, goldens: list[Any]) -> Mismatch:
        if self.actual is None or self.golden is None or self.marks is None or self.mismatch.pattern:
            return self.mismatch
        around = Surroundings(rank, goldens if all(isinstance(each, Tensor) for each in goldens) else ())
        moved = misplaced_block(self.actual, self.golden, self.marks, around)
        pattern = diagnose(self.actual, self.golden, self.marks, around)
        return replace(self.mismatch, pattern=pattern or "", blame="communication" if moved else None)


def judge(actual: Any, golden: Any, precise: Any, tolerance: Tolerance, launch: int) -> Iterator[Wrong]:
    """Each wrong output. ``precise`` is the golden in a wider type, for the dual benchmark; otherwise None."""
    if difference := nested.difference_in_form(actual, golden):
        yield Wrong(Mismatch(difference[0], difference[1], launch))
        return
    ours, wide = dict(nested.leaves(actual)), dict(nested.leaves(precise))
    for path, expected in nested.leaves(golden):
        value = ours[path]
        if isinstance(expected, Real) and not isinstance(expected, Integral):
            value, expected = (torch.tensor(each, dtype=torch.float64) for each in (value, expected))
        if not isinstance(expected, Tensor):
            if not torch.as_tensor(value == expected).all():
                yield Wrong(Mismatch(path, f"is {value!r}, and the golden is {expected!r}", launch))
        elif wrong := _tensor(path, value, expected, wide.get(path), tolerance, launch):
            yield wrong


def _tensor(path: str, actual: Tensor, golden: Tensor, precise: Any, tolerance: Tolerance, launch: int) -> Wrong | None:
    fixed = tolerance.standard is None
    if fixed:
        limits = {"rtol": FIXED_TOLERANCE, "atol": FIXED_TOLERANCE, "reason": "fixed", **tolerance.arguments()}
        # The common case costs one pass: collectives that only move data give the golden's very bits.
        if (actual.dtype, actual.device) == (golden.dtype, golden.device) and torch.equal(actual, golden):
            return None
        # A golden that is NaN throughout accuses nobody. The case is then a hole, or was designed so.
        comparison = compare(actual, golden, "allclose", equal_nan=is_all_nan(golden), same_dtype=True, **limits)
        if comparison.passed and tolerance.atol is None and (error := comparison.metrics.max_abs_error):
            return _doubt(path, actual, golden, error, launch)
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
    mismatch.error_map = error_map(actual, golden, marks)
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


def _doubt(path: str, actual: Tensor, golden: Tensor, error: float, launch: int) -> Wrong | None:
    """atol suits values near 1. For a softmax over many columns it would let zeros pass."""
    if not golden.is_floating_point() or not (largest := _largest(golden)) or error <= (most := _most_error(golden)):
        return None
    actual, golden = actual.detach().to("cpu", copy=True), golden.cpu()
    marks = (actual.double() - golden.double()).abs() > most
    text = f"is off by up to {error:.3g}, which is within atol, but the golden's largest value is only {largest:.3g}"
    mismatch = Mismatch(path, text, launch, error_map=error_map(actual, golden, marks))
    return Wrong(mismatch, actual, golden, marks, is_doubt=True)


def _most_error(golden: Tensor) -> float:
    limits = torch.finfo(golden.dtype)
    return max(_LARGEST_SHARE * _largest(golden), 4 * limits.eps * max(_largest(golden), limits.smallest_normal))


def _largest(tensor: Tensor) -> float:
    """Of its finite values."""
    return float(_plain(tensor.detach()).nan_to_num(0, 0, 0).abs().max())


def is_all_nan(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and not finite_count(tensor) and bool(_plain(tensor).isnan().all())


def finite_count(tensor: Tensor) -> int:
    return int(_plain(tensor).isfinite().sum()) if _may_be_nan(tensor) else tensor.numel()


def _may_be_nan(tensor: Tensor) -> bool:
    is_packed = tensor.dtype == getattr(torch, "float4_e2m1fn_x2", None)
    return tensor.layout == torch.strided and (tensor.is_floating_point() or tensor.is_complex()) and not is_packed


def _plain(tensor: Tensor) -> Tensor:
    """Few operators take 8-bit floats."""
    return tensor.float() if tensor.itemsize == 1 else tensor


def is_below_atol(golden: list[Tensor], tolerance: Tolerance) -> bool:
    atol = FIXED_TOLERANCE if tolerance.atol is None else tolerance.atol
    floats = [each for each in golden if each.is_floating_point() and _may_be_nan(each)]
    return tolerance.standard is None and any(0 < _largest(each) <= atol for each in floats)


def blind_spot(inputs: list[Tensor], golden: list[Tensor], ranks: int) -> str | None:
    """Why these inputs could not reveal a misplaced block, if they could not."""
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

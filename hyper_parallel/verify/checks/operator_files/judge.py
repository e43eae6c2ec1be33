"""Holds one rank's nested result to its golden."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .... import torch_versions
from ...numerics import trees
from ...numerics.comparison import Result, compare_trees, proves_nothing, result_of
from ...numerics.diagnosis import Surroundings, looks_like_rounding, misplaced_block, way_of_pattern
from ...results.account import way_of
from ...standards import Comparison, compare
from ...standards.tolerance import Tolerance
from .default_tolerance import DefaultTolerance
from .messages import FIXED_TOLERANCE, Mismatch
from .resources import holds_poison

_SAMPLE = 1 << 16
#: With an rtol of the user's and no atol, a small golden is held to this share of its own size.
_LOOSEST_UNIT = 0.005
#: A golden that moves by this share of itself when its inputs move by one rounding is only noise about zero.
_NOISE_SHARE = 0.25


@dataclass
class WrongOutput:
    """A mismatch, with the tensors that stay in the rank until it is diagnosed."""

    mismatch: Mismatch
    result: Result
    default: DefaultTolerance

    @property
    def is_within_atol(self) -> bool:
        """Within 1e-3, and yet far off for its size or its dtype. ``is_rounding`` decides."""
        return self.result.measured is not None and self.result.measured.passed

    @property
    def way(self) -> str:
        """Alike on every machine: the place, the launch and the pattern, with no figure."""
        own = self.mismatch
        how = way_of(own.text) if self.result.wrong is None else way_of_pattern(self.diagnosed(0, []).pattern)
        return f"{own.path}{' later' * bool(own.launch)}: {how}"

    def moved(self, perturbed: Sequence[Any]) -> float:
        """How far the golden moves. ``perturbed`` are the goldens of inputs that were moved by one rounding."""
        golden = self.result.golden
        assert golden is not None
        others = [trees.named_leaves(each).get(self.mismatch.path) for each in perturbed]
        alike = [each for each in others if isinstance(each, Tensor) and each.shape == golden.shape]
        return max((_largest(each.cpu().double() - golden.double()) for each in alike), default=0.0)

    def is_noise(self, moved: float) -> bool:
        return self.result.golden is not None and moved >= _NOISE_SHARE * _largest(self.result.golden)

    def is_rounding(self, moved: float) -> bool:
        actual, golden = self.result.actual, self.result.golden
        assert actual is not None and golden is not None
        roundings = 4 if golden.itemsize < 4 else 64  # sums are made in fp32, and round at every step there
        return not self.default.excess(actual, golden, roundings * moved).any()

    def diagnosed(self, rank: int, goldens: list[Any], before: Any = None) -> Mismatch:
        own = self.result
        if own.actual is None or own.golden is None or own.wrong is None or self.mismatch.pattern:
            return self.mismatch
        earlier = before.cpu() if isinstance(before, Tensor) and before.shape == own.golden.shape else None
        around = Surroundings(rank, goldens if all(isinstance(each, Tensor) for each in goldens) else (), earlier)
        moved = misplaced_block(own.actual, own.golden, own.wrong, around)
        return replace(self.mismatch, pattern=own.pattern(around) or "", blame="communication" if moved else None)


def judge(
    actual: Any, golden: Any, precise: Any, tolerance: Tolerance, default: DefaultTolerance, launch: int
) -> Iterator[WrongOutput]:
    """``precise`` is the golden in a wider type, for the dual benchmark; otherwise None."""
    wide = trees.named_leaves(precise)
    if tolerance.rtol is not None:
        default = default._replace(least_unit=max(tolerance.rtol, _LOOSEST_UNIT))
    results = compare_trees(
        actual, golden, lambda path, own, true: _compared(own, true, wide.get(path), tolerance, default)
    )
    for path, result in results.items():
        if not result.passed:
            text = result.text.removesuffix("; reason for the limits: fixed")
            mismatch = Mismatch(path, text, launch, error_map=result.error_map())
            yield WrongOutput(_explained(mismatch, result, tolerance), result, default)


def _compared(actual: Tensor, golden: Tensor, precise: Any, tolerance: Tolerance, default: DefaultTolerance) -> Result:
    if tolerance.standard is None:
        limits = {"rtol": FIXED_TOLERANCE, "atol": FIXED_TOLERANCE, "reason": "fixed", **tolerance.arguments()}
        # The common case costs one pass: collectives that only move data give the golden's very bits.
        if (actual.dtype, actual.device) == (golden.dtype, golden.device) and torch.equal(actual, golden):
            return Result()
        # A golden that is NaN throughout accuses nobody. The case is then a hole, or was designed so.
        is_nan = proves_nothing([golden]) == "NaN"
        measured = compare(actual, golden, "allclose", equal_nan=is_nan, same_dtype=True, **limits)
    elif isinstance(precise, Tensor):
        measured = compare(actual, precise, reference=golden, **tolerance.arguments())
    else:
        measured = compare(actual, golden, **tolerance.arguments())
    has_values = measured.metrics.differing is not None and not measured.metrics.nonfinite_mismatched
    is_float = golden.is_floating_point() and golden.itemsize > 1 and not (golden.isnan().any() and not measured.passed)
    is_ours = (tolerance.standard, tolerance.atol) == (None, None) and (tolerance.rtol is None or measured.passed)
    if has_values and is_float and is_ours and actual.dtype == golden.dtype:
        return _by_default(actual, golden.to(actual.device), default, measured)
    if measured.passed:
        return Result()
    if actual.is_complex():
        return Result("values", measured.summary)
    result = result_of(measured, actual.cpu(), golden.cpu())
    if result.wrong is not None and actual.is_floating_point():  # a last bit here and there must not hide the pattern
        unit = max(torch.finfo(actual.dtype).eps, FIXED_TOLERANCE)
        gross = ~torch.isclose(actual.cpu().double(), golden.cpu().double(), rtol=unit, atol=FIXED_TOLERANCE)
        result.wrong = gross if gross.any() else actual.cpu().double() != golden.cpu().double()
    return result


def _by_default(actual: Tensor, golden: Tensor, default: DefaultTolerance, measured: Comparison) -> Result:
    wrong = default.excess(actual, golden).cpu()
    if not wrong.any() or (measured.passed and not _largest(golden)):  # a golden of zeros has no size
        return Result()
    actual, golden, dtype = actual.cpu(), golden.cpu(), str(golden.dtype).removeprefix("torch.")
    errors = (actual.double() - golden.double()).abs().where(wrong, 0)
    worst = tuple(map(int, torch.unravel_index(errors.argmax(), errors.shape))) if errors.ndim else ()
    text = (
        f"is further off than rounding in {dtype} explains, in {int(wrong.sum()):,} of {wrong.numel():,} elements; "
        f"at {list(worst)} it is {float(actual[worst]):.6g}, and the golden is {float(golden[worst]):.6g}"
    )
    return Result("values", text, actual, golden, wrong, measured)


def _explained(mismatch: Mismatch, result: Result, tolerance: Tolerance) -> Mismatch:
    """With a pattern, if the output was never written or its error is rounding."""
    actual, golden, measured = result.actual, result.golden, result.measured
    if actual is None or golden is None or measured is None or measured.passed:
        return mismatch
    unwritten = int((holds_poison(actual, mismatch.launch) & (actual != golden)).sum())
    if unwritten and actual.dtype != torch.bool:
        where = result.pattern()
        mismatch.pattern = (
            f"{unwritten} of {actual.numel()} elements hold the poison of uninitialised memory: "
            f"they were never written, or were computed from memory that was not{f' ({where})' if where else ''}"
        )
    elif tolerance.standard != "snr" and measured.verdicts["snr"] and looks_like_rounding(actual, golden):
        mismatch.pattern = f"the error looks like rounding alone: its SNR is {measured.metrics.snr_db:.1f} dB"
        mismatch.fix = "if it is meant to round so much, --standard snr judges the whole tensor, and would pass it"
    return mismatch


def _largest(tensor: Tensor) -> float:
    """Of its finite values. Few operators take 8-bit floats."""
    return float((tensor.float() if tensor.itemsize == 1 else tensor).detach().nan_to_num(0, 0, 0).abs().max())


def is_below_atol(golden: list[Tensor], tolerance: Tolerance) -> bool:
    packed = torch_versions.FP4
    floats = [each for each in golden if each.is_floating_point() and each.dtype != packed]
    return tolerance.standard is None and any(0 < _largest(each) <= (tolerance.atol or 0) for each in floats)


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

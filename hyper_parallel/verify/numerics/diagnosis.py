"""Reads the pattern of an error: what the wrong elements hold, and where they lie."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

import torch
from torch import Tensor

from ..results.account import way_of

#: Fewer elements than this agree with almost any explanation.
ENOUGH = 4
_MAX_ELEMENTS = 1 << 24
_FRACTIONS = {2: "half", 3: "a third", 4: "a quarter", 5: "a fifth", 6: "a sixth", 7: "a seventh", 8: "an eighth"}
_ROUNDINGS = {"fp16": 2.0**-11, "bf16": 2.0**-8}


class Surroundings(NamedTuple):
    """What else the wrong values may be, in a job of several ranks."""

    rank: int = 0
    #: This output's golden on each rank of the group.
    goldens: Sequence[Tensor] = ()
    #: This rank's golden in the call before.
    previous: Tensor | None = None
    #: The dimension along which the ranks' blocks lie, if it is known.
    blocks_along: int | None = None
    #: What the group's ranks are called in the job, if not by their places.
    names: Sequence[int] = ()


def diagnose(actual: Tensor, expected: Tensor, wrong: Tensor, around: Surroundings | None = None) -> str | None:
    """One sentence on the elements that ``wrong`` marks, or None if they show no pattern."""
    error = _error(actual, expected, wrong)
    if error is None:
        return None
    what = next(_explanations(error, around or Surroundings()), None)
    return "; ".join(part for part in (what, locate(error.wrong, error.expected != 0)) if part) or None


def way_of_pattern(pattern: str | None) -> str:
    """How a result is wrong, for known findings: what the wrong values are and where they lie, with no figure."""
    return ", ".join(map(way_of, (pattern or "other values").split(";")[:2]))


def misplaced_block(actual: Tensor, expected: Tensor, wrong: Tensor, around: Surroundings) -> str | None:
    """The part of a diagnosis that only communication can cause."""
    error = _error(actual, expected, wrong)
    return None if error is None or error.wrong.sum() < ENOUGH else next(_moved_blocks(error, around), None)


def looks_like_rounding(actual: Tensor, expected: Tensor) -> bool:
    """Whether the errors are small, unbiased and everywhere, as two orders of one sum leave them."""
    if not actual.is_floating_point() or not (actual.numel() and actual.isfinite().all() and expected.isfinite().all()):
        return False
    unit, golden = torch.finfo(actual.dtype).eps / 2, expected.double()
    errors = actual.double() - golden
    if (errors.abs() <= 2 * unit * golden.abs()).all() and (errors != 0).double().mean() < 0.6:
        return True  # the neighbouring value, here and there
    # An fp32 sum gathers many more roundings than a half type's, which is accumulated in fp32.
    roundings = 8 if actual.itemsize < 4 else 256
    small = (errors.abs() <= roundings * unit * (golden.abs() + _rms(golden))).all()
    along_golden = (errors * golden).sum().abs() / (errors.norm() * golden.norm())
    unbiased = along_golden < 0.5 and errors.mean().abs() < 0.5 * _rms(errors)
    return bool(small and unbiased and (errors != 0).double().mean() > 0.02)


def alike(values: Tensor, other: Tensor, unit: float) -> bool:
    """Equal but for rounding, which in a sum scales with the typical value and not with each one."""
    return bool(((values - other).abs() <= 8 * unit * (other.abs() + _rms(other))).all())


class _Error(NamedTuple):
    actual: Tensor
    expected: Tensor
    wrong: Tensor
    unit: float

    @property
    def subject(self) -> str:
        return "every value" if self.wrong[self.expected != 0].double().mean() > 0.95 else "every wrong value"

    def matches(self, other: Tensor | None) -> bool:
        """Whether the wrong elements hold ``other``'s values, where those are told apart from the golden's."""
        if other is None or other.shape != self.actual.shape:
            return False
        theirs = other.cpu().double()[self.wrong]
        return alike(self.actual[self.wrong], theirs, self.unit) and not alike(
            self.expected[self.wrong], theirs, self.unit
        )


def _error(actual: Tensor, expected: Tensor, wrong: Tensor) -> _Error | None:
    if actual.shape != expected.shape or actual.is_complex() or actual.numel() > _MAX_ELEMENTS or not wrong.any():
        return None
    unit = torch.finfo(actual.dtype).eps / 2 if actual.is_floating_point() else 0.0
    return _Error(actual.detach().cpu().double(), expected.detach().cpu().double(), wrong.cpu(), unit)


def _explanations(error: _Error, around: Surroundings) -> Iterator[str]:
    """The plainest first."""
    values, golden = error.actual[error.wrong], error.expected[error.wrong]
    if not golden.isfinite().any():
        yield "the golden is NaN or infinite there, and the result differs"
    if values.isnan().all():
        yield f"{error.subject} is NaN" if len(values) > 1 else "it is NaN"
    if not values.isfinite().any():
        yield f"{error.subject} is NaN or infinite, as after an overflow"
    if not (values.isfinite().all() and golden.isfinite().all()):
        yield "NaN and infinity lie in other places than the golden's"
    if len(values) < ENOUGH:
        return
    if not values.any():
        yield f"{error.subject} is zero, as if never written"
    if error.matches(around.previous):
        yield f"{error.subject} equals the previous call's result"
    yield from _moved_blocks(error, around)
    factor = float((values * golden).sum() / golden.square().sum())
    if error.matches(error.expected * factor):
        yield f"{error.subject} is {times(factor)} the golden"
    offset = float((values - golden).mean())
    if error.matches(error.expected + offset):
        yield f"{error.subject} is {abs(offset):.4g} too {'high' if offset > 0 else 'low'}"
    if (values == values[0]).all():
        yield f"{error.subject} is {float(values[0]):.6g}"
    yield from _reordered(error)
    yield from _rounded(error)


def _moved_blocks(error: _Error, around: Surroundings) -> Iterator[str]:
    size, rank = len(around.goldens), around.rank
    name = [f"rank {each}" for each in around.names or range(size)]
    for peer, golden in enumerate(around.goldens):
        if error.matches(golden):
            yield f"{name[rank]} holds {name[peer]}'s block here"
    dims = range(error.actual.ndim) if around.blocks_along is None else [around.blocks_along]
    for dim in dims:
        if size < 2 or error.actual.shape[dim] % size:
            continue
        blocks = [_Error(*parts) for parts in zip(*(each.chunk(size, dim) for each in error[:3]), [error.unit] * size)]
        place, block = next((place, block) for place, block in enumerate(blocks) if block.wrong.any())
        length = block.actual.shape[dim]
        span = f"{_axis_name(dim, error.actual.ndim, 2)} {place * length} to {(place + 1) * length - 1}"
        for owner in sorted(range(size), key=lambda peer: peer != rank) if block.wrong.sum() >= ENOUGH else ():
            if around.goldens[owner].shape != error.actual.shape:
                continue
            for source, candidate in enumerate(around.goldens[owner].chunk(size, dim)):
                if block.matches(candidate):
                    whose = "" if owner == rank else f" for {name[owner]}"
                    yield f"{name[rank]} holds {name[source]}'s block{whose} in {span}, where {name[place]}'s belongs"


def _reordered(error: _Error) -> Iterator[str]:
    actual, expected = error.actual, error.expected
    if actual.ndim >= 2 and error.matches(expected.transpose(-1, -2).reshape(expected.shape)):
        yield "the result is the golden transposed"
    for dim in range(actual.ndim) if actual.ndim > 1 else ():
        ours, theirs, marks = (each.movedim(dim, 0).flatten(1) for each in error[:3])
        lines = marks.any(1).nonzero()[:3, 0].tolist()
        found = [int((theirs - ours[line]).abs().amax(1).argmin()) for line in lines]
        moved = [alike(ours[line], theirs[source], error.unit) and source != line for line, source in zip(lines, found)]
        if ours.shape[1] >= ENOUGH and all(moved):
            name = _axis_name(dim, actual.ndim, 1)
            yield f"{name} {lines[0]} holds the golden's {name} {found[0]}"
    values, golden = actual[error.wrong].sort().values, expected[error.wrong].sort().values
    apart = (actual - expected)[error.wrong].abs().mean()
    if (values - golden).abs().mean() <= min(2 * error.unit * golden.abs().mean(), 0.1 * apart):
        yield "the values are the right ones, in the wrong places"


def _rounded(error: _Error) -> Iterator[str]:
    finite = error.expected.isfinite() & error.actual.isfinite()
    noise = _rms((error.actual - error.expected)[finite]) / (_rms(error.expected[finite]) or 1)
    values, golden = error.actual[error.wrong], error.expected[error.wrong]
    if not error.unit or (values - golden).abs().max() > 0.25 * _rms(error.expected[finite]):
        return
    if len(values) >= 4 * ENOUGH and (values.abs() < golden.abs()).all() and noise < 2 * error.unit:
        yield "every wrong value is slightly nearer to zero, as after truncation in place of rounding"
    if len(values) >= 0.01 * finite.sum():
        for name, unit in _ROUNDINGS.items():
            if unit > error.unit and 0.2 * unit < noise < 2 * unit:
                yield f"the errors are as large as {name}'s rounding, so some step is done in a narrower type"
        yield "the errors are small and scattered, as from rounding"


def locate(wrong: Tensor, informative: Tensor | None = None) -> str | None:
    """Where the marks lie, if they keep to a region. ``informative`` marks the elements that could have been wrong."""
    if wrong.sum() == 1:
        return f"only the element at {wrong.nonzero()[0].tolist()} is wrong" if wrong.numel() > 1 else None
    spans = []
    for dim, length in enumerate(wrong.shape):
        hit = wrong.movedim(dim, 0).reshape(length, -1).any(1)
        if informative is not None and (hit | ~informative.movedim(dim, 0).reshape(length, -1).any(1)).all():
            continue
        lines = hit.nonzero()[:, 0]
        first, last, steps = int(lines[0]), int(lines[-1]), lines.diff().unique().tolist()
        count = last - first + 1
        name = _axis_name(dim, wrong.ndim, count)
        if len(steps) == 1 and steps[0] > 1 and len(lines) > 2:
            spans.append(f"one {_axis_name(dim, wrong.ndim, 1)} in every {steps[0]}, from {first}")
        elif len(lines) < 0.75 * count or count > 0.999 * length:
            continue
        elif last == length - 1 or first == 0:
            spans.append(f"the {'first' if first == 0 else 'last'} {f'{count} ' if count > 1 else ''}{name}")
        else:
            spans.append(f"{name} {first} to {last}" if count > 1 else f"{name} {first}")
    return f"the error is in only {' and '.join(spans)}" if spans else None


def _axis_name(dim: int, ndim: int, count: int) -> str:
    plural = "s" * (count > 1)
    if ndim <= 2:
        return ("element", "row", "column")[ndim - 1 + dim] + plural
    return f"dimension-{dim} slice{plural}"


def times(factor: float) -> str:
    near = Fraction(factor).limit_denominator(64)
    if abs(near - factor) > 0.004 * abs(factor) or near == 1:
        return f"{factor:.4g} times"
    if near.numerator == 1 and near.denominator in _FRACTIONS:
        return f"{_FRACTIONS[near.denominator]} of"
    return {2: "twice", -1: "the negative of"}.get(near, f"{near} times")  # type: ignore[call-overload]


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0

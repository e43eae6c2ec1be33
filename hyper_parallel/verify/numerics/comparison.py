"""The one comparison with a golden: structure, shape, dtype, non-finite values, and then a criterion.

NaN and infinity must lie where the golden's do, under every criterion. Nothing broadcasts.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from ... import torch_versions
from .. import standards
from ..standards.limits import RELATIVE_EPSILON, TURBO_ALLCLOSE
from ..standards.tolerance import Tolerance
from . import trees
from .bound import outside
from .diagnosis import Surroundings, diagnose
from .error_map import error_map

Stage = Literal["structure", "shape", "dtype", "non-finite", "values"]


@dataclass
class Result:
    """One tensor against its golden. It refers to the tensors, and does not copy them."""

    #: The first stage that failed, or None for a pass.
    failure: Stage | None = None
    #: What is wrong, to follow the tensor's name: "has shape (2, 3), not (3, 2)".
    text: str = ""
    #: Both are set once the values have been compared.
    actual: Tensor | None = field(default=None, repr=False)
    golden: Tensor | None = field(default=None, repr=False)
    #: On the CPU, it marks each wrong element. None unless values are wrong.
    wrong: Tensor | None = field(default=None, repr=False)
    #: The figures and every standard's verdict, if a standard judged.
    measured: standards.Comparison | None = None

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def proves_nothing(self) -> str | None:
        """Why a pass is no evidence, if it is none."""
        return proves_nothing([self.golden]) if self.passed and self.golden is not None else None

    def pattern(self, around: Surroundings | None = None) -> str | None:
        """One sentence on what the wrong elements hold, and where they lie."""
        return None if (sides := self._sides()) is None else diagnose(*sides, around)

    def error_map(self) -> dict[str, Any] | None:
        return None if (sides := self._sides()) is None else error_map(*sides)

    def _sides(self) -> tuple[Tensor, Tensor, Tensor] | None:
        if self.actual is None or self.golden is None or self.wrong is None or self.actual.is_complex():
            return None
        actual = self.actual if self.actual.itemsize > 1 else _numbers(self.actual)
        return actual.detach().cpu(), _numbers(self.golden), self.wrong


class Criterion(Protocol):
    def judge(self, actual: Tensor, golden: Tensor) -> Result:
        """Their shapes are equal."""


def compare_tensors(actual: Any, golden: Tensor, criterion: Criterion, dtype: torch.dtype | None = None) -> Result:
    """``dtype`` is the one that ``actual`` must have, where the golden is computed in a wider one."""
    if not isinstance(actual, Tensor):
        return Result("structure", f"is {_form(actual)}, and the golden is a tensor")
    form = compare_forms(actual.shape, actual.dtype, golden.shape, dtype or golden.dtype)
    return criterion.judge(actual, golden) if form.passed else form


def compare_forms(
    shape: Sequence[int], dtype: torch.dtype, golden_shape: Sequence[int], golden_dtype: torch.dtype
) -> Result:
    """The stages before the values, for a tensor that is not at hand as one."""
    if tuple(shape) != tuple(golden_shape):
        return Result("shape", f"has shape {tuple(shape)}, not {tuple(golden_shape)}")
    return Result() if dtype == golden_dtype else Result("dtype", f"is {dtype}, not {golden_dtype}")


def compare_trees(
    actual: Any, golden: Any, compare: Callable[[str, Tensor, Tensor], Result], root: str = "output"
) -> dict[str, Result]:
    """By path, each leaf's result; or only the first place at which the two are nested differently.

    A tuple is as good as a list. ``compare`` gets the path and both sides of each tensor or float. Other leaves must
    be equal.
    """
    if difference := _difference_in_structure(trees.plain(actual), trees.plain(golden), root):
        return dict([difference])
    ours, results = trees.named_leaves(actual, root), {}
    for path, expected in trees.named_leaves(golden, root).items():
        value = ours[path]
        if isinstance(expected, Real) and not isinstance(expected, Integral):
            value, expected = (torch.tensor(float(each), dtype=torch.float64) for each in (value, expected))
        if isinstance(expected, Tensor):
            results[path] = compare(path, value, expected)
        elif np.array_equal(value, expected):
            results[path] = Result()
        else:
            results[path] = Result("values", f"is {value!r}, and the golden is {expected!r}")
    return results


@dataclass(frozen=True)
class Within:
    """No element is further from the golden than ``bound``. With None they are equal, and -0 equals +0."""

    bound: Tensor | float | None

    def judge(self, actual: Tensor, golden: Tensor) -> Result:
        ours, theirs = _numbers(actual), _numbers(golden)
        if self._is_plainly_met(ours, theirs) or not (wrong := outside(ours, theirs, self.bound)).any():
            return Result(actual=actual, golden=golden)
        return _wrong_elements(actual, golden, wrong, self.bound)

    def _is_plainly_met(self, ours: Tensor, theirs: Tensor) -> bool:
        if self.bound is None or not (ours.is_floating_point() and ours.numel()):
            return torch.equal(ours, theirs)
        return float((ours - theirs).abs_().sub_(self.bound).max()) <= 0  # NaN, wherever it arises, is not


EXACT = Within(None)


@dataclass(frozen=True)
class SnrFloor:
    """Over the finite elements, the signal-to-noise ratio is at least ``floor_db``."""

    floor_db: float

    def judge(self, actual: Tensor, golden: Tensor) -> Result:
        result = Within(math.inf).judge(actual, golden)
        if not result.passed or (measured := snr_db(actual, golden)) >= self.floor_db:
            return result
        text = f"has an SNR of {measured:.1f} dB, below {self.floor_db:.1f}"
        return Result("values", text, actual, golden, outside(_numbers(actual), _numbers(golden), None))


@dataclass(frozen=True)
class Standard:
    """A published standard, allclose by default. ``reference`` is a trusted result in the actual's precision."""

    tolerance: Tolerance
    reference: Tensor | None = None
    equal_nan: bool = True

    def judge(self, actual: Tensor, golden: Tensor) -> Result:
        if actual.dtype != golden.dtype and not (actual.is_floating_point() or actual.is_complex()):
            if golden.is_floating_point():  # integers must be equal, whichever the standard
                return EXACT.judge(actual, golden)
            actual, golden = actual.long(), golden.long()
        expected = golden.to(actual.dtype) if self.tolerance.standard == "bit-exact" else golden
        options = {"reference": self.reference, "equal_nan": self.equal_nan, **self.tolerance.arguments()}
        return result_of(standards.compare(actual, expected, **options), actual, golden)


def result_of(measured: standards.Comparison, actual: Tensor, golden: Tensor) -> Result:
    """A standard's verdict on these tensors, with the elements that are most to blame marked."""
    if measured.passed:
        return Result(actual=actual, golden=golden, measured=measured)
    if measured.metrics.differing is None:
        return Result("dtype", measured.summary, measured=measured)
    ours, theirs = _numbers(actual), _numbers(golden)
    wrong = outside(ours, theirs, None)
    if actual.is_floating_point() or actual.is_complex():
        theirs = _numbers(golden.to(actual.dtype))
        rtol, atol = _elementwise_limits(measured)
        marks = outside(ours, theirs, atol + rtol * theirs.abs())
        wrong = marks if marks.any() else wrong if wrong.any() else ours.isnan()
    stage: Stage = "non-finite" if measured.metrics.nonfinite_mismatched else "values"
    return Result(stage, measured.summary, actual, golden, wrong, measured)


def proves_nothing(goldens: Iterable[Tensor]) -> Literal["empty", "NaN", "non-finite"] | None:
    """Why to agree with these is no evidence: they have no element, only NaN, or only NaN and infinity."""
    sized = [each for each in goldens if each.numel()]
    if any(map(finite_count, sized)):
        return None
    return "empty" if not sized else "NaN" if all(_numbers(each).isnan().all() for each in sized) else "non-finite"


def finite_count(tensor: Tensor) -> int:
    if tensor.layout != torch.strided or not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor.numel()
    return int((tensor if tensor.itemsize > 1 else _numbers(tensor)).isfinite().sum())


def snr_db(actual: Tensor, golden: Tensor) -> float:
    """Over the elements at which the golden is finite."""
    ours, theirs = _numbers(actual), _numbers(golden)
    sides = theirs, ours - theirs
    if not theirs.sum().isfinite():
        sides = theirs[finite := theirs.isfinite()], sides[1][finite]
    wide = (each if each.is_complex() else each.double() for each in sides)
    signal, noise = (float(torch.linalg.vector_norm(each).square()) for each in wide)
    if noise == 0:
        return math.inf
    return 10 * math.log10(signal / noise) if signal > 0 and noise < math.inf else -math.inf


def differing_bits(one: Tensor, other: Tensor) -> int:
    """How many elements of two tensors of one shape and dtype have other bits.

    Any NaN equals any other: which one a step gives depends on the processor, and on the element's place.
    """
    if not one.numel():
        return 0
    first, second = _bytes(one), _bytes(other)
    if torch.equal(first, second := second.to(first.device)):
        return 0
    differs = (first != second).view(-1, one.itemsize).any(1).cpu()
    if one.is_floating_point() and one.itemsize > 1:
        differs &= ~(one.isnan().cpu() & other.isnan().cpu()).reshape(-1)
    return int(differs.sum())


def same_bits(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype) == (other.shape, other.dtype) and not differing_bits(one, other)


def _wrong_elements(actual: Tensor, golden: Tensor, wrong: Tensor, bound: Tensor | float | None) -> Result:
    ours, theirs = _numbers(actual), _numbers(golden)
    special = wrong & ~(ours.isfinite() & theirs.isfinite())
    index = tuple((special if special.any() else wrong).nonzero()[0].tolist())
    text = (
        f"is wrong in {int(wrong.sum())} of {wrong.numel()} elements; "
        f"at {list(index)} it is {ours[index].item():.8g} instead of {theirs[index].item():.8g}"
    )
    if special.any():
        return Result("non-finite", text, actual, golden, wrong)
    if bound is not None:
        text += f", and rounding explains at most {float(torch.as_tensor(bound).expand(wrong.shape)[index]):.3g}"
    return Result("values", text, actual, golden, wrong)


def _elementwise_limits(measured: standards.Comparison) -> tuple[float, float]:
    """The rtol and atol beyond which an element counts as wrong, under a standard that may have none."""
    limits = measured.limits
    if not limits or "rtol" in limits:
        return limits.get("rtol", 0), limits.get("atol", 0)
    if "mare" in limits:
        rtol = limits["mare" if (measured.metrics.mare or 0) >= limits["mare"] else "mere"]
        return rtol, limits.get("small_error", rtol * RELATIVE_EPSILON)
    return TURBO_ALLCLOSE.get(measured.format, TURBO_ALLCLOSE["float16"])


def _difference_in_structure(actual: Any, golden: Any, path: str) -> tuple[str, Result] | None:
    if _form(actual) != _form(golden):
        return path, Result("structure", f"is {_form(actual)}, and the golden is {_form(golden)}")
    keys = golden if isinstance(golden, dict) else range(len(golden)) if isinstance(golden, list) else ()
    inner = (_difference_in_structure(actual[key], golden[key], f"{path}[{key!r}]") for key in keys)
    return next(filter(None, inner), None)


def _form(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {', '.join(sorted(map(repr, value))) or 'none'}"
    if isinstance(value, tuple | list):
        return f"a sequence of {len(value)}"
    if value is None or isinstance(value, Tensor):
        return "None" if value is None else "a tensor"
    return "a number" if isinstance(value, Real) else f"of type {type(value).__name__}"


def _numbers(tensor: Tensor) -> Tensor:
    """On the CPU, in the widest type of its kind. Packed FP4 stays as its bytes."""
    tensor = tensor.detach().cpu()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype == torch_versions.FP4:
        tensor = tensor.view(torch.uint8)
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.detach().view(torch.uint8) if tensor.itemsize == 1 else tensor.detach().resolve_conj().resolve_neg()
    return flat.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

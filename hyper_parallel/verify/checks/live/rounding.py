"""How far rounding alone can take a result from one device's, on a program's real values.

Real values are not the small integers of layout replay, and a sum may cancel. So the unit of error is measured: it
is how far the golden moves when each input moves by one unit in its last place.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ...numerics.comparison import EXACT, Result, Within, compare_forms, proves_nothing
from ...numerics.values import Values
from .pieces import Gathered, is_number, widened

GoldenFunction = Callable[[Sequence[Tensor]], list[Tensor]]

#: Units allowed in one element. Half types accumulate in fp32, so only stores and hops between ranks round; wider
#: types round at every addition.
_UNITS = {2: 3.0, 4: 256.0, 8: 256.0}
#: Errors of rounding are not all at their largest at once: over this many elements, their RMS gets a fifth.
_MANY = 256
_DRAWS = 3


class Reference:
    """One device's outputs for one call, and how far from each a right result can be."""

    def __init__(
        self,
        golden: GoldenFunction,
        inputs: Sequence[Gathered],
        slack: float,
        in_own_dtypes: bool,
        intermediates: Sequence[Gathered] = (),
    ) -> None:
        """``in_own_dtypes`` says that the golden can also be run in the inputs' own dtypes.

        The outputs are no more precise than the ``intermediates`` that they were computed from.
        """
        self._intermediates = [each.dtype for each in intermediates]
        self._golden, self._inputs, self._slack, self._in_own_dtypes = golden, inputs, slack, in_own_dtypes

    @cached_property
    def outputs(self) -> list[Tensor]:
        if not self._in_own_dtypes:
            return self._exact
        return self._golden([_narrowed(whole, each.dtype) for whole, each in zip(self._wholes, self._inputs)])

    @property
    def is_all_nan(self) -> bool:
        return proves_nothing(map(widened, self.outputs)) == "NaN"

    def wrong_form(self, position: int, actual: Gathered, dtype: torch.dtype | None) -> str | None:
        """``dtype`` is the one that the spec states. Otherwise only a golden in the inputs' own dtypes tells it."""
        golden = self.outputs[position]
        if dtype is None or not all(actual.shape):  # an output that is left out is empty, in any dtype
            dtype = golden.dtype if self._in_own_dtypes else actual.dtype
        return _reason(compare_forms(actual.shape, actual.dtype, golden.shape, dtype))

    def wrong_values(self, position: int, actual: Gathered) -> str | None:
        values, golden = actual.whole(), widened(self.outputs[position])
        result = EXACT.judge(values, golden)
        if result.passed or not is_number(actual.dtype):
            return _reason(result)
        # A result may be more precise than one device's.
        exact = widened(self._exact[position])
        nearest = torch.where(_distance(values, exact) < _distance(values, golden), exact, golden)
        unit, units = self._unit(position, actual), _UNITS[self._limits(actual).bits // 8] * self._slack
        result = Within(units * unit).judge(values, nearest)
        typical = float((_distance(values, nearest) / unit).square().mean().sqrt())
        if result.passed and values.numel() >= _MANY and typical > units / 5:
            return f"its errors are {typical:.3g} units of rounding on average, where {units / 5:.3g} are allowed"
        return _reason(result)

    @cached_property
    def _wholes(self) -> list[Tensor]:
        return [each.whole() for each in self._inputs]

    @cached_property
    def _exact(self) -> list[Tensor]:
        return self._in_fp64(self._wholes)

    def _in_fp64(self, wholes: Sequence[Tensor]) -> list[Tensor]:
        return self._golden(
            [
                whole.clone() if is_number(each.dtype) else _narrowed(whole, each.dtype)
                for whole, each in zip(wholes, self._inputs)
            ]
        )

    def _limits(self, actual: Gathered) -> torch.finfo:
        return max(map(torch.finfo, (actual.dtype, *self._intermediates)), key=lambda limits: limits.eps)

    def _unit(self, position: int, actual: Gathered) -> Tensor:
        limits, exact = self._limits(actual), widened(self._exact[position])
        moved = (widened(self.outputs[position]) - exact).abs()  # one device's own error
        values = Values(0)
        for _ in range(_DRAWS):
            perturbed = [_perturbed(whole, each, limits.eps, values) for whole, each in zip(self._wholes, self._inputs)]
            moved = torch.maximum(moved, (widened(self._in_fp64(perturbed)[position]) - exact).abs())
        moved = _finite(moved)
        if moved.ndim:  # a few draws can all leave one element unmoved, but not most of its row
            moved = torch.maximum(moved, moved.median(-1, keepdim=True).values)
        return moved + limits.eps * _finite(actual.magnitude()) + limits.smallest_normal * limits.eps


def replicas_agree(first: Tensor, second: Tensor, dtype: torch.dtype, slack: float) -> bool:
    """A card's kernels may add in any order, so replicas that each computed their values can differ a little."""
    if not is_number(dtype):
        return torch.equal(first, second)
    limits, sizes = torch.finfo(dtype), _finite(first.abs())
    allowed = _UNITS[limits.bits // 8] * slack * limits.eps * (sizes + sizes.median())
    return Within(allowed).judge(second, first).passed


def _reason(result: Result) -> str | None:
    return None if result.passed else f"it {result.text}"


def _distance(first: Tensor, second: Tensor) -> Tensor:
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _perturbed(whole: Tensor, tensor: Gathered, eps: float, values: Values) -> Tensor:
    if not is_number(tensor.dtype):
        return whole
    return whole + eps * _finite(tensor.magnitude()) * values.of_dtype(whole.shape, torch.float32)


def _narrowed(whole: Tensor, dtype: torch.dtype) -> Tensor:
    return whole.view(dtype).clone() if dtype.is_floating_point and not is_number(dtype) else whole.to(dtype, copy=True)

"""How far rounding alone can take a result from one device's, on a program's real values.

Real values are not the small integers of layout replay, and a sum may cancel. So the unit of error is measured: it
is how far the golden moves when each input moves by one unit in its last place.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from .pieces import Spread, is_number, widened

Golden = Callable[[Sequence[Tensor]], list[Tensor]]

#: Units allowed in one element. Half types accumulate in fp32, so only stores and hops between ranks round; wider
#: types round at every addition.
_UNITS = {2: 3.0, 4: 256.0, 8: 256.0}
#: Errors of rounding are not all at their largest at once: over this many elements, their RMS gets a fifth.
_MANY = 256
_DRAWS = 3


class Reference:
    """One device's outputs for one call, and how far from each a right result can be."""

    def __init__(
        self, golden: Golden, inputs: Sequence[Spread], slack: float, native: bool, via: Sequence[Spread] = ()
    ) -> None:
        """``native`` says that the golden can also be run in the inputs' own dtypes.

        The outputs are no more precise than the tensors ``via`` which they came.
        """
        self._via = [each.dtype for each in via]
        self._golden, self._inputs, self._slack, self._native = golden, inputs, slack, native

    @cached_property
    def outputs(self) -> list[Tensor]:
        if not self._native:
            return self._exact
        return self._golden([_narrowed(whole, each.dtype) for whole, each in zip(self._wholes, self._inputs)])

    def mismatch(self, position: int, actual: Spread) -> str | None:
        got, wanted = actual.whole(), widened(self.outputs[position])
        off = (got != wanted) & ~(got.isnan() & wanted.isnan())
        if off.any() and is_number(actual.dtype):
            error = torch.minimum(*[_distance(got, each) for each in (wanted, widened(self._exact[position]))])
            unit = self._unit(position, actual)
            units = _UNITS[self._limits(actual).bits // 8] * self._slack
            off &= error > units * unit
            typical = float((error / unit).square().mean().sqrt())
            if not off.any() and got.numel() >= _MANY and typical > units / 5:
                return f"its errors are {typical:.3g} units of rounding on average, where {units / 5:.3g} are allowed"
        if not off.any():
            return None
        index = tuple(off.nonzero()[0].tolist())
        return (
            f"{int(off.sum())} of {off.numel()} elements differ by more than rounding; "
            f"at {list(index)} it is {got[index].item():.6g}, and on one device {wanted[index].item():.6g}"
        )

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

    def _limits(self, actual: Spread) -> torch.finfo:
        return max(map(torch.finfo, (actual.dtype, *self._via)), key=lambda limits: limits.eps)

    def _unit(self, position: int, actual: Spread) -> Tensor:
        limits, exact = self._limits(actual), widened(self._exact[position])
        moved = (widened(self.outputs[position]) - exact).abs()  # one device's own error
        generator = torch.Generator().manual_seed(0)
        for _ in range(_DRAWS):
            nudged = [_nudged(whole, each, limits.eps, generator) for whole, each in zip(self._wholes, self._inputs)]
            moved = torch.maximum(moved, (widened(self._in_fp64(nudged)[position]) - exact).abs())
        moved = _finite(moved)
        if moved.ndim:  # a few draws can all leave one element still, but not most of its row
            moved = torch.maximum(moved, moved.median(-1, keepdim=True).values)
        return moved + limits.eps * _finite(actual.magnitude()) + limits.smallest_normal * limits.eps


def replicas_agree(first: Tensor, second: Tensor, dtype: torch.dtype, slack: float) -> bool:
    """A card's kernels may add in any order, so replicas that each computed their values can differ a little."""
    if not is_number(dtype):
        return torch.equal(first, second)
    limits, sizes = torch.finfo(dtype), _finite(first.abs())
    allowed = _UNITS[limits.bits // 8] * slack * limits.eps * (sizes + sizes.median())
    return bool((_distance(first, second) <= allowed).all())


def _distance(first: Tensor, second: Tensor) -> Tensor:
    same = (first == second) | (first.isnan() & second.isnan())
    return (first - second).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _finite(values: Tensor) -> Tensor:
    return values.nan_to_num(0, 0, 0)


def _nudged(whole: Tensor, spread: Spread, eps: float, generator: torch.Generator) -> Tensor:
    if not is_number(spread.dtype):
        return whole
    return whole + eps * _finite(spread.magnitude()) * torch.randn(whole.shape, generator=generator)


def _narrowed(whole: Tensor, dtype: torch.dtype) -> Tensor:
    return whole.view(dtype).clone() if dtype.is_floating_point and not is_number(dtype) else whole.to(dtype, copy=True)

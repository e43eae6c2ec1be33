"""Draws the calls of a case: every rank's operands, at one shape, for one question."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ....numerics import inputs
from ....specs.kernels import KernelSpec, Tensors
from ..cases import rounded_up
from ..declared import Declared
from .calls import SIGNED, WELL_CONDITIONED, Call

_WIDEST_IDENTITY = 600
_MAX_SELECTIONS = 16
_LARGE_GRADIENT = 4096


@dataclass
class Draw:
    spec: KernelSpec
    declared: Declared
    sizes: dict[str, int]  # one rank's
    ranks: int
    dtype: torch.dtype
    generator: torch.Generator
    #: Lay the communication bare: every weight only copies columns of x1.
    bare: bool = False

    def __post_init__(self) -> None:
        if self.bare and self.spec.matmul and not self.declared.shapes:
            # What travels is x1 before a gather, and the product before a reduction. The other length is free.
            free, travels = ("n", "k") if self.spec.matmul == "after" else ("k", "n")
            multiple = self.declared.multiple_of.get(free, 1)
            wanted = rounded_up(min(self.sizes[travels], _WIDEST_IDENTITY), multiple)
            self.sizes = {**self.sizes, free: max(wanted, self.sizes[free])}

    def at(self, sizes: dict[str, int]) -> "Draw":
        return replace(self, sizes=sizes)

    def covering(self) -> Iterator[Call]:
        """Exact calls that together leave no element of any operand unused."""
        if self.spec.matmul and not self.bare:
            for operands in inputs.small_integers(self.ranks, *self._mkn, self.spec.reduces, self.generator):
                yield self._call("small integers", *operands)
            return
        label = "values that name their rank and position"
        shape, summed = self._shapes[0], self.ranks if self.spec.reduces else 1
        if not self.spec.matmul:
            for values in inputs.identifying((len(self._shapes), *shape), summed, self.generator):
                yield self._call(label, *values)
            return
        _, k, n = self._mkn
        # The last columns first, where tails lie.
        starts = [*range(k - n, 0, -n), 0][: _MAX_SELECTIONS if self.spec.matmul == "after" else 1]
        weight = "an identity weight" if n == k else "a weight that copies columns"
        passes = inputs.identifying(shape, summed, self.generator)
        for values in islice(passes, 1) if len(starts) > 2 else passes:
            for start in starts:
                yield self._call(
                    f"{label}, and {weight}", values, inputs.selection(k, n, start).expand(self.ranks, k, n)
                )

    def exact(self, **changes: Any) -> Call:
        """New values each time."""
        return replace(next(self.covering()), **changes)

    def signed(self, **changes: Any) -> Call:
        if self.bare:
            return self.exact(**changes)
        operands = (inputs.signed_random(shape, self.dtype, self.generator) for shape in self._shapes)
        return replace(self._call("signed random values", *operands), exact=False, values=SIGNED, **changes)

    def well_conditioned(self, **changes: Any) -> Call:
        if self.bare:
            return self.exact(**changes)
        k = self.sizes["k"] if self.spec.matmul else 1
        operands = (inputs.well_conditioned(shape, k, self.dtype, self.generator) for shape in self._shapes)
        return replace(self._call("positive random values", *operands), exact=False, values=WELL_CONDITIONED, **changes)

    def cancelling(self, exact: bool) -> Call:
        if self.bare or not self.spec.matmul:
            return self.exact() if exact else self.signed()
        if exact:
            operands = inputs.cancelling_integers(self.ranks, *self._mkn, self.generator)
            return self._call("integers whose running sum only fp32 holds", *operands)
        operands = inputs.cancelling_random(self.ranks, *self._mkn, self.dtype, self.generator)
        return replace(self._call("random values that cancel", *operands), exact=False)

    def with_gradients(self, call: Call) -> Call:
        """For an exact call they are thinned until every input's gradient is exact too."""
        shape = (self.ranks, self.spec.results, *call.goldens[0][0].shape)
        if call.exact:
            values = inputs.signed_integers(shape, 1, self.generator)
        else:
            values = inputs.signed_random(shape, self.dtype, self.generator)
        while True:
            shared = values[:1].expand(shape) if self.spec.replicated and self.spec.matmul else values
            call = replace(call, gradients=[tuple(own) for own in shared])
            if (
                not call.exact
                or max(float(each.max()) for own in call.gradient_terms for each in own) <= inputs.EXACT_LIMIT
            ):
                return call
            values = values * (torch.rand(shape, generator=self.generator) < 0.6)

    def with_cancelling_gradients(self) -> Call:
        """The weight's gradient sums over rows. A block's first adds a large term, which only its last takes back."""
        call = self.exact(label="a gradient whose running sum only fp32 holds")
        last = self.sizes["m"] // (self.ranks if self.spec.scattered else 1) - 1
        for x1, _ in call.inputs:
            x1[last] = x1[0]
        gradients: list[Tensors] = [(own[0].clone(),) for own in self.with_gradients(call).gradients or ()]
        for rank, (gradient,) in enumerate(gradients if last else ()):
            gradient[0] = gradient[last] = 0
            if rank == 0 or self.spec.replicated:
                gradient[0, 0], gradient[last, 0] = _LARGE_GRADIENT, -_LARGE_GRADIENT
        return replace(call, gradients=gradients)

    @property
    def _shapes(self) -> list[tuple[int, ...]]:
        return [(self.ranks, *shape) for shape in self.spec.shapes(self.sizes)]

    @property
    def _mkn(self) -> tuple[int, int, int]:
        return self.sizes["m"], self.sizes["k"], self.sizes["n"]

    def _call(self, label: str, *stacked: Tensor) -> Call:
        return Call(self.spec, self.dtype, label, list(zip(*stacked)))

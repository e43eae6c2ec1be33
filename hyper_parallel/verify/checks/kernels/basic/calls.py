"""One call of a kernel on one group of ranks, and what each rank must return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from ....numerics.bound import rounding_bound
from ....specs.kernels import KernelSpec, Tensors
from ..messages import Packed
from .on_rank import Order

SIGNED, WELL_CONDITIONED = "signed", "well-conditioned"


@dataclass
class Call:
    spec: KernelSpec
    dtype: torch.dtype
    label: str
    inputs: list[Tensors]  # by the rank's place in the group
    #: Whether the inputs leave nothing to round. Otherwise the bound, or a standard, judges.
    exact: bool = True
    #: SIGNED or WELL_CONDITIONED, for a call that the published standards apply to.
    values: str | None = None
    #: Whether the unfused baseline runs on the same inputs.
    with_baseline: bool = False
    #: How each operand lies in memory: "contiguous", "transposed", "padded", "spaced" or "offset".
    layouts: Sequence[str] = ()
    #: Whether every other rank's operands are contiguous all the same.
    alternates: bool = False
    #: The operands that are the previous call's tensors, with their new values written in place.
    in_place: Sequence[int] = ()
    #: Seconds by which a rank of the group comes late.
    delays: dict[int, float] = field(default_factory=dict)
    #: Whether it has the previous call's inputs, and so must give its bits.
    repeats: bool = False
    #: For backward: by rank, the gradient of each result.
    gradients: list[Tensors] | None = None
    #: The operands that need no gradient.
    frozen: Sequence[int] = ()
    gradient_layout: str = "contiguous"
    #: Whether the gradients are those of a second backward.
    twice: bool = False
    #: Whether some results are beyond the dtype's range, and so must be infinite.
    overflows: bool = False

    def order(self, place: int) -> Order:
        gradients = None if self.gradients is None else self._packed(self.gradients[place])
        return Order(
            self.spec,
            self._packed(self.inputs[place]),
            () if self.alternates and place % 2 else self.layouts,
            self.in_place,
            self.delays.get(place, 0),
            self.with_baseline,
            gradients,
            self.frozen,
            self.gradient_layout,
            self.twice,
        )

    def _packed(self, tensors: Tensors) -> list[Packed]:
        return [Packed.of(tensor.to(self.dtype)) for tensor in tensors]

    @cached_property
    def goldens(self) -> list[Tensors]:
        goldens = self.spec.golden(self.inputs)
        return [tuple(each.to(self.dtype).double() for each in own) for own in goldens] if self.overflows else goldens

    @cached_property
    def bounds(self) -> list[Tensor] | None:
        """By rank, the error that rounding explains in the first output. None where there may be none."""
        spec, size = self.spec, len(self.inputs)
        roundings = bool(spec.matmul) + (size - 1) * spec.reduces
        if self.exact or not roundings:
            return None
        finite = [tuple(tensor.nan_to_num(0, 0, 0) for tensor in own) for own in self.inputs]
        terms = [own[0] for own in spec.golden([tuple(map(torch.abs, own)) for own in finite])]
        if spec.reduces:
            partials = spec.collective.golden([spec.sent(own)[0].abs() for own in finite])
        else:
            partials = [own[0].abs() for own in spec.golden(finite)]
        steps = finite[0][0].shape[1] + size - 1 if spec.matmul else 0
        return [rounding_bound(*own, roundings, self.dtype) for own in zip(terms, [steps] * size, partials)]

    @cached_property
    def input_gradients(self) -> list[Tensors]:
        assert self.gradients is not None
        return backward(self.spec, self.inputs, self.gradients)

    @cached_property
    def gradient_terms(self) -> list[Tensors]:
        """The sum of the absolute terms of each input's gradient."""
        assert self.gradients is not None
        absolute = ([tuple(map(torch.abs, own)) for own in each] for each in (self.inputs, self.gradients))
        return backward(self.spec, *absolute)

    def gradient_bound(self, rank: int, operand: int) -> Tensor | None:
        if self.exact:
            return None
        size, terms = len(self.inputs), self.gradient_terms[rank][operand]
        steps = size * max(length for tensor in self.inputs[0] for length in tensor.shape)
        return rounding_bound(terms, steps, terms, size + 1, self.dtype)


def backward(spec: KernelSpec, inputs: Sequence[Tensors], gradients: Sequence[Tensors]) -> list[Tensors]:
    leaves = [tuple(tensor.clone().requires_grad_() for tensor in own) for own in inputs]
    with torch.enable_grad():
        pairs = list(zip(spec.golden(leaves), gradients))
        # A replicated product is one value, as on one device: its gradient counts once.
        counted = pairs[:1] if spec.replicated and spec.matmul else pairs
        loss = sum((output * gradient).sum() for own in counted for output, gradient in zip(*own))
        assert isinstance(loss, Tensor)
        flat = iter(torch.autograd.grad(loss, [leaf for own in leaves for leaf in own]))
    return [tuple(next(flat) for _ in own) for own in leaves]

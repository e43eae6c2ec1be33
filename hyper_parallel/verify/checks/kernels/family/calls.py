"""One call of a kernel on one group of ranks: what each is given, and what it must return."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ....specs.family import STORED, FamilySpec, Operands, Outputs
from ..messages import Packed
from .on_rank import Order

#: The same on all ranks, as a replicated parameter is.
SHARED = ("bias", "residual", "gamma")


@dataclass
class Call:
    spec: FamilySpec
    label: str
    #: Whether the inputs leave nothing to round.
    exact: bool
    #: By rank: the arguments; their values in fp64; and those values before they were quantised.
    given: list[Operands] = field(default_factory=list)
    meant: list[Operands] = field(default_factory=list)
    unquantised: list[Operands] = field(default_factory=list)
    #: For backward: by rank, the gradient of each result.
    seeds: list[Outputs] | None = None
    delays: dict[int, float] = field(default_factory=dict)
    #: How the tensors lie in memory, by turns among the ranks.
    layouts: Sequence[str] = ("contiguous",)
    #: The operands that need no gradient.
    frozen: Sequence[str] = ()
    #: Whether the gradients are those of a second backward.
    twice: bool = False
    #: Whether it has the previous call's inputs, and so must give its bits.
    repeats: bool = False

    def order(self, place: int) -> Order:
        given = {
            name: Packed.of(each) if isinstance(each, Tensor) else each for name, each in self.given[place].items()
        }
        seeds = None if self.seeds is None else [Packed.of(seed) for seed in self.seeds[place]]
        layout = self.layouts[place % len(self.layouts)]
        return Order(given, seeds, self.delays.get(place, 0), layout, self.frozen, self.twice)

    @cached_property
    def goldens(self) -> list[Outputs]:
        return self.results_for(self.meant)

    @cached_property
    def terms(self) -> list[Tensor]:
        """The sum of the absolute terms of each element of the first output."""
        return [own[0] for own in self.results_for(_absolute(self.meant))]

    @property
    def differentiable(self) -> list[str]:
        return [name for name, value in self.meant[0].items() if _is_real(value) and name not in (STORED, *self.frozen)]

    def gradients(self) -> dict[str, list[Tensor]]:
        assert self.seeds is not None
        return self._backward(self.meant, self.seeds)

    def gradient_terms(self) -> dict[str, list[Tensor]]:
        """The sum of the absolute terms of each element of each gradient."""
        assert self.seeds is not None
        return self._backward(_absolute(self.meant), [tuple(map(torch.abs, own)) for own in self.seeds])

    def _backward(self, inputs: list[Operands], seeds: list[Outputs]) -> dict[str, list[Tensor]]:
        """Of the sum of all ranks' losses; but a replicated result counts once."""
        names = self.differentiable
        ranks = [own | {name: own[name].clone().requires_grad_() for name in names} for own in inputs]
        with torch.enable_grad():
            losses = torch.stack(
                [
                    torch.stack([(output * seed).sum() for output, seed in zip(*own)]).sum()
                    for own in zip(self.results_for(ranks), seeds)
                ]
            )
            for place, own in enumerate(ranks):
                loss = losses[place] if self.spec.replicated else losses.sum()
                loss.backward(inputs=[own[name] for name in names], retain_graph=True)
        return {name: [own[name].grad for own in ranks] for name in names}

    def results_for(self, ranks: list[Operands]) -> list[Outputs]:
        return [self.spec.golden(ranks, rank) for rank in range(len(ranks))]


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_floating_point


def _absolute(ranks: list[Operands]) -> list[Operands]:
    return [{name: abs(each) if _is_real(each) else each for name, each in own.items()} for own in ranks]

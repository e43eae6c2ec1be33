"""One call of a kernel on one group of ranks: what each is given, what it must return, and how far off it may be."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...numerics.bound import rounding_bound
from ...specs import Fusion, OpSpec
from ...specs.collectives import Tensors
from ...specs.fusion import Arguments, Exchange, Result, Role
from .formats import Scheme
from .messages import Manner, Packed, Request, Returned, Value

SIGNED, WELL_CONDITIONED = "signed", "well-conditioned"


@dataclass
class Call:
    spec: OpSpec
    dtype: torch.dtype
    label: str
    #: By the rank's place in the group. Tensors of values are in fp64, and their dtype or format holds them exactly.
    reference_inputs: list[Arguments]
    scheme: Scheme | None = None
    #: Whether the inputs leave nothing to round. Otherwise the bound, or a standard, judges.
    exact: bool = True
    #: SIGNED or WELL_CONDITIONED, for a call that the published standards apply to.
    values: str | None = None
    #: The inputs before they were quantised.
    unquantised: list[Arguments] | None = None
    #: Whether the product is zero but for rounding, so that it has no signal-to-noise ratio.
    cancels: bool = False
    #: Whether some results are beyond the dtype's range, and so must be infinite.
    overflows: bool = False
    #: Whether it has the previous call's inputs, and so must give its bits.
    repeats: bool = False
    #: For backward: by rank, the gradient of each result.
    grad_outputs: list[Tensors] | None = None
    manner: Manner = field(default_factory=Manner)
    #: One rank's, as they were drawn, with its experts and their top-k.
    sizes: Mapping[str, int] = field(default_factory=dict)
    has_empty_expert: bool = False
    #: The operands that the kernel gets in fp32.
    wide: Sequence[str] = ()
    #: The keywords that turn tensors on their way to the kernel and back. Everything else here sees them unturned.
    forms: Mapping[str, Any] = field(default_factory=dict)
    #: After how many terms the kernel may round a sum.
    rounds_every: int | None = None

    @property
    def fusion(self) -> Fusion:
        return fusion_of(self.spec)

    def noting(self, note: str, **manner: Any) -> "Call":
        return replace(self, label=f"{self.label}; {note}", manner=replace(self.manner, **manner))

    def changed(self, label: str, names: Sequence[str], change: Callable[[Tensor], Tensor], **rest: Any) -> "Call":
        return replace(self, label=label, reference_inputs=_mapped(self.reference_inputs, names, change), **rest)

    def names(self, *roles: Role) -> list[str]:
        """Of the operands that it passes: those with these roles, or else all that hold values."""
        operands = self.fusion.with_role(*(roles or set(Role) - {Role.ROUTING}))
        return [each.name for each in operands if each.name in self.reference_inputs[0]]

    def inputs(self, place: int) -> Arguments:
        """As the kernel gets them."""
        own = self.reference_inputs[place]
        stored = {name: own[name].to(torch.float32 if name in self.wide else self.dtype) for name in self.names()}
        for name, k_dim in self.scheme.k_dims(self.fusion.positional).items() if self.scheme else ():
            assert self.scheme is not None
            stored[name] = self.scheme.stored(own[name], k_dim)
            stored[f"{name}_scale"] = self.scheme.stored_scale(own[f"{name}_scale"])
        turned = {name: self._turned(each, name) for name, each in (own | stored).items() if isinstance(each, Tensor)}
        return own | turned | dict(self.forms)

    def unturned(self, returned: Returned) -> Returned:
        def back(value: Value, name: str = "") -> Value:
            return Packed.of(self._turned(value.tensor(), name)) if isinstance(value, Packed) else value

        if not self.forms:
            return returned
        gradients = returned.gradients and {name: back(each, name) for name, each in returned.gradients.items()}
        return replace(returned, outputs=list(map(back, returned.outputs)), gradients=gradients)

    def _turned(self, tensor: Tensor, name: str = "") -> Tensor:
        """An operand, its scale or, with no name, a result. Twice is as it was."""
        weight, name = self.fusion.weight, name.removesuffix("_scale")
        if weight and name == weight.name:
            return tensor.mT if f"trans_{name}" in self.forms and tensor.ndim > 1 else tensor
        return tensor.transpose(0, 1) if "sequence_dim" in self.forms and tensor.ndim == 3 else tensor

    def request(self, place: int) -> Request:
        arguments = {
            name: Packed.of(own) if isinstance(own, Tensor) else own for name, own in self.inputs(place).items()
        }
        gradients = self.grad_outputs[place] if self.grad_outputs else ()
        packed = [Packed.of(self._turned(each).to(self.dtype)) for each in gradients]
        # The vendor's kernels return more, as a dispatch does its routing.
        looked_at = None if self.fusion.basic else len(self.results)
        return Request(self.spec.name, arguments, packed or None, self.manner, place, looked_at)

    @property
    def results(self) -> list[Result]:
        quantises = self.reference_inputs[0].get("quantise")
        return [each for each in self.fusion.results if quantises or each is not Result.ROW_SCALES]

    @property
    def required(self) -> int:
        """How many results a kernel must return."""
        return sum(each is not Result.MOVED_IF_WANTED for each in self.results)

    def joins(self, output: int) -> int | None:
        """The dimension of an output along which the ranks' blocks lie, if they do."""
        joins = None if self.fusion.sums_on_arrival and not output else self.fusion.exchange.joins
        return None if joins is None else joins % self.goldens[0][output].ndim

    def results_of(self, inputs: Sequence[Arguments], exchange: Exchange | None = None) -> list[Tensors]:
        """Dispatched rows are as they were before any quantising, and have no padding."""
        if Result.EXPERT_ROWS not in self.fusion.results:
            return self.fusion.golden(inputs, exchange)
        results = self.fusion.golden([own | {"quantise": False} for own in inputs])
        return [(rows[: int(counts.sum())], counts) for rows, counts in results]

    def compute_ahead(self) -> None:
        """What its judge will ask for."""
        _ = self.goldens, self.bounds, self.grad_outputs and (self.gradients, self.gradient_terms)

    @cached_property
    def goldens(self) -> list[Tensors]:
        goldens = self.results_of(self.reference_inputs)
        return [tuple(each.to(self.dtype).double() for each in own) for own in goldens] if self.overflows else goldens

    @cached_property
    def sent(self) -> list[Tensors]:
        """What each rank hands to the collective."""
        return self.fusion.sent(self.reference_inputs)

    @property
    def roundings(self) -> int:
        """The most that a right kernel makes in one element of the first output: the product, each hop, each term."""
        fusion, hops = self.fusion, len(self.reference_inputs) - 1
        sums = fusion.exchange.sums or (fusion.sums_on_arrival and fusion.weight is not None)
        terms = 2 * len(self.names(Role.TERM)) + 4 * len(self.names(Role.EXPERTS))
        return fusion.computes + hops * sums + terms + self._chunks(self._k)

    @property
    def _k(self) -> int:
        return self.reference_inputs[0][self.fusion.weight.name].shape[-2] if self.fusion.weight else 0

    def _chunks(self, terms: int) -> int:
        """The further roundings that the kernel has declared: of each chunk, and of the running sum."""
        return 2 * ((terms - 1) // self.rounds_every) if self.rounds_every and terms else 0

    @cached_property
    def terms(self) -> list[Tensor]:
        """By rank, the sum of the absolute terms of each element of the first output."""
        return [own[0] for own in self.results_of(_mapped(self._finite, self.names(), torch.abs))]

    @cached_property
    def partials(self) -> list[Tensor]:
        """Likewise of the parts that a right kernel may round: each rank's product, and each term that is added."""
        if self.fusion.sums_on_arrival:
            return self.terms

        def absolute_sum(sent: Sequence[Tensors]) -> list[Tensors]:
            return self.fusion.exchange.golden([(own[0].abs(),) for own in sent])

        added = self.names(Role.TERM)
        without = _mapped(self._finite, added, torch.zeros_like)
        parts = [own[0].abs() for own in self.results_of(without, absolute_sum if self.fusion.exchange.sums else None)]
        if added:
            alone = _mapped(_mapped(self._finite, added, torch.abs), self.names(Role.INPUT), torch.zeros_like)
            parts = [part + own[0] for part, own in zip(parts, self.results_of(alone))]
        return parts

    @cached_property
    def bounds(self) -> list[Tensor] | None:
        """By rank, the error that rounding explains in the first output. None where there may be none."""
        if self.exact or not self.roundings:
            return None
        steps = self.roundings - 1 + self._k if self._k else 0
        pairs = zip(self.terms, self.terms if self._chunks(self._k) else self.partials)
        return [rounding_bound(terms, steps, partials, self.roundings, self.dtype) for terms, partials in pairs]

    @property
    def counts_once(self) -> bool:
        """A replicated product is one value, as on one device: every rank has the same gradient of it."""
        return self.fusion.replicated and self.fusion.computes

    @cached_property
    def gradients(self) -> dict[str, list[Tensor]]:
        """By operand, and then by rank."""
        assert self.grad_outputs is not None
        return self._backward(self.reference_inputs, self.grad_outputs)

    @cached_property
    def gradient_terms(self) -> dict[str, list[Tensor]]:
        """The sum of the absolute terms of each element of each gradient."""
        absolute = [tuple(map(torch.abs, own)) for own in self.grad_outputs or ()]
        return self._backward(_mapped(self.reference_inputs, self.names(), torch.abs), absolute)

    def gradient_bounds(self, name: str) -> list[Tensor]:
        shapes = [own[each].shape for own in self.reference_inputs for each in self.names()]
        size, longest = len(self.reference_inputs), max(max(prod(shape[:-1]), shape[-1]) for shape in shapes)
        roundings = size + 1 + 4 * len(self.names(Role.EXPERTS)) + self._chunks(size * longest)
        return [rounding_bound(own, size * longest, own, roundings, self.dtype) for own in self.gradient_terms[name]]

    @cached_property
    def _finite(self) -> list[Arguments]:
        if self.exact or self.values:
            return self.reference_inputs
        return _mapped(self.reference_inputs, self.names(), lambda each: each.nan_to_num(0, 0, 0))

    @torch.enable_grad()
    def _backward(self, inputs: list[Arguments], grad_outputs: list[Tensors]) -> dict[str, list[Tensor]]:
        names = self.names()
        leaves = _mapped(inputs, names, lambda each: each.clone().requires_grad_())
        counted = list(zip(self.results_of(leaves), grad_outputs))[: 1 if self.counts_once else None]
        loss = torch.stack([(output * gradient).sum() for own in counted for output, gradient in zip(*own)]).sum()
        flat = iter(torch.autograd.grad(loss, [own[name] for name in names for own in leaves], materialize_grads=True))
        found = {name: [next(flat) for _ in leaves] for name in names}
        copies = [each.name for each in self.fusion.operands if each.shared and self.counts_once]
        return {name: own[:1] * len(own) if name in copies else own for name, own in found.items()}


class Part(NamedTuple):
    """One group's share of a trial: its ranks, and the calls that they make back to back."""

    members: tuple[int, ...]
    calls: list[Call]


def fusion_of(spec: OpSpec) -> Fusion:
    assert spec.fusion is not None
    return spec.fusion


def _mapped(ranks: Sequence[Arguments], names: Sequence[str], change: Callable[[Tensor], Tensor]) -> list[Arguments]:
    return [own | {name: change(own[name]) for name in names} for own in ranks]

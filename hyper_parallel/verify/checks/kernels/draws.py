"""Draws the calls of a case: every rank's operands, at one shape, for one question. Operands go by their roles."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from math import ceil, prod

import torch
from torch import Tensor

from ...numerics import products
from ...numerics.values import EXACT_LIMIT, Values
from ...specs import OpSpec
from ...specs.fusion import Arguments, Operand, Role
from ...specs.quantised import stretched
from .calls import SIGNED, WELL_CONDITIONED, Call, fusion_of
from .choices import DTYPE, USUAL, Choices, by_operand
from .declared import Declared
from .formats import Scheme

_WIDEST_IDENTITY = 600
_MAX_SELECTIONS = 16
_LARGE_GRADIENT = 4096
_FORMS = {"trans_x2": True, "trans_weight": True, "sequence_dim": 0, "gather_output": False}

#: By operand, the values of all ranks along a first dimension.
Stacks = dict[str, Tensor]


@dataclass
class Draw:
    spec: OpSpec
    #: One rank's, with "b" if there is a batch. With experts, m is the mean number of tokens on a rank.
    sizes: Mapping[str, int]
    ranks: int
    dtype: torch.dtype
    values: Values
    declared: Declared = field(default_factory=Declared)
    #: Leave only the communication: weights copy columns, gains are one, and nothing is added.
    copying: bool = False
    scheme: Scheme | None = None
    routing: str = "skewed"
    #: The optional keywords that each call passes.
    keywords: Sequence[str] = ()
    by_standard: bool = False
    choices: Choices = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.fusion, sizes = fusion_of(self.spec), dict(self.sizes)
        self._has_empty_expert = False
        largest = self.declared.largest
        experts, top_k = (self.choices.get(name, usual) for name, usual in USUAL.items())
        self.experts = max(min(experts, largest.get("experts", experts * self.ranks) // self.ranks), 1)
        self.top_k = min(top_k, largest.get("top_k", top_k), self.experts * self.ranks)
        if self.copying and self.fusion.weight and not self.declared.shapes:
            # What travels is x1, or else the product. The other length is free, and made as long.
            k, n = self.fusion.weight.shape(self._all(sizes))[-2:]
            free, travels = ("k", n) if self.fusion.multiplies_first else ("n", k)
            wanted = min(travels, _WIDEST_IDENTITY) if travels < 2 * _WIDEST_IDENTITY else 1
            wanted = rounded_up(wanted, self.declared.multiple_of.get(free, 1))
            sizes[free] = max(wanted, sizes[free]) if wanted <= self.declared.largest.get(free, wanted) else sizes[free]
        if self.scheme and self.scheme.format == "fp4" and sizes["k"] % 2:
            sizes["k"] = rounded_up(sizes["k"], 2 * self.declared.multiple_of.get("k", 1))
        self.sizes = sizes

    def covering(self) -> Iterator[Call]:
        """Exact calls that together leave no element of any operand unused."""
        routed = self.routed()
        shapes, weight = self.shapes(routed), self.fusion.weight
        if weight and not self.copying:
            sums = self.fusion.exchange.sums or self.fusion.sums_on_arrival
            for pair in products.small_integers(self.values, *self._as_matrices(shapes), sums):
                yield self._kept_exact(routed, self._from_matrices(shapes, *pair))
            return
        names = [each.name for each in self.fusion.with_role(Role.INPUT)]
        passes = self._identifying((len(names), *shapes[names[0]]))
        label = "values that name their rank and position"
        if not weight:
            yield from (self.call(label, routed, dict(zip(names, own))) for own in passes)
            return
        k, n = shapes[weight.name][-2:]
        starts = [*range(k - n, 0, -n), 0][: 1 if self.fusion.multiplies_first else None]  # from the tail
        starts = starts[:: ceil(len(starts) / _MAX_SELECTIONS)]
        label += ", and an identity weight" if n == k else ", and a weight that copies columns"
        for (x1,) in islice(passes, 1 if len(starts) > 2 else None):
            for start in starts:
                x2 = products.selection(k, n, start).expand(shapes[weight.name])
                yield self.call(label, routed, {names[0]: x1, weight.name: x2})

    def exact(self, label: str = "") -> Call:
        """New values each time."""
        call = next(self.covering())
        return replace(call, label=label) if label else call

    def signed(self) -> Call:
        def uneven(shape: Sequence[int]) -> Tensor:
            return torch.stack([self.values.uneven(shape[1:]) for _ in range(self.ranks)]).to(self.dtype).double()

        draw = uneven if self.scheme else lambda shape: self.values.signed(shape, self.dtype)
        return self._random("signed random values", SIGNED, draw)

    def well_conditioned(self) -> Call:
        terms = self.sizes["k"] if self.fusion.weight else 1
        label = "positive random values"
        return self._random(label, WELL_CONDITIONED, lambda shape: self.values.positive(shape, self.dtype, terms))

    def cancelling(self, exact: bool) -> Call:
        if self.copying or self.scheme or not self.fusion.weight:
            return self.exact() if exact else self.signed()
        shapes = self.shapes(routed := self.routed())
        if exact:
            pair = products.cancelling_integers(self.values, *self._as_matrices(shapes))
            return self.call("integers whose running sum only fp32 holds", routed, self._from_matrices(shapes, *pair))
        pair = products.cancelling_random(self.values, *self._as_matrices(shapes), self.dtype)
        call = self.call("random values that cancel", routed, self._from_matrices(shapes, *pair), exact=False)
        return replace(call, cancels=True)

    def with_backward(self, call: Call | None = None, layout: str = "contiguous") -> Call:
        """By default a new exact call, whose gradients are thinned until every input's gradient is exact too."""
        call = call or (self.exact() if self.spec.exact else replace(self.signed(), values=None))
        values, is_exact = self.values, call.exact

        def drawn(like: Tensor) -> Tensor:
            return values.nonzero_integers(like.shape, 1) if is_exact else values.signed(like.shape, self.dtype)

        gradients = [tuple(map(drawn, own[: call.required])) for own in call.goldens]
        call = replace(call, manner=replace(call.manner, gradient_layout=layout))
        if layout == "expanded":  # thinning would make its rows differ
            call = replace(call, exact=False)
            gradients = [
                tuple(each.flatten(0, -2)[0].expand(each.shape) if each.numel() else each for each in own)
                for own in gradients
            ]
        while True:
            call = replace(call, grad_outputs=gradients[:1] * self.ranks if call.counts_once else gradients)
            if not call.exact or (most := max(map(_largest, call.gradient_terms.values()))) <= EXACT_LIMIT:
                return call
            density = min(0.8, EXACT_LIMIT / most)
            gradients = [tuple(self.values.thinned(each, density) for each in own) for own in gradients]

    def with_cancelling_gradients(self) -> Call:
        """The weight's gradient sums over rows. A block's first adds a large term, which only its last takes back."""
        call = self.exact()
        last = self.sizes["m"] // (self.ranks if self.fusion.scattered == "m" else 1) - 1
        rows = torch.arange(self.sizes["m"]).index_fill(0, torch.tensor(last), 0)
        label = "a gradient whose running sum only fp32 holds"
        call = self.with_backward(call.changed(label, call.names(Role.INPUT), lambda x1: x1[..., rows, :]))
        gradients = [(own[0].clone(),) for own in call.grad_outputs or ()]
        for rank, (gradient,) in enumerate(gradients if last else ()):
            gradient[..., [0, last], :] = 0
            if rank == 0 or call.counts_once:
                gradient[..., 0, 0], gradient[..., last, 0] = _LARGE_GRADIENT, -_LARGE_GRADIENT
        return replace(call, grad_outputs=list(gradients))

    def routed(self) -> list[Arguments]:
        """Each rank's routing, and the rows that it gives the rank."""
        size, kind = self.ranks, self.routing
        if self.fusion.routing is None:
            return [{}] * size
        odds = self.values.uniform((size * self.experts,)) ** 2 + 0.02
        mean = self.sizes["m"] * (kind != "no-tokens")
        most = self.declared.largest.get("m", mean + 1)
        tokens = [min(max(mean + rank % 3 - 1, 1), most) * bool(mean) for rank in range(size)]
        if kind == "empty-experts":
            odds[1::3] = 0
        elif kind == "one-hot-expert":
            odds[-1] = 1e9
        elif kind == "empty-rank" and size > 1:  # one rank has no tokens, and another's experts get none
            tokens[0], odds[-self.experts :] = 0, 0
        chosen = self.values.choices(sum(tokens), self.top_k, odds)
        self._has_empty_expert = len(chosen[:, : None if self.fusion.domain.top_k else 1].unique()) < len(odds)
        return self.fusion.routing(chosen.split(tokens), self.experts)

    def shapes(self, routed: Sequence[Arguments]) -> dict[str, tuple[int, ...]]:
        """Of the stack of each operand that holds values. It has room for the rank with the most rows."""
        sizes = self._all(self.sizes, max(own.get("t", 0) for own in routed))
        return {each.name: (len(routed), *each.shape(sizes)) for each in self._operands}

    def call(self, label: str, routed: Sequence[Arguments], stacks: Stacks, exact: bool = True) -> Call:
        """An operand that ``stacks`` lacks gets small integers."""
        shapes = self.shapes(routed)
        lacking = {
            each.name: self._small(each, shapes[each.name]) for each in self._operands if each.name not in stacks
        }
        options = {name: value for name, value in self.fusion.options.items() if name in self.keywords}
        if "capacity" in self.keywords:
            options["capacity"] = 1 + max(sum(own["recv_counts"]) for own in routed)
        inputs = []
        for rank, routing in enumerate(routed):
            own = {name: value for name, value in routing.items() if name != "t"} | options
            for each in self._operands:
                value = (stacks | lacking)[each.name][0 if each.shared else rank]
                own[each.name] = value[: routing["t"]] if each.dims.startswith("t") else value
            inputs.append(own)
        call = Call(self.spec, self.dtype, label, inputs, self.scheme, exact, rounds_every=self.declared.rounds_every_k)
        call.sizes, call.has_empty_expert = self._named_sizes, self._has_empty_expert
        call.wide = list(by_operand(self.choices, DTYPE))
        call.forms = {name: value for name, value in _FORMS.items() if name in self.keywords}
        if self.scheme is None:
            return call
        quantised = [self._quantised(own, self.scheme, rank, exact) for rank, own in enumerate(inputs)]
        return replace(call, reference_inputs=quantised, unquantised=None if exact else inputs)

    @property
    def _named_sizes(self) -> dict[str, int]:
        domain = self.fusion.domain
        sizes = {dim: own for dim, own in self.sizes.items() if dim in (*domain.lengths, "b")}
        return sizes | {name: getattr(self, name) for name in USUAL if getattr(domain, name)}

    @property
    def growth(self) -> int:
        """How many times an input a result may be, with no weight: a sum over ranks, or over weighted experts."""
        return self.ranks if self.fusion.exchange.sums else 8 * self.top_k if self.fusion.with_role(Role.EXPERTS) else 1

    @property
    def _operands(self) -> list[Operand]:
        passed = (each for each in self.fusion.operands if not each.optional or each.name in self.keywords)
        return [each for each in passed if each.role is not Role.ROUTING]

    def _all(self, sizes: Mapping[str, int], rows: int = 0) -> dict[str, int]:
        return {**sizes, "ranks": self.ranks, "t": rows, "e": self.experts, "choices": self.top_k}

    def _random(self, label: str, kind: str, draw: Callable[[Sequence[int]], Tensor]) -> Call:
        if self.copying:
            return self.exact()
        routed = self.routed()
        stacks = {name: draw(shape) for name, shape in self.shapes(routed).items()}
        return replace(self.call(label, routed, stacks, exact=False), values=kind)

    def _small(self, operand: Operand, shape: Sequence[int]) -> Tensor:
        if self.copying:
            return torch.full(tuple(shape), float(operand.role is not Role.TERM), dtype=torch.float64)
        if operand.role is Role.TERM:  # each rank may add an equal share of it
            return self.values.nonzero_integers(shape, max(min(32 // self.ranks, 3), 1)) * self.ranks
        return self.values.nonzero_integers(shape, 2)

    def _identifying(self, shape: Sequence[int]) -> Iterator[Tensor]:
        if self.scheme:  # the formats hold few integers
            return iter([self.values.nonzero_integers(shape, 2 if self.ranks > 32 else 3)])
        return self.values.identifying(shape, self.growth)

    def _as_matrices(self, shapes: Mapping[str, Sequence[int]]) -> tuple[int, int, int, int]:
        """Ranks, m, k and n: a batch is more rows, and each expert or source is more columns."""
        x1, x2 = (shapes[name] for name in self.fusion.positional[:2])
        return self.ranks, prod(x1[1:-1]), x1[-1], prod(x2[1:]) // x1[-1]

    def _from_matrices(self, shapes: Mapping[str, Sequence[int]], x1: Tensor, x2: Tensor) -> Stacks:
        first, second = self.fusion.positional[:2]
        x2 = x2.unflatten(2, (-1, shapes[second][-1])).transpose(1, 2)
        return {first: x1.reshape(shapes[first]), second: x2.reshape(shapes[second])}

    def _kept_exact(self, routed: Sequence[Arguments], stacks: Stacks) -> Call:
        """The factors alone have exact products. Scales, terms or a later sum may need a thinner weight."""
        weight = self.fusion.positional[1]
        while True:
            call = self.call("small integers", routed, stacks)
            is_plain = not (self.scheme or self.fusion.sums_on_arrival or call.names(Role.TERM))
            if is_plain or (most := _largest(call.partials)) <= EXACT_LIMIT:
                return call
            stacks = stacks | {weight: self.values.thinned(stacks[weight], min(0.8, EXACT_LIMIT / most))}

    def _quantised(self, real: Arguments, scheme: Scheme, rank: int, exact: bool) -> Arguments:
        own = real | {"output_dtype": self.dtype, f"{self.fusion.positional[0]}_scale": None}
        own |= {"block_size": scheme.block_size} if scheme.block_size else {}
        for name, k_dim in scheme.k_dims(self.fusion.positional).items():
            scale = scheme.fitting_scale(real[name], k_dim)
            if exact:  # 1 or 2; a single one differs from the next rank's
                doubled = self.values.booleans(scale.shape) if scale.numel() > 1 else torch.full(scale.shape, rank % 2)
                scale = 1 + doubled.double() * (not self.copying or k_dim == -1)
            else:
                own[name] = scheme.rounded(real[name] / stretched(scale, real[name].shape, scheme.block_size))
            own[f"{name}_scale"] = scale
        return own


def rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _largest(tensors: Sequence[Tensor]) -> float:
    return max((float(each.max()) for each in tensors if each.numel()), default=0)

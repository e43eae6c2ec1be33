"""Draws the calls of a case: what each rank of one group is given, and what that stands for."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from math import inf, nan
from typing import Any

import torch
from torch import Tensor

from ...precision.inputs import EXACT_LIMIT
from ...specs.family import STORED, FamilySpec, Operands, Outputs
from . import formats
from .cases import NOT_FINITE, Case

#: The same on all ranks, as a replicated parameter is.
SHARED = ("bias", "residual", "gamma")
_EXPERTS, _TOP_K = 3, 2
_LATE_SECONDS = 0.05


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
    transposed: bool = False
    #: Whether it has the previous call's inputs, and so must give its bits.
    repeats: bool = False

    @cached_property
    def goldens(self) -> list[Outputs]:
        return self.results_for(self.meant)

    @cached_property
    def terms(self) -> list[Tensor]:
        """The sum of the absolute terms of each element of the first output."""
        absolute = [{name: abs(each) if is_real(each) else each for name, each in own.items()} for own in self.meant]
        return [own[0] for own in self.results_for(absolute)]

    def results_for(self, ranks: list[Operands]) -> list[Outputs]:
        return [self.spec.golden(ranks, rank) for rank in range(len(ranks))]


def is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype.is_floating_point


@dataclass
class Draw:
    spec: FamilySpec
    case: Case
    ranks: int
    dtype: torch.dtype
    generator: torch.Generator
    #: Lay the communication bare: weights only copy columns, and experts leave their rows alone.
    bare: bool
    #: Draw what a published standard presumes: values whose sums do not cancel.
    positive: bool

    def calls(self) -> list[Call]:
        name = self.case.name
        if name.startswith("backward"):
            return [self._with_seeds(self._call(exact=False))]
        # Rows that are only sent are told apart by their values, and so must all differ.
        moves_only = self.spec.name == "MoeDispatch"
        first, second = self._call(exact=not moves_only), self._call(exact=self.bare and not moves_only)
        if name == NOT_FINITE:  # a clean call follows, which nothing of them may reach
            spoils_weight = not (self.bare or self.spec.has_ids or self.spec.has_norm)
            spoiled = self.spec.operands[: 1 + spoils_weight]
            return [*(self._drawn(False, self._routing(), 1, operand) for operand in spoiled), first]
        if name == "determinism":
            return [second, replace(second, repeats=True), replace(second, repeats=True)]
        if name == "late-ranks":
            first.delays, second.delays = {0: _LATE_SECONDS}, {self.ranks - 1: _LATE_SECONDS}
        first.transposed = second.transposed = name == "strides"
        return [first, second]

    def _call(self, exact: bool) -> Call:
        routing = self._routing()
        for thinning in range(64):
            call = self._drawn(exact, routing, 0.7**thinning)
            if not exact or all(not each.numel() or each.max() <= EXACT_LIMIT for each in call.terms):
                break
        return call

    def _drawn(self, exact: bool, routing: list[Operands], density: float, spoiled: str | None = None) -> Call:
        label = "small integers" if exact else "positive random values" if self.positive else "signed random values"
        label += f", with NaN and infinity in {spoiled}" if spoiled else ""
        call = Call(self.spec, label + ", and weights that only copy" * self.bare, exact)
        shared: Operands = {}
        for rank, own in enumerate(routing):
            given, meant, unquantised = dict(own), dict(own), dict(own)
            for place, (name, shape) in enumerate(self._shapes(own).items()):
                real = self._values(name, shape, exact, density)
                if name == spoiled and real.numel():
                    self._spoil(real.view(-1, shape[-1]), rank)
                real = shared.setdefault(name, real) if name in SHARED else real
                given[name] = real.to(self.dtype)
                meant[name] = unquantised[name] = given[name].double()
                if self.case.scheme and place < 2 and (place or self.case.scheme.scales != "weight-only"):
                    given[name], given[f"{name}_scale"], meant[name] = self._quantised(meant[name], place, rank, exact)
            meant[STORED] = unquantised[STORED] = formats.numbers_of(given[self.spec.operands[0]])
            for each in (given, meant, unquantised):
                each.update(self._keywords())
            call.given.append(given)
            call.meant.append(meant)
            call.unquantised.append(unquantised)
        return call

    def _spoil(self, rows: Tensor, rank: int) -> None:
        """At the ends of rows, where a tile that reads past its tail would pick them up."""
        if rank == 0:
            rows[1 % len(rows), 0] = nan
        # Whether infinite answers of both signs sum to NaN depends on where a combine multiplies them.
        if rank == self.ranks - 1 and self.spec.name != "MoeCombine":
            rows[len(rows) // 2, -1], rows[-1, 0] = inf, -inf

    def _keywords(self) -> Operands:
        values = {"epsilon": 64.0, "quantise": True}
        keywords: Operands = {name: values[name] for name in self.case.keywords if name in values}
        if (scheme := self.case.scheme) is not None:
            keywords["output_dtype"] = self.dtype
            keywords.update({"block_size": scheme.block_size} if scheme.block_size else {})
            keywords.update({f"{self.spec.operands[0]}_scale": None} if scheme.scales == "weight-only" else {})
        return keywords

    def _shapes(self, routing: Operands) -> dict[str, tuple[int, ...]]:
        spec, (m, k, n) = self.spec, self.case.sizes
        if spec.has_counts:
            return {"x": (sum(routing["send_counts"]), k), "weight": (_EXPERTS, k, n)}
        if spec.has_ids:
            tokens = len(routing["expert_ids"])
            shapes = {"x": (tokens, k), "weights": (tokens, _TOP_K), "experts": (_EXPERTS, k)}
            return {name: shape for name, shape in shapes.items() if name in spec.operands}
        rows, depth, columns = (
            length * self.ranks if dim in spec.blocks else length for dim, length in zip("mkn", (m, k, n))
        )
        return {
            "x1": (2, rows, k) if spec.batched else (rows, k),
            "x2": (depth, columns),
            **({"residual": (rows, n), "gamma": (n,)} if spec.has_norm else {}),
            **({"bias": (columns,)} if "bias" in self.case.keywords else {}),
        }

    def _values(self, name: str, shape: tuple[int, ...], exact: bool, density: float) -> Tensor:
        is_weight = name in ("x2", "weight")
        if self.bare and is_weight:
            # From the last row up, where tails lie; and in steps, so that each source's rows are reached.
            picked = (-1 - torch.arange(shape[-1]) * max(shape[-2] // shape[-1], 1)) % shape[-2]
            return torch.eye(shape[-2], dtype=torch.float64)[:, picked].expand(shape)
        if self.bare and name in ("experts", "weights", "gamma"):
            return torch.ones(shape, dtype=torch.float64)
        if exact:
            reach = 1 if is_weight else 3
            values = torch.randint(-reach, reach + 1, shape, generator=self.generator).double()
            return values * (self._uniform(shape) < density) if is_weight else values
        if self.positive:
            return (self._uniform(shape) + 0.5) / self.case.sizes[1] ** 0.5
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        if self.case.scheme and len(shape) > 1:  # unless rows and columns differ in size, any scale would do
            values = values * (2 * self._uniform((*shape[:-1], 1)) - 1).exp2() * (self._uniform(shape[-1:]) + 0.5)
        return values

    def _uniform(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float64)

    def _quantised(self, real: Tensor, place: int, rank: int, exact: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The stored values, the stored scale, and what they stand for."""
        scheme, k_dim = self.case.scheme, -1 - place
        assert scheme is not None
        tile = scheme.tile(real.shape, k_dim)
        scale = formats.fitting_scale(real, tile, scheme)
        if scheme.scales == "per-tensor" and not scale.numel():
            scale = scale.new_ones([1] * real.ndim)
        if exact:  # 1 or 2; a single one differs from the next rank's
            odd = self._uniform(scale.shape) < 0.5 if scale.numel() > 1 else torch.full(scale.shape, rank % 2)
            scale = 1 + odd.double() * (not (self.bare and place))
        each = formats.stretched(scale, tile, real.shape)
        stored, values = formats.encoded(real if exact else real / each, scheme, k_dim)
        return stored, formats.stored_scale(scale, scheme), values * each

    def _routing(self) -> list[Operands]:
        size, kind, total = self.ranks, self.case.routing, self.ranks * _EXPERTS
        if not (self.spec.has_counts or self.spec.has_ids):
            return [{}] * size
        odds = self._uniform((total,)) ** 2 + 0.02
        tokens = [max(self.case.sizes[0] + rank % 3 - 1, 1) * (kind != "no-tokens") for rank in range(size)]
        if kind == "empty-experts":
            odds[1::_EXPERTS] = 0
        elif kind == "one-hot-expert":
            odds[-1] = 1e9
        elif kind == "empty-rank" and size > 1:  # one rank has no tokens, and another's experts get none
            tokens[0], odds[-_EXPERTS:] = 0, 0
        picks = torch.multinomial(odds.expand(sum(tokens), -1), _TOP_K, generator=self.generator).split(tokens)
        if self.spec.has_ids:
            return [{"expert_ids": own.int(), "num_experts": total} for own in picks]
        outbound = torch.stack([own[:, 0].bincount(minlength=total) for own in picks]).view(size, size, _EXPERTS)
        tables = (outbound, outbound.transpose(0, 1))[:: 1 if self.spec.name.startswith("AllToAllV") else -1]
        return [
            {"send_counts": send.flatten().tolist(), "recv_counts": recv.flatten().tolist()}
            for send, recv in zip(*tables)
        ]

    def _with_seeds(self, call: Call) -> Call:
        results = 2 if self.spec.has_norm else 1
        seeds = [
            tuple(self._values("seed", each.shape, False, 1).to(self.dtype) for each in own[:results])
            for own in call.goldens
        ]
        call.seeds = seeds[:1] * self.ranks if self.spec.replicated else seeds
        return call

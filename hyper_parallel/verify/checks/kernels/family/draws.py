"""Draws one call: what each rank of one group is given, and what that stands for."""

from dataclasses import dataclass
from math import inf, nan

import torch
from torch import Tensor

from ....numerics.inputs import EXACT_LIMIT
from ....specs.family import STORED, FamilySpec, Operands
from ..messages import numbers_of
from . import formats
from .calls import SHARED, Call
from .cases import Case

_EXPERTS, _TOP_K = 3, 2
#: The share of a weight or a gradient that is not zero, thinned until every sum is exact.
_DENSITIES = [0.7**step for step in range(64)]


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

    def call(self, exact: bool) -> Call:
        routing = self._routing()
        for density in _DENSITIES:
            call = self._drawn(exact, routing, density)
            if not exact or _stay_exact(call.terms):
                break
        return call

    def spoiled(self, operand: str) -> Call:
        return self._drawn(False, self._routing(), 1, operand)

    def with_gradients(self, exact: bool) -> Call:
        call = self.call(exact and not self.spec.has_norm)  # a norm's gradient is rounded whatever the inputs
        results = 2 if self.spec.has_norm else 1
        for density in _DENSITIES:
            seeds = [
                tuple(self._values("seed", each.shape, call.exact, density).to(self.dtype) for each in own[:results])
                for own in call.goldens
            ]
            call.seeds = seeds[:1] * self.ranks if self.spec.replicated else seeds
            if not call.exact or all(map(_stay_exact, call.gradient_terms().values())):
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
            meant[STORED] = unquantised[STORED] = numbers_of(given[self.spec.operands[0]])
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
            is_thinned = is_weight or name == "seed"
            reach = 1 if is_thinned else 3
            values = torch.randint(-reach, reach + 1, shape, generator=self.generator).double()
            if name in ("bias", "residual"):  # each rank may add an equal share of it
                return values * self.ranks
            return values * (self._uniform(shape) < density) if is_thinned else values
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


def _stay_exact(terms: list[Tensor]) -> bool:
    return all(not each.numel() or each.max() <= EXACT_LIMIT for each in terms)

"""Derives a kernel's cases from its operator's domain: every pair of choices, and the sizes that its source names."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, cycle, product
from math import prod
from typing import Any, NamedTuple

import covertable

from ...numerics.memory import GRADIENT_LAYOUTS, MEMORY_LAYOUTS
from ...specs.domain import MOST_EXPERTS
from ...specs.fusion import Fusion, Role
from .cases import ROUTINGS, SHAPES
from .choices import BACKWARD, CALLS, DTYPE, GRADIENT, LAYOUT, REPEATED, USUAL, Choices
from .declared import Declared
from .draws import rounded_up

#: On all ranks together: what a case aims at; and the most in the covering array, and in a case for one size alone.
_FEW_ELEMENTS, _MOST_ELEMENTS, _MOST_ELEMENTS_ALONE = 1 << 19, 1 << 21, 1 << 24
#: In Triton's interpreter: the longest dimension in the covering array, and the first that is tried alone.
_LONGEST_INTERPRETED, _FIRST_RUNG = 131, 1031
#: A larger constant is taken for a number of elements, and a smaller one may be a tile in every dimension.
_LONGEST, _LONGEST_TILE = 1 << 17, 128
_ALIGNMENTS, _PAST_SMALL_PATHS = (8, 16, 32, 64, 128), 1024
_FEW_CALLS, _LAYERS, _MOST_CALLS = 9, 40, 130
_LONG, _TILES, _RANKS, _DTYPE, _ALL = "long", "tiles", "ranks", "dtype", "all"


class Row(NamedTuple):
    size: int
    dtype: str
    choices: Choices


class Covering:
    def __init__(self, fusion: Fusion, declared: Declared, dtypes: Sequence[str]) -> None:
        self._fusion, self._declared, self._dtypes, self._domain = fusion, declared, list(dtypes), fusion.domain
        self._dims = [] if declared.shapes else list(self._domain.lengths)
        self.factors = {name: own for name, own in self._factors() if len(own) > 1}

    def allows(self, choices: Choices) -> bool:
        """Whether a name that a user gives is one of a derived case."""

        def allowed(key: str, value: Any) -> bool:
            if key in self._dims or (key in (*USUAL, "batch") and key in self.factors):
                return type(value) is int and value >= (key != self._fusion.sizes[0])
            if key == CALLS:
                return type(value) is int and 0 < value <= _MOST_CALLS
            if key == "shape":
                return value in range(len(self._declared.shapes))
            return value in self.factors.get(key, [True] * (key == BACKWARD and self._has_gradients))

        return all(allowed(*each) for each in choices.items()) and self._elements(choices, 1) <= _MOST_ELEMENTS_ALONE

    def pairs(self, sizes: Sequence[int], longs: Sequence[Choices] | None = None) -> list[Row]:
        """With ``longs`` in place of the sizes of models."""
        if longs is None:
            most = _LONGEST_INTERPRETED if self._declared.interpreted else _LONGEST
            capped = dict.fromkeys((dim, min(length, most)) for dim, length in self._model_lengths())
            longs = [{}, *({dim: length} for dim, length in capped)]
        factors = {_LONG: longs, _TILES: ["usual", "aligned"], **self.factors, _RANKS: sizes, _DTYPE: self._dtypes}
        return [self._row(each) for each in _covering_array(factors)]

    def alone(self, size: int, reached: Mapping[str, set[int]]) -> Iterator[Row]:
        """Each size of a model that the covering array had to shorten, the shortest first."""
        rungs = [(dim, _FIRST_RUNG) for dim in self._dims if self._declared.interpreted]
        lengths = [each for each in (*rungs, *self._model_lengths()) if each[1] not in reached[each[0]]]
        for dtype, (dim, length) in zip(cycle(self._dtypes), sorted(lengths, key=lambda each: each[1])):
            yield Row(size, dtype, self._fitted({dim: length}, "usual", size, _MOST_ELEMENTS_ALONE))

    def around_constants(self, size: int) -> Iterator[Row]:
        for dtype, (long, tiles) in zip(cycle(self._dtypes), zip(self.steered(size), cycle(["usual", "aligned"]))):
            yield Row(size, dtype, self._fitted(long, tiles, size, _MOST_ELEMENTS_ALONE))

    def partly_aligned(self, size: int) -> Iterator[Row]:
        """Whole tiles of one size and not of the next, where a mask may have been left out."""
        lengths = product(self._dims, _ALIGNMENTS)
        for dtype, (dim, tile) in zip(cycle(self._dtypes), lengths):
            yield Row(size, dtype, self._fitted({dim: _PAST_SMALL_PATHS + tile}, "usual", size, _MOST_ELEMENTS))

    def many_calls(self, size: int) -> Row:
        """More than a model has layers, and than any pool of buffers that the source may have."""
        calls = max([_LAYERS, *(each + 1 for each in self._declared.constants if each < _MOST_CALLS)])
        return Row(size, self._dtypes[0], {CALLS: _FEW_CALLS if self._declared.interpreted else calls})

    def steered(self, size: int) -> list[Choices]:
        """At each constant of the kernel's source and one past it, as a length and as a number of elements."""
        found: list[Choices] = []
        for constant in (each for each in self._declared.constants if each <= _MOST_ELEMENTS_ALONE // size):
            for length in (constant, constant + 1):
                if constant <= _LONGEST_TILE:
                    found.append(dict.fromkeys(self._dims, length))
                elif constant <= _LONGEST:
                    found += [{dim: length} for dim in self._dims]
                if "experts" in self.factors and length <= MOST_EXPERTS // size:
                    found.append({"experts": length})
                if "top_k" in self.factors and max(self._domain.top_k) < length <= 2 * max(self._domain.top_k):
                    found.append({"experts": length, "top_k": length})
            if _LONGEST_TILE < constant <= _LONGEST and constant % size == 0:  # as the rows of all ranks
                found += [{dim: constant // size} for dim in self._dims if dim in ("m", self._fusion.scattered)]
            if constant > _LONGEST // 8:
                side = int(constant**0.5) + 1
                found += [dict.fromkeys(dims, side) for dims in combinations(self._dims, 2)]
        return [each for each in found if each]

    def without_rows(self) -> list[Choices]:
        return [{dim: 0} for dim in self._dims[:1]]

    @property
    def _has_gradients(self) -> bool:
        return self._declared.backward is not False

    def _model_lengths(self) -> list[tuple[str, int]]:
        return [(dim, length) for dim in self._dims for length in self._domain.lengths[dim]]

    def _factors(self) -> Iterator[tuple[str, Sequence[Any]]]:
        """None is the usual."""
        domain, declared, fusion = self._domain, self._declared, self._fusion
        yield "shape", range(len(declared.shapes))
        yield "batch", [None, *(domain.batches if declared.batched is not False else ())]
        yield "experts", [None, *domain.experts, *[_ALL] * bool(domain.experts)]
        yield "top_k", domain.top_k
        yield "routing", [None, *(ROUTINGS if fusion.routing else ())]
        yield "scheme", [each.name for each in declared.schemes if fusion.quantised]
        yield from ((name, [None, True]) for name in domain.keywords if name in declared.keywords)
        taken = [each for each in fusion.operands if not each.optional or each.name in declared.keywords]
        for operand in (each for each in taken if each.role not in (Role.ROUTING, Role.EXPERTS)):
            yield operand.name + DTYPE, [None, *["fp32"] * (operand.name in domain.wide)]
            layouts = MEMORY_LAYOUTS[1:] if " " in operand.dims else MEMORY_LAYOUTS[-2:]
            yield operand.name + LAYOUT, [None, *(() if declared.contiguous else layouts)]
        yield GRADIENT + LAYOUT, [None, *(() if declared.contiguous else GRADIENT_LAYOUTS[1:])]
        yield REPEATED, [None, True]

    def _row(self, picked: Mapping[str, Any]) -> Row:
        size, dtype = picked[_RANKS], picked[_DTYPE]
        chosen = {key: picked[key] for key in self.factors if picked[key] is not None}
        if chosen.get("experts") == _ALL:
            chosen["experts"] = MOST_EXPERTS // size

        def matters(key: str) -> bool:
            operand = key.partition(".")[0]
            if key == "sequence_dim":
                return "batch" in chosen or self._fusion.always_batched
            return (operand not in self.factors or operand in chosen) and not (key.endswith(DTYPE) and dtype == "fp32")

        chosen = {key: value for key, value in chosen.items() if matters(key)}
        return Row(size, dtype, self._fitted(picked[_LONG] | chosen, picked[_TILES], size, _MOST_ELEMENTS))

    def _fitted(self, choices: Choices, tiles: str, size: int, most: int) -> Choices:
        """With every length. Those that were not chosen are halved until it fits, and then the others."""
        usual = dict(zip(self._fusion.sizes, SHAPES[self._fusion.sizes][tiles]))
        fitted = {dim: usual[dim] for dim in self._dims} | dict(choices)
        others, chosen = ([dim for dim in self._dims if (dim in choices) == own] for own in (False, True))
        for dims, limit in ((others, _FEW_ELEMENTS if most == _MOST_ELEMENTS else _MOST_ELEMENTS), (chosen, most)):
            while (now := self._elements(fitted, size)) > limit:
                halved = [fitted | {dim: (fitted[dim] + 1) // 2} for dim in dims if fitted[dim] > 2]
                best = min(halved, key=lambda each: self._elements(each, size), default=fitted)
                if self._elements(best, size) >= now:
                    break
                fitted = best
        return fitted

    def _elements(self, choices: Choices, size: int) -> int:
        """Of the operands and the results, near enough."""
        fusion, multiples = self._fusion, self._declared.multiple_of
        sizes = {dim: rounded_up(choices.get(dim, 1), multiples.get(dim, 1)) for dim in fusion.sizes}
        rows = choices.get("batch", 1 + fusion.always_batched) * sizes[fusion.sizes[0]]
        if fusion.routing:  # one rank may get every row, and each has room for that
            rows *= size * choices.get("top_k", 1)
        if fusion.sizes != "mkn":
            return size * size * rows * prod(list(sizes.values())[1:])
        k, n = sizes["k"], sizes["n"] if fusion.weight else 1
        if fusion.scattered == "n":
            n *= size
        elif not fusion.routing and not fusion.replicated:
            rows *= size
        weights = choices.get("experts", USUAL["experts"]) if fusion.routing else size**fusion.sums_on_arrival
        pairing = rows * rows // 256 if choices.get("quantise") else 0  # each rounded row is sought among the golden's
        return size * (rows * (k + n) + weights * k * n + pairing)


def _covering_array(factors: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """The library gets each value's place, since it takes a dot in a name for a path, and None for no value."""
    names, values = list(factors), list(factors.values())
    places = {f"f{number}": list(range(len(own))) for number, own in enumerate(values)}
    keys = dict(zip(names, places))

    def has_enough_experts(row: Mapping[str, int]) -> bool:
        top_k, experts, size = (factors[name][row[keys[name]]] for name in ("top_k", "experts", _RANKS))
        return experts == _ALL or top_k <= (experts or USUAL["experts"]) * size

    needed = [keys[name] for name in ("top_k", "experts", _RANKS) if "top_k" in keys]
    constraints = [{"operator": "fn", "requires": needed, "evaluate": has_enough_experts}] * bool(needed)
    for row in covertable.make(places, constraints=constraints):
        yield {name: own[row[keys[name]]] for name, own in factors.items()}

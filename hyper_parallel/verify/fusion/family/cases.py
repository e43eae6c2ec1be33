"""The cases of one kernel, less those that its file rules out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from ...specs.family import FamilySpec
from ..cases import LAYERS
from ..declared import Declared
from .formats import FORMATS, SCALES, Scheme

_COMPUTING, _MOVING = ("computation", "fused"), ("communication", "fused")
#: One block's m, k and n. With experts, m is the mean number of rows on a rank.
_SHAPES = {"tails": (11, 35, 37), "aligned": (16, 256, 32), "small": (1, 5, 3), "long-k": (4, 1031, 16)}
_SHAPES["wide"] = (131, 24, 139)
#: Several tiles: past 512 in each dimension, and whole ones in all at once.
_LONG = {"tail-m": (523, 24, 24), "tail-k": (8, 523, 16), "tail-n": (8, 40, 523), "large": (256, 256, 256)}
_LARGE_INTERPRETED = (128, 128, 128)
NOT_FINITE = "nan-and-infinity"
ROUTINGS = ("empty-experts", "empty-rank", "one-hot-expert", "no-tokens")
#: The schemes that are tried unless the file names its own.
_USUAL = {
    "int8": ("per-token", "per-tensor", "weight-only"),
    "e4m3": ("per-token", "blocks"),
    "e5m2": ("per-tensor",),
    "fp4": ("blocks",),
}


class Abilities(NamedTuple):
    declared: Declared
    #: The optional keywords that ``custom_op`` takes.
    keywords: Collection[str]
    formats: Sequence[str] = tuple(FORMATS)
    scales: Sequence[str] = SCALES


@dataclass(frozen=True)
class Case:
    name: str
    layers: Sequence[str]
    sizes: tuple[int, ...]
    scheme: Scheme | None = None
    routing: str = "skewed"
    #: The optional keywords that it passes.
    keywords: tuple[str, ...] = ()
    skipped: str | None = None
    #: Whether one dtype answers its question for all. A survey leaves it out.
    once: bool = False


def cases_of(spec: FamilySpec, abilities: Abilities, ranks: int) -> Iterator[Case]:
    for case in _cases(spec, abilities, ranks):
        keywords = (*case.keywords, *(["block_size"] if case.scheme and case.scheme.block_size else []))
        missing = [name for name in keywords if name not in abilities.keywords]
        skipped = f"custom_op takes no keyword {missing[0]}" if missing else case.skipped
        yield replace(case, sizes=_allowed(case, abilities.declared), skipped=skipped)


def _cases(spec: FamilySpec, abilities: Abilities, ranks: int) -> Iterator[Case]:
    declared, schemes = abilities.declared, _schemes(abilities) if spec.quantised else []
    shapes = {"x".join(map(str, each.values())): tuple(each.values()) for each in declared.shapes} or _SHAPES
    usual = Case("", LAYERS, next(iter(shapes.values())), schemes[0] if schemes else None)
    has_bias = not (spec.has_counts or spec.has_ids)

    def unless(ruled_out: bool, flag: str) -> str | None:
        return f"the file declares {flag}" if ruled_out else None

    for name, sizes in shapes.items():
        yield replace(usual, name=name, sizes=sizes)
    for scheme in schemes[1:]:
        sizes = {None: usual.sizes, 32: (7, 80, 19), 128: (5, 272, 136)}[scheme.block_size]
        yield replace(usual, name=scheme.name, scheme=scheme, sizes=usual.sizes if declared.shapes else sizes)
    for routing in () if has_bias else ROUTINGS:
        yield replace(usual, name=routing, routing=routing)
    for keyword in ["bias"] * has_bias + ["epsilon"] * spec.has_norm + ["quantise"] * (spec.name == "MoeDispatch"):
        yield replace(usual, name=keyword, layers=_COMPUTING, keywords=(keyword,))
    yield replace(usual, name="strides", layers=_COMPUTING, skipped=unless(declared.contiguous, "CONTIGUOUS = True"))
    wavering = unless(not declared.deterministic, "DETERMINISTIC = False")
    yield replace(usual, name="determinism", layers=_COMPUTING, skipped=wavering)
    if ranks > 1:
        yield replace(usual, name="late-ranks", layers=_MOVING)
    if ranks > 2:
        only_whole = unless(not declared.subgroups, "SUBGROUPS = False")
        yield replace(usual, name="sub-groups", layers=_MOVING, skipped=only_whole)
    # The order of dispatched rows is free, so their gradient is checked by the round trip.
    if not spec.quantised and spec.name != "MoeDispatch":
        bias = ("bias",) if has_bias and "bias" in abilities.keywords else ()
        frozen = unless(declared.backward is False, "BACKWARD = False")
        backward = replace(usual, name="backward", layers=_COMPUTING, keywords=bias, skipped=frozen)
        yield backward
        if not has_bias:
            yield replace(backward, name="backward-empty-rank", routing="empty-rank")
    for name, sizes in {} if declared.shapes else _LONG.items():
        if name != "tail-n" or not spec.has_ids:
            sizes = _LARGE_INTERPRETED if name == "large" and declared.interpreted else sizes
            yield replace(usual, name=name, layers=("fused",) if name == "large" else LAYERS, sizes=sizes, once=True)
    if not spec.quantised:
        yield replace(usual, name=NOT_FINITE, layers=_COMPUTING, once=True)


def _schemes(abilities: Abilities) -> list[Scheme]:
    taken = [Scheme(format, scales) for scales, format in product(abilities.scales, abilities.formats)]
    if (abilities.formats, abilities.scales) != (tuple(FORMATS), SCALES):
        return taken
    return [scheme for scheme in taken if scheme.scales in _USUAL[scheme.format]]


def _allowed(case: Case, declared: Declared) -> tuple[int, ...]:
    steps = [1 if declared.shapes else declared.multiple_of.get(dim, 1) for dim in "mkn"]
    if case.scheme and case.scheme.format == "fp4" and steps[1] % 2:
        steps[1] *= 2
    return tuple(-(-length // step) * step for length, step in zip(case.sizes, steps))

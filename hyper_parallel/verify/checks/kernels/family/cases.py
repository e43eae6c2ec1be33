"""The cases of one kernel, less those that its file rules out."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ....specs.family import FamilySpec
from ..cases import COMPUTING, LAYERS, MOVING, NEIGHBOURS, TWICE, groups_of, rounded_up
from ..declared import Declared
from .formats import FORMATS, SCALES, Scheme

#: One block's m, k and n. With experts, m is the mean number of rows on a rank.
_SHAPES = {"tails": (11, 35, 37), "aligned": (16, 256, 32), "small": (1, 5, 3), "long-k": (4, 1031, 16)}
_SHAPES["wide"] = (131, 24, 139)
#: Several tiles: past 512 in each dimension, and whole ones in all at once.
_LONG = {"tail-m": (523, 24, 24), "tail-k": (8, 523, 16), "tail-n": (8, 40, 523), "large": (256, 256, 256)}
#: The least and the most that a tile can leave over; and the weight of "tails" again, for whatever is cached by it.
_EDGES = {"one-over": (65, 129, 129), "one-short": (63, 127, 127), "more-rows": (29, *_SHAPES["tails"][1:])}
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


@dataclass
class Abilities(Declared):
    #: The optional keywords that ``custom_op`` takes.
    keywords: Collection[str] = ()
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
        yield replace(case, sizes=_allowed(case, abilities), skipped=skipped)


def _cases(spec: FamilySpec, abilities: Abilities, ranks: int) -> Iterator[Case]:
    schemes = _schemes(abilities) if spec.quantised else []
    shapes = {"x".join(map(str, each.values())): tuple(each.values()) for each in abilities.shapes} or _SHAPES
    usual = Case("", LAYERS, next(iter(shapes.values())), schemes[0] if schemes else None)
    has_bias = not (spec.has_counts or spec.has_ids)

    for name, sizes in shapes.items():
        yield replace(usual, name=name, sizes=sizes)
    for scheme in schemes[1:]:
        sizes = {None: usual.sizes, 32: (7, 80, 19), 128: (5, 272, 136)}[scheme.block_size]
        yield replace(usual, name=scheme.name, scheme=scheme, sizes=usual.sizes if abilities.shapes else sizes)
    for routing in () if has_bias else ROUTINGS:
        yield replace(usual, name=routing, routing=routing)
    for keyword in ["bias"] * has_bias + ["epsilon"] * spec.has_norm + ["quantise"] * (spec.name == "MoeDispatch"):
        yield replace(usual, name=keyword, layers=COMPUTING, keywords=(keyword,))
    yield replace(usual, name="strides", layers=COMPUTING, skipped=abilities.rules_out("CONTIGUOUS"))
    yield replace(usual, name="determinism", layers=COMPUTING, skipped=abilities.rules_out("DETERMINISTIC"))
    if ranks > 1:
        yield replace(usual, name="late-ranks", layers=MOVING)
    if ranks > 2:
        apart = replace(usual, name="sub-groups", layers=MOVING, skipped=_whole_job(abilities, ranks))
        yield apart
        yield replace(apart, name=NEIGHBOURS, layers=("fused",), once=True)
    # The order of dispatched rows is free, so their gradient is checked by the round trip.
    if not spec.quantised and spec.name != "MoeDispatch":
        yield from _backward_cases(usual, has_bias, abilities, ranks)
    for name, sizes in {} if abilities.shapes else _LONG.items():
        if name != "tail-n" or not spec.has_ids:
            sizes = _LARGE_INTERPRETED if name == "large" and abilities.interpreted else sizes
            yield replace(usual, name=name, layers=("fused",) if name == "large" else LAYERS, sizes=sizes, once=True)
    for name, sizes in {} if abilities.shapes else _EDGES.items():
        yield replace(usual, name=name, layers=("fused",), sizes=sizes, once=True)
    if not spec.quantised:
        yield replace(usual, name=NOT_FINITE, layers=COMPUTING, once=True)
        yield replace(usual, name="extremes", layers=("fused",))
    if ranks > 1:
        yield replace(usual, name="very-late-rank", layers=("communication",), once=True)


def _backward_cases(usual: Case, has_bias: bool, abilities: Abilities, ranks: int) -> Iterator[Case]:
    bias = ("bias",) if has_bias and "bias" in abilities.keywords else ()
    backward = replace(usual, name="backward", layers=COMPUTING, keywords=bias, skipped=abilities.rules_out("BACKWARD"))
    yield backward
    if not has_bias:
        yield replace(backward, name="backward-empty-rank", routing="empty-rank")
    once = replace(backward, layers=("fused",), once=True)
    yield replace(once, name="backward-frozen")
    yield replace(once, name="backward-tiles", sizes=usual.sizes if abilities.shapes else _EDGES["one-over"])
    yield replace(once, name="backward-strides", skipped=once.skipped or abilities.rules_out("CONTIGUOUS"))
    if ranks > 2:
        yield replace(once, name="backward-sub-groups", skipped=once.skipped or _whole_job(abilities, ranks))
    yield replace(once, name=TWICE)


def _whole_job(abilities: Abilities, ranks: int) -> str | None:
    return abilities.rules_out_sub_groups(groups_of("sub-groups", ranks))


def plain_backward(case: Case, abilities: Abilities) -> Case:
    plain = replace(
        case, name="backward", sizes=case.sizes if abilities.shapes else _SHAPES["aligned"], routing="skewed"
    )
    return replace(plain, sizes=_allowed(plain, abilities))


def _schemes(abilities: Abilities) -> list[Scheme]:
    taken = [Scheme(format, scales) for scales, format in product(abilities.scales, abilities.formats)]
    if (abilities.formats, abilities.scales) != (tuple(FORMATS), SCALES):
        return taken
    return [scheme for scheme in taken if scheme.scales in _USUAL[scheme.format]]


def _allowed(case: Case, declared: Declared) -> tuple[int, ...]:
    steps = [1 if declared.shapes else declared.multiple_of.get(dim, 1) for dim in "mkn"]
    if case.scheme and case.scheme.format == "fp4" and steps[1] % 2:
        steps[1] *= 2
    return tuple(rounded_up(length, step) for length, step in zip(case.sizes, steps))

"""Chooses the cases where there is no rule to screen: redistribution, and a layer that accepts any layouts.

The choice does not depend on the seed. So a list of known findings holds for every seed, and more effort only adds.
"""

import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice, product, zip_longest
from typing import TypeVar

from ...numerics.geometry import Layout, Mesh, Role, all_layouts
from ...specs import OpSpec, Sample, moves
from .case import Case, Combination, distinct_sizings, reductions
from .replay import Subject
from .selection import PlannedCase
from .space import Space

T = TypeVar("T")

#: At effort 1, for all meshes. A unit is one rank's first call of an operator on a mesh of one axis.
UNITS = 2400
_MOVE_UNITS = 9700
#: The small meshes show most faults, and cost least.
_SHARES = {(2,): 5, (2, 2): 3, (2, 3): 1}
_MOVE_SHARES = {(2, 2): 5, (2, 3): 3.8, (2, 2, 2): 1.7}
_SIZINGS = ("uneven", "even", "empty", "unit", "nested")
_KINDS = ("sum", "max", "avg", "min", "prod")
#: A move from or to a plain tensor has far fewer combinations, and gets so many times fewer cases.
_FEWER_WITH_ONE_END = 2
_MAX_LISTED = 20_000
_MAX_AXES_LISTED = 3


def sweep(subject: Subject, mesh: Mesh, meshes: Sequence[Mesh], effort: float) -> tuple[list[PlannedCase], int]:
    """The cases on one of the meshes, and the number of combinations that they were chosen from."""
    spec, rng = subject.spec, random.Random(f"{subject.spec.name} {mesh}")
    is_move = spec.family == moves.FAMILY
    shares = _MOVE_SHARES if is_move else _SHARES
    share = shares.get(mesh.shape, 0.7) / sum(shares.get(each.shape, 0.7) for each in meshes)
    # The fraction decides by chance, so that a survey takes some of its operators to the costly meshes.
    budget = (_MOVE_UNITS if is_move else UNITS) * effort * share / _case_cost(spec, mesh) + rng.random()
    budget = max(budget, 2) if effort >= 1 or mesh == meshes[0] else budget
    if budget < 1:
        return [], Space(spec).count(mesh)
    listed = _listed(subject, mesh, rng)
    offered = _moves(spec, mesh, listed, rng) if is_move else _operator_cases(spec, mesh, listed, rng)
    chosen: dict[Case, bool] = {}
    for case, with_backward in islice(offered, 50 + 20 * int(budget)):
        if budget < 1:
            break
        case = _at_distinct_sizes(spec, case)
        if case not in chosen and subject.admits(case):
            chosen[case] = with_backward
            budget -= 1 + with_backward * (0.5 + spec.differentiable)
    return list(chosen.items()), Space(spec).count(mesh) if listed is None else len(listed)


def _case_cost(spec: OpSpec, mesh: Mesh) -> float:
    """Such a layer weighs every strategy of one axis against those of each other axis."""
    if spec.family == moves.FAMILY:
        return mesh.size * 6 ** max(mesh.ndim - 2, 0) * (1 if len(spec.operands) == 2 else _FEWER_WITH_ONE_END)
    return mesh.size * (2 + max(len(sample.tensors) for sample in spec.samples)) ** (mesh.ndim - 1)


def _listed(subject: Subject, mesh: Mesh, rng: random.Random) -> list[Combination] | None:
    """Every combination that the host can hold, shuffled; or None if they are too many."""
    spec, space = subject.spec, Space(subject.spec)
    if spec.family == moves.FAMILY and mesh.ndim <= _MAX_AXES_LISTED:
        every = []
        for index, sample in enumerate(spec.samples[: 1 if mesh.ndim == _MAX_AXES_LISTED else None]):
            shape = sample.shapes([2 * mesh.size] * len(sample.symbols))[0]
            held = [own for own in all_layouts(len(shape), mesh, _KINDS) if subject.host.holds(own, mesh, shape)]
            offered = product(held, repeat=len(sample.tensors))
            every += [Combination(index, None, own) for own in offered if _can_be_asked(*moves.ends(spec, own))]
    elif space.count(mesh) <= (_MAX_LISTED if mesh.ndim == 1 else _MAX_LISTED // 100):
        every = [each for each in space.draw(mesh, _MAX_LISTED, rng) if subject.admits(Case(mesh, each))]
    else:
        return None
    rng.shuffle(every)
    return every


def _can_be_asked(source: Layout | None, target: Layout | None) -> bool:
    """A reduction may stay pending, but none can be asked for."""
    if source is None or target is None:
        return target is None or not any(target.partial)
    return all(kind is None or kind == own for own, kind in zip(source.partial, target.partial))


def _moves(spec: OpSpec, mesh: Mesh, pairs: list[Combination] | None, rng: random.Random) -> Iterator[PlannedCase]:
    """Every pair uneven, then even, then at the other sizes. Sums stand for the other reductions in later rounds."""
    if pairs is None:
        while True:
            asked = _drawn(spec, mesh, 0, rng)
            if target := moves.ends(spec, asked.layouts)[1]:
                asked = asked._replace(layouts=(*asked.layouts[:-1], target._replace(partial=(None,) * mesh.ndim)))
            yield Case(mesh, asked, rng.choice(_SIZINGS)), False
    common = [pair for pair in pairs if _kinds_in(pair) <= {"sum"}]
    rare = [pair for pair in pairs if not _kinds_in(pair) <= {"sum"}]

    def sized(chosen: list[Combination], sizings: Sequence[str]) -> Iterator[PlannedCase]:
        for position, (sizing, pair) in enumerate(product(sizings, chosen)):
            yield Case(mesh, pair, sizing), position % 4 == 0

    first = sized(common, _SIZINGS[:2])
    yield from _in_turn(first, first, sized(rare, _SIZINGS[:1]))
    later = sized(common, _SIZINGS[2:])
    yield from _in_turn(later, later, sized(rare, _SIZINGS[1:]))


def _operator_cases(
    spec: OpSpec, mesh: Mesh, listed: list[Combination] | None, rng: random.Random
) -> Iterator[PlannedCase]:
    """Inputs that fit a strategy as they are test that strategy, so they get two turns of every three."""
    indices = range(len(spec.samples))
    if listed is None:
        rest: Iterable[PlannedCase] = (
            (Case(mesh, _drawn(spec, mesh, n % len(indices), rng), rng.choice(_SIZINGS)), n % 3 == 0) for n in count()
        )
    else:
        ordered = sorted(listed, key=lambda each: len(_kinds_in(each)) > 1)
        rest = (
            (Case(mesh, each, _SIZINGS[(position + turn) % len(_SIZINGS)]), (position + turn) % 5 == 0)
            for turn in range(len(_SIZINGS))
            for position, each in enumerate(ordered)
        )
    if mesh.ndim > 1:
        return iter(rest)

    def on_one_axis(index: int, columns: Iterable[Sequence[Role]]) -> list[Combination]:
        sample = spec.samples[index]
        return [_combination(index, sample, [column], (0,), 0 if sample.has_group else None) for column in columns]

    shards = list(_in_turn(*[on_one_axis(index, _shard_columns(spec.samples[index])) for index in indices]))
    sharded = ((Case(mesh, each, sizing), sizing in _SIZINGS[:2]) for sizing in _SIZINGS for each in shards)
    pieces = (
        (Case(mesh, each), kind in _KINDS[:2])
        for kind in _KINDS
        for each in _in_turn(*[on_one_axis(index, _partial_columns(spec.samples[index], kind)) for index in indices])
    )
    return _in_turn(sharded, pieces, rest)


def aligned(spec: OpSpec) -> list[Combination]:
    """On one axis, the inputs that a program would try: each size split wherever it occurs."""
    return [
        _combination(index, sample, [column], (0,), 0 if sample.has_group else None)
        for index, sample in enumerate(spec.samples)
        for column in _shard_columns(sample)
    ]


def usual(spec: OpSpec, index: int, mesh: Mesh) -> list[Combination]:
    """Inputs that most rules take: each size split over the longest axis wherever it occurs, and then none split."""
    sample, longest = spec.samples[index], mesh.shape.index(max(mesh.shape))
    whole = (None,) * len(sample.tensors)
    return [
        _combination(
            index,
            sample,
            [column if axis == longest else whole for axis in range(mesh.ndim)],
            tuple(range(mesh.ndim)),
            longest if sample.has_group else None,
        )
        for column in (*_shard_columns(sample), whole)
    ]


def _shard_columns(sample: Sample) -> list[tuple[Role, ...]]:
    """For each size, what an axis does to each input when it splits that size wherever it occurs."""
    sizes = dict.fromkeys(dim for arg in sample.tensors for dim in arg.dims)
    return [tuple(arg.dims.index(size) if size in arg.dims else None for arg in sample.tensors) for size in sizes]


def _partial_columns(sample: Sample, kind: str) -> list[tuple[Role, ...]]:
    choices: list[tuple[Role, ...]] = [(kind, None) if kind in reductions(arg) else (None,) for arg in sample.tensors]
    return [column for column in islice(product(*choices), 16) if any(column)]


def _drawn(spec: OpSpec, mesh: Mesh, index: int, rng: random.Random) -> Combination:
    sample, kind = spec.samples[index], rng.choice(_KINDS + ("sum",) * 3)
    shards, pieces = _shard_columns(sample), _partial_columns(sample, kind)
    columns: list[Sequence[Role]] = []
    for _ in range(mesh.ndim):
        draw = rng.random()
        if draw < 0.55 and shards:
            columns.append(rng.choice(shards))
        elif draw < 0.7 and pieces:
            columns.append(rng.choice(pieces))
        else:
            roles = [(None, *range(len(arg.dims)), *[kind] * (kind in reductions(arg))) for arg in sample.tensors]
            columns.append([rng.choice(own) for own in roles])
    group = rng.randrange(mesh.ndim) if sample.has_group else None
    one, other = (
        _combination(index, sample, columns, tuple(rng.sample(range(mesh.ndim), mesh.ndim)), group) for _ in "ab"
    )
    return one._replace(layouts=(*one.layouts[:1], *other.layouts[1:])) if rng.random() < 0.3 else one


def _combination(
    index: int, sample: Sample, columns: Sequence[Sequence[Role]], order: tuple[int, ...], group: int | None
) -> Combination:
    layouts = [Layout.from_roles(len(arg.dims), roles, order) for arg, roles in zip(sample.tensors, zip(*columns))]
    return Combination(index, group, tuple(layouts))


def _at_distinct_sizes(spec: OpSpec, case: Case) -> Case:
    """The plainest sizing that gives these sizes, so that one case has one name."""
    sizes = case.sizes(spec)
    named = (case._replace(sizing=sizing) for sizing in distinct_sizings(spec, case.mesh, case.combination))
    return next(other for other in named if other.sizes(spec) == sizes)


def _kinds_in(combination: Combination) -> set[str]:
    return {kind for layout in combination.layouts if layout for kind in layout.partial if kind}


def _in_turn(*queues: Iterable[T]) -> Iterator[T]:
    return (item for item in chain.from_iterable(zip_longest(*queues)) if item is not None)

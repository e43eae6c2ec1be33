"""The cases of redistribution, which has no rule to ask: pairs of layouts.

The choice does not depend on the seed. So a list of known findings holds for every seed, and more effort only adds.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import islice, product

from ...numerics.geometry import Layout, Mesh, all_layouts
from ...specs import OpSpec, moves
from .case import Case, Combination, distinct_sizings
from .columns import count_combinations
from .replay import Subject
from .selection import PlannedCase
from .streams import in_turn

#: At effort 1, for all meshes. A unit is one rank's call on a mesh of two axes.
_UNITS = 9700
_SHARES = {(2, 2): 5, (2, 3): 3.8, (2, 2, 2): 1.7}
_SIZINGS = ("uneven", "even", "empty", "unit", "nested")
_KINDS = ("sum", "max", "avg", "min", "prod")
#: A move from or to a plain tensor has far fewer combinations, and gets so many times fewer cases.
_FEWER_WITH_ONE_END = 2
_MAX_AXES_LISTED = 3


def move_cases(subject: Subject, mesh: Mesh, meshes: Sequence[Mesh], effort: float) -> tuple[list[PlannedCase], int]:
    """The cases on one of the meshes, and the number of combinations that they were chosen from."""
    spec, rng = subject.spec, random.Random(f"{subject.spec.name} {mesh}")
    share = _SHARES.get(mesh.shape, 0.7) / sum(_SHARES.get(each.shape, 0.7) for each in meshes)
    cost = mesh.size * 6 ** max(mesh.ndim - 2, 0) * (1 if len(spec.operands) == 2 else _FEWER_WITH_ONE_END)
    budget = max(_UNITS * effort * share / cost + rng.random(), 2)
    listed = _listed(subject, mesh, rng) if mesh.ndim <= _MAX_AXES_LISTED else None
    chosen: dict[Case, bool] = {}
    for case, with_backward in islice(_moves(spec, mesh, listed, rng), 50 + 20 * int(budget)):
        if budget < 1:
            break
        case = _at_distinct_sizes(spec, case)
        if case not in chosen and subject.admits(case):
            chosen[case] = with_backward
            budget -= 1 + with_backward * (0.5 + spec.differentiable)
    every = sum(count_combinations(sample, mesh) for sample in spec.samples)
    return list(chosen.items()), every if listed is None else len(listed)


def _listed(subject: Subject, mesh: Mesh, rng: random.Random) -> list[Combination]:
    """Every combination that the host can hold, shuffled."""
    spec, every = subject.spec, []
    for index, sample in enumerate(spec.samples[: 1 if mesh.ndim == _MAX_AXES_LISTED else None]):
        shape = sample.shapes([2 * mesh.size] * len(sample.symbols))[0]
        held = [own for own in all_layouts(len(shape), mesh, _KINDS) if subject.host.holds(own, mesh, shape)]
        offered = product(held, repeat=len(sample.tensors))
        every += [Combination(index, None, own) for own in offered if _can_be_asked(*moves.ends(spec, own))]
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
            asked = _drawn(spec, mesh, rng)
            if target := moves.ends(spec, asked.layouts)[1]:
                asked = asked._replace(layouts=(*asked.layouts[:-1], target._replace(partial=(None,) * mesh.ndim)))
            yield Case(mesh, asked, rng.choice(_SIZINGS)), False
    common = [pair for pair in pairs if _kinds_in(pair) <= {"sum"}]
    rare = [pair for pair in pairs if not _kinds_in(pair) <= {"sum"}]

    def sized(chosen: list[Combination], sizings: Sequence[str]) -> Iterator[PlannedCase]:
        for position, (sizing, pair) in enumerate(product(sizings, chosen)):
            yield Case(mesh, pair, sizing), position % 4 == 0

    first = sized(common, _SIZINGS[:2])
    yield from in_turn(first, first, sized(rare, _SIZINGS[:1]))
    later = sized(common, _SIZINGS[2:])
    yield from in_turn(later, later, sized(rare, _SIZINGS[1:]))


def _drawn(spec: OpSpec, mesh: Mesh, rng: random.Random) -> Combination:
    def layout(ndim: int) -> Layout:
        roles = rng.choices([None, *range(ndim), *range(ndim), rng.choice(_KINDS)], k=mesh.ndim)
        return Layout.from_roles(ndim, tuple(roles), tuple(rng.sample(range(mesh.ndim), mesh.ndim)))

    return Combination(0, None, tuple(layout(len(arg.dims)) for arg in spec.samples[0].tensors))


def _at_distinct_sizes(spec: OpSpec, case: Case) -> Case:
    """The plainest sizing that gives these sizes, so that one case has one name."""
    sizes = case.sizes(spec)
    named = (case._replace(sizing=sizing) for sizing in distinct_sizings(spec, case.mesh, case.combination))
    return next(other for other in named if other.sizes(spec) == sizes)


def _kinds_in(combination: Combination) -> set[str]:
    return {kind for layout in combination.layouts if layout for kind in layout.partial if kind}

"""Spends a mesh's replay budget: which accepted combinations, at which sizes, and which with backward."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import combinations, zip_longest

from ...numerics.geometry import Mesh
from ...specs import OpSpec
from .case import SIZINGS, Case, Combination, distinct_sizings
from .rank_work import Answer
from .space import column

#: A case, and whether it is also called a second time and then run backward.
PlannedCase = tuple[Case, bool]

#: What the second call and backward add, counted in plain calls.
_BACKWARD_COST = 4
#: However large the mesh or small the budget, replay this many.
_FEWEST = 2
_CRASHES_A_SAMPLE = 4


def cost(mesh: Mesh, cases: Sequence[PlannedCase]) -> int:
    return mesh.size * sum([1 + with_backward * _BACKWARD_COST for _, with_backward in cases])


def select(
    spec: OpSpec,
    mesh: Mesh,
    ordered: Sequence[Combination],
    refused: Sequence[Combination],
    budget: float,
    rng: random.Random,
    admits: Callable[[Case], bool],
) -> list[PlannedCase]:
    """Breadth first: each accepted combination once, at even sizes. Then depth, in the same order.

    Last come some refused combinations, which every rank must refuse alike, and with the cache warm.
    """

    def sizings_of(combination: Combination) -> list[str]:
        return [each for each in distinct_sizings(spec, mesh, combination) if admits(Case(mesh, combination, each))]

    calls = budget / mesh.size
    checked_refusals = rng.sample(refused, min(len(refused), int(calls * 0.08)))
    calls -= len(checked_refusals)
    breadth = ordered[: max(int(calls * (0.3 if mesh.ndim == 1 else 0.6)), _FEWEST)]
    calls -= len(breadth)

    chosen = {Case(mesh, combination): False for combination in breadth}
    sizings: dict[Combination, list[str]] = {}
    for round_number in range(len(SIZINGS)):
        for position, combination in enumerate(breadth):
            if calls <= 0 and (round_number or position):
                break
            if combination not in sizings:
                sizings[combination] = sizings_of(combination)
            # Each round gives a combination its next sizing; neighbours start at different ones.
            own = sizings[combination]
            if round_number < len(own):
                case = Case(mesh, combination, own[(2 + position + round_number) % len(own)])
                with_backward = case.sizing == "even" or (position + round_number) % 5 == 0
                calls -= (case not in chosen) + with_backward * _BACKWARD_COST
                chosen[case] = with_backward
    # What depth did not need goes back to breadth.
    chosen.update({Case(mesh, each): False for each in ordered[len(breadth) : len(breadth) + max(int(calls), 0)]})
    refusals = [Case(mesh, each, rng.choice(sizings_of(each))) for each in checked_refusals]
    return [*chosen.items(), *[(case, False) for case in refusals]]


def by_novelty(
    mesh: Mesh, answers: Mapping[Combination, Answer], suspects: Collection[Combination], rng: random.Random
) -> list[Combination]:
    """The order in which to replay, so that a budget of any size meets as many different situations as it can.

    Three queues take turns. One holds the suspects. One holds the combinations that show a column on an axis, with
    the rule's answer to it, for the first time. One holds those with a new joint order or a new pair of columns.
    What remains are mirror images and recombinations of these; the ones without a Partial input come first.
    """
    seen: set[object] = set()
    queues: tuple[list[Combination], ...] = ([], [], [])
    rest = []
    for combination in rng.sample(list(answers), len(answers)):
        answer = answers[combination]
        claims = [claim for claim in answer if claim] if isinstance(answer, tuple) else []
        plain = tuple([layout is None for layout in combination.layouts])
        columns = [
            (column(combination, axis), axis == combination.group, *[claim.role(axis) for claim in claims])
            for axis in range(mesh.ndim)
        ]
        singles = {(combination.sample, plain, axis, own) for axis, own in enumerate(columns)}
        joint = [axes for layout in (*combination.layouts, *claims) if layout for axes in layout.dims if len(axes) > 1]
        pairs: set[object] = {frozenset(pair) for pair in combinations(columns, 2)}
        pairs.update((axes, *[columns[axis] for axis in axes]) for axes in joint)
        if combination in suspects or not singles <= seen or not pairs <= seen:
            queues[0 if combination in suspects else 2 if joint or singles <= seen else 1].append(combination)
            seen |= singles | pairs
        else:
            rest.append(combination)
    queues[2].sort(key=_is_strided, reverse=True)
    turns = [combination for turn in zip_longest(*queues) for combination in turn if combination is not None]
    return turns + sorted(rest, key=lambda combination: Case(mesh, combination).has_partial_input())


def with_few_crashes_first(ordered: Sequence[Combination], answers: Mapping[Combination, Answer]) -> list[Combination]:
    """A rule that checks nothing crashes on most inputs. A few of each sample show that, and the rest can wait."""
    crashes: Counter[int] = Counter()
    early: list[Combination] = []
    late: list[Combination] = []
    for combination in ordered:
        crashed = isinstance(answers[combination], str)
        crashes[combination.sample] += crashed
        (late if crashed and crashes[combination.sample] > _CRASHES_A_SAMPLE else early).append(combination)
    return early + late


def _is_strided(combination: Combination) -> bool:
    """Jointly sharded out of mesh order."""
    return any(list(axes) != sorted(axes) for layout in combination.layouts if layout for axes in layout.dims)

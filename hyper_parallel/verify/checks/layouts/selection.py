"""How much of each mesh is tried, and at which sizes. Limits count calls, so they are the same on any machine."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from ...numerics.geometry import Mesh
from ...specs import OpSpec
from .case import SIZINGS, Case, Combination, distinct_sizings
from .streams import in_turn

#: A case, and whether it is also called a second time and then run backward.
PlannedCase = tuple[Case, bool]

#: What the second call and backward add, counted in plain calls.
_BACKWARD_COST = 4
#: However large the mesh or small the effort, there are this many.
_FEWEST_QUESTIONS, _FEWEST_REPLAYS = 20, 2
#: On a mesh of more ranks than this, a limit buys as many replays as on this many.
_CALLS_FOR_A_SURE_REPLAY = 600
_ACCEPTED_FOR_EACH_REFUSED = 12


class Limits(NamedTuple):
    #: Combinations that are put to the rule.
    questions: float
    #: Calls, summed over the ranks.
    calls: float

    def times(self, factor: float) -> "Limits":
        return Limits(max(self.questions * factor, _FEWEST_QUESTIONS), self.calls * factor)


#: At effort 1. The first mesh with each number of axes is the one to finish. The others add lengths of axes.
_FIRST = {1: Limits(2000, 3000), 2: Limits(6000, 4000), 3: Limits(12000, 1500)}
_LATER, _SHARED = Limits(600, 800), Limits(5000, 9000)
DERIVED, DERIVED_ON_MORE_AXES = Limits(8000, 6000), Limits(1000, 1000)
#: What it may take to finish the first mesh of one axis, and at effort 1, the first of more.
TO_FINISH_ONE_AXIS, TO_FINISH = Limits(200_000, 100_000), Limits(30_000, 12_000)


def limits_on(mesh: Mesh, meshes: Sequence[Mesh]) -> Limits:
    """The fewer the meshes, the more each gets."""
    own = _FIRST.get(mesh.ndim, _LATER) if is_first_of_its_axes(mesh, meshes) else _LATER
    return Limits(*(max(least, total / len(meshes)) for least, total in zip(own, _SHARED)))


def is_first_of_its_axes(mesh: Mesh, meshes: Sequence[Mesh]) -> bool:
    alike = [each for each in meshes if each.ndim == mesh.ndim] or [mesh]
    return mesh == next((each for each in alike if min(each.shape) > 1), alike[0])


def within(limits: Limits, mesh: Mesh, offered: Iterable[PlannedCase]) -> dict[Case, bool]:
    chosen: dict[Case, bool] = {}
    calls = limits.calls
    for case, with_backward in offered:
        if calls < mesh.size and len(chosen) >= max(_FEWEST_REPLAYS, limits.calls // _CALLS_FOR_A_SURE_REPLAY):
            break
        with_backward &= calls >= mesh.size * _BACKWARD_COST or not chosen
        if chosen.get(case, -1) < with_backward:
            calls -= mesh.size * ((case not in chosen) + with_backward * _BACKWARD_COST)
            chosen[case] = with_backward
    return chosen


def replays(
    spec: OpSpec, mesh: Mesh, accepted: Sequence[Combination], refused: Sequence[Combination], admits: Callable
) -> Iterator[PlannedCase]:
    """By turns: the accepted combinations as they were asked, backward, and at other sizes.

    A few refused ones come between, since every rank must refuse alike, at any size, and with the cache warm.
    """

    def sized(combinations: Sequence[Combination]) -> Iterator[Case]:
        """Each round gives a combination its next sizing; neighbours start at different ones."""
        known: dict[Combination, list[str]] = {}
        for turn in range(len(SIZINGS)):
            for place, each in enumerate(combinations):
                own = known[each] = known.get(each) or distinct_sizings(spec, mesh, each)
                others = own[1:] or own
                if turn < len(others) and admits(case := Case(mesh, each, others[(1 + place + turn) % len(others)])):
                    yield case

    breadth = ((Case(mesh, each), False) for each in accepted)
    backward = ((Case(mesh, each), True) for each in accepted)
    sizes = ((case, place % 7 == 0) for place, case in enumerate(sized(accepted)))
    refusals = ((case, False) for case in islice(sized(refused), len(refused)))
    stream = in_turn(backward, sizes, breadth, sizes, breadth, sizes, breadth, breadth)
    for first in stream:
        yield first
        yield from islice(stream, _ACCEPTED_FOR_EACH_REFUSED)
        yield from islice(refusals, 1)
    yield from islice(refusals, _FEWEST_QUESTIONS)

"""From one mesh axis to several: which combinations to ask about, and which answers follow from those on one axis.

Take away a mesh's outermost axis, and each slice runs the same operator at local shapes. So an answer is right if each
axis does what it does alone, one order of the axes agrees with every joint sharding, one kind of reduction is pending,
the one-axis answers hold at all sizes, and the local kernel is the operator itself.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import islice, pairwise, permutations

from ...hosts.host import OfPlainKernel
from ...numerics.geometry import Layout, Mesh
from ...specs import OpSpec
from .case import Combination
from .columns import (
    Column,
    all_columns,
    column_of,
    combination_of,
    count_combinations,
    kinds_in,
    layout_with,
    plain_inputs,
    usual_columns,
)
from .rank_work import Answer
from .streams import in_turn, scattered, unique

#: On more axes, the joint orders are too many to try them all.
MOST_AXES = 3
_SOME_ORDERS = 4


class Composition:
    def __init__(self, spec: OpSpec, rng: random.Random) -> None:
        self._spec, self._rng = spec, rng
        #: By call, and by whether the axis is the group. A dictionary keeps the order repeatable.
        self._accepted: dict[tuple[int, bool], dict[Column, None]] = defaultdict(dict)
        #: The rule's answers on one axis, by call and column.
        self.answers: dict[tuple[int, Column], Answer] = {}
        #: Those that come with the plain kernel, and are the same at all sizes.
        self.facts: set[tuple[int, Column]] = set()

    def learn(self, mesh: Mesh, accepted: Combination) -> None:
        for axis in range(mesh.ndim):
            if mesh.shape[axis] > 1:
                self._accepted[accepted.sample, axis == accepted.group][column_of(accepted, axis)] = None

    def accepted(self, number: int) -> list[Column]:
        """On a mesh of one axis, which is then the group."""
        return list(self._accepted[number, self._spec.calls[number].has_group])

    def combinations(self, number: int, mesh: Mesh, with_refused: bool = True) -> Iterator[Combination]:
        """On one axis, all. On more, each product of accepted columns in each order, and each with one other column."""
        call = self._spec.calls[number]
        if mesh.ndim == 1:
            columns = unique(each for own in (self.accepted(number), all_columns(self._spec, call)) for each in own)
            return (combination_of(number, call, [column]) for column in columns)
        groups = range(mesh.ndim) if call.has_group else (None,)
        return unique(in_turn(*(self._products(number, mesh, group, with_refused) for group in groups)))

    def about_how_many(self, number: int, mesh: Mesh) -> float:
        """Of ``combinations``."""
        call = self._spec.calls[number]
        every = count_combinations(call, Mesh((2,)))
        if mesh.ndim == 1:
            return every
        accepted = len(self._accepted[number, False]) or len(usual_columns(self._spec, call))
        return accepted ** (mesh.ndim - 1) * every * mesh.ndim ** (1 + call.has_group)

    def agrees(self, combination: Combination, answer: Answer) -> bool:
        """Whether each axis does to the outputs what it does alone, and one order of the axes fits every tensor."""
        if not isinstance(answer, tuple):
            return False
        held = [layout for layout in (*combination.layouts, *answer) if layout]
        for axis in range(len(held[0].partial)):
            alone = self.answers.get((combination.sample, column_of(combination, axis)))
            if not isinstance(alone, tuple) or len(alone) != len(answer):
                return False
            for one, several in zip(alone, answer):
                if (one and (len(one.dims), one.role(0))) != (several and (len(several.dims), several.role(axis))):
                    return False
        return have_one_order(held)

    def implies(self, mesh: Mesh, combination: Combination, answer: Answer) -> bool:
        number, _, layouts = combination
        if not isinstance(answer, OfPlainKernel) or not self.agrees(combination, answer):
            return False
        if any((number, column_of(combination, axis)) not in self.facts for axis in range(mesh.ndim)):
            return False
        for arg, layout in zip(self._spec.calls[number].tensors, layouts):
            # A fixed size was seen only as two ranks cut it.
            if layout and any(axes and isinstance(dim, int) for dim, axes in zip(arg.dims, layout.dims)):
                return False
        kinds = {kind for layout in (*layouts, *answer) if layout for kind in layout.partial if kind}
        return len(kinds) < 2

    def _products(self, number: int, mesh: Mesh, group: int | None, with_refused: bool) -> Iterator[Combination]:
        call, axes, start = self._spec.calls[number], tuple(range(mesh.ndim)), self._rng.randrange(1 << 30)
        pools = [list(self._accepted[number, axis == group]) or usual_columns(self._spec, call) for axis in axes]
        by_plain = {
            plain: [[column for column in pool if plain_inputs(column) == plain] for pool in pools]
            for plain in dict.fromkeys(map(plain_inputs, pools[0]))
        }
        orders = (
            list(permutations(axes))
            if mesh.ndim <= MOST_AXES
            else [axes, *(tuple(self._rng.sample(axes, mesh.ndim)) for _ in range(_SOME_ORDERS))]
        )

        def in_one_order(chosen: Iterable[Sequence[Column]]) -> Iterator[Combination]:
            for columns in chosen:
                is_joint = any(type(role) is int and roles.count(role) > 1 for roles in zip(*columns) for role in roles)
                for order in orders if is_joint else orders[:1]:
                    yield combination_of(number, call, columns, group, order)

        def in_any_orders(columns: Sequence[Column]) -> Iterator[Combination]:
            each = [
                list(dict.fromkeys(layout_with(len(arg.dims), roles, order) for order in orders))
                for arg, roles in zip(call.tensors, zip(*columns))
            ]
            return (Combination(number, group, tuple(layouts)) for layouts in scattered(each, start))

        def accepted(among: Callable[[Column], bool]) -> Iterator[Sequence[Column]]:
            own = [[list(filter(among, pool)) for pool in each] for each in by_plain.values()]
            # Where all axes shard one dimension, their order matters most.
            alike = ([column] * mesh.ndim for each in own for column in each[0] if column in each[-1])
            return in_turn(alike, *(scattered(each, start) for each in own))

        def mixed() -> Iterator[Combination]:
            for most, among in ((2, _has_no_pieces), (None, bool)):
                for columns in accepted(among):
                    yield from islice(in_any_orders(columns), most)

        def with_another() -> Iterator[Sequence[Column]]:
            """Each other column on each axis, beside one product at first, and then beside the rest."""
            later = []
            for place, (column, axis) in enumerate((c, a) for c in all_columns(self._spec, call) for a in axes):
                if (own := by_plain.get(plain_inputs(column))) and column not in own[axis]:
                    later.append(scattered([*own[:axis], [column], *own[axis + 1 :]], start + place))
                    yield from islice(later[-1], 1)
            yield from in_turn(*later)

        usual = set(usual_columns(self._spec, call))
        streams = [in_one_order(accepted(among)) for among in (_has_no_pieces, usual.__contains__, bool)]
        return in_turn(*streams, mixed(), *[in_one_order(with_another())] * with_refused)


def _has_no_pieces(column: Column) -> bool:
    return not kinds_in(column)


def have_one_order(layouts: Iterable[Layout | None]) -> bool:
    """Whether one order of the axes agrees with every joint sharding."""
    return _can_be_sorted(frozenset(pair for own in layouts if own for axes in own.dims for pair in pairwise(axes)))


@lru_cache(maxsize=256)
def _can_be_sorted(before: frozenset[tuple[int, int]]) -> bool:
    sorter: TopologicalSorter[int] = TopologicalSorter()
    for major, minor in before:
        sorter.add(minor, major)
    try:
        sorter.prepare()
    except CycleError:
        return False
    return True

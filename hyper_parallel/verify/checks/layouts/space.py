"""The combinations of one operator on one mesh: all of them where that is affordable, else a seeded sample.

A *column* is what one mesh axis does to each input. Most random combinations are refused, so the sampler
builds most of its draws from columns that the rule has accepted before.
"""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import permutations, product
from math import comb, prod

from ...numerics.geometry import Layout, Mesh, Role, all_layouts
from ...specs import OpSpec, Sample
from .case import Combination, allows_plain, reductions
from .natural import natural_combination

Column = tuple[Role, ...]

_KNOWN_COLUMN = 0.8  # the chance that an axis gets a column accepted before
_SAME_ORDER = 0.75  # that all inputs shard jointly in the same order
_PLAIN = 0.1  # that one input is a plain tensor
_MAX_RANKED = 50_000  # combinations on one axis that are cheap to list, in order to choose among them


def column(combination: Combination, axis: int) -> Column:
    return tuple([layout and layout.role(axis) for layout in combination.layouts])


class Space:
    def __init__(self, spec: OpSpec) -> None:
        self._samples: Sequence[Sample] = spec.samples
        self._splits = spec.fusion.splits if spec.fusion else ()
        #: By sample, and by whether the axis is the group. A dictionary keeps the order repeatable.
        self._accepted: dict[tuple[int, bool], dict[Column, None]] = defaultdict(dict)

    @property
    def has_learned(self) -> bool:
        return bool(self._accepted)

    def learn(self, mesh: Mesh, accepted: Sequence[Combination]) -> None:
        for combination in accepted:
            for axis in range(mesh.ndim):
                if mesh.shape[axis] > 1:
                    self._accepted[combination.sample, axis == combination.group][column(combination, axis)] = None

    def count(self, mesh: Mesh) -> int:
        return sum(_count(sample, mesh, full=True) for sample in self._samples)

    def draw(self, mesh: Mesh, quota: int, rng: random.Random) -> list[Combination]:
        indices = range(len(self._samples))
        if self.count(mesh) <= quota:
            return [combination for index in indices for combination in self._enumerate(index, mesh, full=True)]
        if self._splits:
            return self._near_natural(mesh, quota, rng)
        if mesh.ndim == 1 and self.count(mesh) <= _MAX_RANKED:
            every = [combination for index in indices for combination in self._enumerate(index, mesh, full=True)]
            rng.shuffle(every)
            return sorted(every, key=_rarity)[:quota]
        # Shards and replicas alone are what programs mostly use, so they come first and whole.
        drawn: dict[Combination, None] = {}
        for index in indices:
            if len(drawn) + _count(self._samples[index], mesh, full=False) <= quota * 0.7:
                drawn.update(dict.fromkeys(self._enumerate(index, mesh, full=False)))
        pools = {key: list(columns) for key, columns in self._accepted.items()}
        for index in indices if mesh.ndim > 1 else ():
            room = int(quota * 0.8 - len(drawn)) // 2
            joint = [each for each in dict.fromkeys(self._joint(index, mesh, pools, rng)) if each not in drawn]
            drawn.update(dict.fromkeys(rng.sample(joint, max(min(len(joint), room), 0))))
        for attempt in range(2 * quota):
            if len(drawn) >= quota:
                break
            # Once the known columns yield nothing new, look further afield.
            drawn[self._random(attempt % len(indices), mesh, pools if attempt < 1.5 * quota else {}, rng)] = None
        return list(drawn)

    def _near_natural(self, mesh: Mesh, quota: int, rng: random.Random) -> list[Combination]:
        """Natural combinations and near misses by turns, and once those repeat, random ones."""
        pools = {key: list(columns) for key, columns in self._accepted.items()}
        drawn: dict[Combination, None] = {}
        for attempt in range(2 * quota):
            turn, index = divmod(attempt, len(self._samples))
            found = natural_combination(index, self._samples[index], self._splits, mesh, rng, misses=turn % 2 == 1)
            drawn[self._random(index, mesh, pools, rng) if found in drawn and attempt > quota else found] = None
            if len(drawn) >= quota:
                break
        return list(drawn)

    def _enumerate(self, index: int, mesh: Mesh, full: bool) -> Iterator[Combination]:
        sample = self._samples[index]
        plain = (None,) if full and allows_plain(sample) else ()
        choices = [all_layouts(len(arg.dims), mesh, reductions(arg) if full else ()) + plain for arg in sample.tensors]
        for group in range(mesh.ndim) if sample.has_group else (None,):
            for layouts in product(*choices):
                if any(layouts):
                    yield Combination(index, group, layouts)

    def _joint(
        self, index: int, mesh: Mesh, pools: dict[tuple[int, bool], list[Column]], rng: random.Random
    ) -> Iterator[Combination]:
        """All axes sharding the same dimension, in every order: rare among random draws, and easy to get wrong."""
        sample = self._samples[index]
        axes = range(mesh.ndim)
        orders = list(permutations(axes)) if mesh.ndim <= 3 else [tuple(rng.sample(axes, mesh.ndim)) for _ in range(6)]
        for shared in filter(_only_shards, pools.get((index, False), ())):
            for group in axes if sample.has_group else (None,):
                for own in filter(_only_shards, pools.get((index, True), ())) if sample.has_group else (shared,):
                    roles = list(zip(*[own if axis == group else shared for axis in axes]))
                    for order in orders:
                        # Then with one input's order a single swap away from the others'.
                        odd, at = rng.randrange(len(roles)), rng.randrange(mesh.ndim - 1)
                        swapped = (*order[:at], order[at + 1], order[at], *order[at + 2 :])
                        for other in (order, swapped, (*order[:-2], order[-1], order[-2])):
                            layouts = [
                                Layout.from_roles(len(arg.dims), each, other if position == odd else order)
                                for position, (arg, each) in enumerate(zip(sample.tensors, roles))
                            ]
                            yield Combination(index, group, tuple(layouts))

    def _random(
        self, index: int, mesh: Mesh, pools: dict[tuple[int, bool], list[Column]], rng: random.Random
    ) -> Combination:
        sample = self._samples[index]
        group = rng.randrange(mesh.ndim) if sample.has_group else None
        plain = rng.randrange(len(sample.tensors)) if allows_plain(sample) and rng.random() < _PLAIN else None
        columns = []
        for axis in range(mesh.ndim):
            pool = pools.get((index, axis == group), [])
            if plain is not None:
                pool = [known for known in pool if known[plain] is None]
            if pool and rng.random() < _KNOWN_COLUMN:
                # Partial kinds outnumber shards in most pools; the better of two draws restores the balance.
                columns.append(max(rng.choice(pool), rng.choice(pool), key=_only_shards))
            else:
                columns.append(tuple([_random_role(len(arg.dims), reductions(arg), rng) for arg in sample.tensors]))
        order = list(range(mesh.ndim))
        rng.shuffle(order)
        shared = rng.random() < _SAME_ORDER
        layouts: list[Layout | None] = []
        for position, (arg, roles) in enumerate(zip(sample.tensors, zip(*columns))):
            if not shared:
                rng.shuffle(order)
            layouts.append(None if position == plain else Layout.from_roles(len(arg.dims), roles, tuple(order)))
        return Combination(index, group, tuple(layouts))


def _rarity(combination: Combination) -> int:
    """On one axis, most combinations mix Partial kinds, which hardly any rule accepts. Those can wait."""
    kinds = {layout.partial[0] for layout in combination.layouts if layout and layout.partial[0]}
    return 2 * len(kinds) - ("sum" in kinds)


def _only_shards(roles: Column) -> bool:
    return int in map(type, roles) and str not in map(type, roles)


def _random_role(ndim: int, kinds: tuple[str, ...], rng: random.Random) -> Role:
    draw = rng.random()
    if draw < 0.25:
        return rng.choice(kinds)
    return rng.randrange(ndim) if ndim and draw < 0.65 else None


def _count(sample: Sample, mesh: Mesh, full: bool) -> int:
    plain = full and allows_plain(sample)
    each = [_layout_count(len(arg.dims), mesh.ndim, 1 + full * len(reductions(arg))) + plain for arg in sample.tensors]
    return (prod(each) - plain) * (mesh.ndim if sample.has_group else 1)


def _layout_count(ndim: int, axes: int, unsharded_roles: int) -> int:
    """Choose the axes that shard; each in turn has one more place to go among the dimensions' ordered lists."""
    return sum(
        comb(axes, used) * unsharded_roles ** (axes - used) * prod(range(ndim, ndim + used)) for used in range(axes + 1)
    )

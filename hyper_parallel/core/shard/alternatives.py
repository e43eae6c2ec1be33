"""Other shardings of a call's operands, the cheapest first. Advice and automatic moves differ only in their prices."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from heapq import heappop, heappush
from typing import Any

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, map_dtensors
from hyper_parallel.core.dtensor.sharding import Sharding

#: Combinations to offer a rule, and shardings of one operand, before falling back to replicas.
_MAX_TRIALS, _MAX_SHARDINGS = 4000, 400
#: Among more operands than this, those that lie alike move alike.
_MOST_APART = 4

#: Of an operand, a sharding, and the number of axes that change. None rules it out.
Price = Callable[[DTensorBase, Sharding, int], int | None]
Accepts = Callable[[Args, Kwargs], bool]


def cheapest_accepted(
    accepts: Accepts, args: Args, kwargs: Kwargs, operands: Sequence[DTensorBase], price: Price, keeps_first: bool
) -> list[Sharding] | None:
    """One for each of ``operands``, which are the call's in order. It asks the rule, and so holds for anyone's."""
    for trial in _trials(operands, price, keeps_first):
        stand_ins = (tensor._placeholder(sharding) for tensor, sharding in zip(operands, trial))
        if accepts(*map_dtensors(lambda _, source=stand_ins: next(source), (args, kwargs))):  # type: ignore[misc]
            return trial
    return None


def replicas(operands: Sequence[DTensorBase]) -> list[Sharding]:
    return [Sharding.replicated(len(each._shape), each._layout.mesh.ndim) for each in operands]


def _trials(operands: Sequence[DTensorBase], price: Price, keeps_first: bool) -> Iterator[list[Sharding]]:
    current = [each._layout.sharding for each in operands]
    sets: dict[Any, list[int]] = {}
    for place in range(keeps_first, len(operands)):
        sets.setdefault(current[place] if len(operands) > _MOST_APART else place, []).append(place)
    options = []
    for places in sets.values():
        priced = [
            ([price(operands[place], sharding, distance) for place in places], sharding, distance)
            for sharding, distance in _reachable(current[places[0]])
        ]
        allowed = [(sum(prices), -distance, own) for prices, own, distance in priced if None not in prices]  # type: ignore[arg-type]
        options.append(sorted(allowed, key=lambda option: option[0]))
    start = (0,) * len(options)
    waiting: list[tuple[Any, ...]] = [(0, (), start)]
    seen = {start}
    for _ in range(_MAX_TRIALS):
        if not waiting:
            break
        indices = heappop(waiting)[-1]
        trial = list(current)
        for places, own, index in zip(sets.values(), options, indices):
            for place in places:
                trial[place] = own[index][2]
        if trial != current:
            yield trial
        for turn, index in enumerate(indices):
            following = (*indices[:turn], index + 1, *indices[turn + 1 :])
            if index + 1 < len(options[turn]) and following not in seen:
                seen.add(following)
                chosen = [own[index] for own, index in zip(options, following)]
                heappush(waiting, (sum(each[0] for each in chosen), [each[1] for each in chosen], following))
    yield [*current[:keeps_first], *replicas(operands[keeps_first:])]


@lru_cache(maxsize=1024)
def _reachable(start: Sharding) -> list[tuple[Sharding, int]]:
    """Each with the number of axes that change, fewest first."""
    found, ring = {start: 0}, [start]
    for distance in range(1, len(start.partial) + 1):
        ring = list(dict.fromkeys(new for old in ring for new in _one_axis_changed(old) if new not in found))
        del ring[_MAX_SHARDINGS:]
        found |= dict.fromkeys(ring, distance)
    return list(found.items())


def _one_axis_changed(sharding: Sharding) -> Iterator[Sharding]:
    """Every way to give one axis another role, other than Partial."""
    for axis in range(len(sharding.partial)):
        dims = tuple(tuple(other for other in axes if other != axis) for axes in sharding.dims)
        free = Sharding(dims, sharding.partial).with_partial(axis, None)
        yield free
        for dim, axes in enumerate(dims):
            for position in range(len(axes), -1, -1):
                yield free.with_dim(dim, (*axes[:position], axis, *axes[position:]))

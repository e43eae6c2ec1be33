"""The steps from one sharding to another on the same mesh. Every rank derives the same list."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple

from hyper_parallel.core.dtensor.sharding import LINEAR, Sharding


class Action(Enum):
    ALL_GATHER = auto()  # Shard to Replicate
    ALL_TO_ALL = auto()  # Shard to Shard of another dimension
    PAD = auto()  # Shard to Partial(sum), with no communication
    SLICE = auto()  # Replicate to Shard, with no communication
    SPREAD = auto()  # Replicate to Partial, with no communication
    ALL_REDUCE = auto()  # Partial to Replicate
    REDUCE_SCATTER = auto()  # Partial to Shard


class Step(NamedTuple):
    """One action along one mesh axis. A shard that comes or goes is always the minor one of its dimension."""

    action: Action
    axis: int
    before: Sharding
    after: Sharding


@lru_cache(maxsize=4096)
def plan(source: Sharding, target: Sharding) -> tuple[Step, ...]:
    steps: list[Step] = []
    state = source
    axes = range(len(source.partial))

    def take(action: Action, axis: int, after: Sharding) -> None:
        nonlocal state
        steps.append(Step(action, axis, state, after))
        state = after

    kinds = {kind for kind in source.partial + target.partial if kind}
    linear = kinds <= set(LINEAR)
    if not linear and source.partial != target.partial:
        # A sum and a max do not commute: then nothing may stay pending, and they resolve in mesh order.
        for axis in axes:
            if state.partial[axis] and (len(kinds) > 1 or not target.partial[axis]):
                take(Action.ALL_REDUCE, axis, state.with_partial(axis, None))

    while state.dims != target.dims:
        take(*_next_move(state, target, linear))

    for axis in axes:
        if state.partial[axis] and state.partial[axis] != target.partial[axis]:
            take(Action.ALL_REDUCE, axis, state.with_partial(axis, None))
    for axis in reversed(axes):
        if state.partial[axis] != target.partial[axis]:
            take(Action.SPREAD, axis, state.with_partial(axis, target.partial[axis]))
    return tuple(steps)


def _next_move(state: Sharding, target: Sharding, linear: bool) -> tuple[Action, int, Sharding]:
    """Split where that is possible now, since it makes later messages smaller. Otherwise free an axis."""
    wanted: dict[int, int] = {}  # axis -> the dimension that is ready to be split by it
    misplaced = []
    for dim, (have, want) in enumerate(zip(state.dims, target.dims)):
        if have != want[: len(have)]:
            misplaced.append(dim)
        elif have != want:
            wanted[want[len(have)]] = dim

    for axis, dim in wanted.items():
        if state.dim_of(axis) is None:
            action = Action.REDUCE_SCATTER if state.partial[axis] else Action.SLICE
            return action, axis, state.with_dim(dim, (*state.dims[dim], axis)).with_partial(axis, None)

    dim = next((dim for dim in misplaced if state.dims[dim][-1] in wanted), misplaced[0])
    axis = state.dims[dim][-1]
    freed = state.with_dim(dim, state.dims[dim][:-1])
    if axis in wanted:
        return Action.ALL_TO_ALL, axis, freed.with_dim(wanted[axis], (*state.dims[wanted[axis]], axis))
    if linear and target.partial[axis] == "sum":
        return Action.PAD, axis, freed.with_partial(axis, "sum")
    return Action.ALL_GATHER, axis, freed

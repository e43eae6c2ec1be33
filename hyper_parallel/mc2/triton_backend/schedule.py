"""Cuts a call into tasks, one for each program, and orders them.

A task waits only for tasks that come earlier in its peer's order, and programs take tasks in that order. So a
launch ends however few of its programs the device can hold at once.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

SEND, REDUCE, RECEIVE = range(3)


class Task(NamedTuple):
    role: int
    peer: int  # whom it sends to, or receives from
    tile: int  # numbers the unit of transfer, alike on both sides
    row: int  # counted in tiles
    column: int = 0
    part: int = 0  # which tensor, where a call moves several


class Place(NamedTuple):
    """A rank in its group, and about how many of its programs run at once."""

    rank: int
    world: int
    resident: int

    def peers(self, direction: int) -> list[int]:
        """Starting from this rank, so that the ranks do not all turn to the same one."""
        return [(self.rank + direction * step) % self.world for step in range(self.world)]


Stage = Sequence[list[Task]]  # the tasks of one tile, by phase: each phase waits for the one before


def all_gather_matmul(place: Place, rows: int, columns: int) -> list[Task]:
    """A band of rows goes to every rank, which multiplies it by each band of columns."""
    stages = [
        (
            [Task(SEND, peer, row, row) for peer in place.peers(+1)],
            # With no columns, one task must still wait for the rows.
            [Task(RECEIVE, peer, row, row, column) for peer in place.peers(-1) for column in range(max(columns, 1))],
        )
        for row in range(rows)
    ]
    return _pipelined(stages, place)


def matmul_reduce_scatter(place: Place, rows: int, columns: int) -> list[Task]:
    """Each rank sends its share of a tile to the rank that keeps it."""
    stages = [
        ([Task(SEND, peer, tile, *at) for peer in place.peers(+1)], [Task(REDUCE, place.rank, tile, *at)])
        for tile, at in enumerate(_grid(rows, columns))
    ]
    return _pipelined(stages, place)


def matmul_all_reduce(place: Place, rows: int, columns: int) -> list[Task]:
    """The ranks take the tiles in turn: one sums a tile's shares and sends the sum to all, so replicas agree."""
    stages = []
    for tile, at in enumerate(_grid(rows, columns)):
        owner = tile % place.world
        summing = [Task(REDUCE, owner, tile, *at)] if owner == place.rank else []
        stages.append(([Task(SEND, owner, tile, *at)], summing, [Task(RECEIVE, owner, tile, *at)]))
    return _pipelined(stages, place)


def all_to_all(place: Place, *grids: tuple[int, int]) -> list[Task]:
    """``grids`` has the rows and columns of tiles in one rank's block of each tensor."""
    tiles = [(*at, part) for part, grid in enumerate(grids) for at in _grid(*grid)]
    stages = [
        (
            [Task(SEND, peer, tile, *at) for peer in place.peers(+1)],
            [Task(RECEIVE, peer, tile, *at) for peer in place.peers(-1)],
        )
        for tile, at in enumerate(tiles)
    ]
    return _pipelined(stages, place)


def _grid(rows: int, columns: int) -> Iterator[tuple[int, int]]:
    return product(range(rows), range(columns))


def _pipelined(stages: Sequence[Stage], place: Place) -> list[Task]:
    """Each phase trails the one before by a device's worth of programs, by when its data has probably arrived."""
    lag = 1 + place.resident // (len(stages[0][0]) + len(stages[0][-1]))
    steps = [
        (index + phase * lag, phase, tasks) for index, stage in enumerate(stages) for phase, tasks in enumerate(stage)
    ]
    return [task for *_, tasks in sorted(steps) for task in tasks]

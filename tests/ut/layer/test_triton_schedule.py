"""A launch must end even if a device holds only one program at a time."""

from itertools import product

import pytest

from hyper_parallel.mc2.triton_backend import schedule
from hyper_parallel.mc2.triton_backend.schedule import RECEIVE, REDUCE, SEND, Place

PLANS = {
    "all_gather_matmul": lambda place, rows: schedule.all_gather_matmul(place, rows, place.rank * 5 % 4),
    "matmul_reduce_scatter": lambda place, rows: schedule.matmul_reduce_scatter(place, rows, 2),
    "matmul_all_reduce": lambda place, rows: schedule.matmul_all_reduce(place, rows, 3),
    "all_to_all": lambda place, rows: schedule.all_to_all(place, (rows, 2), (1, 3)),
}


def ends_one_task_at_a_time(queues):
    world, done, sums = len(queues), set(), any(task.role == REDUCE for queue in queues for task in queue)

    def ready(rank, task):
        if task.role == REDUCE:
            return all((peer, SEND, rank, task.tile) in done for peer in range(world))
        awaited = (task.peer, REDUCE, task.peer, task.tile) if sums else (task.peer, SEND, rank, task.tile)
        return task.role == SEND or awaited in done

    while movable := [rank for rank, queue in enumerate(queues) if queue and ready(rank, queue[0])]:
        for rank in movable:
            done.add((rank, *queues[rank].pop(0)[:3]))
    return not any(queues)


@pytest.mark.parametrize("name", PLANS)
def test_no_task_waits_for_one_that_cannot_start(name):
    for world, rows, resident in product([2, 3, 8], [1, 2, 7], [0, 10, 256]):
        assert ends_one_task_at_a_time([PLANS[name](Place(rank, world, resident), rows) for rank in range(world)])
    assert not ends_one_task_at_a_time([PLANS[name](Place(rank, 2, 0), 2)[::-1] for rank in range(2)])


@pytest.mark.parametrize("name", PLANS)
def test_receiving_starts_long_before_sending_ends(name):
    roles = [task.role for task in PLANS[name](Place(1, 8, 256), 200)]
    first = min(roles.index(role) for role in (REDUCE, RECEIVE) if role in roles)
    assert roles[first:].count(SEND) > roles.count(SEND) / 2

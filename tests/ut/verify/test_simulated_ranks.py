import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from hyper_parallel.verify import RankFailure, UsageError, run_on_ranks
from hyper_parallel.verify.ranks.simulated import SimulatedRanks


def every_call():
    """Each of torch.distributed's calls, with results that name their source. System tests run it on gloo too."""
    rank, size = dist.get_rank(), dist.get_world_size()
    mine = torch.arange(size) + 10.0 * (rank + 1)
    seen = {}

    def call(name, target, function):
        function(target)
        seen[name] = [part.tolist() for part in target]

    def blanks():
        return [torch.zeros(size) for _ in range(size)]

    for op in ("SUM", "MAX", "MIN", "PRODUCT"):
        call(op, mine.clone(), lambda x, op=op: dist.all_reduce(x, getattr(dist.ReduceOp, op)))
    call("broadcast", mine.clone(), lambda x: dist.broadcast(x, 1))
    call("all_gather", blanks(), lambda x: dist.all_gather(x, mine))
    call("all_gather_single", torch.zeros(size * size), lambda x: dist.all_gather_single(x, mine, async_op=True).wait())
    call("reduce_scatter", torch.zeros(1), lambda x: dist.reduce_scatter(x, list(mine.chunk(size))))
    call("reduce_scatter_single", torch.zeros(1), lambda x: dist.reduce_scatter_single(x, mine))
    call("all_to_all_single", torch.zeros(size), lambda x: dist.all_to_all_single(x, mine))
    call("all_to_all", blanks(), lambda x: dist.all_to_all(x, [mine + peer for peer in range(size)]))
    call("gather", blanks(), lambda x: dist.gather(mine, x if rank == 2 else None, 2))
    call("scatter", torch.zeros(1), lambda x: dist.scatter(x, list(mine.chunk(size)) if rank == 1 else None, 1))
    call("reduce", mine.clone(), lambda x: (dist.reduce(x, 0), x.mul_(rank == 0)))

    def ring(x):
        pair = [dist.P2POp(dist.isend, mine, (rank + 1) % size), dist.P2POp(dist.irecv, x, (rank - 1) % size)]
        for work in dist.batch_isend_irecv(pair):
            work.wait()

    call("ring", torch.zeros(size), ring)
    ends = dist.new_group([0, size - 1])
    call("sub-group", mine.clone(), lambda x: rank in (0, size - 1) and dist.all_reduce(x, group=ends))
    dist.barrier()
    return seen


def test_the_calls_of_torch_distributed():
    assert run_on_ranks(every_call, 3)[2] == {
        "SUM": [60, 63, 66],
        "MAX": [30, 31, 32],
        "MIN": [10, 11, 12],
        "PRODUCT": [6000, 7161, 8448],
        "broadcast": [20, 21, 22],
        "all_gather": [[10, 11, 12], [20, 21, 22], [30, 31, 32]],
        "all_gather_single": [10, 11, 12, 20, 21, 22, 30, 31, 32],
        "reduce_scatter": [66],
        "reduce_scatter_single": [66],
        "all_to_all_single": [12, 22, 32],
        "all_to_all": [[12, 13, 14], [22, 23, 24], [32, 33, 34]],
        "gather": [[10, 11, 12], [20, 21, 22], [30, 31, 32]],
        "scatter": [22],
        "reduce": [0, 0, 0],
        "ring": [20, 21, 22],
        "sub-group": [40, 42, 44],
    }


def test_random_state_and_grad_mode_belong_to_one_rank():
    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seeded_draw(seed, between=lambda: None):
        torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        between()
        return draw()

    def body():
        with torch.set_grad_enabled(dist.get_rank() == 1):
            return seeded_draw(dist.get_rank(), dist.barrier), torch.is_grad_enabled()

    expected, results = [(seeded_draw(rank), rank == 1) for rank in range(3)], []
    assert seeded_draw(7, lambda: results.extend(run_on_ranks(body, 3))) == seeded_draw(7)
    assert results == expected and not dist.is_initialized()


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (lambda rank: rank and dist.barrier(), "hang", r"ranks \[1, 2\] wait in barrier for ranks \[0\]"),
        (lambda rank: dist.barrier() if rank else dist.all_reduce(torch.ones(1)), "crash", "different collectives"),
        (lambda rank: dist.all_reduce(torch.ones(rank + 1)), "crash", r"rank 1 sends \(2,"),
        (lambda rank: (1 / (rank - 2), dist.barrier()), "crash", "rank 2 raised ZeroDivisionError"),
    ],
)
def test_failures_name_the_rank_at_fault(body, kind, words):
    with pytest.raises(RankFailure, match=words) as caught:
        run_on_ranks(lambda: body(dist.get_rank()), 3)
    assert caught.value.kind == kind


def test_an_endless_loop_is_stopped():
    def spin():
        while dist.get_rank() == 1:
            pass
        dist.barrier()

    before = threading.active_count()
    with pytest.raises(RankFailure, match=r"(?s)rank 1 did not finish.*spin"):
        run_on_ranks(spin, 3, timeout=0.5)
    assert threading.active_count() == before and not dist.is_initialized()


def test_a_hang_deep_inside_torch_still_shows_its_caller():
    def wait_in_a_hook():
        layer = torch.nn.Identity()
        layer.register_forward_hook(lambda *_: [time.sleep(0.01) for _ in range(6000)])
        torch.nn.Sequential(torch.nn.Sequential(layer))(torch.ones(1))

    with pytest.raises(RankFailure, match=r"(?s)did not finish.*in wait_in_a_hook"):
        run_on_ranks(wait_in_a_hook, 1, timeout=0.5)


def test_a_failed_step_does_not_spoil_the_next():
    ranks = SimulatedRanks(2)

    def body():
        total = torch.ones(1)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="never call it"):
                dist.all_reduce(torch.zeros(1))
        ranks.begin_step(1)
        dist.all_reduce(total)
        return total.item()

    assert ranks.run(body) == [2, 2]


def test_limits():
    with pytest.raises(UsageError, match="from 1 to 1024"):
        run_on_ranks(print, 1025)
    with pytest.raises(RankFailure, match="cannot start simulated ranks"):
        run_on_ranks(lambda: run_on_ranks(print, 1), 1)


def test_a_rank_that_is_blocked_outside_python_does_not_stall_a_traced_program():
    blocker, tracer = threading.Lock(), sys.gettrace()
    blocker.acquire()
    sys.settrace(tracer or (lambda *_: None))
    try:
        with pytest.raises(RankFailure, match="did not finish"):
            run_on_ranks(blocker.acquire, 1, timeout=0.2)
    finally:
        sys.settrace(tracer)
        blocker.release()

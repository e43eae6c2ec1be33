"""Past a size, gloo's gathers and scatters travel as direct messages. Only real ranks take that way."""

from unittest import mock

import torch
import torch.distributed as dist

from hyper_parallel import collectives
from hyper_parallel.collectives import direct
from hyper_parallel.verify import run_on_ranks


def exchange():
    group = dist.new_group([2, 0, 1], sort_ranks=False)
    rank, ran = group.rank(), 0
    for dtype, dim, sizes in [
        (torch.float32, 0, [1, 1, 0]),
        (torch.bfloat16, 1, [2, 0, 1]),
        (torch.float64, -2, [1] * 3),
        (torch.float32, -1, [1 << 14, 0, 1 << 14]),
    ]:
        wholes = torch.randint(-40, 40, (3, 2, 3, 1 << 15), generator=torch.Generator().manual_seed(0)).to(dtype)
        piece = wholes[0].split(sizes, dim)[rank].requires_grad_()
        with mock.patch.object(direct, "_post", wraps=direct._post) as post:
            gathered = collectives.all_gather(piece, group, dim, sizes)
            gathered.backward(wholes[rank].mT.contiguous().mT)
        assert torch.equal(gathered, wholes[0]) and torch.equal(piece.grad, wholes.sum(0).split(sizes, dim)[rank])
        ran += post.call_count
    return ran


def test_uneven_and_empty_blocks_of_any_dimension_arrive_in_the_groups_order():
    assert run_on_ranks(exchange, 3, real=True) == [16] * 3

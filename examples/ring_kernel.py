"""A correct ring for MatmulReduceScatter. It rounds at every hop, so on 8 ranks in bf16 it fails plain tolerances.

hp-verify precision examples/ring_kernel.py --num-cards 8 --dtype bf16
"""

import torch
import torch.distributed as dist

IMPLEMENTS = "matmul_reduce_scatter"


def custom_op(x1, x2, *, group):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    blocks, weight = x1.float().chunk(size), x2.float()

    def product(hop):  # the block that ends on rank r starts on rank r + 1
        return (blocks[(rank - hop - 1) % size] @ weight).to(x1.dtype)

    total = product(0)
    for hop in range(1, size):
        arriving = torch.empty_like(total)
        transfers = dist.batch_isend_irecv(
            [
                dist.P2POp(dist.isend, total, group=group, group_peer=(rank + 1) % size),
                dist.P2POp(dist.irecv, arriving, group=group, group_peer=(rank - 1) % size),
            ]
        )
        own = product(hop)  # while the block travels
        for transfer in transfers:
            transfer.wait()
        total = arriving + own
    return total

"""An operator file at its simplest: a ring all-gather beside torch's own.

hp-verify bench examples/all_gather_operator.py --num-cards 4 --output times.csv
"""

import torch
import torch.distributed as dist

from operator_api import OperatorCase

OPERATOR_NAME = "ring_all_gather"
DTYPE = torch.bfloat16
COLLECTIVE = "all_gather"  # with each case's bytes, this gives the bus bandwidth


def make_cases(runtime):
    return [
        OperatorCase(
            input_shapes=((rows, hidden),),
            labels={"ROWS": rows, "HIDDEN": hidden},
            bytes=runtime.world_size * rows * hidden * DTYPE.itemsize,
        )
        for rows in (7, 256)
        for hidden in (128, 1024)
    ]


def golden(x):
    gathered = x.new_empty(dist.get_world_size() * len(x), x.shape[1])
    dist.all_gather_into_tensor(gathered, x)
    return gathered


def custom_op(x):
    rank, size = dist.get_rank(), dist.get_world_size()
    blocks = x.new_empty(size, *x.shape)
    blocks[rank] = x
    for hop in range(size - 1):
        hand_on = dist.P2POp(dist.isend, blocks[(rank - hop) % size], (rank + 1) % size)
        take = dist.P2POp(dist.irecv, blocks[(rank - hop - 1) % size], (rank - 1) % size)
        for work in dist.batch_isend_irecv([hand_on, take]):
            work.wait()
    return blocks.flatten(0, 1)

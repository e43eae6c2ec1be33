"""An operator file with a plan: Q, K and V go from sequence shards to head shards, through symmetric memory.

The kernel is written for Triton-distributed on Ascend. On a CPU it runs in Triton's interpreter, under the sanitizer.

hp-verify bench examples/qkv_all_to_all_operator.py --num-cards 4 --output times.csv
"""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from triton.language.extra.cann.extension import sub_vec_id
from triton_dist.language.extra import libshmem_device

from operator_api import LaunchPlan, OperatorCase, ShmemConfig, ShmemEngine

OPERATOR_NAME = "qkv_all_to_all"
DTYPE = torch.bfloat16
SHMEM = ShmemConfig(engine=ShmemEngine.UDMA, local_mem_size=8 << 20)

HEAD_SIZE, TILE = 128, 4096


def make_cases(runtime):
    return [
        OperatorCase(
            input_shapes=((tokens, heads * runtime.world_size, HEAD_SIZE),) * 3,
            labels={"S": tokens, "H": heads, "D": HEAD_SIZE},
        )
        for tokens, heads in ((8, 1), (13, 3))
    ]


def golden(q, k, v):
    def exchanged(x):
        sent = torch.cat(x.chunk(dist.get_world_size(), 1))
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        return received

    return exchanged(q), exchanged(k), exchanged(v)


@triton.jit
def exchange(q, k, v, outbox, inbox, rank, ranks, tokens, width, TILE: tl.constexpr):
    """Program p packs the heads of rank p, a row of Q, K and V for each token, and sends them in one put."""
    peer, block = tl.program_id(0), tokens * 3 * width
    libshmem_device.barrier_all()  # every rank has finished with the last launch's results
    if sub_vec_id() == 0:
        for start in range(0, tokens * width, TILE):
            places = start + tl.arange(0, TILE)
            token, column, inside = places // width, places % width, places < tokens * width
            source = (token * ranks + peer) * width + column
            packed = outbox + peer * block + token * 3 * width + column
            tl.store(packed, tl.load(q + source, mask=inside), mask=inside)
            tl.store(packed + width, tl.load(k + source, mask=inside), mask=inside)
            tl.store(packed + 2 * width, tl.load(v + source, mask=inside), mask=inside)
        libshmem_device.putmem(inbox + rank * block, outbox + peer * block, block * 2, peer)
    libshmem_device.barrier_all()  # every put has arrived


def build_plan(context):
    q, k, v = context.inputs.args
    tokens, heads, ranks = context.label("S"), context.label("H"), context.world_size
    shape = (ranks * tokens, 3 * heads, HEAD_SIZE)
    outbox, inbox = context.empty(shape, dtype=DTYPE), context.shmem_tensor(shape, dtype=DTYPE)

    def launch():
        exchange[ranks, 1, 1](q, k, v, outbox, inbox, context.rank, ranks, tokens, heads * HEAD_SIZE, TILE)

    return LaunchPlan(
        launch=launch, outputs=inbox.chunk(3, 1), metadata={"bytes": inbox.nbytes, "collective": "all_to_all"}
    )

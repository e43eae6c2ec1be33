"""A correct all-gather + matmul in Ascend's dialect of Triton, as an operator file.

hp-verify bench examples/triton_all_gather_matmul.py --num-cards 4 --correctness-only
"""

import itertools

import torch
import torch.distributed as dist
import triton
import triton.language as tl
import triton_dist.language as dl
from triton_dist.language.extra import libshmem_device

from operator_api import LaunchPlan, OperatorCase, ShmemConfig, ShmemEngine

DTYPE = torch.float16
SHMEM = ShmemConfig(engine=ShmemEngine.MTE, local_mem_size=2 << 20)

TILE = 32
SLOT = tl.constexpr(16)  # int32 signals lie 64 bytes apart


@triton.jit
def all_gather_matmul(a, b, out, inbox, signals, call, m, k, n, TILE: tl.constexpr):
    """Program (band, peer) sends a band of rows to that peer, then multiplies the band that the peer sends back."""
    band, peer, rank, size = tl.program_id(0), tl.program_id(1), dl.rank(), dl.num_ranks()
    rows, across = band * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]

    theirs = dl.symm_at(inbox, peer) + (rank * m + rows) * k
    for start in range(0, k, TILE):
        inside = (rows < m) & (start + across < k)
        tl.store(theirs + start + across, tl.load(a + rows * k + start + across, inside), inside)
    tl.debug_barrier()  # where a program has several threads, one signals for all
    libshmem_device.fence()
    dl.notify(signals + (band * size + rank) * SLOT, peer, call)

    token = dl.wait(signals + (band * size + peer) * SLOT, 1, "gpu", "acquire", waitValue=call)
    tl.debug_barrier()
    arrived = dl.consume_token(inbox, token) + (peer * m + rows) * k
    for column in range(0, n, TILE):
        columns, total = column + across, tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, k, TILE):
            down = start + tl.arange(0, TILE)[:, None]
            left = tl.load(arrived + start + across, (rows < m) & (start + across < k), 0.0)
            total += tl.dot(left, tl.load(b + down * n + columns, (down < k) & (columns < n), 0.0))
        tl.store(out + (peer * m + rows) * n + columns, total, (rows < m) & (columns < n))


def make_cases(runtime):
    return [OperatorCase(((m, k), (k, n)), {"M": m, "K": k, "N": n}) for m, k, n in [(32, 64, 32), (37, 45, 50)]]


def golden(a, b):
    gathered = a.new_empty(dist.get_world_size() * len(a), a.shape[1])
    dist.all_gather_into_tensor(gathered, a)
    return (gathered.float() @ b.float()).to(a.dtype)


def build_plan(context):
    a, b = context.inputs.args
    (m, k), n, size = a.shape, b.shape[1], context.world_size
    grid, out, calls = (triton.cdiv(m, TILE), size), context.empty((size * m, n)), itertools.count(1)
    # Two of each, used in turn: a rank that has heard from all in one call knows that they have finished the last.
    inboxes = context.shmem_tensor((2, size * m * k))
    signals = context.shmem_tensor((2, grid[0] * size * SLOT.value), dtype=torch.int32).zero_()

    def launch():
        call = next(calls)
        all_gather_matmul[grid](a, b, out, inboxes[call % 2], signals[call % 2], call, m, k, n, TILE)

    return LaunchPlan(launch=launch, outputs=out)

"""A wrong all-gather whose results are right: a fast rank's next call can overwrite what a slow one still reads.

hp-verify bench examples/triton_racy_all_gather.py --num-cards 2 --correctness-only

A second barrier_all(), on the kernel's last line, mends it.
"""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
import triton_dist.language as dl
from triton_dist.language.extra import libshmem_device

from operator_api import LaunchPlan, OperatorCase, ShmemConfig, ShmemEngine

DTYPE = torch.float32
SHMEM = ShmemConfig(engine=ShmemEngine.MTE, local_mem_size=2 << 20)


@triton.jit
def all_gather(x, out, inbox, N: tl.constexpr):
    peer, offsets = tl.program_id(0), tl.arange(0, N)
    tl.store(dl.symm_at(inbox, peer) + dl.rank() * N + offsets, tl.load(x + offsets))
    libshmem_device.barrier_all()
    tl.store(out + peer * N + offsets, tl.load(inbox + peer * N + offsets))


def make_cases(runtime):
    return [OperatorCase(((64,),), {"N": 64})]


def golden(x):
    gathered = x.new_empty(dist.get_world_size() * len(x))
    dist.all_gather_into_tensor(gathered, x)
    return gathered


def build_plan(context):
    (x,), size = context.inputs.args, context.world_size
    out, inbox = context.empty(size * len(x)), context.shmem_tensor(size * len(x))
    return LaunchPlan(launch=lambda: all_gather[(size,)](x, out, inbox, len(x)), outputs=out)

"""Host code as it is written for Ascend."""

import os
from unittest import mock

import shmem as ash
import torch
import torch.distributed as dist
import torch_npu
import triton
import triton.language as tl
import triton_dist.language as dl
from triton.runtime import driver
from triton_dist.language.extra import libshmem_device


@triton.jit
def greet_kernel(box):
    tl.store(dl.symm_at(box, (dl.rank() + 1) % dl.num_ranks()) + tl.arange(0, 3), dl.rank())
    libshmem_device.barrier_all()


def attributes(**changes):
    made = ash.InitAttr()
    made.my_rank, made.n_ranks, made.local_mem_size = dist.get_rank(), dist.get_world_size(), 1 << 30
    made.ip_port, made.option_attr.data_op_engine_type = "tcp://127.0.0.1:8666", ash.OpEngineType.UDMA
    for name, value in changes.items():
        setattr(made, name, value)
    return made


def whole_program(heap):
    rank = dist.get_rank()
    torch.npu.set_device(rank)
    dist.init_process_group(backend="hccl", rank=rank)
    codes = [ash.set_conf_store_tls(False, ""), ash.aclshmem_init(attributes())]
    box = ash.aclshmem_create_tensor([3], dtype=torch.bfloat16, device_id=rank)
    greet_kernel[1, 1, 1](box)
    torch_npu.npu.synchronize()
    total = box.float().npu()
    dist.all_reduce(total, group=dist.new_group(backend="hccl"))
    result = box.tolist(), total.tolist(), (ash.my_pe(), ash.pe_count())
    ash.aclshmem_free_tensor(box)
    codes.append(ash.aclshmem_finialize())
    dist.destroy_process_group()
    return (*result, codes, dist.is_initialized())


def devices(heap):
    rank, (start, end) = torch.npu.current_device(), (torch.npu.Event(enable_timing=True) for _ in range(2))
    start.record()
    tensors = [torch.ones(1, device=each) for each in (rank, "npu", f"npu:{rank}", torch.device(f"npu:{rank}"))]
    tensors += [torch.ones(1).to("npu"), torch.nn.Linear(1, 1).to("npu:0").weight, torch.ones(1).npu()]
    end.record()
    cores = driver.active.utils.get_aicore_num(), driver.active.utils.get_aivector_core_num()
    return {each.device.type for each in tensors}, cores, torch.npu.device_count(), start.elapsed_time(end) >= 0


def own_group(heap):
    group, total = dist.new_group([0, 1], None, "hccl"), torch.ones(1)
    dist.all_reduce(total, group=group)
    dist.destroy_process_group(group)
    return total.item(), group in dist.distributed_c10d._world.pg_map


def _with_cores(text):
    with mock.patch.dict(os.environ, HP_VERIFY_AI_CORES=text):
        driver.active.utils.get_aicore_num()


def _twice():
    ash.aclshmem_init(attributes())
    try:
        ash.aclshmem_init(attributes())
    finally:
        ash.aclshmem_finalize()


MISUSES = {
    "a stream": lambda: torch.npu.Stream(),
    "a vendor operator": lambda: torch_npu.npu_rms_norm,
    "a launcher call": lambda: ash.aclshmem_malloc,
    "a module": lambda: __import__("triton_dist.layers").layers.build(),
    "the driver": lambda: driver.active.utils.load_binary,
    "Ascend's language": lambda: tl.sync_block_all,
    "a misspelling": lambda: tl.lode,
    "another world": lambda: dist.init_process_group("hccl", world_size=7),
    "another place": lambda: ash.aclshmem_init(attributes(n_ranks=7)),
    "too large": lambda: ash.aclshmem_init(attributes(local_mem_size=41 << 30)),
    "twice": _twice,
    "no cores": lambda: _with_cores("0"),
    "an event too early": lambda: torch.npu.Event().elapsed_time(torch.npu.Event()),
    "outside a kernel": dl.rank,
}


def misuse(heap, how):
    try:
        MISUSES[how]()
    except Exception as error:
        return error

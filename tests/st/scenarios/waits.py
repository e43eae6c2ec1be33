"""Less usual ways to signal and to wait, between the programs of one rank and between launchers."""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
import triton_dist.language as dl
from triton.language.extra.cann.extension import sub_vec_id
from triton_dist.language.extra import libshmem_device as shmem

from hyper_parallel.verify import sanitizer

from . import zeros
from .plain import await_count, poke_kernel


@triton.jit
def atomic_publish(flag, SEM: tl.constexpr):
    """Named like one of Triton's, but the kernel's own: the lock's old value is used although the call's is not."""
    while tl.atomic_cas(flag + 1, 0, 1) != 0:
        pass
    tl.atomic_add(flag, 2, sem=SEM)


@triton.jit
def send(flag, HOW: tl.constexpr, SEM: tl.constexpr):
    if HOW == "an unused result":
        _ = tl.atomic_add(flag, 2, sem=SEM)
    elif HOW == "a function of its own":
        atomic_publish(flag, SEM)
    elif HOW == "a set and an add":
        tl.atomic_xchg(flag, 1, sem=SEM)
        tl.atomic_add(flag, 1, sem=SEM)
    else:
        tl.atomic_xchg(flag, 2, sem=SEM)


@triton.jit
def receive(flag, HOW: tl.constexpr):
    if HOW == "a timed poll":
        tl.atomic_poll(flag, 2, timeout_ns=10**6)
    elif HOW == "short polls":
        while not tl.atomic_poll(flag, 2, timeout_ns=0):
            pass
    elif HOW == "counted tries":
        tries = 0
        while tl.atomic_add(flag, 0) < 2:
            tries += 1
    elif HOW == "a float bound":
        while tl.atomic_add(flag, 0) < 1.5:
            pass
    elif HOW == "a masked read":
        while tl.atomic_add(flag, 0) + tl.load(flag + 1, tl.program_id(0) < 0, 0) < 2:
            pass
    elif HOW == "nested loops":
        seen = (tl.program_id(0), 0)
        while seen[0] < 2:
            await_count(flag, 2, "direct", "relaxed", "gpu")
            seen = (tl.atomic_add(flag, 0), 0)
    else:
        await_count(flag, 2, "direct", "acquire", "gpu")


@triton.jit
def handover_kernel(out, data, flag, HOW: tl.constexpr, SEM: tl.constexpr):
    if tl.program_id(0) == 0:
        receive(flag, HOW)
        tl.store(out, tl.load(data))
    elif SEM is not None:
        tl.store(data, 7)
        send(flag, HOW, SEM)


def handover(heap, how, sem):
    """With no ``sem``, nothing is sent."""
    out = torch.zeros(1)
    handover_kernel[(2,)](out, torch.zeros(1), torch.zeros(2, dtype=torch.int32), how, sem)
    return out.item()


@triton.jit
def timeout_kernel(out, flags):
    tl.store(out + tl.arange(0, 3), tl.atomic_poll(flags + tl.arange(0, 3), 1, timeout_ns=1000))


def timeout(heap):
    out = torch.empty(3, dtype=torch.int32)
    timeout_kernel[(1,)](out, torch.tensor([1, 0, 1], dtype=torch.int32))
    return out.tolist()


@triton.jit
def faulty_kernel(flag, address, HOW: tl.constexpr):
    other = 1 - dl.rank()
    if HOW == "a store as the signal":
        tl.store(dl.symm_at(flag, other), 1)
        flag = dl.consume_token(flag, dl.wait(flag, 1, "gpu", "acquire"))
    elif HOW == "a load as the wait":
        dl.notify(flag, other)
        tl.load(flag)
    elif HOW == "a wait past the end":
        flag = dl.consume_token(flag, dl.wait(flag + 1, 1, "gpu", "acquire"))
    elif HOW == "a wait on free memory":
        flag = dl.consume_token(flag, dl.wait(tl.load(address).to(flag.dtype), 1, "gpu", "acquire"))
    elif HOW == "a barrier on one rank" and other == 1:
        shmem.barrier_all()


def faulty(heap, how):
    faulty_kernel[(1,)](zeros(heap, 1, torch.int32), torch.tensor([heap.bases[heap.rank] + heap.size // 2]), how)


@triton.jit
def each_at_its_own_depth(flag, DEPTH: tl.constexpr):
    if tl.program_id(0) == DEPTH:
        await_count(flag, 1, "direct", "acquire", "gpu")
    else:
        each_at_its_own_depth(flag, DEPTH + 1)


def many_stuck(heap):
    each_at_its_own_depth[(12,)](torch.zeros(1, dtype=torch.int32), 0)


@triton.jit
def lanes_kernel(out, data, flag, SEM: tl.constexpr):
    shmem.barrier_all()
    if sub_vec_id() == 0:
        tl.store(data, 7)
        tl.atomic_xchg(flag, 1, sem=SEM)
    else:
        await_count(flag, 1, "direct", "acquire", "gpu")
        tl.store(out, tl.load(data))


def lanes(heap, sem):
    out = torch.zeros(1)
    lanes_kernel[(1,)](out, torch.zeros(1), torch.zeros(1, dtype=torch.int32), sem)
    return out.item()


def _gather(root):
    dist.gather(torch.ones(1), [torch.ones(1), torch.ones(1)] if dist.get_rank() == root else None, root)


def _unobserved_read(box):
    with sanitizer.unobserved():
        sanitizer.read_result(box)


BETWEEN = {
    "nothing": lambda: None,
    "reduce to the reader": lambda: dist.reduce(torch.ones(1), 0),
    "reduce to the writer": lambda: dist.reduce(torch.ones(1), 1),
    "gather to the reader": lambda: _gather(0),
    "gather to the writer": lambda: _gather(1),
    "monitored_barrier": dist.monitored_barrier,
}
READS = {
    "sum": torch.sum,
    "no index": lambda box: box[torch.zeros(0, dtype=torch.int64)],
    "index_select, out=": lambda box: torch.index_select(box, 0, torch.tensor([0]), out=torch.zeros(1)),
    "gather, out=": lambda box: torch.gather(box, 0, torch.tensor([0]), out=torch.zeros(1)),
    "another index, out=": lambda box: torch.index_select(box, 0, torch.tensor([1]), out=torch.zeros(1)),
    "unobserved": _unobserved_read,
    "expanded": lambda box: box.expand(3, 2)[torch.tensor([2]), torch.tensor([0])],
    "another index, expanded": lambda box: box.expand(3, 2)[torch.tensor([0, 2]), torch.tensor([1, 1])],
    "a fill, expanded": lambda box: box.expand(3, 2).index_fill_(1, torch.tensor([0]), 1),
}


def launcher_reads(heap, between, read):
    """Rank 1 writes the first element of rank 0's box."""
    box = zeros(heap, 2, torch.float32)
    if heap.rank == 1:
        poke_kernel[(1,)](box, torch.tensor(heap.bases), 1, 0, 7.0, False)
    BETWEEN[between]()
    if heap.rank == 0:
        READS[read](box)


def beside_an_empty_collective(heap):
    nothing = torch.ones(0)
    sanitizer.mark_uninitialised(nothing, "nothing")
    work = dist.all_reduce(nothing, async_op=True)
    result = handover(heap, "plainly", "release")
    work.wait()
    return result


@triton.jit
def long_kernel(data, shared):
    """Each program writes 300 elements, one at a time."""
    for step in range(300):
        tl.store(data + tl.program_id(0) * (300 - shared) + step, step)


def long_history(heap, shared):
    long_kernel[(2,)](torch.zeros(600), shared)


@triton.jit
def by_address_kernel(data, shift):
    tl.store((shift * 4 + data.to(tl.int64)).to(data.dtype), 1)


def by_address(heap, shift):
    """The neighbour begins where ``data`` ends."""
    data, neighbour = zeros(heap, 128, torch.int32), zeros(heap, 128, torch.int32)
    by_address_kernel[(1,)](data, shift)
    return int(data.sum()), int(neighbour.sum())

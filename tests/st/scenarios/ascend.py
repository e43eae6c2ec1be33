"""Kernels in the dialect of Triton-distributed on Ascend."""

import torch
import torch.distributed as dist
import triton
import triton.language as tl
import triton_dist.language as dl
from triton.language.extra.cann.extension import sub_vec_id, sub_vec_num
from triton_dist.language.extra import libshmem_device as shmem
from triton_dist.language.extra.ascend.algorithm import dist_swizzle2d_Nz, gemm_swizzle2d_Nz

from hyper_parallel.verify import sanitizer

from . import zeros


@triton.jit
def send_kernel(x, out, inbox, flag, HOW: tl.constexpr):
    """Pass 12 elements to the next rank."""
    right, offsets = (dl.rank() + 1) % dl.num_ranks(), tl.arange(0, 12)
    if HOW == "store" or HOW == "unfenced store":
        tl.store(dl.symm_at(inbox, right) + offsets, tl.load(x + offsets))
        if HOW == "store":
            shmem.fence()
        dl.notify(flag, right)
    elif HOW == "putmem_signal":
        shmem.putmem_signal(inbox, x, 48, flag, 1, shmem.ACLSHMEM_SIGNAL_SET, right)
    elif HOW == "putmem_signal_nbi" or HOW == "source reused":
        shmem.putmem_signal_nbi(inbox, x, 48, flag, 1, shmem.ACLSHMEM_SIGNAL_ADD, right)
        if HOW == "source reused":
            tl.store(x + offsets, tl.load(x + offsets))
    elif HOW == "signal covers half":
        shmem.putmem_nbi(inbox, x, 24, right)
        shmem.putmem_signal_nbi(inbox + 6, x + 6, 24, flag, 1, shmem.ACLSHMEM_SIGNAL_SET, right)
    elif HOW == "putmem" or HOW == "too many bytes":
        shmem.putmem(inbox, x, 48 if HOW == "putmem" else 52, right)
        shmem.int_p(flag, 1, right)
    else:
        shmem.putmem_nbi_lowlevel(inbox, x, 48, right, transport=shmem.ACLSHMEM_TRANSPORT_UDMA)
        if HOW == "quiet":
            shmem.quiet()
        elif HOW == "quiet for the peer" or HOW == "quiet for another":
            peer = right if HOW == "quiet for the peer" else shmem.my_pe()
            shmem.quiet_lowlevel(peer, transport=shmem.ACLSHMEM_TRANSPORT_UDMA)
        elif HOW == "quiet for MTE":
            shmem.quiet_lowlevel(transport=shmem.ACLSHMEM_TRANSPORT_MTE)
        elif HOW == "barrier_all":
            shmem.barrier_all()
        elif HOW == "sync_all":
            shmem.sync_all()
        shmem.signal_op(flag, 1, shmem.ACLSHMEM_SIGNAL_SET, right)
    token = shmem.signal_wait_until(flag, shmem.ACLSHMEM_CMP_GE, 1)
    tl.store(out + offsets, tl.load(dl.consume_token(inbox, token) + offsets))


def send(heap, how):
    inbox, flag, out = zeros(heap, 12, torch.float32), zeros(heap, 1, torch.int32), torch.empty(12)
    before = sanitizer.advice()
    send_kernel[1, 1, 1](torch.full((12,), heap.rank + 1.0), out, inbox, flag, how)
    return out.unique().tolist(), [each for each in sanitizer.advice() if each not in before]


@triton.jit
def fetch_kernel(out, staged, shared, QUIET: tl.constexpr):
    right = (shmem.my_pe() + 1) % shmem.n_pes()
    shmem.getmem(staged, shared, 4, right)
    shmem.getmem_nbi(staged + 1, shared + 1, 4, right)
    if QUIET:
        shmem.quiet()
    tl.store(out, tl.sum(tl.load(staged + tl.arange(0, 2))) + shmem.g(shared + 2, right))


def fetch(heap, quiet):
    shared, out = heap.empty(3).copy_(torch.tensor([1.0, 10, 100]) * heap.rank), torch.empty(1)
    dist.barrier()
    fetch_kernel[1, 1, 1](out, torch.empty(2), shared, quiet)
    return out.item()


@triton.jit
def gather_kernel(x, out, inbox, flags, MISSED: tl.constexpr):
    me, size = dl.rank(), dl.num_ranks()
    for peer in range(size):
        tl.store(dl.symm_at(inbox, peer.to(tl.int32)) + me, tl.load(x))
        dl.notify(flags + me * 8, peer, 5, "add")
    token = dl.wait(flags, size - MISSED, "gpu", "acquire", waitValue=5)
    offsets = tl.arange(0, 3)
    tl.store(out + offsets, tl.load(dl.consume_token(inbox, token) + offsets))


def gather(heap, missed):
    inbox, flags, out = heap.empty(3), zeros(heap, 3 * 8, torch.int64), torch.empty(3)
    gather_kernel[1, 1, 1](torch.tensor([float(heap.rank)]), out, inbox, flags, missed)
    return out.tolist()


@triton.jit
def stream_kernel(out, slot, flag, TURNS: tl.constexpr, FAULT: tl.constexpr):
    """One slot, used again and again: the sender waits for 0 and the receiver for 1."""
    right, offsets = (dl.rank() + 1) % dl.num_ranks(), tl.arange(0, 4)
    for turn in range(TURNS):
        if tl.program_id(0) == 0:
            slot = dl.consume_token(slot, dl.wait(dl.symm_at(flag, right), 1, "gpu", "acquire", waitValue=0))
            tl.store(dl.symm_at(slot, right) + offsets, turn)
            shmem.fence()
            dl.notify(flag, right)
        else:
            slot = dl.consume_token(slot, dl.wait(flag, 1, "gpu", "acquire"))
            if FAULT == "freed early":
                dl.notify(flag, dl.rank(), 0)
            tl.store(out + turn * 4 + offsets, tl.load(slot + offsets))
            if FAULT is None:
                dl.notify(flag, dl.rank(), 0)


def stream(heap, fault):
    slot, flag, out = heap.empty(4), zeros(heap, 1, torch.int32), torch.empty(3, 4)
    stream_kernel[2, 1, 1](out, slot, flag, 3, fault)
    return out[:, 0].tolist()


@triton.jit
def reduce_kernel(a, out, staged, BUFFERS: tl.constexpr, FAULT: tl.constexpr):
    """Both lanes of each core multiply; lane 0 then adds up every rank's product, tile by tile."""
    tile = tl.arange(0, 4)[:, None] * 4 + tl.arange(0, 4)[None, :]
    core, cores = tl.program_id(0), tl.num_programs(0)
    for turn in range(3):
        slots = staged + turn % BUFFERS * cores * 16
        tl.store(slots + core * 16 + tile, tl.dot(tl.load(a + tile), tl.load(a + tile)))
        if FAULT != "no barrier" and (FAULT != "one core skips" or core != 0):
            shmem.barrier_all()
        if sub_vec_id() == 0:
            for peer in range(dl.num_ranks()):
                tl.atomic_add(out + tile, tl.load(dl.symm_at(slots, peer) + (core + 1) % cores * 16 + tile))


def reduce(heap, buffers, fault=None):
    out = torch.zeros(4, 4)
    reduce_kernel[2, 1, 1](torch.ones(4, 4), out, heap.empty(buffers * 32), buffers, fault)
    return out.unique().tolist()


@triton.jit
def between_lanes_kernel(out, scratch, BARRIER: tl.constexpr):
    shmem.barrier_all()
    if sub_vec_id() == 0:
        tl.store(scratch, 5.0)
    if BARRIER:
        shmem.barrier_all()
    if sub_vec_id() == 1:
        tl.store(out, tl.load(scratch))


def between_lanes(heap, barrier):
    out = torch.zeros(1)
    between_lanes_kernel[1, 1, 1](out, torch.zeros(1), barrier)
    return out.item()


@triton.jit
def note_lane(out):
    tl.store(out + tl.program_id(0) * 2 + sub_vec_id(), sub_vec_num())


@triton.jit
def vector_kernel(out):
    note_lane(out)


@triton.jit
def mixed_kernel(out):
    shmem.barrier_all()
    note_lane(out)


def lanes(heap):
    results = torch.zeros(2, 4)
    vector_kernel[2, 1, 1](results[0])
    mixed_kernel[2, 1, 1](results[1])
    return results.tolist()


@triton.jit
def swizzle_kernel(tiles, transfers):
    step = tl.program_id(0)
    row, column = gemm_swizzle2d_Nz(step, 20, 50, 10, 10, 2)
    tl.store(tiles + step, row * 10 + column)
    if step < 8:
        row, column, peer, rows, columns = dist_swizzle2d_Nz(step, 2, 7, 9, 4, 5)
        tl.store(transfers + step, row * 10000 + column * 1000 + peer * 100 + rows * 10 + columns)


def swizzles(heap):
    tiles, transfers = torch.empty(10, dtype=torch.int32), torch.empty(8, dtype=torch.int32)
    swizzle_kernel[10, 1, 1](tiles, transfers)
    return tiles.tolist(), transfers.tolist()


@triton.jit
def atomics_kernel(words, out):
    shmem.atomic_op(words, None, 0, shmem.ACLSHMEMAtomicOp.INC)
    shmem.atomic_op(words + 1, 1 << shmem.team_my_pe(shmem.ACLSHMEM_TEAM_WORLD), 0, shmem.ACLSHMEMAtomicOp.OR)
    ticket = shmem.atomic_fetch_op(words + 2, 10, 0, shmem.ACLSHMEMAtomicOp.ADD)
    won = shmem.atomic_compare_swap(words + 3, 0, 1, 0) == 0
    shmem.barrier_vec(shmem.ACLSHMEM_TEAM_WORLD)
    tl.store(out, shmem.atomic_fetch_op(words, None, 0, shmem.ACLSHMEMAtomicOp.NONE))
    tl.store(out + 1, tl.load(shmem.remote_ptr(words, 0) + 1))
    tl.store(out + 2, ticket)
    tl.store(out + 3, won)


def atomics(heap):
    out = torch.empty(4, dtype=torch.int32)
    atomics_kernel[1, 1, 1](zeros(heap, 4, torch.int32), out)
    return out.tolist()


@triton.jit
def float_add_kernel(total):
    shmem.atomic_op(total, dl.rank() + 0.25, 0, shmem.ACLSHMEMAtomicOp.ADD)


def float_add(heap):
    total = zeros(heap, 1, torch.float32)
    float_add_kernel[1, 1, 1](total)
    dist.barrier()
    return total.item()


@triton.jit
def misuse_kernel(private, shared, HOW: tl.constexpr):
    if HOW == "private":
        dl.symm_at(private, 0)
    elif HOW == "no such rank":
        dl.symm_at(shared, dl.num_ranks())
    elif HOW == "twice remote":
        dl.notify(dl.symm_at(shared, (dl.rank() + 1) % dl.num_ranks()), 0)
    elif HOW == "float signal":
        dl.notify(shared.to(tl.pointer_type(tl.float32)), 0)
    elif HOW == "two types":
        shmem.putmem(shared, private, 4, 0)
    elif HOW == "sig_op":
        dl.notify(shared, 0, 1, "xor")
    elif HOW == "team":
        shmem.barrier(3)
    elif HOW == "unknown call":
        shmem.putmem_nbi_relay(shared, shared, 4, 0, 1)
    elif HOW == "assembly":
        tl.inline_asm_elementwise("nop", "=r", [], tl.int32, True, 1)
    elif HOW == "a block of ranks":
        dl.symm_at(shared, tl.arange(0, 2))
    elif HOW == "a block of pointers":
        dl.symm_at(shared + tl.arange(0, 2), 0)
    elif HOW == "quiet for no peer":
        shmem.quiet_lowlevel(transport=shmem.ACLSHMEM_TRANSPORT_UDMA)


def misuse(heap, how):
    try:
        misuse_kernel[1, 1, 1](torch.zeros(1), heap.empty(1, torch.int32), how)
    except Exception as error:
        return error

"""An all-gather over two buffers in turn, in which the ranks count their arrivals."""

import gc

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from hyper_parallel.verify import sanitizer
from hyper_parallel.verify.sanitizer import session

from . import zeros
from .plain import await_count, on


@triton.jit
def arrive(counter, bases, me, peer):
    tl.atomic_add(on(counter, bases, me, peer), 1, sem="release", scope="sys")


@triton.jit
def send_kernel(x, slot, counter, bases, me, size, HOW: tl.constexpr):
    offsets = tl.arange(0, 16)
    for peer in range(size):
        if HOW == "pull":  # each peer has a part of its own to fetch
            tl.store(slot + peer * 16 + offsets, tl.load(x + offsets))
        else:
            tl.store(on(slot, bases, me, peer) + me * 16 + offsets, tl.load(x + offsets))
        if HOW != "data first":
            arrive(counter, bases, me, peer)
    if HOW == "data first":
        for peer in range(size):
            arrive(counter, bases, me, peer)


@triton.jit
def receive_kernel(out, slot, counter, count, bases, me, size, HOW: tl.constexpr):
    """The wait is on a counter that every sender adds to."""
    await_count(counter, count, "direct", "acquire", "sys")
    if HOW == "a second round":
        for peer in range(size):
            arrive(counter + 1, bases, me, peer)
        await_count(counter + 1, count, "direct", "acquire", "sys")
    if HOW != "the launcher reads":
        for peer in range(size):
            source = on(slot, bases, me, peer) + me * 16 if HOW == "pull" else slot + peer * 16
            tl.store(out + peer * 16 + tl.arange(0, 16), tl.load(source + tl.arange(0, 16)))


def gather(heap, how, calls=3):
    size, bases = len(heap.ranks), torch.tensor(heap.bases)
    slots, counters = heap.empty((2, size * 16)), zeros(heap, 2, torch.int32)
    for call in range(calls):
        x, out, slot = torch.full((16,), float(heap.rank + call)), torch.empty(size * 16), slots[call % 2]
        counter, rounds = (counters[call % 2 :], call // 2 + 1) if how == "a counter each" else (counters, call + 1)
        send_kernel[(1,)](x, slot, counter, bases, heap.rank, size, how)
        receive_kernel[(1,)](out, slot, counter, rounds * size, bases, heap.rank, size, how)
        if how == "the launcher reads":
            out.copy_(slot)
        with sanitizer.unobserved():  # so that no rank does get ahead
            dist.barrier()
    return out[::16].tolist()


def remembered(heap):
    """How many waits, adds and pairs of accesses are kept after 30 calls, which make 90 adds to each counter."""
    gather(heap, "data first", 30)
    gc.collect()  # the waits are held weakly, so those in dead cycles would count too
    watcher = session._rank.emulator.watcher
    waits = [count for count in watcher.counts.values() if count.waits[0].launch > watcher.launches - 60]
    return len(waits), max(len(count.adds) for count in waits), len(watcher._suspects)


@triton.jit
def grid_kernel(cells, counter, SHORT: tl.constexpr):
    """Three rounds in which each program writes its cell and reads its neighbour's, with barriers on one counter."""
    own, size = tl.program_id(0), tl.num_programs(0)
    for step in range(6):
        if step % 2 == 0:
            tl.store(cells + own, step)
        else:
            tl.load(cells + (own + 1) % size)
        tl.atomic_add(counter, 1, sem="release")
        await_count(counter, (step + 1) * size - SHORT, "direct", "acquire", "gpu")


def grid_barrier(heap, short):
    grid_kernel[(4,)](torch.zeros(4), torch.zeros(1, dtype=torch.int32), short)

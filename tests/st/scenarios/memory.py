"""Bounds, and reads of what was never written."""

import time

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from hyper_parallel.verify import sanitizer
from hyper_parallel.verify.sanitizer import session

from . import zeros
from .plain import Exchange, on, wait_kernel


@triton.jit
def touch_kernel(buffer, bases, me, peer, start, HOW: tl.constexpr):
    pointers = (buffer if peer is None else on(buffer, bases, me, peer)) + start + tl.arange(0, 8)
    if HOW == "store":
        tl.store(pointers, 1)
    elif HOW == "masked":
        tl.store(pointers, 1, mask=start + tl.arange(0, 8) < 128)
    elif HOW == "load":
        tl.load(pointers)
    elif HOW == "add":
        tl.atomic_add(pointers, 1)
    else:
        tl.atomic_cas(pointers, tl.zeros([8], tl.int32), tl.full([8], 1, tl.int32))


def overrun(heap, how, start, remote):
    """Three neighbours with no gap between them; the kernel is given the middle one."""
    before, buffer, after = (zeros(heap, 128, torch.int32) for _ in range(3))
    peer = (heap.rank + 1) % len(heap.ranks) if remote else None
    touch_kernel[(1,)](buffer, torch.tensor(heap.bases), heap.rank, peer, start, how)
    dist.barrier()
    return [int(each.sum()) for each in (before, buffer, after)]


def private_overrun(heap, start):
    buffer = torch.zeros(10, dtype=torch.int32)
    touch_kernel[(1,)](buffer, None, 0, None, start, "store")
    return int(buffer.sum())


def after_free(heap):
    buffer = zeros(heap, 8, torch.int32)
    heap.free(buffer)
    touch_kernel[(1,)](buffer, None, 0, None, 0, "store")


@triton.jit
def table_kernel(table, out, shift):
    rows = tl.load(table + tl.arange(0, 2)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.arange(0, 2), tl.load(rows))
    tl.store(out + 2, tl.load(tl.load(table).to(tl.pointer_type(tl.float32)) + shift))


def pointer_table(heap, shift, null=False):
    rows, out = [torch.arange(4.0) + 1, torch.arange(4.0) + 5], torch.empty(3)
    table_kernel[(1,)](
        torch.tensor([rows[0].data_ptr(), 0 if null else rows[1].untyped_storage().data_ptr()]), out, shift
    )
    return out.tolist()


FILLS = {
    "nothing": lambda buffer: None,
    "zero_": torch.Tensor.zero_,
    "the poison's own value": lambda buffer: buffer.fill_(-1),
    "two slices": lambda buffer: (buffer[::2].fill_(1), buffer[1::2].copy_(torch.ones(4))),
    "out=": lambda buffer: torch.arange(8, out=buffer),
    "a collective": lambda buffer: dist.broadcast(buffer.fill_(-1) if dist.get_rank() == 0 else buffer, 0),
    "indices": lambda buffer: buffer.index_fill_(0, torch.arange(8), -1),
    "a kernel": lambda buffer: touch_kernel[(1,)](buffer, None, 0, None, 0, "store"),
    "numpy": lambda buffer: buffer.numpy().fill(3),
    "all but one": lambda buffer: buffer[:7].zero_(),
    "some indices": lambda buffer: buffer.index_fill_(0, torch.arange(7), 0),
}


def read_after(heap, kind, fill, how="load"):
    if kind == "marked":
        buffer = torch.full((8,), 99, dtype=torch.int32)
        sanitizer.mark_uninitialised(buffer, "workspace")
    else:
        buffer = heap.empty(8, torch.int32) if kind == "symmetric" else torch.empty(8, dtype=torch.int32)
    FILLS[fill](buffer)
    touch_kernel[(1,)](buffer, None, 0, None, 0, how)


def filled_unwatched(heap, fill):
    buffer = heap.empty(8, torch.int32).fill_(99)
    sanitizer.mark_uninitialised(buffer, "signals")
    FILLS[fill](buffer)
    with sanitizer.watching() as hazards:
        touch_kernel[(1,)](buffer, None, 0, None, 0, "load")
    return [hazard.details["memory"] for hazard in hazards]


def written_while_allocating(heap):
    """Rank 0 hears of its peer's store before its own allocation has returned."""
    compare, store = heap._compare_with_peers, dist.distributed_c10d._get_default_store()

    def dawdle(*args):
        compare(*args)
        link = session._rank.emulator.link
        while heap.rank == 0 and not store.check(["stored while allocating"]):
            time.sleep(0.01)
        link.receive()

    heap._compare_with_peers = dawdle
    buffer = heap.empty(8, torch.int32)
    if heap.rank == 1:
        touch_kernel[(1,)](buffer, torch.tensor(heap.bases), 1, 0, 0, "store")
        store.set("stored while allocating", "")
    dist.barrier()
    if heap.rank == 0:
        touch_kernel[(1,)](buffer, None, 0, None, 0, "load")


def flag_never_zeroed(heap):
    wait_kernel[(1,)](heap.empty(1, torch.int32), 0)


def launcher_reads(heap, written):
    buffer = heap.empty(8, torch.int32)
    buffer[:written] = 1
    torch.zeros_like(buffer)
    buffer.sum()


@triton.jit
def tiles_kernel(buffer, first, second, step):
    """Two programs each write 3 rows of 4. The second's rows lie ``step`` apart."""
    mine = tl.program_id(0) == 0
    rows = tl.arange(0, 3)[:, None] * tl.where(mine, 10, step)
    tl.store(buffer + tl.where(mine, first, second) + rows + tl.arange(0, 4)[None, :], 1.0)


def tiles(heap, second, step):
    tiles_kernel[(2,)](heap.empty(60), 0, second, step)


def history(heap):
    """How many accesses and signal values the sanitizer holds, after each ten launches in one watch."""
    exchange, counts = Exchange(heap, 2), []
    for _ in range(2):
        for _ in range(10):
            exchange()
        dist.barrier()
        watcher = session._rank.emulator.watcher
        buffers = [watcher.buffers.of(each) for each in (exchange.inbox, exchange.flags)]
        cells = [each.shadow._cells[number] for each in buffers for number in set(each.shadow._entries)]
        values = [flag.history for copy in buffers[1].copies.values() for flag in copy.flags.values()]
        counts.append(max(map(len, [watcher.launcher.clock, *values, *(cell.accesses for cell in cells)])))
    return counts

"""Plain Triton: atomics, spin loops, and peers by pointer arithmetic."""

import time

import torch
import torch.distributed as dist
import triton
import triton.language as tl

from hyper_parallel.verify import sanitizer

from . import zeros

N = 16


@triton.jit
def on(pointer, bases, me, peer):
    return (pointer.to(tl.int64) + tl.load(bases + peer) - tl.load(bases + me)).to(pointer.dtype)


@triton.jit
def await_count(flag, count, SPIN: tl.constexpr, SEM: tl.constexpr, SCOPE: tl.constexpr):
    if SPIN == "direct":
        while tl.atomic_add(flag, 0, sem=SEM, scope=SCOPE) < count:
            pass
    elif SPIN == "variable":
        seen = tl.atomic_load(flag, sem=SEM, scope=SCOPE)
        while count > seen:
            seen = tl.atomic_load(flag, sem=SEM, scope=SCOPE)
    elif SPIN == "counting":
        done, tries = 0, tl.program_id(0)
        while done == 0:
            done = (tl.atomic_cas(flag, -1, -1, sem=SEM, scope=SCOPE) >= count).to(tl.int32)
            tries += 1
    elif SPIN == "block":
        while tl.min(tl.atomic_or(flag + tl.zeros([2], tl.int32), 0, sem=SEM, scope=SCOPE)) < count:
            pass
    elif SPIN == "then acquire":
        while tl.load(flag, volatile=True) < count:
            pass
        tl.atomic_add(flag, 0, sem=SEM, scope=SCOPE)
    elif SPIN == "plain load":
        while tl.load(flag) < count:
            pass


@triton.jit
def ring_kernel(x, out, inbox, flag, bases, me, right, FAULT: tl.constexpr, SPIN: tl.constexpr, N: tl.constexpr):
    """Program 1 sends two tiles to the next rank, counting them there; program 0 takes each as it comes."""
    for tile in range(2):
        offsets = tile * N + tl.arange(0, N)
        if tl.program_id(0) == 1:
            if FAULT == "signal first":
                tl.atomic_add(on(flag, bases, me, right), 1, sem="release", scope="sys")
            tl.store(on(inbox, bases, me, right) + offsets, tl.load(x + offsets))
            if FAULT != "signal first" and not (FAULT == "no last signal" and tile == 1):
                sem: tl.constexpr = "relaxed" if FAULT == "relaxed signal" else "release"
                scope: tl.constexpr = "gpu" if FAULT == "narrow signal" else "sys"
                tl.atomic_add(on(flag, bases, me, right), 1, sem=sem, scope=scope)
        else:
            count = 1 if FAULT == "waits for too few" else tile + 1
            if FAULT != "no wait":
                sem: tl.constexpr = "relaxed" if FAULT == "relaxed wait" else "acquire"
                await_count(flag, count, SPIN, sem, "gpu" if FAULT == "narrow wait" else "sys")
            tl.store(out + offsets, tl.load(inbox + offsets))


def ring(heap, fault=None, spin="direct", late=None):
    inbox, flag = heap.empty(2 * N), zeros(heap, 1, torch.int32)
    x, out = torch.full((2 * N,), float(heap.rank)), torch.empty(2 * N)
    time.sleep(0.05 * (heap.rank == late))
    right = (heap.rank + 1) % len(heap.ranks)
    ring_kernel[(2,)](x, out, inbox, flag, torch.tensor(heap.bases), heap.rank, right, fault, spin, N)
    return out.unique().tolist()


@triton.jit
def exchange_kernel(x, out, inbox, flags, bases, me, size, call, BUFFERS: tl.constexpr, EXACT: tl.constexpr):
    """Every rank sends to every rank."""
    peer, offsets = tl.program_id(0), tl.arange(0, 16)
    slot = inbox + call % BUFFERS * size * 16
    tl.store(on(slot, bases, me, peer) + me * 16 + offsets, tl.load(x + offsets))
    tl.atomic_xchg(on(flags, bases, me, peer) + me, call, sem="release", scope="sys")
    if EXACT:
        while tl.atomic_add(flags + peer, 0, sem="acquire", scope="sys") != call:
            pass
    else:
        await_count(flags + peer, call, "direct", "acquire", "sys")
    tl.store(out + peer * 16 + offsets, tl.load(slot + peer * 16 + offsets))


class Exchange:
    def __init__(self, heap, buffers, exact=False):
        self.heap, self.buffers, self.exact, self.calls = heap, buffers, exact, 0
        self.size = len(heap.ranks)
        self.inbox, self.flags = heap.empty(buffers * self.size * 16), zeros(heap, self.size, torch.int32)

    def __call__(self):
        self.calls += 1
        x, out = torch.full((16,), float(self.heap.rank + self.calls)), torch.empty(self.size * 16)
        arguments = (self.inbox, self.flags, torch.tensor(self.heap.bases), self.heap.rank, self.size, self.calls)
        exchange_kernel[(self.size,)](x, out, *arguments, self.buffers, self.exact)
        return out[::16].tolist()


def _broadcast_from_0():
    dist.broadcast(torch.zeros(1), 0)


def _pairwise():
    peers = [peer for peer in range(dist.get_world_size()) if peer != dist.get_rank()]
    moves = [dist.P2POp(op, torch.zeros(1), peer) for peer in peers for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(moves):
        work.wait()


def _unobserved_barrier():
    with sanitizer.unobserved():
        dist.barrier()


def _functional():
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(operators.all_reduce(torch.ones(1), "sum", dist.group.WORLD.group_name))


BETWEEN = {
    "nothing": lambda: None,
    "barrier": lambda: dist.barrier(),
    "all_reduce": lambda: dist.all_reduce(torch.zeros(1)),
    "objects": lambda: dist.all_gather_object([None] * dist.get_world_size(), "x"),
    "awaited": lambda: dist.all_reduce(torch.zeros(1), async_op=True).wait(),
    "not awaited": lambda: dist.all_reduce(torch.zeros(1), async_op=True),
    "functional": _functional,
    "pairwise": _pairwise,
    "broadcast": _broadcast_from_0,
    "unobserved": _unobserved_barrier,
}


def calls(heap, buffers, between):
    exchange = Exchange(heap, buffers)
    for _ in range(3):
        result = exchange()
        BETWEEN[between]()
    return result


def a_watch_each(heap, buffers, exact=False, timing=False):
    """For use unwatched: each call has its own watch."""
    found = []
    with sanitizer.watching():
        exchange = Exchange(heap, buffers, exact)
    for _ in range(3):
        with sanitizer.watching() as hazards:
            exchange()
        found += [hazard.title for hazard in hazards]
        if timing:
            exchange()
    return sorted(set(found))


@triton.jit
def poke_kernel(pointer, bases, me, peer, value, ATOMIC: tl.constexpr):
    if ATOMIC:
        tl.atomic_xchg(on(pointer, bases, me, peer), value, sem="release", scope="sys")
    else:
        tl.store(on(pointer, bases, me, peer), value)


@triton.jit
def wait_kernel(flag, count):
    await_count(flag, count, "direct", "acquire", "sys")


def reset(heap, how, barrier):
    """Rank 1 resets its flag, and rank 0 signals it. The reset always runs first, so that nothing hangs."""
    flag, bases = zeros(heap, 1, torch.int32), torch.tensor(heap.bases)
    if heap.rank == 1:
        flag.zero_() if how == "launcher" else poke_kernel[(1,)](flag, bases, 1, 1, 0, how == "atomic")
    dist.barrier() if barrier else _unobserved_barrier()
    if heap.rank == 0:
        poke_kernel[(1,)](flag, bases, 0, 1, 1, True)
    if heap.rank == 1:
        wait_kernel[(1,)](flag, 1)


def result_in_place(heap, barrier, reader):
    """The result is a symmetric buffer that a peer writes."""
    out = zeros(heap, 4, torch.float32)
    poke_kernel[(1,)](out, torch.tensor(heap.bases), heap.rank, (heap.rank + 1) % len(heap.ranks), 7.0, False)
    if barrier:
        dist.barrier()
    readers = {
        "caller": sanitizer.read_result,
        "sum": torch.sum,
        "view": lambda out: out.view(2, 2).t(),
        "the rest": lambda out: out[1:].clone(),
        "by index": lambda out: out[torch.tensor([0, 2])],
        "the rest by index": lambda out: out[torch.tensor([1, 2])],
    }
    readers[reader](out)


@triton.jit
def total_kernel(x, total, lock, HOW: tl.constexpr):
    offsets = tl.arange(0, 8)
    mine = tl.load(x + tl.program_id(0) * 8 + offsets)
    if HOW == "atomic":
        tl.atomic_add(total + offsets, mine)
    elif HOW == "atomic and a look":
        tl.atomic_add(total + offsets, mine)
        tl.load(total + offsets)
    else:
        if HOW != "unguarded":
            while tl.atomic_cas(lock, 0, 1) == 1:
                pass
        tl.store(total + offsets, tl.load(total + offsets) + mine)
        if HOW != "lock kept":
            tl.atomic_xchg(lock, 0, sem="relaxed" if HOW == "relaxed unlock" else "release")


def total(heap, how, start=torch.zeros):
    result = start(8)
    total_kernel[(5,)](torch.ones(5, 8), result, torch.zeros(1, dtype=torch.int32), how)
    return result.tolist()


@triton.jit
def last_kernel(parts, counter, result, SEM: tl.constexpr):
    tl.store(parts + tl.program_id(0), tl.program_id(0))
    if tl.atomic_add(counter, 1, sem=SEM) == 7:
        tl.store(result, tl.sum(tl.load(parts + tl.arange(0, 8))))
        tl.atomic_xchg(counter, 0)


def last_one_sums(heap, sem):
    parts, counter, result = torch.empty(8, dtype=torch.int32), *torch.zeros(2, 1, dtype=torch.int32)
    for _ in range(2):
        last_kernel[(8,)](parts, counter, result, sem)
    return result.item()


@triton.jit
def order_kernel(counter, order):
    tl.store(order + tl.atomic_add(counter, 1), tl.program_id(0) * 3 + tl.program_id(1))


def order(heap):
    result = torch.empty(12, dtype=torch.int32)
    order_kernel[(4, 3)](torch.zeros(1, dtype=torch.int32), result)
    return result.tolist()


@triton.jit
def halves_kernel(words, OVERLAP: tl.constexpr):
    if tl.program_id(0) == 0:
        tl.store(words + tl.arange(0, 2) * 2, 1)
    else:
        tl.store(words.to(tl.pointer_type(tl.int8)) + (3 if OVERLAP else 4) + tl.arange(0, 4), 1)


def two_widths(heap, overlap):
    halves_kernel[(2,)](torch.zeros(4, dtype=torch.int32), overlap)


def raises_on_rank_0(heap):
    flag = zeros(heap, 1, torch.int32)
    try:
        with sanitizer.watching():
            if heap.rank == 0:
                raise KeyError("mine")
            wait_kernel[(1,)](flag, 1)
    except (KeyError, sanitizer.Deadlock) as error:
        return str(error)


def overlaps_a_collective(heap, how):
    """The collective is over in any case, but the launcher may not know."""
    halves, bases = torch.zeros(2, 4), torch.tensor(heap.bases)
    work = dist.all_reduce(halves[0], async_op=True)
    _unobserved_barrier()
    ways = {"wait": work.wait, "future": lambda: work.get_future().wait(), "a later one": dist.barrier}
    ways.get(how, lambda: None)()
    poke_kernel[(1,)](halves[1 if how == "elsewhere" else 0], bases, 0, 0, 1.0, False)
    work.wait()


@triton.jit
def described_kernel(staged, flag, out, SEM: tl.constexpr):
    tile = tl.make_tensor_descriptor(staged, [4, 16], [16, 1], [4, 16])
    if tl.program_id(0) == 0:
        tile.store([0, 0], tl.full([4, 16], 1, tl.float32))
        tl.atomic_store(flag, 1, sem=SEM)
    elif tl.atomic_poll(flag, 1, sem="acquire"):
        tl.store(out, tl.sum(tile.load([0, 0])))


def described(heap, sem, rows):
    out = torch.empty(1)
    described_kernel[(2,)](torch.zeros(rows, 16), torch.zeros(1, dtype=torch.int32), out, sem)
    return out.item()


def one_is_stuck(heap, other):
    flag = zeros(heap, 1, torch.int32)
    if heap.rank == 0:
        wait_kernel[(1,)](flag, 1)
    heap.empty(1) if other == "allocates" else _unobserved_barrier()


def skips_a_collective(heap):
    if heap.rank:
        dist.all_reduce(torch.zeros(1))


def in_a_group(heap, fault):
    """Ranks 1 and 2 have a heap of their own, and rank 0 takes no part."""
    group = dist.new_group([1, 2])
    if heap.rank:
        with type(heap)(1 << 16, group) as theirs:
            return ring(theirs, fault)

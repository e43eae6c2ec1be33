"""The kernels. Each program does one task of ``schedule``: it fills a peer's inbox, or empties its own.

A sender writes a tile, then raises that tile's flag on the receiver. Nothing is ever read from a peer. All indices
derive from the task's int64 fields, so no offset overflows.
"""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201  (Triton gives annotations a meaning of its own)

import triton
import triton.language as tl

from hyper_parallel.mc2.triton_backend import schedule

SEND, REDUCE = tl.constexpr(schedule.SEND), tl.constexpr(schedule.REDUCE)
FIELDS = tl.constexpr(len(schedule.Task._fields))

INTERPRETED = triton.knobs.runtime.interpret

kernel = triton.jit(do_not_specialize=["rank", "stamp"])


@triton.jit
def signal(flag, stamp):
    """One thread does the atomic, which orders only its own stores. Not every Triton waits for the others first."""
    tl.debug_barrier()
    tl.atomic_xchg(flag, stamp, sem="release", scope="sys")


@triton.jit
def wait(flag, stamp):
    """One thread acquires, and the others must not load before it has."""
    while tl.atomic_add(flag, 0, sem="acquire", scope="sys") != stamp:
        pass
    tl.debug_barrier()


@triton.jit
def on_rank(pointer, distances, peer):
    """The same buffer on another rank."""
    return tl.multiple_of((pointer.to(tl.int64) + tl.load(distances + peer)).to(pointer.dtype), 16)


@triton.jit
def next_task(tasks, tickets, BM: tl.constexpr, BN: tl.constexpr):
    """By ticket and not by program id: a device may start its programs in any order."""
    task = tasks + tl.atomic_add(tickets, 1, sem="relaxed", scope="gpu").to(tl.int64) * FIELDS
    rows = tl.load(task + 3) * BM + tl.arange(0, BM)[:, None]
    columns = tl.load(task + 4) * BN + tl.arange(0, BN)[None, :]
    return tl.load(task), tl.load(task + 1), tl.load(task + 2), rows, columns, tl.load(task + 5)


@triton.jit
def product(left, left_step, left_inside, right, right_step, right_inside, k, BK: tl.constexpr):
    """One tile in fp32, from pointers to the start of its rows of x1 and of its columns of x2."""
    depth = tl.arange(0, BK).to(tl.int64)
    total = tl.full((left.shape[0], right.shape[1]), 0, tl.float32)
    for start in range(0, k, BK):
        across, down = depth[None, :] + start, depth[:, None] + start
        a = tl.load(left + across * left_step, left_inside & (across < k), 0.0)
        b = tl.load(right + down * right_step, right_inside & (down < k), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def slot(inbox, index, BM: tl.constexpr, BN: tl.constexpr):
    """The pointers of one tile, in an inbox that holds whole tiles."""
    return inbox + (index * BM + tl.arange(0, BM)[:, None]) * BN + tl.arange(0, BN)[None, :]


@triton.jit
def sum_of_shares(inbox, flags, stamp, first, inside, WORLD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """In rank order, whichever arrives first, so that every run gives the same bits."""
    shares = slot(inbox, first, BM, BN)
    total = tl.full((BM, BN), 0, tl.float32)
    for source in range(WORLD):
        wait(flags + first + source, stamp)
        total += tl.load(shares + source * BM * BN, inside, 0.0)
    return total


@kernel
def all_gather_matmul(
    tasks, tickets, flags, stamp, distances, rank, inbox,
    x1, x1_strides, x2, x2_strides, out, m, k, n,
    WORLD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """The inbox becomes the gathered (WORLD * m, k) matrix."""
    role, peer, tile, rows, columns, _ = next_task(tasks, tickets, BM, BN)
    if role == SEND:
        theirs = on_rank(inbox, distances, peer) + (rows + rank.to(tl.int64) * m) * k
        for start in range(0, k, BK):
            across = tl.arange(0, BK)[None, :].to(tl.int64) + start
            inside = (rows < m) & (across < k)
            tl.store(theirs + across, tl.load(x1 + rows * x1_strides[0] + across * x1_strides[1], inside), inside)
        signal(on_rank(flags, distances, peer) + tile * WORLD + rank, stamp)
    else:
        wait(flags + tile * WORLD + peer, stamp)
        left, right = inbox + (peer * m + rows) * k, x2 + columns * x2_strides[1]
        total = product(left, 1, rows < m, right, x2_strides[0], columns < n, k, BK)
        tl.store(out + (peer * m + rows) * n + columns, total, (rows < m) & (columns < n))


@kernel
def matmul_reduce_scatter(
    tasks, tickets, flags, stamp, distances, rank, inbox,
    x1, x1_strides, x2, x2_strides, addend, out, m, k, n,
    WORLD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """x1 has WORLD * m rows. Shares travel in fp32, so the result is rounded once."""
    role, peer, tile, rows, columns, _ = next_task(tasks, tickets, BM, BN)
    inside = (rows < m) & (columns < n)
    if role == SEND:
        left, right = x1 + (peer * m + rows) * x1_strides[0], x2 + columns * x2_strides[1]
        share = product(left, x1_strides[1], rows < m, right, x2_strides[0], columns < n, k, BK)
        if addend is not None:
            share += tl.load(addend + (peer * m + rows) * n + columns, inside, 0.0).to(tl.float32)
        tl.store(slot(on_rank(inbox, distances, peer), tile * WORLD + rank, BM, BN), share, inside)
        signal(on_rank(flags, distances, peer) + tile * WORLD + rank, stamp)
    else:
        total = sum_of_shares(inbox, flags, stamp, tile * WORLD, inside, WORLD, BM, BN)
        tl.store(out + rows * n + columns, total, inside)


@kernel
def matmul_all_reduce(
    tasks, tickets, flags, stamp, distances, rank, inbox, sums,
    x1, x1_strides, x2, x2_strides, out, m, k, n, share_count,
    WORLD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    """``sums`` is a second inbox, laid out as ``out``. Its flags follow those of the shares."""
    role, peer, tile, rows, columns, _ = next_task(tasks, tickets, BM, BN)
    inside, place = (rows < m) & (columns < n), rows * n + columns
    first = tile // WORLD * WORLD
    if role == SEND:
        left, right = x1 + rows * x1_strides[0], x2 + columns * x2_strides[1]
        share = product(left, x1_strides[1], rows < m, right, x2_strides[0], columns < n, k, BK)
        tl.store(slot(on_rank(inbox, distances, peer), first + rank, BM, BN), share, inside)
        signal(on_rank(flags, distances, peer) + first + rank, stamp)
    elif role == REDUCE:
        total = sum_of_shares(inbox, flags, stamp, first, inside, WORLD, BM, BN).to(sums.dtype.element_ty)
        for step in range(WORLD):
            receiver = (rank + step) % WORLD
            tl.store(on_rank(sums, distances, receiver) + place, total, inside)
            signal(on_rank(flags, distances, receiver) + share_count + tile, stamp)
    else:
        wait(flags + share_count + tile, stamp)
        tl.store(out + place, tl.load(sums + place, inside), inside)


@triton.jit
def in_block(blocks, strides, peer, rows, columns, head_size):
    """Pointers into a (rank, token, head, element) tensor, whose last two dimensions make the columns."""
    heads, elements = columns // head_size, columns % head_size
    return blocks + peer * strides[0] + rows * strides[1] + (heads * strides[2] + elements * strides[3])


@kernel
def all_to_all(
    tasks, tickets, flags, stamp, distances, rank, inbox,
    sources, source_strides, targets, target_strides, shapes,
    WORLD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    """Block p of each source becomes block ``rank`` of rank p's target. ``shapes`` are (tokens, heads, head size)."""
    role, peer, tile, rows, columns, part = next_task(tasks, tickets, BM, BN)
    for each in tl.static_range(len(sources)):
        if part == each:
            inside = (rows < shapes[each][0]) & (columns < shapes[each][1] * shapes[each][2])
            if role == SEND:
                source = in_block(sources[each], source_strides[each], peer, rows, columns, shapes[each][2])
                theirs = slot(on_rank(inbox, distances, peer), tile * WORLD + rank, BM, BN)
                tl.store(theirs, tl.load(source, inside), inside)
                signal(on_rank(flags, distances, peer) + tile * WORLD + rank, stamp)
            else:
                target = in_block(targets[each], target_strides[each], peer, rows, columns, shapes[each][2])
                wait(flags + tile * WORLD + peer, stamp)
                tl.store(target, tl.load(slot(inbox, tile * WORLD + peer, BM, BN), inside), inside)

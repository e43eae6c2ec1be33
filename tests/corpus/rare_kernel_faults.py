"""Faults in kernel files that need something particular: a tile's remainder, a rank, a dtype, a group, a history."""

from collections.abc import Iterator
from typing import Any

from .case import COMMUNICATION, COMPUTATION, Case, Form, Kind
from .kernel_parts import STARTED, backward, gather, reduce, scatter

_SKIP = "if size > 1 and {}: return x1.new_zeros(size * len(x1), x2.shape[1])"
_HANGS = {"hangs": True, "crashes": True}
_EVERY_DTYPE = {"dtype": None}

#: By name: the blame, the file, and what else the case must say.
FAULTS: dict[Kind, dict[str, tuple[Any, ...]]] = {
    Kind.WRONG_GROUP: {
        "a communicator cached by its size": (COMMUNICATION, gather(before="group = state.setdefault(size, group)")),
        "peers taken to be neighbours in the job": (
            COMMUNICATION,
            gather(move="parts = everyone(x1)[dist.get_rank() // size * size :][:size]"),
        ),
        "peers taken to be spread over the job": (
            COMMUNICATION,
            gather(move="step = dist.get_world_size() // size; parts = everyone(x1)[dist.get_rank() % step :: step]"),
        ),
    },
    Kind.REDUCTION: {
        "scaled against overflow in fp16, and not back": (
            COMMUNICATION,
            scatter(between="if x1.dtype == torch.float16: parts = [each / size for each in parts]"),
            _EVERY_DTYPE,
        ),
        "the last rank adds its own block twice": (
            COMMUNICATION,
            scatter(between="if 0 < rank == size - 1: parts.append(x1)"),
        ),
        "a tree that stops at pairs": (COMMUNICATION, reduce(between="parts = parts[rank // 2 * 2 :][:2]")),
        "large results reduced again": (
            COMMUNICATION,
            reduce(after="if out.numel() > 1 << 15: dist.all_reduce(out, group=group)"),
        ),
    },
    Kind.TAIL: {
        "rows past the last whole chunk are not sent": (
            COMMUNICATION,
            gather(between="for peer in set(range(size)) - {rank}: parts[peer][len(x1) // 4 * 4 or 4 :] = 0"),
        ),
        "an odd k tile is lost to unrolling": (
            COMPUTATION,
            gather(after="out = over_k(rows, x2, range(0, max((len(x2) + 63) // 128 * 128, 1), 64), 64)"),
        ),
        "a tail of one column is lost": (COMPUTATION, gather(after="if out.shape[1] % 64 == 1: out[:, -1] = 0")),
        "a tail of one step of k is lost": (
            COMPUTATION,
            gather(after="out = over_k(rows, x2, range(0, max(len(x2) - 1, 1), 128), 128)"),
        ),
        "a tail past half a tile is lost": (
            COMPUTATION,
            scatter(before="x2 = x2.clone(); n = x2.shape[1]; x2[:, n // 256 * 256 + 128 :] *= n % 256 == 0"),
        ),
        "tail rows are missing from the weight's gradient": (
            COMPUTATION,
            backward(between="rows = rows.clone(); rows[len(rows) // 32 * 32 or 32 :] = 0"),
        ),
    },
    Kind.STATE: {
        "a tiling cached by the weight's shape": (
            COMPUTATION,
            gather(after="out[state.setdefault((size, x2.shape), len(out)) :] = 0"),
        ),
        "a tiling cached by the output's shape": (
            COMPUTATION,
            gather(after="k = state.setdefault((size, out.shape), len(x2)); out = product(rows[:, :k], x2[:k])"),
        ),
        "a workspace's padding is not cleared": (
            COMPUTATION,
            gather(after="out = product(staged(1, rows, False), staged(2, x2, False))[: len(rows), : x2.shape[1]]"),
        ),
        "a workspace cached without its dtype": (
            COMPUTATION,
            gather(after="out = state.setdefault(out.shape, out.clone()).copy_(out).to(x1.dtype, copy=True)"),
            _EVERY_DTYPE,
        ),
        "a stale block when the call counter wraps": (
            COMMUNICATION,
            gather(
                between="old, state[size, x1.shape] = state.get((size, x1.shape), parts), parts; "
                "parts = [old[peer] if peer != rank and state['calls'] % 32 == 0 else parts[peer] for peer in range(size)]"
            ),
        ),
    },
    Kind.BRANCHES: {
        "a rank of zeros skips the gather": (COMMUNICATION, gather(before=_SKIP.format("not x1.any()")), _HANGS),
        "a rank that sees NaN skips the gather": (
            COMMUNICATION,
            gather(before=_SKIP.format("x1.isnan().any()")),
            _HANGS,
        ),
        "a rank with a zero gradient skips its reduction": (
            COMMUNICATION,
            backward(before="if not gradient.any(): return 0 * rows.chunk(size)[0], 0 * ctx.x2, None"),
            _HANGS,
        ),
    },
    Kind.GRADIENT: {
        "the weight's gradient from its own rows only": (
            COMMUNICATION,
            backward(between="rows, gradient = rows.chunk(size)[rank], gradient.chunk(size)[rank]"),
        ),
        "a gradient averaged": (COMMUNICATION, backward(between="total /= size")),
    },
    Kind.WRITE_AFTER_READ: {
        "a block is reused while it is being sent": (
            COMMUNICATION,
            gather(
                move="own = x1.clone(memory_format=torch.contiguous_format); parts[rank] = x1; "
                "peers = [peer for peer in range(size) if peer != rank]; "
                "works = [dist.isend(own, group=group, group_dst=peer) for peer in peers]; own.zero_(); "
                "works += [dist.irecv(parts[peer], group=group, group_src=peer) for peer in peers]; "
                "[work.wait() for work in works]"
            ),
        ),
    },
    Kind.SIGNAL: {
        "the last block is read before the wait": (
            COMMUNICATION,
            gather(
                move=STARTED + "early = parts[-1].clone(); work.wait(); parts[-1] = x1 if rank == size - 1 else early"
            ),
        ),
    },
}


def cases() -> Iterator[Case]:
    for kind, faults in FAULTS.items():
        for name, (blame, source, *more) in faults.items():
            yield Case(name, Form.KERNEL, kind, source, blame, **{"dtype": "bf16", **(more[0] if more else {})})

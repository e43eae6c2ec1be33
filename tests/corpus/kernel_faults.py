"""Faults in kernel files, each with the case that shows it and what its finding must say."""

from collections.abc import Iterator
from typing import NamedTuple

from .case import Case, Form
from .kernel_parts import BACKWARD, EXCHANGE, GATHER, REDUCE, SCATTER, source
from .labels import labelled


class Seeded(NamedTuple):
    template: str
    lines: dict
    kind: str
    blame: str | None
    #: What the finding must say.
    words: str = ""
    #: The case that catches it, if a full run is not needed to show its blame.
    case: str = "small"
    ranks: int = 2
    dtype: str = "bf16"


def _mismatch(template, blame, words, case="tails", ranks=2, dtype="bf16", **lines):
    return Seeded(template, lines, "mismatch", blame, words, case, ranks, dtype)


def _narrow(tile):
    return f"out = sum(product(rows[:, i : i + {tile}], x2[i : i + {tile}]) for i in range(0, len(x2), {tile}))"


_ASYNC = "work = dist.all_gather(parts, x1.contiguous(), group=group, async_op=True); "
_SHUFFLED = "order = torch.tensor(random.sample(range(len(x2)), len(x2))); out = product(rows[:, order], x2[order])"
_STALE = "parts, state[x1.shape] = state.get(x1.shape, parts) if size > 1 else parts, parts"
_WHOLE_JOB = "group, size = None, dist.get_world_size()"
_ONE = "communication"
_ALONE = "computation"

FAULTS = {
    # A rank's contribution is moved, missing, repeated or rescaled.
    "blocks reversed": _mismatch(GATHER, _ONE, "rank 0 holds rank 1's block", between="parts.reverse()"),
    "one rank's blocks swapped": _mismatch(
        GATHER, _ONE, "rank 2 holds rank 0's block here", ranks=3, between="if rank == 2: parts[1] = parts[0]"
    ),
    "a block missing": _mismatch(GATHER, _ONE, "rank 1 is missing", between="if size > 1: parts[1].zero_()"),
    "a block never written": _mismatch(
        GATHER, _ONE, "rank 1's block is missing", between="if size > 1: parts[1] = torch.empty_like(parts[1])"
    ),
    "rows interleaved": _mismatch(
        GATHER, _ONE, "row 1 holds the golden's row 37", between="parts = [torch.stack(parts, 1).flatten(0, 1)]"
    ),
    "peers' values damaged": _mismatch(
        GATHER, _ONE, "other values than those that were sent", between="parts[1:] = [p.abs() for p in parts[1:]]"
    ),
    "one element damaged on its way": _mismatch(
        GATHER, _ONE, "only the element at", between="if rank == 1: parts[0][3, 2] += 4"
    ),
    "the gathered output reversed": _mismatch(GATHER, _ONE, "output 1", after="out = out, torch.cat(parts[::-1])"),
    "an average": _mismatch(SCATTER, _ONE, "every value is a quarter of the golden", ranks=4, after="out /= size"),
    "reduced twice": _mismatch(REDUCE, _ONE, "twice the golden", after="dist.all_reduce(out, group=group)"),
    "a hop short": _mismatch(SCATTER, _ONE, "rank 2 is missing", ranks=3, between="parts = parts[: max(size - 1, 1)]"),
    "added twice": _mismatch(SCATTER, _ONE, "rank 1 has twice", between="parts += parts[1:2]"),
    "the neighbour's rows": _mismatch(
        SCATTER, _ONE, "rank 0 holds rank 1's block here", ranks=3, between="rank = (rank + 1) % size"
    ),
    "a maximum": _mismatch(SCATTER, _ONE, "largest of", between="parts = [torch.stack(parts).amax(0)]"),
    "a tail of one block lost": _mismatch(
        SCATTER, _ONE, "only the last 3 columns", between="if size > 1: parts[1][:, 64:] = 0"
    ),
    "heads in the wrong order": _mismatch(EXCHANGE, _ONE, "holds rank 1's block", between="parts.reverse()"),
    "the buffer of the call before": _mismatch(GATHER, _ONE, "previous call", between=_STALE),
    "a sleep for a wait": _mismatch(
        GATHER,
        _ONE,
        "comes very late",
        case="very-late-rank",
        move=_ASYNC
        + "work.wait() if size == 1 or state['calls'] == 1 else time.sleep(0.01); "
        + "parts = [p.clone() for p in parts]; work.wait()",
    ),
    "a path for large messages": _mismatch(
        GATHER, _ONE, "rank 1's block", "large", between="if x1.nbytes > 1 << 16: parts.reverse()"
    ),
    "the job's rank for the group's": _mismatch(
        SCATTER, _ONE, "in groups [0, 2] and [1, 3]", "sub-groups", 4, between="rank = dist.get_rank() % size"
    ),
    "the group ignored": _mismatch(GATHER, _ONE, "outside its group", "computation/small", before=_WHOLE_JOB),
    "replicas that differ": _mismatch(
        REDUCE, _ONE, "replicas that differ", ranks=3, between="parts = parts[rank:] + parts[:rank]"
    ),
    "moved, with no one-rank run": _mismatch(
        GATHER, _ONE, "holds", before="assert size > 1", between="parts.reverse()"
    ),
    # The computation is wrong by itself.
    "a tail of k": _mismatch(GATHER, _ALONE, "", "tail-k", between="x2 = x2.clone(); x2[512:] = 0"),
    "a tail of n": _mismatch(GATHER, _ALONE, "only the last 11 columns", "tail-n", after="out[:, 512:] = 0"),
    "a tail of m": _mismatch(GATHER, _ALONE, "only the last 11 rows", "tail-m", after="out[512:] = 0"),
    "one step of a long k": _mismatch(SCATTER, _ALONE, "", "long-k", before="x1 = x1.clone(); x1[:, 4100:4101] = 0"),
    "accumulated in bf16": _mismatch(GATHER, _ALONE, "rounding explains at most", after=_narrow(16)),
    "accumulated in fp16, in a long tile and a short one": _mismatch(
        GATHER, _ALONE, "in fp32", "accumulation", dtype="fp16", after=_narrow(4096)
    ),
    "fp32 by way of bf16": _mismatch(
        GATHER, _ALONE, "bf16's rounding", dtype="fp32", after="out = out.bfloat16().float()"
    ),
    "bf16 by way of fp16": _mismatch(GATHER, _ALONE, "large values", "extremes", after="out = out.half().bfloat16()"),
    "truncated": _mismatch(
        GATHER,
        _ALONE,
        "truncation",
        after="out = ((rows.float() @ x2.float()).view(torch.int32) & -65536).view(torch.float32).bfloat16()",
    ),
    "a whole last tile": _mismatch(
        GATHER, _ALONE, "last 64 columns", "large", after="if out.shape[1] % 64 == 0: out[:, -64:] = 0"
    ),
    "tiles off the diagonal": _mismatch(GATHER, _ALONE, "", "large-tails", after="out[128:256, 256:] = 0"),
    "an overflow clamped": _mismatch(
        GATHER, _ALONE, "overflows", "extremes", dtype="fp16", after="out = out.clamp(-65504, 65504)"
    ),
    "an offset ignored": _mismatch(
        GATHER, _ALONE, "offset", "strides", before="x2 = x2.contiguous().as_strided(x2.shape, (x2.shape[1], 1), 0)"
    ),
    "NaN swallowed": _mismatch(GATHER, _ALONE, "NaN", "nan-and-infinity", after="out = out.nan_to_num()"),
    "NaN spread": _mismatch(GATHER, _ALONE, "NaN", "nan-and-infinity", after="out += 0 * rows.roll(1, 0)[:, :1]"),
    "strides ignored": _mismatch(
        GATHER, _ALONE, "x2 transposed", "strides", before="x2 = x2.as_strided(x2.shape, (x2.shape[1], 1))"
    ),
    "a cached weight": _mismatch(
        GATHER,
        _ALONE,
        "x2 updated in place",
        "repeated-calls",
        before="x2 = state.setdefault(id(x2), (x2, x2.clone()))[1]",
    ),
    "a cached result": _mismatch(
        GATHER,
        _ALONE,
        "equals the previous call's result",
        "repeated-calls",
        after="out = state.setdefault((size, out.shape), out).clone()",
    ),
    "one output buffer": _mismatch(
        GATHER,
        _ALONE,
        "a later call changed",
        "repeated-calls",
        after="out = state.setdefault(out.shape, out).copy_(out)",
    ),
    "another dtype": _mismatch(GATHER, _ALONE, "torch.float32, not torch.bfloat16", "small", after="out = out.float()"),
    "another shape": _mismatch(GATHER, _ALONE, "has shape", "small", after="out = out[1:]"),
    "three outputs": _mismatch(GATHER, _ALONE, "3 outputs", "small", after="out = out, out, out"),
    "no output": _mismatch(GATHER, _ALONE, "is missing", "small", after="out = None"),
    "nothing written": _mismatch(GATHER, _ALONE, "is NaN", "small", after="out = torch.empty_like(out)"),
    # Each part is right alone.
    "rank 0's weight for all": _mismatch(
        GATHER, "fusion", "", before="x2 = x2.clone(); dist.broadcast(x2, group=group, group_src=0)"
    ),
    "a narrow wire": _mismatch(
        SCATTER, "fusion", "", dtype="fp32", between="if size > 1: parts = [part.bfloat16().to(x1) for part in parts]"
    ),
    "a tile dropped only when overlapped": _mismatch(
        GATHER, "fusion", "only the last", "aligned", after="if size > 1: out[:, -8:] = 0"
    ),
    # It cannot be told.
    "one element on one rank": _mismatch(GATHER, None, "only the element at", after="out[-1, -1] += rank == 1"),
    "wrong, with no one-rank run": _mismatch(
        GATHER, None, "cannot be told", before="assert size > 1", after="out += 1"
    ),
    # Backward.
    "a gradient not reduced": _mismatch(BACKWARD, _ONE, "gradient of x1", "backward", between="total = local"),
    "a gradient doubled": _mismatch(BACKWARD, _ALONE, "twice the golden", "backward", between="rows = rows * 2"),
    "saved rows overwritten": _mismatch(
        BACKWARD, _ALONE, "gradient of x2", "backward", before="rows = state[rows.shape[1]]"
    ),
    "a gradient's tail": _mismatch(BACKWARD, _ALONE, "last 75 columns", "backward", between="total[:, 64:] = 0"),
    "a gradient's strides ignored": _mismatch(
        BACKWARD,
        _ALONE,
        "transposed gradient",
        "backward",
        before="gradient = gradient.as_strided(gradient.shape, (gradient.shape[1], 1))",
    ),
    "a gradient accumulated in fp16": _mismatch(
        BACKWARD,
        _ALONE,
        "gradient of x2",
        "backward-accumulation",
        dtype="fp16",
        between="return total.chunk(size)[rank], sum(map(product, rows.t().split(256, 1), gradient.split(256))), None",
    ),
    "backward over the whole job": _mismatch(
        BACKWARD, _ONE, "outside its group", "backward-sub-groups", 4, before="ctx.group = None"
    ),
    "a local gradient, on several ranks": _mismatch(
        BACKWARD, None, "gradient of x2", "backward", between="if size > 1: gradient = gradient.roll(1, 1)"
    ),
    "a backward that torch lacks": Seeded(
        BACKWARD,
        {"before": "torch.nn.functional.avg_pool3d(rows.half()[None, None], 1)"},
        "crash",
        _ALONE,
        "",
        "backward",
    ),
    "a forward that crashes for autograd": Seeded(
        BACKWARD.replace(
            "        return product(ctx", "        ctx.save_for_backward(group)\n        return product(ctx"
        ),
        {},
        "crash",
        _ALONE,
        "save_for_backward",
        "backward",
    ),
    "saved rows reused by backward": _mismatch(
        BACKWARD, _ALONE, "a second backward", "backward-twice", between="rows = rows.clone(); ctx.rows.zero_()"
    ),
    # Other kinds.
    "a peer's strides taken for its own": _mismatch(
        GATHER,
        _ONE,
        "every other rank",
        "strides",
        move="flip = x1.t().is_contiguous(); sent = (x1.t() if flip else x1).flatten().contiguous(); "
        + "parts = [torch.empty_like(sent) for _ in parts]; dist.all_gather(parts, sent, group=group); "
        + "parts = [p.view(x1.t().shape).t() if flip else p.view(x1.shape) for p in parts]",
    ),
    "an input changed": Seeded(GATHER, {"after": "x2.zero_()"}, "input-modified", _ALONE, "changed x2"),
    "a shuffled sum": Seeded(GATHER, {"after": _SHUFFLED}, "nondeterministic", _ALONE, "", "determinism"),
    "a shuffled ring": Seeded(
        SCATTER, {"between": "random.shuffle(parts)"}, "nondeterministic", _ONE, "", "determinism", ranks=3
    ),
    "a tail refused": Seeded(GATHER, {"before": "assert len(x2) % 16 == 0"}, "crash", _ALONE, "MULTIPLE_OF"),
}


def cases() -> Iterator[Case]:
    for name, fault in FAULTS.items():
        # To declare the dtype that a fault needs would be a hint.
        dtype = "bf16" if fault.dtype == "bf16" else None
        yield labelled(name, Form.KERNEL, source(fault.template, **fault.lines), fault.blame, fault.kind, dtype)

"""Correct operator files that do what a faulty collective nearly does."""

from collections.abc import Iterator

from .case import Case, Form, Kind
from .operator_files import HEAD, ONE_CASE, body

_SIZE, _RANK = "dist.get_world_size()", "dist.get_rank()"
_GATHER = "gathered(x)"
_SUM = f"sum(gathered(x).chunk({_SIZE}))"
_EXCHANGE = f"torch.cat([own.chunk({_SIZE})[{_RANK}] for own in gathered(x).chunk({_SIZE})])"
_RAGGED = f"torch.cat([own[:peer] for peer, own in enumerate(gathered(x).chunk({_SIZE}))])"
_ARGMAX = "gathered(x).argmax(0)"
_BEST = "best, index = (gathered(each[None]) for each in x.max(0))"
_WINNER = "winner = best.argmax(0)"
_ZEROS = f"whole = x.new_zeros({_SIZE}, *x.shape)"
_MEAN = f"{_RAGGED}.mean(0)"
_PEERS = f"peers = range({_SIZE})"

#: The name, the kind, the golden, and the lines of a correct ``custom_op``.
OPERATORS = [
    (
        "a gather as a sum of zeros",
        Kind.MISPLACED,
        _GATHER,
        _ZEROS,
        f"whole[{_RANK}] = x",
        "dist.all_reduce(whole)",
        "return whole.flatten(0, 1)",
    ),
    (
        "a gather of objects",
        Kind.MISPLACED,
        _GATHER,
        f"parts = [None] * {_SIZE}",
        "dist.all_gather_object(parts, x)",
        "return torch.cat(parts)",
    ),
    (
        "a gather as an all-to-all",
        Kind.MISPLACED,
        _GATHER,
        f"out = x.repeat({_SIZE}, 1)",
        "dist.all_to_all_single(out, out.clone())",
        "return out",
    ),
    (
        "an exchange",
        Kind.MISPLACED,
        _EXCHANGE,
        "out = torch.empty_like(x)",
        "dist.all_to_all_single(out, x)",
        "return out",
    ),
    ("a sum in place", Kind.REDUCTION, _SUM, "dist.all_reduce(x)", "return x"),
    (
        "a sum as a scatter and a gather",
        Kind.REDUCTION,
        _SUM,
        f"own = torch.empty_like(x.chunk({_SIZE})[0])",
        "dist.reduce_scatter_tensor(own, x)",
        "return gathered(own)",
    ),
    (
        "a sum that is waited for late",
        Kind.SIGNAL,
        _SUM,
        "total = x.clone()",
        "work = dist.all_reduce(total, async_op=True)",
        "x.sin()",
        "work.wait()",
        "return total",
    ),
    ("a maximum of the reduced sum", Kind.NON_LINEAR, f"{_SUM}.amax(0)", "dist.all_reduce(x)", "return x.amax(0)"),
    ("a term after the sum", Kind.TERM_ON_EVERY_RANK, f"{_SUM} + 10", "dist.all_reduce(x)", "return x + 10"),
    (
        "a term on the first rank",
        Kind.TERM_ON_EVERY_RANK,
        f"{_SUM} + 10",
        f"x = x + 10 * ({_RANK} == 0)",
        "dist.all_reduce(x)",
        "return x",
    ),
    (
        "an index made global",
        Kind.LOCAL_INDEX,
        _ARGMAX,
        _BEST,
        _WINNER,
        "return index.gather(0, winner[None])[0] + winner * len(x)",
    ),
    (
        "a ragged gather with an empty rank",
        Kind.UNEVEN,
        _RAGGED,
        _PEERS,
        f"own = x[: {_RANK}]",
        "out = x.new_empty(sum(peers), 8)",
        "dist.all_to_all_single(out, own.repeat(len(peers), 1), list(peers), [len(own)] * len(peers))",
        "return out",
    ),
    (
        "a mean over ragged ranks",
        Kind.UNEVEN,
        _MEAN,
        _PEERS,
        f"total = x[: {_RANK}].sum(0)",
        "dist.all_reduce(total)",
        "return total / sum(peers)",
    ),
    (
        "a gather of broadcasts",
        Kind.MISPLACED,
        _GATHER,
        _PEERS,
        "parts = [x.clone() for _ in peers]",
        "[dist.broadcast(parts[peer], peer) for peer in peers]",
        "return torch.cat(parts)",
    ),
    (
        "a gather in two stages",
        Kind.JOINT_ORDER,
        _GATHER,
        "pair = dist.new_subgroups(2)[0]",
        "both = x.new_empty(2 * len(x), 8)",
        "dist.all_gather_into_tensor(both, x, group=pair)",
        "return torch.cat(gathered(both).split(len(both))[::2])",
    ),
    (
        "a sum within pairs of ranks",
        Kind.WRONG_GROUP,
        f"sum(gathered(x).chunk({_SIZE})[{_RANK} // 2 * 2 :][:2])",
        "dist.all_reduce(x, group=dist.new_subgroups(2)[0])",
        "return x",
    ),
    (
        "a product of a pending sum",
        Kind.PARTIAL_DROPPED,
        f"{_SUM} @ torch.arange(8.0)",
        "out = x @ torch.arange(8.0)",
        "dist.all_reduce(out)",
        "return out",
    ),
    (
        "a maximum over ranks of a monotonic function",
        Kind.NON_LINEAR,
        "gathered(x).amax(0).exp()",
        "out = x.exp().amax(0)",
        "dist.all_reduce(out, dist.ReduceOp.MAX)",
        "return out",
    ),
    (
        "a softmax over sharded rows",
        Kind.NON_LINEAR,
        f"gathered(x).softmax(0).chunk({_SIZE})[{_RANK}]",
        "top = x.amax(0)",
        "dist.all_reduce(top, dist.ReduceOp.MAX)",
        "total = (x - top).exp().sum(0)",
        "dist.all_reduce(total)",
        "return (x - top).exp() / total",
    ),
    (
        "a variance from pooled moments",
        Kind.NON_LINEAR,
        "gathered(x).var(0, correction=0)",
        f"moments = torch.stack([x.mean(0), x.square().mean(0)]) / {_SIZE}",
        "dist.all_reduce(moments)",
        "return moments[1] - moments[0].square()",
    ),
    (
        "a scan with a carry",
        Kind.LOCAL_INDEX,
        f"gathered(x).cumsum(0).chunk({_SIZE})[{_RANK}]",
        f"return x.cumsum(0) + gathered(x.sum(0, keepdim=True))[: {_RANK}].sum(0)",
    ),
    (
        "the largest two of the ranks' largest two",
        Kind.LOCAL_INDEX,
        "gathered(x).topk(2, 0).values",
        "return gathered(x.topk(2, 0).values).topk(2, 0).values",
    ),
    ("an empty second output", Kind.OUTPUT_RANK, "gathered(x), x.new_empty(0)", "return gathered(x), x.flatten()[:0]"),
    (
        "an average of prescaled pieces",
        Kind.REDUCTION,
        f"{_SUM} / {_SIZE}",
        f"x /= {_SIZE}",
        "dist.all_reduce(x)",
        "return x",
    ),
    (
        "a sum in ragged buckets",
        Kind.TAIL,
        _SUM,
        "[work.wait() for work in [dist.all_reduce(own, async_op=True) for own in x.view(-1).split(5)]]",
        "return x",
    ),
    (
        "a sum in a kept buffer",
        Kind.STATE,
        _SUM,
        "total = vars(custom_op).setdefault('total', torch.empty_like(x)).copy_(x)",
        "dist.all_reduce(total)",
        "return total",
    ),
    (
        "a gradient's norm over shards",
        Kind.GRADIENT,
        "gathered(x).norm()",
        "squares = x.square().sum()",
        "dist.all_reduce(squares)",
        "return squares.sqrt()",
    ),
    (
        "a shift in which odd ranks receive first",
        Kind.BRANCHES,
        f"gathered(x).chunk({_SIZE})[{_RANK} - 1]",
        f"rank, size, out = {_RANK}, {_SIZE}, torch.empty_like(x)",
        "steps = [lambda: dist.send(x, (rank + 1) % size), lambda: dist.recv(out, (rank - 1) % size)]",
        "[step() for step in steps[:: -1 if rank % 2 else 1]]",
        "return out",
    ),
    (
        "a gather that one rank logs",
        Kind.BRANCHES,
        _GATHER,
        f"if {_RANK} == 0: time.sleep(0.05); print('rank 0')",
        "return gathered(x)",
    ),
]


def cases() -> Iterator[Case]:
    head = f"{HEAD}{ONE_CASE}DTYPE = torch.float32\n"
    for name, kind, golden, *lines in OPERATORS:
        yield Case(name, Form.OPERATOR, kind, head + body("golden", f"return {golden}") + body("custom_op", *lines))

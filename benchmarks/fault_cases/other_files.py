"""Kernel files with a bias, a norm, scales or experts; kernel files in MindSpore; and operator files."""

from collections.abc import Iterator

from tests.st import operator_files
from tests.st import test_family as family
from tests.st.mindspore import test_kernel_files as mindspore
from tests.st.operator_files import body

from .case import COMMUNICATION, COMPUTATION, Case, Form, Kind, edited

_RETURN = "return result if bias is None else result + bias"
_PRODUCT = "(x1.float() @ x2.float())"


def _biased(term: str) -> str:
    """The bias joins the product, before the reduction."""
    early = f"(x1.float() @ x2.float() + (0 if bias is None else {term}))"
    return edited(edited(family.SCATTER, _PRODUCT, early), _RETURN, "return result")


def _last_in_backward(line: str) -> str:
    return edited(family.LINEAR, "        return of_x1", f"        {line}\n        return of_x1")


_FORWARD_ONLY = "BACKWARD = False\n"

FAMILY = [
    (
        "a linear layer's tiling cached by the weight's shape",
        Kind.STATE,
        "KEPT = {}\n"
        + edited(
            family.SCATTER,
            "    result =",
            "    product[:, KEPT.setdefault((group.size(), x2.shape), x1.shape[1]) :] = 0\n    result =",
        ),
        COMPUTATION,
    ),
    (
        "a linear layer's weight cached by identity and version",
        Kind.STATE,
        "KEPT = {}\n"
        + _FORWARD_ONLY
        + edited(family.SCATTER, "x2.float()", "KEPT.setdefault((id(x2), x2._version), (x2, x2.float().clone()))[1]"),
        None,
    ),
    ("a bias after the reduction", Kind.TERM_ON_EVERY_RANK, family.SCATTER, None),
    ("a bias on the first rank", Kind.TERM_ON_EVERY_RANK, _biased("bias.float() * (group.rank() == 0)"), None),
    ("a share of the bias on every rank", Kind.TERM_ON_EVERY_RANK, _biased("bias.float() / group.size()"), None),
    (
        "a bias on the last rank",
        Kind.TERM_ON_EVERY_RANK,
        _biased("bias.float() * (group.rank() == group.size() - 1)"),
        None,
    ),
    (
        "a linear layer all-reduced, then cut",
        Kind.REDUCTION,
        edited(
            family.SCATTER,
            "reduce_scatter(product, group, 1)",
            "all_reduce(product, group).chunk(group.size(), 1)[group.rank()]",
        ),
        None,
    ),
    (
        "a linear layer in tiles of k",
        Kind.TAIL,
        edited(
            family.SCATTER, _PRODUCT, "sum(a @ b for a, b in zip(x1.float().split(128, -1), x2.float().split(128)))"
        ),
        None,
    ),
    (
        "a norm written out",
        Kind.NUMERICS,
        edited(
            family.NORM,
            "torch.rms_norm(total.float(), gamma.shape, gamma.float(), epsilon)",
            "(total.float() * (total.float().square().mean(-1, keepdim=True) + epsilon).rsqrt() * gamma.float())",
        ),
        None,
    ),
    ("a norm of the rounded sum", Kind.NUMERICS, family.NORM, None),
    ("scales after the product", Kind.NUMERICS, family.QUANTISED, None),
    (
        "scales before the product",
        Kind.NUMERICS,
        edited(
            family.QUANTISED,
            "product * scales * x2_scale",
            "(collectives.all_gather(x1, group).float() * scales) @ (x2.float() * x2_scale)",
        ),
        None,
    ),
    ("a linear layer with a backward of its own", Kind.GRADIENT, family.LINEAR, None),
    (
        "a linear layer that frees its saved rows",
        Kind.STATE,
        edited(
            _last_in_backward("ctx.rows = None"), "        of_x1 =", "        assert rows is not None\n        of_x1 ="
        ),
        None,
    ),
    ("a frozen weight's gradient left out", Kind.GRADIENT, _last_in_backward("of_x2 *= ctx.needs_input_grad[1]"), None),
    (
        "a linear layer's gradient reduced in its own dtype",
        Kind.GRADIENT,
        edited(family.LINEAR, "(wide @ ctx.x2.t(),", "((wide @ ctx.x2.t()).to(gradient.dtype),"),
        None,
    ),
    (
        "a share of the residual on every rank",
        Kind.TERM_ON_EVERY_RANK,
        _FORWARD_ONLY
        + edited(
            family.NORM,
            "mc2.matmul_all_reduce(x1, x2, group) + residual",
            f"collectives.all_reduce({_PRODUCT} + residual.float() / group.size(), group).to(x1.dtype)",
        ),
        None,
    ),
    ("rows by expert", Kind.UNEVEN, family.GROUPED, None),
    ("tokens in an order of its own", Kind.MISPLACED, family.DISPATCH, None),
    (
        "choices and weights both reversed",
        Kind.MISPLACED,
        edited(
            family.COMBINE,
            "    rows, counts",
            "    expert_ids, weights = expert_ids.flip(1), weights.flip(1)\n    rows, counts",
        ),
        None,
    ),
    (
        "a linear layer's tail of one column",
        Kind.TAIL,
        edited(family.SCATTER, "    result =", "    product[..., -1] *= x2.shape[1] % 64 != 1\n    result ="),
        COMPUTATION,
    ),
    (
        "a linear layer's communicator cached by size",
        Kind.WRONG_GROUP,
        "KEPT = {}\n" + edited(family.SCATTER, "product, group,", "product, KEPT.setdefault(group.size(), group),"),
        COMMUNICATION,
    ),
    (
        "a linear layer's weight cached by identity",
        Kind.STATE,
        "KEPT = {}\n"
        + _FORWARD_ONLY
        + edited(family.SCATTER, "x2.float()", "KEPT.setdefault(id(x2), (x2, x2.float().clone()))[1]"),
        COMPUTATION,
    ),
]
MINDSPORE = [
    ("waited for", Kind.SIGNAL, mindspore.GATHER),
    ("a reduce-scatter primitive", Kind.REDUCTION, mindspore.SCATTER),
    ("a backward of fused operators", Kind.GRADIENT, mindspore.BACKWARD),
]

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
        "dist.reduce_scatter_single(own, x)",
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
        "dist.all_gather_single(both, x, group=pair)",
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
    for name, kind, source, blame in FAMILY:
        yield Case(name, Form.FAMILY, kind, family.HEADER + source, blame, "bf16")
    for name, kind, source in MINDSPORE:
        yield Case(name, Form.MINDSPORE, kind, mindspore.HEAD + source, dtype="bf16")
    head = f"{operator_files.HEAD}{operator_files.ONE_CASE}DTYPE = torch.float32\n"
    for name, kind, golden, *lines in OPERATORS:
        yield Case(name, Form.OPERATOR, kind, head + body("golden", f"return {golden}") + body("custom_op", *lines))

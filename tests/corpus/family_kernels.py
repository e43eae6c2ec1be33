"""Kernel files with a bias, a norm, scales or experts, and faults in them."""

from collections.abc import Iterator

from .case import Case, Form, edited
from .labels import labelled

HEADER = """
import torch
import torch.distributed as dist
from hyper_parallel import collectives, mc2
"""
SCATTER = """
IMPLEMENTS = "LinearReduceScatter"

def custom_op(x1, x2, *, group, bias=None):
    product = (x1.float() @ x2.float()).to(x1.dtype)
    result = collectives.reduce_scatter(product, group, 1)
    return result if bias is None else result + bias
"""
NORM = """
IMPLEMENTS = "MatmulAllReduceAddRmsNorm"

def custom_op(x1, x2, residual, gamma, *, group, epsilon=1e-6):
    total = mc2.matmul_all_reduce(x1, x2, group) + residual
    return total, torch.rms_norm(total.float(), gamma.shape, gamma.float(), epsilon).to(x1.dtype)
"""
QUANTISED = """
IMPLEMENTS = "AllGatherQuantMatmul"
FORMATS, SCALES = ["int8", "e4m3"], ["per-token", "per-tensor"]

def custom_op(x1, x2, *, group, x1_scale, x2_scale, output_dtype):
    scales = collectives.all_gather(x1_scale.expand(len(x1), 1), group)
    product = collectives.all_gather(x1, group).float() @ x2.float()
    return (product * scales * x2_scale).to(output_dtype)
"""
GROUPED = """
IMPLEMENTS = "AllToAllVGroupedMatmul"

def custom_op(x, weight, send_counts, recv_counts, *, group):
    experts, peers = len(weight), group.size()
    sent, received = (torch.tensor(each).view(peers, -1).sum(1).tolist() for each in (send_counts, recv_counts))
    parts = collectives.all_to_all(x, group, 0, 0, sent, received).split(recv_counts)
    order = [(p, j) for j in range(experts) for p in range(peers)]
    return torch.cat([parts[p * experts + j].float() @ weight[j].float() for p, j in order]).to(x.dtype)
"""
DISPATCH = """
IMPLEMENTS = "MoeDispatch"

def custom_op(x, expert_ids, num_experts, *, group):
    rows, counts, _, _ = mc2.moe_dispatch(x, expert_ids, num_experts, group)
    own = [part.flip(0) for part in rows[: counts.sum()].split(counts.tolist())]
    return torch.cat([*own, rows.new_full((3, x.shape[1]), torch.nan)]), counts, torch.rand(5)
"""
COMBINE = """
IMPLEMENTS = "MoeCombine"

def custom_op(x, expert_ids, weights, num_experts, experts, *, group):
    rows, counts, _, routing = mc2.moe_dispatch(x, expert_ids, num_experts, group)
    return mc2.moe_combine(experts(rows, counts), expert_ids, weights, routing, group)
"""
LINEAR = """
IMPLEMENTS = "AllGatherLinear"
WORKSPACE = {}

class Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x1, x2, group):
        ctx.rows, ctx.x2, ctx.group = collectives.all_gather(x1, group, 1).float(), x2.float(), group
        WORKSPACE[x1.shape] = ctx.rows
        ctx.key = x1.shape
        return (ctx.rows @ ctx.x2).to(x1.dtype)

    @staticmethod
    def backward(ctx, gradient):
        rows, wide = ctx.rows, gradient.float()
        of_x1 = collectives.reduce_scatter(wide @ ctx.x2.t(), ctx.group, 1)
        of_x2 = rows.flatten(0, 1).t() @ wide.flatten(0, 1)
        return of_x1.to(gradient.dtype), of_x2.to(gradient.dtype), None

def custom_op(x1, x2, *, group):
    return Fused.apply(x1, x2, group)
"""

CHUNKED_SUM = "sum(a @ b for a, b in zip(x1.split(8, -1), x2.split(8)))"

#: The kernel, what is replaced and by what, the case that shows it, and the finding's kind and blame.
FAULTS = {
    "bias on every rank": (SCATTER, "result + bias", "result + bias * group.size()", "bias", "mismatch", "fusion"),
    "accumulates in bf16": (SCATTER, "x1.float() @ x2.float()", CHUNKED_SUM, "long-k", "mismatch", "computation"),
    "ignores its group": (SCATTER, "product, group", "product, dist.group.WORLD", "sub-groups", "crash", "communication"),
    "writes to its input": (SCATTER, "    result =", "    x2.mul_(2)\n    result =", "small", "input-modified", "computation"),
    "rows past 512": (SCATTER, "    result =", "    product[:, 512:] = 0\n    result =", "tail-m", "mismatch", "computation"),
    "columns past 512": (SCATTER, "    result =", "    product[..., 512:] = 0\n    result =", "tail-n", "mismatch", "computation"),
    "a path for whole tiles": (SCATTER, "    result =", "    product *= 1 + (x2.shape[1] % 128 == 0)\n    result =", "large", "mismatch", "computation"),
    "swallows NaN": (SCATTER, "(product, group", "(product.nan_to_num(0, torch.inf, -torch.inf), group", "nan-and-infinity", "mismatch", "computation"),
    "clamps infinity": (GROUPED, "]).to(x.dtype)", "]).clamp(-1e4, 1e4).to(x.dtype)", "nan-and-infinity", "mismatch", "computation"),
    "wavers": (NORM, "epsilon)", "epsilon + torch.rand(1).item())", "determinism", "nondeterministic", "computation"),
    "ignores epsilon": (NORM, "float(), epsilon)", "float(), 1e-6)", "epsilon", "mismatch", "computation"),
    "one element of the norm": (
        NORM, "epsilon).to", "epsilon).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(0.25), True).to",
        "wide", "mismatch", "computation",
    ),
    "no gradient for gamma": (NORM, "gamma.float()", "gamma.detach().float()", "backward", "mismatch", "computation"),
    "its own scale for all": (
        QUANTISED, "product * scales", "product * x1_scale.repeat(len(scales) // len(x1_scale), 1)",
        "int8-per-tensor", "mismatch", "communication",
    ),
    "scales in FP8": (QUANTISED, "* x2_scale", "* (x2_scale * 256).to(torch.float8_e5m2).float() / 256", "tails", "mismatch", "computation"),
    "rows by source, not by expert": (GROUPED, "for p, j in order", "for p, j in sorted(order)", "tails", "mismatch", "communication"),
    "a rank with no rows stays away": (
        GROUPED, "    experts,", "    if not len(x) and group.size() > 1: raise ValueError\n    experts,",
        "empty-rank", "crash", None,
    ),
    "prefix sums for counts": (DISPATCH, "]), counts,", "]), counts.cumsum(0),", "tails", "mismatch", "computation"),
    "a token twice": (DISPATCH, "part.flip(0)", "part[:1].expand_as(part)", "one-hot-expert", "mismatch", "computation"),
    "weights of the wrong choice": (COMBINE, "ids, weights, routing", "ids, weights.flip(1), routing", "tails", "mismatch", "computation"),
    "a linear layer's padding ignored": (SCATTER, "x2.float()", "(x2 if x2.stride(1) != 1 else x2.as_strided(x2.shape, (x2.shape[1], 1))).float()", "strides", "mismatch", "computation"),
    "a linear layer by way of fp16": (SCATTER, "x2.float())", "x2.float()).half()", "extremes", "mismatch", "computation"),
    "a linear layer's saved rows overwritten": (LINEAR, "wide = ctx.rows", "wide = WORKSPACE[ctx.key]", "backward", "mismatch", "computation"),
    "a linear layer's gradient written to": (LINEAR, "        return of_x1", "        gradient.zero_()\n        return of_x1", "backward", "input-modified", "computation"),
    "the wrong gradient left out": (LINEAR, "        return of_x1", "        of_x2 *= ctx.needs_input_grad[0]\n        return of_x1", "backward-frozen", "mismatch", "computation"),
    "one element of a gradient's last tile": (LINEAR, "        return of_x1", "        of_x2[128:, 128:] += 1\n        return of_x1", "backward-tiles", "mismatch", "computation"),
    "a linear layer's gradient taken as contiguous": (
        LINEAR, "gradient.float()", "gradient.as_strided((gradient.numel(),), (1,)).view(gradient.shape).float()",
        "backward-strides", "mismatch", "computation",
    ),
    "a linear layer's saved rows reused by backward": (LINEAR, "        return of_x1", "        rows.zero_()\n        return of_x1", "backward-twice", "mismatch", "computation"),
    "a linear layer's backward over the whole job": (LINEAR, "ctx.x2.t(), ctx.group", "ctx.x2.t(), dist.group.WORLD", "backward-sub-groups", "crash", "communication"),
}  # fmt: skip


def cases() -> Iterator[Case]:
    for name, (source, right, wrong, _, shows_as, blame) in FAULTS.items():
        yield labelled(name, Form.FAMILY, HEADER + edited(source, right, wrong), blame, shows_as, "bf16")

"""The fused family on real ranks: its kernels pass, and seeded faults are caught and blamed on the right part."""

# ruff: noqa: E501  (the table of faults)

import shlex

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hyper_parallel import Shard, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.verify import UsageError, check_precision, run_on_ranks
from hyper_parallel.verify.specs.family import FAMILY_SPECS

pytestmark = pytest.mark.usefixtures("warm_server")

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
FORWARD_ONLY = "the kernel takes no inputs that require grad: AssertionError"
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
        "empty-rank", "crash", "communication",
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
    "a linear layer's backward over the whole job": (LINEAR, "ctx.x2.t(), ctx.group", "ctx.x2.t(), dist.group.WORLD", "backward-sub-groups", "crash", None),
}  # fmt: skip


def check(*targets, **options):
    return check_precision(targets, **{"num_cards": 2, "dtypes": "bf16", **options}).precision


def verdicts(result):
    return {verdict for layer in result.layers for verdict in layer.cases.values()}


def test_every_built_in_kernel_passes_every_case():
    results = check(*[spec.name for spec in FAMILY_SPECS], cases=["fused"], seed=1)
    assert [each.message for result in results for each in result.findings] == []
    assert [verdicts(result) for result in results] == [{"passed"}] * len(FAMILY_SPECS)
    decibels = {row.inputs: row.metrics["snr_db"] for row in results[-1].accuracy}
    assert (
        decibels["int8-per-token"] > decibels["e4m3-blocks"] > decibels["e5m2-per-tensor"] > decibels["fp4-blocks"] > 10
    )


def test_the_ring_passes_on_sub_groups_and_with_late_ranks():
    names = ["AllGatherLinear", "LinearReduceScatter", "MatmulAllReduceAddRmsNorm", "AllToAllMatmul", "MatmulAllToAll"]
    cases = ["fused/tails", "fused/late-ranks", "fused/sub-groups", "fused/backward"]
    for result in check(*names, backend="ring", num_cards=3, dtypes="fp16", cases=cases):
        assert result.kernel == "built-in (ring)" and verdicts(result) == {"passed"}


@pytest.mark.parametrize(
    ("source", "skipped"),
    [
        (SCATTER, set()),
        (NORM, {"custom_op takes no keyword bias"}),
        (QUANTISED, {"custom_op takes no keyword bias"}),
        (GROUPED + "ONE_RANK = False", {"the file declares ONE_RANK = False"}),
        (SCATTER.replace("    product =", "    assert not x1.requires_grad\n    product ="), {FORWARD_ONLY}),
        (DISPATCH, {"custom_op takes no keyword quantise"}),
        (COMBINE, set()),
        (LINEAR, {"custom_op takes no keyword bias"}),
    ],
    ids=[
        "scatter",
        "norm",
        "quantised",
        "grouped",
        "forward only",
        "dispatch in its own order",
        "combine",
        "own backward",
    ],
)
def test_right_kernel_files_pass(write, source, skipped):
    (result,) = check(write(HEADER + source), cases=["fused", "tails"])
    assert not result.findings and verdicts(result) == {"passed", *skipped}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught_and_blamed(write, fault):
    source, right, wrong, case, kind, blame = FAULTS[fault]
    assert source.count(right) == 1
    size = 4 if case.endswith("sub-groups") else 2
    (result,) = check(write(HEADER + source.replace(right, wrong)), cases=[f"fused/{case}"], num_cards=size)
    assert (kind, blame) in [(each.kind, each.blame) for each in result.findings]
    assert f"--case=fused/{case}" in shlex.split(result.findings[0].reproduce)
    if case in ("tail-m", "tail-n", "large", "nan-and-infinity"):
        assert [each["rank"] for each in result.findings[0].figure["ranks"]] == [0, 1]


def test_what_is_right_on_three_ranks_is_no_false_alarm(write):
    source = SCATTER.replace("x2.float())", "x2.float() + (0 if bias is None else bias.float() / group.size()))")
    source = source.replace(
        "return result if bias is None else result + bias", "assert group.size() > 1\n    return result"
    )
    (result,) = check(write(HEADER + source), num_cards=3, cases=["fused/bias", "sub-groups", "backward-sub-groups"])
    assert verdicts(result) == {"passed"}


def test_a_sleep_for_a_wait_is_caught(write):
    gather = """parts = [torch.zeros_like(x1) for _ in range(group.size())]
        work = dist.all_gather(parts, x1.contiguous(), group, async_op=True)
        __import__("time").sleep(0.1)
        ctx.rows, ctx.x2, ctx.group, _ = torch.cat(parts, 1).float(), x2.float(), group, work.wait()
        #"""
    (result,) = check(write(HEADER + LINEAR.replace("ctx.rows, ctx.x2, ctx.group =", gather)), cases=["very-late-rank"])
    assert [(each.kind, each.blame) for each in result.findings] == [("mismatch", "communication")]


def test_a_fault_that_needs_earlier_cases_is_reproduced_with_them(write):
    cached = "    product[:, KEPT.setdefault(x2.shape, x1.shape[1]) :] = 0\n    result ="
    path = write(HEADER + "KEPT = {}" + SCATTER.replace("    result =", cached))
    (finding,) = check(path, cases=["fused/tails", "more-rows"])[0].findings
    assert finding.reproduce.endswith("--case=fused/tails --case=more-rows") and "earlier calls" in finding.message


@pytest.mark.parametrize(("top", "length"), [("", 256), ("import triton", 128)])
def test_the_large_case_is_smaller_in_tritons_interpreter(write, top, length):
    source = SCATTER.replace("    product =", f"    assert x2.shape == ({length}, {length})\n    product =")
    (result,) = check(write(top + HEADER + source), cases=["large"])
    assert verdicts(result) == {"passed"}


def test_a_kernel_that_needs_peers_is_not_run_alone_and_a_standard_can_decide(write, tmp_path):
    source = SCATTER.replace("    product =", "    assert group.size() > 1\n    product =")
    (result,) = check(write(HEADER + source), cases=["tails"], standard="mere-mare")
    assert not result.findings and [row.status for row in result.layers] == ["skipped", "passed", "passed"]
    (result,) = check(write(HEADER + source), cases=["tails"], standard="exact", save=tmp_path / "saved")
    assert [(each.kind, each.blame) for each in result.findings] == [("mismatch", None)]
    assert "rank1.x2" in load_file(tmp_path / "saved" / "user_file-mismatch.inputs.safetensors")


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        (QUANTISED.replace(", output_dtype)", ")", 1), {}, r"needs custom_op\(x1, x2, \*, group, x1_scale"),
        (QUANTISED.replace('"e4m3"', '"fp8"'), {}, "FORMATS must list some of int8, e4m3"),
        (SCATTER + "FRAMEWORK = 'mindspore'", {}, "must be in torch"),
        (SCATTER, {"cases": ["nope"]}, "no case is called 'nope'"),
    ],
    ids=["signature", "formats", "framework", "case"],
)
def test_bad_kernel_files_are_named(write, source, options, cause):
    with pytest.raises(UsageError, match=cause):
        check(write(HEADER + source), **options)


def layer(x, up, down, bias, group):
    hidden, gathered = mc2.all_gather_matmul(x.relu(), up, group)
    return mc2.matmul_reduce_scatter(hidden * gathered.sum(-1, keepdim=True), down, group, bias=bias) + x


def exchanges(x, up, down, bias, group):
    heads = mc2.matmul_all_to_all(layer(x, up, down, bias, group), up, group)
    tokens = mc2.reverse_all_to_all(mc2.all_to_all_matmul(heads, down, group)[0], group)
    return mc2.matmul_all_reduce(tokens[..., :2], up[:2], group)


def compiled_as_eager():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    generator = torch.Generator().manual_seed(0)
    wholes = [torch.randn(shape, generator=generator).double() for shape in [(2, 4, 3), (3, 8), (8, 3), (3,)]]

    def results(function, on_mesh):
        tensors = [distribute_tensor(each, mesh, [Shard(dim)]) for each, dim in zip(wholes, (1, 1, 0))]
        tensors.append(distribute_tensor(wholes[3], mesh, ["None"]))
        tensors = [(each if on_mesh else each.to_local()).requires_grad_() for each in tensors]
        result = function(*tensors, "tp" if on_mesh else dist.group.WORLD)
        result.square().sum().backward()
        return [each.to_local() if on_mesh else each for each in (result, *(each.grad for each in tensors))]

    for function, on_mesh in ((exchanges, False), (layer, True)):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=not on_mesh)
        torch.testing.assert_close(results(compiled, on_mesh), results(function, on_mesh))


def test_compiled_operators_give_the_eager_results_and_gradients():
    run_on_ranks(compiled_as_eager, 2, real=True, timeout=240)

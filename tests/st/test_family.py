"""The fused family on real ranks: its kernels pass, and seeded faults are caught and blamed on the right part."""

import shlex

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from hyper_parallel import Shard, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.verify import UsageError, check_precision, run_on_ranks
from hyper_parallel.verify.specs.family import FAMILY_SPECS
from tests.corpus.family_kernels import COMBINE, DISPATCH, FAULTS, GROUPED, HEADER, LINEAR, NORM, QUANTISED, SCATTER

pytestmark = pytest.mark.usefixtures("warm_server")

FORWARD_ONLY = "the kernel takes no inputs that require grad: AssertionError"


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

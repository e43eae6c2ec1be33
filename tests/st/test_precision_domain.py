"""Faults that only the derived cases show, what a finding says of them, and the right kernels that they leave alone."""

import pytest

from hyper_parallel.verify import UsageError, check_precision
from tests.corpus.kernel_parts import STARTED, backward, gather, scatter

pytestmark = pytest.mark.usefixtures("warm_server")

QUICK = {"num_cards": 2, "dtypes": "bf16"}
NORM = """
import torch, torch.distributed as dist
IMPLEMENTS = "matmul_all_reduce_add_rms_norm"
def custom_op(x1, x2, residual, gamma, *, group, trans_x2=False):
    {line}
    total = x1.float() @ (x2.t() if trans_x2 else x2).float()
    dist.all_reduce(total, group=group)
    total = (total + residual).to(x1.dtype)
    return total, torch.rms_norm(total.float(), gamma.shape, gamma.float(), 1e-6).to(x1.dtype)
"""
COMBINE = """
import torch
from hyper_parallel import mc2
IMPLEMENTS, BACKWARD = "moe_combine", False
def custom_op(x, expert_ids, weights, num_experts, experts, *, group):
    {line}
    rows, counts, _, routing = mc2.moe_dispatch(x, expert_ids, num_experts, group)
    return mc2.moe_combine(experts(rows, counts) * int({factor}), expert_ids, weights, routing, group)
"""


def checked(write, source, **options):
    (result,) = check_precision([write(source)], **{**QUICK, "cases": ["derived"], **options}).precision
    return result


def not_owed(result):
    return " ".join(entry.reason for entry in result.account.entries.values() if entry.status == "not-owed")


@pytest.mark.parametrize(
    ("source", "only", "least"),
    [
        (gather(after="out[:, 512:] = 0"), "when n is over 512", "m=1,k=1,n=513"),
        (scatter(before="x1, x2 = x1[:, :9000], x2[:9000]"), "when k is over 9,000", "m=1,k=9001,n=1"),
        (gather(after="out += len(x1) == 777"), "when m is over 776", "m=777,k=1,n=1"),
        (
            backward(before="w = ctx.x2; ctx.x2 = w.as_strided(w.shape, (w.shape[1], 1)) if w.stride(0) == 1 else w"),
            "when x2 is transposed",
            "x2.layout=transposed",
        ),
        (
            NORM.format(line="gamma = gamma.contiguous().view(x1.dtype)[: len(gamma)]"),
            "when gamma is fp32",
            "gamma.dtype=fp32",
        ),
        (NORM.format(line="x2 = x2.reshape(x2.shape[::-1]).t() if trans_x2 else x2"), "with trans_x2", "trans_x2"),
        (NORM.format(line="x1 = x1.flip(0) if x1.ndim > 2 else x1"), "when the batch is over 1", "batch=2"),
        (
            COMBINE.format(line="weights = weights * (torch.arange(weights.shape[1]) < 6)", factor=1),
            "when top-k is over 6",
            "top_k=7",
        ),
        (
            COMBINE.format(line="weights = weights * (expert_ids < 256)", factor=1),
            "experts on a rank is over",
            "experts=",
        ),
    ],
    ids=["n", "k", "a constant", "a weight in backward", "gamma", "a keyword", "a batch", "top-k", "experts"],
)
def test_a_finding_says_what_the_failures_share_and_the_least_case_shows_it(write, source, only, least):
    (finding,) = checked(write, source).findings
    assert finding.kind == "mismatch" and only in finding.details["only"] and least in finding.details["least"]
    assert checked(write, source, cases=[finding.details["least"].partition("--case=")[2]]).findings


def test_a_pool_of_buffers_that_wraps_around_is_caught(write):
    line = "out = state.setdefault((state['calls'] % 12, out.shape), out.clone()).copy_(out)"
    (finding,) = checked(write, gather(after=line)).findings
    assert "goes on to reuse" in finding.title and "calls=13" in finding.details["least"]


def test_a_scale_that_is_cached_with_its_weight_is_caught(write):
    source = """
        import torch.distributed as dist
        IMPLEMENTS, FORMATS, LAST = "quant_matmul_all_reduce", ["int8"], {}
        def custom_op(x1, x2, *, group, x1_scale, x2_scale, output_dtype):
            if LAST.get("weight") is not x2 or LAST["version"] != x2._version:
                LAST.update(weight=x2, version=x2._version, scaled=x2 * x2_scale)
            dist.all_reduce(total := (x1 * x1_scale) @ LAST["scaled"], group=group)
            return total.to(output_dtype)
    """
    (finding,) = checked(write, source, cases=["fused/repeated-calls"]).findings
    assert "x2_scale updated in place" in finding.details["case"]


def test_a_fault_with_an_empty_expert_is_told_as_such(write):
    source = COMBINE.format(line="", factor="counts.all()")
    (finding,) = checked(write, source, cases=["fused", "derived"]).findings
    assert "with an empty expert" in finding.details["only"]


def test_a_fault_from_the_third_call_is_told_as_such(write):
    (finding,) = checked(write, gather(after="out += state['calls'] > 2"), cases=["fused/repeated-calls"]).findings
    assert finding.details["only"].startswith("from the third call")


def test_eight_ranks_run_by_default_and_a_pass_says_what_it_covered(write):
    result = checked(write, gather(between="parts = [parts[peer & 3] for peer in range(size)]"), num_cards=())
    (finding,) = result.findings
    assert finding.details["only"] == "on 8 ranks" and "--num-cards 8" in finding.reproduce
    assert result.largest == {"m": 5003, "k": 28672, "n": 28672}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (gather(before="assert x1.shape[1] <= 12000, 'too long'"), "does not take k=28672: AssertionError: too long"),
        (NORM.format(line="m, k = x1.shape"), "does not take a batch: ValueError"),
        (NORM.format(line="torch.dot(gamma, gamma.to(x1.dtype))"), "does not take gamma.dtype=fp32"),
    ],
    ids=["a refusal", "a batch", "gamma"],
)
def test_what_is_loudly_turned_down_is_listed(write, source, words):
    result = checked(write, source)
    assert result.passed and words in not_owed(result) and result.largest["k"] > 11000


def test_a_crash_at_a_models_size_is_a_finding_at_the_kernels_line_until_the_file_declares_its_limit(write):
    line = "torch.zeros(6000)[: x1.shape[1]].copy_(x1[0])"
    (finding,) = checked(write, gather(before=line)).findings
    assert (
        finding.kind == "crash" and "LARGEST" in finding.details["fix"] and "in custom_op" in finding.details["where"]
    )
    assert "hyper_parallel/verify" not in finding.picture
    result = checked(write, gather(before=line, top="LARGEST = {'k': 6000}"))
    assert result.passed and result.largest["k"] == 6000


@pytest.mark.parametrize("line", ["LARGEST = 5", "LARGEST = {'top_k': 2}", "ROUNDS_EVERY_K = True"])
def test_a_wrong_declaration_is_named(write, line):
    with pytest.raises(UsageError, match=line.split()[0]):
        checked(write, gather(top=line))


def test_rounding_between_chunks_fails_until_it_is_declared(write):
    line = "out = sum(product(a, b).float() for a, b in zip(rows.split(1024, 1), x2.split(1024))).to(x1.dtype)"
    cases = ["fused/accumulation", "long-k", "k=28672"]
    (finding,) = checked(write, gather(after=line), cases=cases).findings
    assert "ROUNDS_EVERY_K" in finding.details["fix"]
    assert checked(write, gather(after=line, top="ROUNDS_EVERY_K = 1024"), cases=cases).passed
    dropping = gather(after=line.replace("split(1024))", "split(1024)[:4])"), top="ROUNDS_EVERY_K = 1024")
    assert not checked(write, dropping, cases=cases).passed


def test_a_branch_that_never_runs_is_named_and_those_that_no_case_can_vary_are_not(write):
    lines = [
        "if not len(x1): return x1.new_empty(0, x2.shape[1])",
        "if DEBUG: print(x1)",
        "if x1.dtype == torch.float64: x1 = x1.float()",
        "if x1.shape[1] == 333 and not x2.is_contiguous() and x1.dtype == torch.float16: x2 = x2.contiguous()",
        "if len(state) == 2: state.clear()",
    ]
    source = gather(
        top="DEBUG, DTYPES, WORLD_SIZES = False, ['fp16'], [2]\nLARGEST = {'n': 64}", before="\n    ".join(lines)
    )
    (finding,) = check_precision([write(source)]).findings
    assert finding.kind == "not-checked" and finding.cases == 1 and "len(state)" in finding.details["case"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (
            {"move": STARTED + "parts = [each.clone() for each in parts]; work.wait()",
             "before": "time.sleep(0.02 * rank)"},
            "waited for at once",
        ),
        ({"between": "parts, state[x1.shape, x1.dtype] = state.get((x1.shape, x1.dtype), parts), parts"}, "stale"),
    ],
    ids=["a missing wait", "a stale buffer"],
)  # fmt: skip
def test_data_that_is_read_too_early_or_too_late_is_the_communications_fault(write, lines, words):
    (finding,) = checked(write, gather(**lines), cases=["repeated-calls", "determinism"]).findings
    assert finding.blame == "communication" and words in finding.details["because"]
    assert "DETERMINISTIC" not in finding.message


@pytest.mark.parametrize("name", ["AllToAllQuantMatmul", "MoeDispatch", "LinearReduceScatter"])
def test_built_in_kernels_pass_their_derived_cases(name):
    (result,) = check_precision([name], cases=["derived"], **QUICK).precision
    assert result.passed and len(result.account.cases("passed")) > 30

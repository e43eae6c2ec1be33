"""Kernel files in MindSpore get the verdicts and the blame that torch's do."""

import os
import subprocess
import sys

import pytest
import torch

from hyper_parallel.verify import UsageError, check_layouts, check_precision
from hyper_parallel.verify.hosts import mindspore_files
from hyper_parallel.verify.ranks import ForkServer
from tests.corpus.mindspore_kernels import BACKWARD, FAULTS, GATHER, HEAD, OTHERS, SCATTER
from tests.helpers import ROOT


@pytest.fixture
def check(server, write, monkeypatch):
    monkeypatch.setitem(ForkServer._shared, os.getpid(), server)

    def check(source, old="", new="", **options):
        assert old in source
        target = write(HEAD + source.replace(old, new, 1))
        return check_precision([target], **{"num_cards": 2, "dtypes": "bf16", **options}).precision[0]

    return check


def verdicts(result):
    return {f"{layer.layer}/{case}": verdict for layer in result.layers for case, verdict in layer.cases.items()}


@pytest.mark.parametrize(
    ("ranks", "dtype", "cases"),
    [(2, "bf16", ["small", "accumulation", "fused/strides", "fused/backward"]), (4, "fp16", ["fused/sub-groups"])],
)
def test_the_example_passes(check, ranks, dtype, cases):
    result = check((ROOT / "examples" / "mindspore_kernel.py").read_text(), num_cards=ranks, dtypes=dtype, cases=cases)
    assert not result.findings and set(verdicts(result).values()) == {"passed"}
    assert cases[-1] in verdicts(result)
    assert (result.to_dict()["framework"], result.to_dict()["emulated"]) == ("mindspore", True)


@pytest.mark.parametrize(
    ("source", "case", "verdict"),
    [
        (GATHER, "repeated-calls", "passed"),
        (SCATTER, "backward", "the kernel has no backward of its own"),
        (BACKWARD, "backward", "passed"),
        (BACKWARD, "backward-twice", "passed"),
        (BACKWARD, "backward-strides", "passed"),
        (
            BACKWARD.replace("x1, x2, group = ctx.kept", "raise ValueError('later')"),
            "backward",
            "the kernel's backward is not implemented: ValueError: later",
        ),
        (OTHERS, "strides", "passed"),
    ],
    ids=["gather", "scatter", "backward", "twice", "strides", "refused", "others"],
)
def test_right_kernels_are_no_false_alarm(check, source, case, verdict):
    result = check(source, cases=["fused/small", f"fused/{case}"])
    assert not result.findings
    assert (verdicts(result)["fused/small"], verdicts(result)[f"fused/{case}"]) == ("passed", verdict)


LINEAR = """
IMPLEMENTS = "linear_reduce_scatter"

def custom_op(x1, x2, *, group, bias=None):
    product = comm_func.all_reduce(x1 @ x2, "sum", group)[0]
    own = mint.chunk(product, get_group_size(group), 1)[get_rank(group)]
    return own if bias is None else own + bias
"""
QUANTISED = """
IMPLEMENTS = "quant_matmul_all_reduce"
FORMATS, SCALES = ["int8"], ["per-token"]

def custom_op(x1, x2, *, group, x1_scale, x2_scale, output_dtype):
    return comm_func.all_reduce((x1.float() * x1_scale) @ (x2.float() * x2_scale), "sum", group)[0].to(output_dtype)
"""
COMBINE = """
IMPLEMENTS = "moe_combine"
WORLD_SIZES = [1]

def custom_op(x, expert_ids, weights, num_experts, experts, *, group):
    ids = expert_ids.asnumpy().flatten()
    order = ids.argsort(kind="stable")
    counts = ms.Tensor([int((ids == each).sum()) for each in range(num_experts)])
    answers = experts(x.float()[ms.Tensor(order // 2)].to(x.dtype), counts).float()[ms.Tensor(order.argsort())]
    return (answers.reshape(len(x), 2, -1) * weights.float().unsqueeze(2)).sum(1).to(x.dtype)
"""


@pytest.mark.parametrize(
    ("source", "case", "ranks"),
    [(LINEAR, "bias", 2), (QUANTISED, "tails", 2), (COMBINE, "tails", 1)],
    ids=["bias", "int8", "experts"],
)
def test_any_operator_may_be_written_in_mindspore(check, source, case, ranks):
    assert verdicts(check(source, cases=[f"fused/{case}"], num_cards=ranks)) == {f"fused/{case}": "passed"}


def test_a_format_that_mindspore_lacks_is_no_finding(check):
    with pytest.raises(UsageError, match=r"float8_e4m3fn; declare FORMATS"):
        check(QUANTISED, '"int8"', '"e4m3"', cases=["fused/small"])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught_and_blamed(check, fault):
    source, old, new, case, kind, blame = FAULTS[fault]
    findings = check(source, old, new, cases=[case if blame else f"fused/{case}"]).findings
    assert kind in {finding.kind for finding in findings}
    assert blame is None or {finding.blame for finding in findings} == {blame}


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ("mint.outer(x1[:, 0], x2[0])", "lacks on a CPU: The kernel Outer unregistered"),
        ("ops.cumsum(x1, 0)", "lacks on a CPU"),
        ("ops.Broadcast(0, group)((x1,))", "Broadcast is not emulated"),
        ("ms.runtime.Stream()", "streams and events"),
    ],
    ids=["no kernel", "no dtype", "no stand-in", "streams"],
)
def test_what_a_cpu_lacks_is_no_finding(check, new, message):
    with pytest.raises(UsageError, match=message):
        check(SCATTER, "x1 @ x2", new, cases=["fused/small"])


def test_a_collective_outside_the_custom_function_has_no_emulated_gradient(check):
    outside = "return ops.AllReduce('max', group)(x1).sum() * 0 + Scatter"
    with pytest.raises(UsageError, match="the gradient through AllReduce is not emulated"):
        check(BACKWARD, "return Scatter", outside, cases=["fused/backward"])


@pytest.mark.parametrize(
    ("source", "framework"),
    [
        ("import torch", "torch"),
        ("from mindspore.ops import matmul", "mindspore"),
        ("import torch, mindspore", None),
        ("import torch, mindspore\nFRAMEWORK: str = 'MindSpore'", "mindspore"),
        ("import mindspore\nFRAMEWORK = 'pytorch'", "torch"),
    ],
)
def test_a_files_framework_is_declared_or_imported(write, source, framework):
    assert mindspore_files.framework_of(write(source)) == framework


def test_a_file_whose_framework_is_in_doubt_or_cannot_run_is_bad_usage(write):
    with pytest.raises(UsageError, match="FRAMEWORK must be"):
        mindspore_files.framework_of(write("FRAMEWORK = 'jax'"))
    with pytest.raises(UsageError, match="--device cpu only"):
        mindspore_files.modules_to_preload(write("import mindspore"), "npu")
    kernel = mindspore_files.adapter_for(write("import torch, mindspore"))(lambda x: x.asnumpy(), None)
    with pytest.raises(UsageError, match="Say which it takes"):
        kernel(torch.ones(1))


def test_without_mindspore_a_file_that_needs_it_says_how_to_install_it(check, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "mindspore", None)
    install = r"pip install 'hyper-parallel-verify\[mindspore\]'"
    with pytest.raises(UsageError, match=install):
        check(SCATTER)
    rule = "import mindspore\nfrom hyper_parallel import DistributedOp\nclass AddDistributedOp(DistributedOp): pass"
    with pytest.raises(UsageError, match=install):
        check_layouts([write(rule, "rule.py")])


@pytest.mark.parametrize(
    ("platform", "program"),
    [
        ("", "hp.init_device_mesh('cpu', (2,)); assert 'mindspore' not in sys.modules"),
        (
            "mindspore",
            """assert 'mindspore' not in sys.modules
import mindspore
x = hp.distribute_tensor(mindspore.Tensor([1.0, 2.0]), hp.init_device_mesh('npu', (1,)), [hp.Shard(0)])
assert isinstance(x, hp.DTensor) and (x * x).sum().full_tensor().item() == 5 and 'torch' not in sys.modules""",
        ),
    ],
    ids=["unset", "mindspore"],
)
def test_the_variable_chooses_the_platform_and_only_that_one_loads(platform, program):
    command = [sys.executable, "-c", f"import sys, hyper_parallel as hp; {program}"]
    subprocess.run(command, env={**os.environ, "HYPER_PARALLEL_PLATFORM": platform}, cwd=ROOT, check=True)

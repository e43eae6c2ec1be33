"""Right kernels pass the three layers, and each seeded fault is caught and blamed on the right one."""

import json
import shlex

import pytest
import torch
from safetensors.torch import load_file

from hyper_parallel.verify import UsageError, check_precision
from tests.corpus.kernel_faults import FAULTS
from tests.corpus.kernel_parts import BACKWARD, EXCHANGE, GATHER, SCATTER, source
from tests.helpers import ROOT, hp_verify

pytestmark = pytest.mark.usefixtures("warm_server")

EXAMPLES = ROOT / "examples"
QUICK = {"num_cards": 2, "dtypes": "bf16"}


def check(target, **options):
    (result,) = check_precision([target], **{**QUICK, **options}).precision
    return result


def skipped(result):
    return {
        case: why for layer in result.layers for case, why in layer.cases.items() if why not in ("passed", "failed")
    }


@pytest.mark.parametrize(
    ("target", "ranks", "dtype", "cases"),
    [
        ("MatmulReduceScatter", 1, "fp32", ["small", "backward"]),
        (EXAMPLES / "plain_kernel.py", 2, "fp32", ["tails", "standards", "backward"]),
        (EXAMPLES / "tiled_kernel.py", 3, "bf16", []),
        (EXAMPLES / "ring_kernel.py", 4, "fp16", ["tails", "fused/extremes", "sub-groups", "fused/backward"]),
    ],
)
def test_right_kernels_pass_every_layer(target, ranks, dtype, cases):
    result = check(target, num_cards=ranks, dtypes=dtype, cases=cases, seed=ranks)
    assert not result.findings and [layer.status for layer in result.layers] == ["passed"] * 3
    forward_only = "plain" in str(target) or "ring" in str(target)
    assert set(skipped(result).values()) == ({"the kernel has no backward of its own"} if forward_only else set())
    assert all(case.startswith("backward") for case in skipped(result))


@pytest.mark.parametrize(
    ("template", "lines", "cases"),
    [
        (GATHER, {"after": "out = rows @ x2, rows"}, ["standards", "nan-and-infinity"]),  # torch's own half matmul
        (EXCHANGE, {}, ["strides"]),
        (BACKWARD, {"before": "product = torch.matmul"}, ["backward"]),
        (SCATTER, {"top": "DETERMINISTIC = False", "between": "random.shuffle(parts)"}, ["determinism"]),
        (
            GATHER,
            {"top": "CONTIGUOUS = True", "before": "assert x1.is_contiguous() and x2.is_contiguous()"},
            ["strides", "backward-strides"],
        ),
        (
            GATHER,
            {"top": "MULTIPLE_OF = {'k': 256, 'm': 2}", "before": "assert len(x2) % 256 == len(x1) % 2 == 0"},
            ["tails", "repeated-calls"],
        ),
        (SCATTER, {"top": "SHAPES = [(6, 40, 8)]", "before": "assert (*x1.shape, x2.shape[1]) == (6, 40, 8)"}, None),
        (GATHER, {"top": "SUBGROUPS = False", "before": "assert group is dist.group.WORLD"}, []),
    ],
    ids=["native", "exchange", "backward", "atomic", "contiguous", "multiples", "shapes", "whole job"],
)
def test_right_variants_are_no_false_alarm(write, template, lines, cases):
    result = check(write(source(template, **lines)), cases=[] if cases is None else ["small", *cases])
    assert not result.findings and [layer.status for layer in result.layers] == ["passed"] * 3


LIBRARY = """
@torch.library.custom_op("mine::product", mutates_args=())
def registered(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return product(a, b)
"""


@pytest.mark.parametrize(
    "lines",
    [
        {"after": "out = out, None"},
        {"after": "out = out, out.new_empty(0)"},
        {
            "move": "parts = x1.new_empty(size, *x1.shape); dist.all_gather_into_tensor(parts, x1); parts = [*parts]",
            "top": "SUBGROUPS = False",
        },
        {"top": "ONE_RANK = False", "after": "out *= size > 1"},
        {"top": LIBRARY, "after": "out = registered(rows, x2)"},
    ],
    ids=["None", "empty", "stacked", "needs peers", "torch.library"],
)
def test_other_ways_to_write_a_kernel_pass(write, lines):
    assert not check(write(source(GATHER, **lines)), cases=["small", "backward"]).findings


def test_a_slow_first_call_is_not_taken_for_a_kernel_that_needs_peers(write):
    path = write(source(GATHER, before="time.sleep(3.1 * (state['calls'] == 1))"))
    assert check(path, cases=["computation/small"]).layers[0].status == "passed"


def test_a_ring_on_eight_ranks_passes_the_bound_and_fails_the_published_tolerance():
    options = {"num_cards": 8, "cases": ["fused/standards"]}
    result = check(EXAMPLES / "ring_kernel.py", **options)
    positive, signed = result.accuracy
    assert not result.findings and 0.1 < signed.share_of_bound <= 1
    assert positive.verdicts["mere-mare"] and not positive.verdicts["allclose"] and 45 < signed.metrics["snr_db"] < 52
    (finding,) = check(EXAMPLES / "ring_kernel.py", standard="allclose", **options).findings
    assert "fails allclose" in finding.message and "rounding alone explains this" in finding.message
    assert "--standard=allclose" in finding.reproduce


@pytest.mark.parametrize("name", FAULTS)
def test_a_seeded_fault_is_rightly_blamed(write, name):
    fault = FAULTS[name]
    path = write(source(fault.template, **fault.lines))
    (finding,) = check(path, num_cards=fault.ranks, dtypes=fault.dtype, cases=[fault.case]).findings
    assert (finding.kind, finding.blame) == (fault.kind, fault.blame), finding.message
    assert fault.words in finding.message


@pytest.mark.parametrize("name", ["an average", "rank 0's weight for all"])
def test_one_fault_is_one_finding_over_all_cases(write, name):
    fault = FAULTS[name]
    (finding,) = check(write(source(fault.template, **fault.lines) + "SHAPES = [(12, 40, 16)]")).findings
    assert (finding.kind, finding.blame) == (fault.kind, fault.blame), finding.message


def test_the_reproduce_command_replays_the_case_alone_and_saves_it(write, tmp_path):
    path = write(source(GATHER, after="out[:, 512:] = 0"), "my kernel.py")
    (finding,) = check(path, seed=3, cases=["small", "tail-n"]).findings
    report, saved = tmp_path / "report.json", tmp_path / "saved"
    done = hp_verify(*shlex.split(finding.reproduce)[1:], "--json", report, "--save", saved)
    again = json.loads(report.read_text())
    assert done.returncode == 1 and again["findings"][0]["details"]["true"] == finding.details["true"]
    assert [layer["cases"] for layer in again["precision"][0]["layers"]] == [{"tail-n": "failed"}, {}, {}]
    inputs, actual, golden = (
        load_file(saved / f"my kernel-mismatch.{name}.safetensors") for name in ("inputs", "actual", "golden")
    )
    assert torch.equal(golden["rank0"], inputs["rank0.x1"].double() @ inputs["rank0.x2"].double())
    assert not actual["rank0"][:, 512:].any()


def test_a_fault_that_needs_earlier_calls_is_reproduced_with_them(write):
    cases = ["fused/aligned", "fused/small", "fused/tails"]
    (finding,) = check(write(source(GATHER, after="out += state['calls'] > 5")), cases=cases).findings
    assert (
        finding.reproduce.endswith(" ".join(f"--case={case}" for case in cases)) and "earlier calls" in finding.message
    )


def test_a_standard_decides_on_request_and_a_looser_limit_needs_a_reason(write):
    coarse = write(source(GATHER, after="out = out.half().float()"))
    options = {"dtypes": "fp32", "cases": ["standards"]}
    assert check(coarse, standard="mere-mare", **options).findings
    with pytest.raises(UsageError, match="needs a written reason"):
        check(coarse, rtol=1e-3, **options)
    result = check(coarse, rtol=1e-3, reason="the wire is fp16", **options)
    assert not result.findings and result.reason == "the wire is fp16"
    (finding,) = check(write(source(GATHER, after="out[0, 0] += 1")), standard="snr", **options).findings
    assert "no rounding is possible" in finding.message


def test_a_kernel_that_needs_peers_has_its_computation_layer_skipped_with_the_reason(write):
    result = check(write(source(GATHER, before="assert size > 1, 'two or more'")), cases=["small"])
    assert [layer.status for layer in result.layers] == ["skipped", "passed", "passed"]
    assert not result.findings and "two or more" in result.layers[0].note


def test_a_backward_that_is_not_implemented_is_no_finding(write):
    result = check(write(source(BACKWARD, before="raise NotImplementedError")), cases=["backward", "small"])
    assert not result.findings and "not implemented" in skipped(result)["backward"]


def test_dtypes_are_narrowed(write):
    path = write(source(GATHER, top="DTYPES = [torch.float16, 'fp32']", before="assert x1.dtype != torch.bfloat16"))
    assert {layer.dtype for layer in check(path, dtypes=(), cases=["small"]).layers} == {"fp16", "fp32"}
    with pytest.raises(UsageError, match="takes only fp16, fp32"):
        check(path)


@pytest.mark.parametrize(
    ("top", "options", "words"),
    [
        ("DETERMINSTIC = False", {}, "write DETERMINISTIC = False"),
        ("DETERMINISTIC = 'no'", {}, "must be True or False"),
        ("SHAPES = [(4, 8)]", {}, r"\(m, k, n\)"),
        ("SHAPES = [(4096, 4096, 4096)]", {}, "at most 4,194,304 elements"),
        ("SHAPES = [(3, 8, 8)]", {}, "a shape in SHAPES does not divide among 2 ranks"),
        ("MULTIPLE_OF = {'x': 2}", {}, "MULTIPLE_OF must map"),
        ("import no_such_module", {}, "line 6: cannot be loaded"),
        ("", {"cases": ["tials"]}, "no case is called 'tials'"),
    ],
)
def test_a_mistake_in_the_file_is_bad_input(write, top, options, words):
    with pytest.raises(UsageError, match=words):
        check(write(source(SCATTER, top=top)), **options)


@pytest.mark.parametrize("definition", ["custom_op = 3", "def custom_op(a, b): pass"])
def test_custom_op_must_take_the_operands_and_the_group(write, definition):
    with pytest.raises(UsageError, match=r"custom_op\(x1, x2, \*, group\)"):
        check(write(f"IMPLEMENTS = 'all_gather_matmul'\n{definition}"))


def test_a_broken_baseline_is_told_apart_from_the_kernel(write):
    path = write(source(GATHER, top="dist.all_reduce = lambda *args, **kwargs: None"))
    (finding,) = check(path, cases=["plain-collectives", "small"]).findings
    assert "torch.distributed's own collectives" in finding.title

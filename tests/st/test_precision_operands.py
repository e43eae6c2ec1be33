"""Kernels with a batch, a bias, a norm, scales or experts: right ones pass, and faults are caught and blamed."""

import shlex

import pytest
from safetensors.torch import load_file

from hyper_parallel.verify import UsageError, bench, check_precision
from hyper_parallel.verify.specs import kernel_specs
from tests.corpus.family_kernels import COMBINE, DISPATCH, FAULTS, GROUPED, HEADER, LINEAR, NORM, QUANTISED, SCATTER
from tests.corpus.kernel_parts import REDUCE, source

pytestmark = pytest.mark.usefixtures("warm_server")

NO_BIAS, NO_BATCH = "custom_op takes no keyword bias", "the file does not declare BATCHED = True"


def check(*targets, **options):
    return check_precision(targets, **{"num_cards": 2, "dtypes": "bf16", **options}).precision


def verdicts(result):
    return {verdict for layer in result.layers for verdict in layer.cases.values()}


def with_line(line):
    return HEADER + SCATTER.replace("    product =", f"    {line}\n    product =")


def test_every_built_in_kernel_passes_every_case():
    results = {result.op: result for result in check(*[spec.name for spec in kernel_specs()], cases=["fused"], seed=1)}
    assert [each.message for result in results.values() for each in result.findings] == []
    assert [verdicts(result) for result in results.values()] == [{"passed"}] * len(kernel_specs())
    snr = {row.inputs: row.metrics["snr_db"] for row in results["QuantGroupedMatmulAllToAllV"].accuracy}
    assert snr["int8-per-token"] > snr["e4m3-blocks"] > snr["e5m2-per-tensor"] > snr["fp4-blocks"] > 10
    for name in (spec.name for spec in kernel_specs() if spec.fusion.computes):
        assert [row.inputs for row in results[name].accuracy if row.baseline] == ["well-conditioned", "signed"]


def test_the_ring_passes_on_sub_groups_and_with_late_ranks():
    names = ["AllGatherLinear", "LinearReduceScatter", "MatmulAllReduceAddRmsNorm", "AllToAllMatmul", "MatmulAllToAll"]
    cases = ["fused/tails", "communication/late-ranks", "fused/sub-groups", "fused/backward"]
    for result in check(*names, backend="ring", num_cards=3, dtypes="fp16", cases=cases):
        assert result.kernel == "built-in (ring)" and verdicts(result) == {"passed"}


@pytest.mark.parametrize(
    ("text", "cases", "skipped"),
    [
        (NORM, ["fused/bias", "fused/epsilon", "fused/batched", "fused/backward"], {NO_BIAS}),
        (QUANTISED, ["fused/bias", "e4m3-per-tensor", "fused/strides", "fused/repeated-calls"], {NO_BIAS}),
        (GROUPED + "ONE_RANK = False", ["empty-rank", "fused/accumulation"], {"the file declares ONE_RANK = False"}),
        (DISPATCH, ["fused/quantise", "one-hot-expert", "fused/extremes"], {"custom_op takes no keyword quantise"}),
        (COMBINE, ["no-tokens", "fused/backward"], set()),
        (LINEAR, ["batched", "backward-frozen", "backward-strides", "backward-twice"], set()),
    ],
    ids=["norm", "quantised", "grouped", "dispatch in its own order", "combine", "own backward"],
)
def test_right_kernel_files_pass(write, text, cases, skipped):
    (result,) = check(write(HEADER + text), cases=["tails", *cases])
    assert not result.findings and verdicts(result) == {"passed", *skipped}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught_and_blamed(write, fault):
    text, right, wrong, case, kind, blame = FAULTS[fault]
    assert text.count(right) == 1
    size = 4 if case.endswith("sub-groups") else 2
    (result,) = check(write(HEADER + text.replace(right, wrong)), cases=[f"fused/{case}"], num_cards=size)
    assert (kind, blame) in [(each.kind, each.blame) for each in result.findings]
    assert f"--case=fused/{case}" in shlex.split(result.findings[0].reproduce)
    if case in ("tail-m", "tail-n", "large", "nan-and-infinity"):
        assert [each["rank"] for each in result.findings[0].figure["ranks"]] == [0, 1]


@pytest.mark.parametrize(
    ("text", "old", "new", "case", "words"),
    [
        (SCATTER, "(product, group", "(product * (1 + group.rank()), group", "bias", "rank 1 has twice its weight"),
        (QUANTISED, "(x1, group)", "(x1 * (1 - group.rank()), group)", "tails", "rank 1 is missing"),
        (GROUPED, "to_all(x, group", "to_all(x * (1 - group.rank()), group", "tails", "rank 1 is missing"),
    ],
    ids=["beside a bias", "quantised", "routed"],
)
def test_a_ranks_contribution_is_read_from_any_kernel(write, text, old, new, case, words):
    (finding,) = check(write(HEADER + text.replace(old, new)), cases=[f"fused/{case}"])[0].findings
    assert finding.blame == "communication" and words in finding.details["because"]


def test_a_batch_and_a_bias_reach_a_basic_kernel_only_if_it_asks(write):
    text = source(REDUCE, after="out += out.ndim == 3").replace("*, group)", "*, group, **ignored)")
    cases = ["fused/small", "fused/batched", "fused/bias"]
    assert verdicts(check(write(text), cases=cases)[0]) == {"passed", NO_BIAS, NO_BATCH}
    (finding,) = check(write(text.replace("**ignored", "bias=None") + "BATCHED = True"), cases=cases)[0].findings
    assert [name.rpartition("/")[2] for name in finding.failing] == ["batched", "bias"]


def test_what_is_right_on_three_ranks_is_no_false_alarm(write):
    text = SCATTER.replace("x2.float())", "x2.float() + (0 if bias is None else bias.float() / group.size()))")
    text = text.replace(
        "return result if bias is None else result + bias", "assert group.size() > 1\n    return result"
    )
    (result,) = check(write(HEADER + text), num_cards=3, cases=["fused/bias", "sub-groups", "backward-sub-groups"])
    assert verdicts(result) == {"passed"}


@pytest.mark.parametrize(
    ("top", "case", "shape"),
    [
        ("", "large", (512, 512, 256)),
        ("import triton", "large", (128, 64, 128)),
        ("SHAPES = [(3, 8, 5)]", "3x8x5", None),
    ],
)
def test_a_shape_is_one_ranks_block_and_is_smaller_in_tritons_interpreter(write, top, case, shape):
    line = f"assert (*x1.shape[1:], x2.shape[1]) == {shape or '(3 * group.size(), 8, 5)'}"
    assert verdicts(check(write(top + with_line(line)), cases=[case])[0]) == {"passed"}


def test_a_standard_decides_for_each_format_and_the_failing_call_is_saved(write, tmp_path):
    slightly_off = QUANTISED.replace("(product * scales", "(product * 1.001 * scales")
    path, options = write(HEADER + slightly_off), {"cases": ["fused/e4m3-per-token"], "save": tmp_path}
    assert not check(path, standard="mere-mare", **options)[0].findings
    (finding,) = check(path, standard="exact", **options)[0].findings
    assert "positive random values" in finding.message
    assert {"rank1.x2", "rank1.x2_scale"} <= load_file(tmp_path / "user_file-mismatch.inputs.safetensors").keys()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (QUANTISED.replace(", output_dtype)", ")", 1), r"needs custom_op\(x1, x2, \*, group, x1_scale"),
        (QUANTISED.replace('"e4m3"', '"fp8"'), "FORMATS must list some of int8, e4m3"),
    ],
    ids=["signature", "formats"],
)
def test_bad_kernel_files_are_named(write, text, cause):
    with pytest.raises(UsageError, match=cause):
        check(write(HEADER + text))


@pytest.mark.parametrize(
    "name", ["LinearReduceScatter", "MatmulAllReduceAddRmsNorm", "AllToAllVQuantGroupedMatmul", "MoeCombine"]
)
def test_bench_times_any_operator_and_its_two_parts(name):
    report = bench(name, num_cards=2, shapes=["4x8x16"], warmup=1, repeats=1)
    assert report.passed and set(report.operators[0].cases[0].timing.parts) == {"communication", "computation"}


def test_bench_takes_dispatched_rows_in_any_order_but_not_other_rows(write):
    options = {"num_cards": 2, "shapes": ["6x8x1"], "correctness_only": True}
    assert bench(write(HEADER + DISPATCH), **options).passed
    assert not bench(write(HEADER + DISPATCH.replace("part.flip(0)", "part.flip(1)")), **options).passed

"""What ``bench`` does with each option, and with results that are more than a tensor."""

import json
import re

import pytest

from hyper_parallel.verify import UsageError, bench
from hyper_parallel.verify.checks.operator_files.baseline import MAX_BYTES
from tests.corpus.operator_files import CASES, CUSTOM, GOLDEN, ONE_CASE, body, plan

ONCE = {"warmup": 0, "repeats": 1}


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"repeats": 0}, "--repeats from 1"),
        ({"correctness_only": True, "chart": "a.svg"}, "--correctness-only takes none"),
        ({"fail_on_regression": True}, "needs --baseline"),
        ({"chart": "a.png"}, "must end in .svg"),
        ({"shapes": ["4x0"]}, "as 64x512x128, not '4x0'"),
        ({"rtol": -1}, "rtol must be a finite number, 0 or more"),
        ({"threshold": 30}, "--threshold needs --standard"),
        ({"shard": "3/2"}, "a shard is I/N"),
        ({"shard": "1/4"}, "4 shards need at least as many cases, and there are 3"),
        ({"dtype": "fp16"}, "--dtype is for built-in operators and kernel files"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused(operator, options, told):
    with pytest.raises(UsageError, match=re.escape(told)):
        operator(CASES, GOLDEN, CUSTOM).run(num_cards=1, **options)


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(
    ("target", "options", "told"),
    [
        ("gemm", {}, "'gemm' is neither a file nor one of AllGatherMatmul"),
        ("all_gather_matmul", {"dtype": "fp64", "num_cards": 1}, "one of fp16, bf16, fp32, not 'fp64'"),
        ("all_reduce", {"backend": "triton2"}, "AllReduce has no kernel in the back end 'triton2'"),
        ("all_gather_matmul", {"shapes": ["4x8"]}, "a shape of AllGatherMatmul is MxKxN, not 4x8"),
        ("matmul_reduce_scatter", {"shapes": ["5x8x8"], "num_cards": 2}, "m is 5, which does not divide among 2"),
        ("kernel.py", {}, "a kernel file for AllGatherMatmul needs custom_op(x1, x2, *, group)"),
    ],
)
def test_a_kernel_that_cannot_be_timed_is_refused(write, target, options, told):
    target = write("IMPLEMENTS = 'all_gather_matmul'", target) if target.endswith(".py") else target
    with pytest.raises(UsageError, match=re.escape(told)):
        bench(target, **{"num_cards": 1, **options})


@pytest.mark.usefixtures("warm_server")
def test_a_scattered_dimension_grows_with_the_ranks():
    report = bench("reduce_scatter", num_cards=3, cases="1", **ONCE)
    case = report.operators[0].cases[0]
    assert report.passed and case.labels == {"M": 3 * 16, "N": 256}
    assert case.rates["algorithm_gb_per_s"] == pytest.approx(48 * 256 * 2 / case.timing.custom[0] / 1e3)


@pytest.mark.usefixtures("warm_server")
def test_a_gather_counts_the_bytes_and_the_products_of_all_ranks():
    (case,) = bench("all_gather_matmul", shapes=["4x8x16"], num_cards=2, **ONCE).operators[0].cases
    (microseconds,) = case.timing.custom
    assert set(case.timing.parts) == {"communication", "computation"}
    assert case.rates["algorithm_gb_per_s"] * microseconds == pytest.approx(2 * 4 * 8 * 2 / 1e3)
    assert case.rates["tflop_per_s"] * microseconds == pytest.approx(2 * (2 * 4) * 8 * 16 / 1e6)


def test_shards_divide_the_cases_that_a_label_of_any_type_chooses(operator):
    made = "return [OperatorCase([(4, 8)], {'TILE': each}) for each in [(2, 4), 'auto', (2, 4), (2, 4)]]"
    file = operator(body("make_cases", made, parameters="runtime"), GOLDEN, CUSTOM)
    parts = [file.check(num_cards=1, cases=["TILE=(2,4)"], shard=f"{part}/2") for part in (1, 2)]
    assert [[case.number for case in part.cases if case.status == "passed"] for part in parts] == [[1, 4], [3]]


def test_a_baseline_must_have_these_cases_and_enough_runs(operator, tmp_path):
    old, file = tmp_path / "old.json", operator(CASES.replace("labels=", "bytes=64, labels="), GOLDEN, CUSTOM)
    options = {"num_cards": 1, **ONCE}
    assert list(file.run(cases=["1"], **options).cases[0].rates) == ["algorithm_gb_per_s"]  # no COLLECTIVE, so no bus
    old.write_text(file.report.to_json())
    assert file.run(cases=["1"], baseline=old, **options).warnings == [
        "ROWS=4 was not compared with the baseline: too few runs to tell"
    ]
    with pytest.raises(UsageError, match="has no case with the labels and shapes of one in this run"):
        file.run(cases=["2"], baseline=old, **options)
    with pytest.raises(UsageError, match="needs at least 5 timed runs"):
        file.run(baseline=old, fail_on_regression=True, **options)
    with old.open("r+") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    with pytest.raises(UsageError, match="larger than 256 MB"):
        file.run(baseline=old, **options)


RESULT = "from dataclasses import make_dataclass\nResult = make_dataclass('Result', ['rows', 'loss'])\n"


@pytest.mark.parametrize(("loss", "passes"), [(2.0001, True), (2.1, False)])
def test_the_fields_of_a_dataclass_are_compared_and_a_float_has_the_tolerance(operator, loss, passes):
    golden, custom = body("golden", "return Result(x, 2.0)"), body("custom_op", f"return Result(x, {loss})")
    findings = operator(RESULT, ONE_CASE, golden, custom).check(num_cards=1).findings
    assert ["output['loss']" in finding.message for finding in findings] == [True] * (not passes)


def test_the_dual_benchmark_widens_only_floats_and_needs_a_golden_that_follows(operator):
    inputs = body("input_factory", "return torch.randn(64, 8).half(), 3", parameters="case, runtime")
    custom = body("custom_op", "return x * k", parameters="x, k")
    file = operator(ONE_CASE, inputs, custom, body("golden", "log(x.dtype, k)", "return x * k", parameters="x, k"))
    assert not file.check(num_cards=1, standard="l0").findings
    assert file.log() == [["torch.float16", 3], ["torch.float32", 3]] * 5
    narrow = operator(ONE_CASE, inputs, custom, body("golden", "return (x * k).half()", parameters="x, k"))
    with pytest.raises(UsageError, match=f"line {narrow.line_of('def golden')}: l0 to l2 need a golden that returns"):
        narrow.check(num_cards=1, standard="l0")


def test_prints_and_metadata_of_any_size_reach_the_report_as_json(operator):
    metadata = "metadata={'scale': torch.tensor(0.5), 'out': out, 'tiles': list(range(5000))}"
    file = operator(ONE_CASE, GOLDEN, plan("print('tiling done', flush=True)", extra=metadata))
    assert file.check(num_cards=1).output == ["rank 0: tiling done"]
    assert json.loads(file.report.to_json())["operators"][0]["cases"][0]["metadata"] == {
        "scale": 0.5,
        "out": "tensor (4, 8) of torch.bfloat16",
        "tiles": "list of 5000",
    }


def test_a_hook_waits_until_the_peers_have_finished_with_shared_memory(operator):
    file = operator(
        "import gc\ngc.disable()\nSHMEM = ShmemConfig(local_mem_size=64)\n",
        "barrier = dist.barrier\ndist.barrier = lambda **options: (log('|'), barrier(**options))",
        ONE_CASE,
        GOLDEN,
        plan(
            "context.shmem_tensor(4)",
            launch="(log('C'), out.copy_(gathered(x)))",
            extra="before_custom=lambda: log('on' if gc.isenabled() else 'h')",
        ),
    )
    file.run(num_cards=1, warmup=0, repeats=3)
    # The collector stays off, as the file left it.
    assert file.report.passed and "h|C|" * 3 in "".join(file.log()) and "on" not in file.log()


def test_a_crash_while_the_file_loads_is_a_finding_with_no_case(operator):
    (finding,) = operator("os._exit(3)", ONE_CASE, GOLDEN, CUSTOM).check(num_cards=1).findings
    assert finding.title == "a rank crashes outside any case" and "--case" not in finding.reproduce
    assert finding.details["true"] == "rank 0 exited with status 3"

"""``hp-verify limits``, at the edges of what the vendor documents."""

import json
import shlex

import pytest
from typer.testing import CliRunner

from hyper_parallel.verify import UsageError, check_limits
from hyper_parallel.verify.commands.cli import app

MKN = {"m": 128, "k": 512, "n": 512}
TOKENS = {"m": 8, "k": 1024, "experts": 16, "top_k": 2}


def breaches(operator, chip="A2", num_cards=8, sizes=MKN, dtype="bf16", **changes):
    options = {name: changes.pop(name) for name in [*changes] if name not in sizes}
    report = check_limits(operator, chips=[chip], num_cards=num_cards, sizes=sizes | changes, dtype=dtype, **options)
    found = "; ".join(breach for check in report.limits for breach in check.breaches)
    assert report.passed == (not found) == (not report.findings)
    return found


@pytest.mark.parametrize(
    ("operator", "inside", "outside", "reason"),
    [
        ("all_gather_matmul", {"k": 256}, {"k": 255}, "k is 255, and must be from 256 to 65534"),
        ("AllGatherMatmul", {"k": 65534}, {"k": 65535}, "k is 65535"),
        ("all_gather_matmul", {"n": 1}, {"n": 0}, "n is 0, and must be at least 1"),
        ("all_gather_matmul", {"dtype": "fp16"}, {"dtype": "fp32"}, "must be float16 or bfloat16"),
        ("all_gather_matmul", {"n": 256, "backward": True}, {"n": 128}, "k is 128"),
        ("matmul_reduce_scatter", {"chip": "Ascend910_9392", "num_cards": 32}, {"chip": "910B3"}, "must be 2, 4 or 8"),
        ("matmul_reduce_scatter", {"chip": "950", "m": 2**16, "n": 2**15}, {"n": 2**15 + 1}, "MB of product"),
        ("matmul_all_reduce_add_rms_norm", {"num_cards": 1, "k": 1}, {"chip": "A3"}, "documented for A2 only"),
        ("all_to_all_matmul", {"k": 4375}, {"k": 4376}, "k on all ranks is 35008"),
        ("all_to_all_matmul", {"chip": "A3", "k": 8191}, {"k": 8192}, "k on all ranks is 65536"),
        ("all_gather_quant_matmul", {"dtype": "int8", "scales": "token"}, {"dtype": "e4m3"}, "must be int8"),
        ("all_gather_quant_matmul", {"chip": "950", "dtype": "e5m2"}, {"scales": "token"}, "must be tensor or mx"),
        ("all_gather_quant_matmul", {"chip": "950", "dtype": "fp4", "scales": "mx"}, {"k": 288}, "a multiple of 64"),
        ("quant_matmul_all_reduce", {"weight_dtype": "int8"}, {"output_dtype": "fp16"}, "the output is float16"),
        (
            "all_to_all_v_grouped_matmul",
            {"chip": "A3", "sizes": {**MKN, "m": 16384, "experts": 256}},
            {"m": 16383},
            "least MB for a peer is 1.999",
        ),
        ("moe_dispatch", {"sizes": TOKENS, "m": 256}, {"m": 257}, "m is 257"),
        ("moe_combine", {"sizes": TOKENS, "chip": "A3", "m": 512, "k": 4096}, {"k": 8192}, "HCCL_BUFFSIZE is 200"),
    ],
)
def test_each_side_of_a_limit(operator, inside, outside, reason, monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    assert breaches(operator, **inside) == ""
    assert reason in breaches(operator, **inside | outside)


@pytest.mark.parametrize(
    ("operator", "options", "message"),
    [
        ("matmul", {}, "no kernel for 'matmul'"),
        ("all_gather_matmul", {"chip": "A4"}, "unknown chip"),
        ("all_gather_matmul", {"sizes": {"m": 1}}, "each of m, k, n"),
        ("all_gather_matmul", {"num_cards": 0}, "positive"),
        ("all_gather_matmul", {"scales": "mx"}, "not quantised"),
        ("all_gather_quant_matmul", {"scales": "row"}, "the scales must be one of"),
        ("matmul_reduce_scatter", {"m": 9}, "m, 9, does not divide among 8 ranks"),
        ("matmul_all_to_all", {"n": 9}, "n, 9, does not divide"),
        ("all_gather_quant_matmul", {"backward": True}, "inference only"),
        ("moe_dispatch", {"sizes": TOKENS, "top_k": 17}, "more than experts"),
    ],
)
def test_a_case_that_is_no_call_is_bad_input(operator, options, message):
    with pytest.raises(UsageError, match=message):
        breaches(operator, **options)


def test_no_chip_is_no_pass():
    with pytest.raises(UsageError, match="name a chip: A2"):
        check_limits("all_gather_matmul", chips=[], num_cards=8, sizes=MKN)


def test_the_command_its_report_and_its_reproducer(tmp_path):
    def run(words):
        return CliRunner().invoke(app, [*shlex.split(words), "--json", str(tmp_path / "report.json")])

    case = "limits all_gather_matmul --num-cards 16 --sizes m=8,k=256,n=8 --chip A3"
    assert run(case).exit_code == 0 and run(f"{case} --chip A2").exit_code == 1
    report = json.loads((tmp_path / "report.json").read_text())
    assert [(row["chip"], row["passed"]) for row in report["limits"]] == [("A3", True), ("A2", False)]
    assert run(report["findings"][0]["reproduce"].removeprefix("hp-verify")).exit_code == 1
    assert "each size once" in str(run(f"{case} --sizes m=8,m=9").exception)

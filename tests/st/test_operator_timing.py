"""The second phase of an operator file, and what is written of it. The clocks here belong to the files."""

import csv
import json
from xml.etree import ElementTree

import pytest

from hyper_parallel.verify import UsageError, bench
from tests.corpus.operator_files import CASES, CUSTOM, GOLDEN, ONE_CASE, body, plan
from tests.helpers import ROOT, hp_verify
from tests.st.operator_files import QUICK

CLOCK = """
NOW = [0]
time.perf_counter_ns = lambda: NOW[0]
def spend(microseconds):
    NOW[0] += 1000 * microseconds
"""
STATISTICS = ("min", "max", "median", "average")


def timed(custom, golden=60):
    return (
        CLOCK,
        body("golden", f"spend({golden})", "return gathered(x)"),
        body("custom_op", f"spend({custom})", "return gathered(x)"),
    )


def rows(file):
    with file.csv.open(newline="", encoding="utf-8") as text:
        return list(csv.reader(text))


def test_all_cases_are_checked_and_then_each_path_is_timed_55_times_between_barriers(operator):
    file = operator(
        CASES.replace("(4, 6, 9)", "(4, 6)"),
        "barrier = dist.barrier\ndist.barrier = lambda **options: (log('|'), barrier(**options))",
        body("golden", "log('G')", "return gathered(x)"),
        plan(
            "log(f'({len(x)}'); context.defer(lambda: log(')'))",
            launch="(log('C'), out.copy_(gathered(x)))",
            extra="before_golden=lambda: log('g'), before_custom=lambda: log('c')",
        ),
    )
    check = file.run()
    checked, timing, after = "gG" * 5 + "c|C" * 5, "g|G" * 55 + "c|C" * 55, "|gGc|C"
    assert "".join(file.log()) == f"(4{checked})(6{checked})(4{timing}{after})(6{timing}{after})"
    assert [(len(case.timing.golden), len(case.timing.custom)) for case in check.cases] == [(50, 50)] * 2


def test_a_run_lasts_as_long_as_its_slowest_rank_and_hooks_are_not_timed(operator):
    # Five checked launches and one to warm up come first. Each rank is the slower one in some runs.
    spent = "SPENT = iter([9999] * 6 + [[10, 1, 30, 1], [1, 20, 1, 100]][dist.get_rank()] + [9999])"
    hooks = "before_golden=lambda: spend(5000), before_custom=lambda: spend(5000)"
    launch = "(spend(next(SPENT)), out.copy_(gathered(x)))"
    file = operator(ONE_CASE, *timed(0)[:2], spent, plan(launch=launch, extra=hooks))
    assert file.run(warmup=1, repeats=4).cases[0].timing.custom == [10, 20, 30, 100]
    header, row = rows(file)
    assert header == [
        "ROWS",
        *(form.format(each) for form in ("golden_{}_us", "custom_{}_us", "speedup_{}") for each in STATISTICS),
    ]
    assert list(map(float, row)) == [4, 60, 60, 60, 60, 10, 100, 25, 40, 6, 0.6, 2.4, 1.5]


def test_correctness_only_times_nothing(operator):
    file = operator(CASES, CUSTOM, body("golden", "log(len(x))", "return gathered(x)"))
    file.check()
    assert file.report.passed and file.log()[::5] == [4, 6, 9] and len(rows(file)) == 1


def test_the_result_is_checked_again_after_timing(operator):
    custom = body("custom_op", "CALLS.append(len(x))", "return gathered(x) + (CALLS.count(6) > 5)")
    file = operator("CALLS = []", CASES, GOLDEN, custom)
    (finding,) = file.run(**QUICK).findings
    assert "after timing" in finding.message and "ROWS=6" in finding.message and len(rows(file)) == 1


LABELS = ["=1+1", "@SUM(A1)", " -2+3", "\tx", 'a,"b"\nc', "-3", -3, 2.5, "<b>&\x00", "算子"]


def test_labels_stay_text_and_numbers_stay_numbers(operator, tmp_path):
    made = f"return [OperatorCase([(4, 8)], {{'Z': each, '=A': 1}}) for each in {LABELS!r}]"
    file = operator("OPERATOR_NAME = '<script>'", body("make_cases", made, parameters="runtime"), *timed(30))
    file.run(num_cards=2, warmup=0, repeats=1, chart=tmp_path / "chart.svg")
    header, *data = rows(file)
    assert header[:2] == ["Z", "'=A"]
    assert [row[0] for row in data] == [f"'{each}" for each in LABELS[:4]] + list(map(str, LABELS[4:]))
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    text = "".join(chart.itertext())
    assert {element.tag.rpartition("}")[2] for element in chart.iter()} == {"svg", "title", "rect", "text", "line"}
    assert all(words in text for words in ("<script> on 2 ranks", "emulated ranks", "Z=<b>&", "30.0", "2.00"))


def test_the_command_shows_emulated_times_as_such_and_reports_every_sample(operator, job, tmp_path):
    file, report = operator(CASES, *timed(30)), tmp_path / "report.json"
    words = ("--num-cards", 2, "--output", file.csv, "--json", report, "--case", "ROWS=6")
    done = hp_verify("bench", file.path, *words, env=job.env)
    written = json.loads(report.read_text())
    (check,) = written["operators"]
    assert done.returncode == 0 and "emulated ranks" in done.stdout and [row[0] for row in rows(file)] == ["ROWS", "6"]
    assert check["emulated"] and check["cases"][1]["timing"]["custom"] == [30] * 50 and written["environment"]["torch"]


def test_progress_reaches_the_end_in_steps(operator):
    seen = []
    operator(CASES, GOLDEN, CUSTOM).run(**QUICK, progress=lambda what, done: seen.append(done))
    assert len(seen) > 6 and seen == sorted(seen) and seen[-1] == pytest.approx(1)


def test_bus_bandwidth_and_the_hidden_share_follow_from_the_times(operator):
    file = operator(
        ONE_CASE.replace("labels=", "bytes=80_000, flops=2e6, labels="),
        *timed(40),
        "COLLECTIVE = 'all_reduce'\nPARTS = {'communication': lambda x: spend(20), 'computation': lambda x: spend(35)}",
    )
    assert file.run(num_cards=4, **QUICK).cases[0].rates == pytest.approx(
        {"algorithm_gb_per_s": 2, "bus_gb_per_s": 3, "tflop_per_s": 0.05, "communication_hidden": 0.75}
    )


@pytest.mark.usefixtures("warm_server")
@pytest.mark.parametrize(
    "target", ["matmul_reduce_scatter", ROOT / "examples" / "plain_kernel.py"], ids=["name", "file"]
)
def test_a_fused_kernel_is_timed_beside_its_parts(target):
    report = bench(target, shapes=["8x32x16"], **QUICK)
    (case,) = report.operators[0].cases
    assert report.passed and case.labels == {"M": 8, "K": 32, "N": 16} and 0 <= case.rates["communication_hidden"] <= 1


def test_a_regression_is_reported_and_fails_the_run_on_request(operator, tmp_path):
    old = tmp_path / "old.json"
    file = operator(ONE_CASE, *timed(30))
    file.run(**QUICK)
    old.write_text(file.report.to_json())
    assert not file.run(baseline=old, fail_on_regression=True, **QUICK).findings
    slower = operator(CASES, *timed(45))
    check = slower.run(baseline=old, **QUICK)
    assert (
        slower.report.passed and "regression in ROWS=4" in check.warnings[0] and "not in the base" in check.warnings[1]
    )
    (finding,) = slower.run(baseline=old, fail_on_regression=True, **QUICK).findings
    assert finding.kind == "regression" and len(rows(slower)) == 4
    with pytest.raises(
        UsageError, match="timed operator_file on 2 ranks of cpu in bfloat16, and this run is operator_file on 3"
    ):
        slower.run(baseline=old, num_cards=3)

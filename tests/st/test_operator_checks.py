"""The first phase of an operator file: wrong operators fail with a diagnosis, and right ones of every style pass."""

import csv
import shlex

import pytest

from hyper_parallel.verify import UsageError
from tests.corpus.operator_files import (
    CASES,
    CUSTOM,
    GOLDEN,
    HEAP,
    ONCE,
    ONE_CASE,
    RIGHT,
    UNWRITTEN,
    body,
    plan,
)
from tests.helpers import hp_verify
from tests.st.operator_files import HANG_SECONDS, QUICK

FP32 = "DTYPE = torch.float32\n"
SUMS = (
    body("golden", "return sum(gathered(x).chunk(dist.get_world_size()))"),
    body("custom_op", "return sum(gathered(x).chunk(dist.get_world_size())[::-1])"),
    ONE_CASE.replace("(4,)", "(64,)"),
)


def test_a_failure_names_the_case_the_rank_and_the_path_and_nothing_is_timed(operator, job):
    file = operator(
        CASES,
        body("golden", "log(len(x))", "return {'x': x, 'kv': (x, [gathered(x)])}"),
        body(
            "custom_op",
            "whole = gathered(x)",
            "if dist.get_rank() == 2 and len(x) == 6: whole[6:12] = whole[:6]",
            "return {'kv': [x, (whole,)], 'x': x}",
        ),
    )
    (finding,) = file.run(num_cards=3).findings
    assert (finding.kind, finding.blame) == ("mismatch", "communication")
    assert file.log()[::5] == [4, 6, 9, 6] and len(list(csv.reader(file.csv.open()))) == 1
    again = hp_verify(*shlex.split(finding.reproduce)[1:], env=job.env)
    assert again.returncode == 1 and file.log()[20:] == [6] * 5
    for words in ("ROWS=6", "output['kv'][1][0] on rank 2", "rank 2 holds rank 0's block"):
        assert words in again.stdout


def one_case_each(*results):
    """The operator returns the first of these for one row, the second for two, and so on."""
    lines = [f"if len(x) == {rows}: return {result}" for rows, result in enumerate(results, 1)]
    return CASES.replace("(4, 6, 9)", f"range(1, {len(results) + 1})"), body("custom_op", *lines)


def test_a_tolerance_is_for_each_element_of_the_same_dtype_and_shape(operator):
    wrong = {
        "x.index_fill(1, torch.tensor([7]), torch.nan)": "fails allclose",
        "x + 1.1e-3 * (1 + x.abs())": "fails allclose",
        "x.double()": "float64",
        "x[None]": "shape",
        "(x,)": "is a sequence of 1, and the golden is a tensor",
        "None": "is None",
    }
    file = operator(FP32, body("golden", "return x"), *one_case_each("x + 0.9e-3 * (1 + x.abs())", *wrong))
    check = file.check(num_cards=1, rtol=1e-3, atol=1e-3)
    assert [case.status for case in check.cases] == ["passed"] + ["failed"] * len(wrong)
    assert all(words in case.note for words, case in zip(wrong.values(), check.cases[1:]))
    assert "last column" in check.findings[0].message


@pytest.mark.parametrize("start", ["x + ", "x, "], ids=["a tensor", "a number"])
def test_large_integers_must_be_equal(operator, start):
    golden, custom = (body(name, f"return {start}{10**6 + more}") for more, name in enumerate(("golden", "custom_op")))
    assert operator("DTYPE = torch.int32", ONE_CASE, golden, custom).check(num_cards=1).findings


def test_an_error_of_rounding_alone_is_told_so_and_the_standard_named_judges_it_fairly(operator):
    file = operator(*SUMS)
    assert not file.check(num_cards=4).findings
    (finding,) = file.check(num_cards=4, atol=1e-3).findings
    assert "rounding alone" in finding.message and "--standard snr" in finding.message
    assert not file.check(num_cards=4, standard="snr").findings
    assert not file.check(num_cards=4, standard="l0").findings
    with pytest.raises(UsageError, match="needs a written reason"):
        file.check(atol=0.1)
    assert file.check(num_cards=4, atol=0.1, reason="a ring").reason == "a ring" and file.report.passed


@pytest.mark.parametrize("fault", ["out[3, 3] += 0.5", "out *= 1.02", "out += 0.02"])
def test_a_small_fault_is_not_taken_for_rounding(operator, fault):
    custom = body("custom_op", "out = sum(gathered(x).chunk(dist.get_world_size())[::-1])", fault, "return out")
    (finding,) = operator(*SUMS, custom).check(num_cards=3).findings
    assert "rounding alone" not in finding.message


@pytest.mark.parametrize("name", UNWRITTEN)
def test_old_contents_cannot_pass_for_a_result(operator, name):
    (finding,) = operator(ONE_CASE, *UNWRITTEN[name]).check().findings
    assert "never written" in finding.message or name == "the golden's own buffer"  # that holds a later golden
    is_plan = any("build_plan" in part for part in UNWRITTEN[name])  # which is not run again on one rank
    assert finding.blame == (None if is_plan else "computation")


@pytest.mark.parametrize("alone", ["pass", "assert dist.get_world_size() > 1", "x = torch.empty_like(x)"])
def test_a_fault_that_needs_peers_is_not_blamed_on_the_computation(operator, alone):
    custom = body("custom_op", f"if dist.get_world_size() == 1: {alone}", "return gathered(x) + dist.get_rank()")
    (finding,) = operator(ONE_CASE, GOLDEN, custom).check().findings
    assert (finding.kind, finding.blame) == ("mismatch", None)


def test_a_race_on_a_ranks_own_tensor_is_the_computations(operator, tmp_path):
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    custom = body("custom_op", "copy[(2,)](x, x.clone(), 0)", "return gathered(x)")
    (finding,) = operator("from neighbour import copy", ONE_CASE, GOLDEN, custom).check().findings
    assert (finding.kind, finding.blame) == ("race", "computation")


@pytest.mark.parametrize(("dtype", "value"), [("bool", "True"), ("bool", "False"), ("uint8", "255"), ("int8", "-1")])
def test_no_golden_is_the_poison_of_both_launches(operator, dtype, value):
    parts = f"DTYPE = torch.{dtype}", ONE_CASE, body("golden", f"return gathered(x).fill_({value})")
    assert operator(*parts, plan(launch="None")).check(num_cards=1).findings
    assert not operator(*parts, plan(launch=f"out.fill_({value})")).check(num_cards=1).findings


@pytest.mark.parametrize("name", RIGHT)
def test_plans_that_accumulate_or_work_in_place_pass(operator, name):
    check = operator(ONE_CASE, *RIGHT[name]).run(**QUICK)
    assert not check.findings and not check.warnings and check.cases[0].timing


def test_a_wrong_operator_in_place_cannot_change_the_golden(operator):
    assert (
        operator(ONE_CASE, body("golden", "return x"), body("custom_op", "return x.mul_(2)"))
        .check(num_cards=1)
        .findings
    )


def test_inputs_inside_a_namespace_are_restored_too(operator):
    factory = body("input_factory", "return (types.SimpleNamespace(t=torch.randn(4, 8)),)", parameters="case, runtime")
    golden = body("golden", "dist.all_reduce(x.t)", "return x.t")
    parts = "import types", ONE_CASE, factory, golden
    assert operator(*parts, body("custom_op", "return x.t")).check().findings
    assert not operator(*parts, golden.replace("golden", "custom_op")).check().findings


def test_a_fault_that_needs_an_earlier_case_is_reproduced_with_it(operator):
    custom = body("custom_op", "return gathered(x) + (ROWS.setdefault(0, len(x)) != len(x))")
    (finding,) = operator("ROWS = {}", CASES, GOLDEN, custom).check(num_cards=1).findings
    assert "--case" not in finding.reproduce and "earlier cases" in finding.message


def test_a_golden_that_raises_is_not_taken_for_the_operator(operator):
    file = operator(ONE_CASE, CUSTOM, body("golden", "return x @ x"))
    (finding,) = file.check(num_cards=1).findings
    assert "golden raises" in finding.title and f"line {file.line_of('x @ x')}, in golden" in finding.message
    assert (file.report.verdict, finding.blame) == ("INCOMPLETE", None)


@pytest.mark.parametrize(
    ("made", "words"),
    [
        ("torch.rand(4, 8) / 2000", "zeros are within the tolerance"),
        ("torch.ones(4, 8)", "every input is one value throughout"),
        ("torch.arange(32.0).view(4, 8)", "repeats itself from block to block"),
    ],
)
def test_inputs_that_cannot_reveal_a_misplaced_block_are_warned_of(operator, made, words):
    file = operator(CASES, GOLDEN, CUSTOM, body("input_factory", f"return ({made},)", parameters="case, runtime"))
    (warning,) = file.check(atol=1e-3).warnings
    assert file.report.passed and words in warning and "3 cases" in warning


def test_empty_outputs_alone_are_no_pass(operator):
    (finding,) = operator(ONE_CASE, body("golden", "return x[:0]"), body("custom_op", "return x[:0]")).check().findings
    assert (finding.kind, finding.fault) == ("not-checked", "nothing-checked-no-element-was-compared")


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [("os.abort()", "crash", "rank 1 was killed by SIGABRT"), ("time.sleep(600)", "hang", "rank 1 did not arrive")],
)
def test_the_other_cases_run_after_a_crash_or_a_hang(operator, statement, kind, words):
    custom = body("custom_op", f"if dist.get_rank() == 1 and len(x) == 6: {statement}", "return gathered(x)")
    check = operator(CASES, GOLDEN, custom).run(timeout=HANG_SECONDS if kind == "hang" else 60)
    (finding,) = check.findings
    assert finding.kind == kind and words in finding.message
    assert [(case.status, case.timing) for case in check.cases] == [
        (each, None) for each in ("passed", "failed", "passed")
    ]


def test_cases_are_chosen_by_label_or_number(operator):
    file = operator(CASES, GOLDEN, CUSTOM)
    assert [case.status for case in file.check(num_cards=1, cases=["ROWS=9", "1"]).cases] == [
        "passed",
        "skipped",
        "passed",
    ]
    for pattern, words in (("ROWS=5", "ROWS is one of 4, 6, 9"), ("S=4", "the labels are ROWS"), ("4", "from 1 to 3")):
        with pytest.raises(UsageError, match=words):
            file.check(num_cards=1, cases=[pattern])


def test_a_case_keeps_no_tensor_of_the_ones_before_it(operator):
    golden = body(
        "golden", "log(sum(ref() is not None for ref in SEEN))", "SEEN.append(weakref.ref(x))", "return x + 1"
    )
    file = operator("import weakref\nSEEN = []", CASES, golden, body("custom_op", "return x + 1"))
    file.check(num_cards=1)
    assert file.report.passed and file.log()[::5] == [0, 0, 0]


@pytest.mark.parametrize(("launch", "words"), [(3, "third"), (4, "fourth"), (5, "fifth")])
def test_a_file_with_a_heap_is_launched_five_times_and_the_wrong_launch_is_named(operator, launch, words):
    skips_one = plan(ONCE, launch=f"(calls.append(0), len(calls) == {launch} or out.copy_(x.repeat(2, 1)))")
    (finding,) = operator(ONE_CASE, HEAP, body("golden", "return x.repeat(2, 1)"), skips_one).check().findings
    assert f"on the {words} launch" in finding.message and "never written" in finding.message


def test_every_rank_makes_five_launches(operator):
    file = operator(ONE_CASE, GOLDEN, body("custom_op", "log('launch')", "return gathered(x)"))
    assert not file.check().findings and len(file.log(0)) == len(file.log(1)) == 5


NEIGHBOUR = """
import triton, triton.language as tl

@triton.jit
def copy(x, out, shift):
    tl.store(out + tl.arange(0, 32), tl.load(x + shift + tl.arange(0, 32)))
"""


@pytest.mark.parametrize(("shift", "kinds"), [("0", set()), ("len(calls) // 5", {"out-of-bounds"})])
def test_a_kernel_that_one_rank_takes_from_a_neighbour_is_launched_five_times(operator, tmp_path, shift, kinds):
    (tmp_path / "neighbour.py").write_text(NEIGHBOUR)
    launch = f"(calls.append(0), context.rank and copy[(1,)](x, x.clone(), {shift}), out.copy_(gathered(x)))"
    file = operator("from neighbour import copy", ONE_CASE, GOLDEN, plan(ONCE, launch=launch))
    assert {finding.kind for finding in file.check().findings} == kinds

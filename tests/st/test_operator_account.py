"""What an operator file owes: each case, its gradients and its times. A hole is never a pass, and accuses no code."""

from dataclasses import replace

import pytest

from hyper_parallel.verify import accept_known, write_known
from hyper_parallel.verify.checks.operator_files.check import OperatorRun
from hyper_parallel.verify.ranks import AdaptiveTimeout
from tests.corpus.operator_files import CASES, CUSTOM, GOLDEN, ONE_CASE, body
from tests.st.operator_files import HANG_SECONDS, QUICK

FP32 = "DTYPE = torch.float32\n"


def factory(made):
    return body("input_factory", "(shape,) = case.input_shapes", f"return ({made},)", parameters="case, runtime")


def both(result):
    return [body(name, f"return {result}") for name in ("golden", "custom_op")]


def not_owed(check):
    return " ".join(group["reason"] for group in check.account.to_dict()["not_owed"])


@pytest.mark.parametrize("statement", ["raise ValueError", "sys.exit(0)", "os._exit(0)", "time.sleep(600)"])
def test_a_golden_that_fails_on_one_case_leaves_a_hole(operator, statement):
    file = operator(CASES, body("golden", f"if len(x) == 6: {statement}", "return gathered(x)"), CUSTOM)
    check = file.check(num_cards=1, timeout=HANG_SECONDS if "sleep" in statement else 60)
    (finding,) = check.findings
    assert (file.report.verdict, list(finding.failing)) == ("INCOMPLETE", ["--num-cards=1 --case=ROWS=6"])
    assert [case.status for case in check.cases] == ["passed", "skipped", "passed"]


@pytest.mark.parametrize(
    ("parts", "verdict"),
    [
        (both("x * (torch.nan if len(x) == 6 else 1)"), "INCOMPLETE"),
        (both("x, x.abs() * (torch.inf if len(x) == 6 else 1)"), "INCOMPLETE"),
        (both("x[: len(x) != 6]"), "INCOMPLETE"),
        ([factory("torch.full(shape, torch.nan)"), *both("x + 1")], "INCOMPLETE"),
        ([factory("torch.randn(shape) * (torch.nan if shape[0] == 6 else 1)"), *both("x + 1")], "PASSED"),
        ([CASES.replace("6", "0"), *both("x + 1")], "PASSED"),
        ([*both("x"), body("golden", "return x * torch.nan")], "FAILED"),
    ],
    ids=["NaN", "infinite", "empty", "nothing else", "NaN by design", "empty by design", "only the golden"],
)
def test_a_result_with_nothing_to_compare_is_a_hole_unless_it_was_designed_so(operator, parts, verdict):
    file = operator(CASES, *parts)
    file.check(num_cards=1)
    assert file.report.verdict == verdict


SOFTMAX = "(x.float() / 100).softmax(-1).to(x.dtype)"


@pytest.mark.parametrize(
    ("dtype", "golden", "result", "verdict"),
    [
        ("float32", SOFTMAX, "torch.zeros_like(x)", "FAILED"),
        ("float32", SOFTMAX, "torch.full_like(x, 1 / 4096)", "FAILED"),
        ("bfloat16", "x.softmax(-1) / 4", "x.softmax(-1) / 5.5", "FAILED"),
        ("bfloat16", SOFTMAX, "(e := (x / 100).exp()) / e.sum(-1, keepdim=True)", "PASSED"),
        ("float32", "(x.double() - x.double().mean()).mean().float()", "(x - x.mean()).mean()", "PASSED"),
    ],
    ids=["zeros", "uniform", "scaled", "another softmax", "noise about zero"],
)
def test_a_golden_below_atol_is_held_to_its_own_size(operator, dtype, golden, result, verdict):
    parts = body("golden", f"return {golden}"), body("custom_op", f"return {result}")
    file = operator(f"DTYPE = torch.{dtype}", ONE_CASE.replace(", 8)", ", 4096)"), *parts)
    file.check(num_cards=1)
    assert file.report.verdict == verdict


def function(forward, *backward):
    return (
        "\nclass Own(torch.autograd.Function):\n    @staticmethod\n    def forward(ctx, x):\n"
        f"        ctx.save_for_backward(x)\n        return {forward}\n"
        "    @staticmethod\n    def backward(ctx, g):\n        (x,) = ctx.saved_tensors\n"
        + "".join(f"        {line}\n" for line in backward)
        + body("custom_op", "return Own.apply(x)")
    )


SCALED = "gathered(x) * (dist.get_rank() + 1)"
SCATTER = "g = g * (dist.get_rank() + 1)", "dist.all_reduce(g)", "return g.chunk(2)[dist.get_rank()]"
SUM = "sum(gathered(x).chunk(2))"
NUMPY = "torch.from_numpy(__import__('numpy').tanh(x.numpy()))"
TANH = "return g * (1 - x.tanh() ** 2)"
GRADIENTS = {
    "local": ("x.tanh()", function("x.tanh()", TANH), []),
    "local, with a wrong tail": (
        "x.tanh()",
        function("x.tanh()", "g = g.clone(); g[-1, -1] = 0", TANH),
        ["mismatch"],
    ),
    "numpy": (NUMPY, function("x.tanh()", TANH), []),
    "numpy, and wrong": (NUMPY, function("x.tanh()", "return 7 * g"), ["mismatch"]),
    "a gather": (SCALED, "DTYPE = torch.bfloat16" + function(SCALED, *SCATTER), []),
    "a gather, not reduced": (SCALED, function(SCALED, *SCATTER[::2]), ["mismatch"]),
    "a sum that counts once": (SUM, function(SUM, "return g"), []),
    "a slip": ("x.tanh()", function("x.tanh()", "return gg"), ["crash"]),
    "a coarse golden": ("gathered(x).round()", function("gathered(x).round()", "return g[:4]"), ["not-checked"]),
    "declared, and absent": ("x + 1", "BACKWARD = True" + body("custom_op", "return x.detach() + 1"), ["not-checked"]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_backward_of_the_operators_own_is_held_to_the_golden(operator, name):
    golden, custom, kinds = GRADIENTS[name]
    check = operator(FP32, ONE_CASE, body("golden", f"return {golden}"), custom).check()
    assert [finding.kind for finding in check.findings] == kinds, check.findings
    assert ("--num-cards=2 --case=ROWS=4 # gradients" in check.account.cases("passed")) == (not kinds)


REGISTERED = """
@torch.library.custom_op("users::tanh", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()

custom_op.register_autograd(lambda ctx, g: 7 * g)
"""


@pytest.mark.parametrize("neighbour", [function("x.tanh()", "return 7 * g"), REGISTERED], ids=["Function", "library"])
def test_a_backward_is_found_in_a_file_that_only_the_call_imports(operator, write, neighbour):
    write("import torch\n" + neighbour, "late.py")
    late = body("custom_op", "import late", "return late.custom_op(x)")
    (finding,) = operator(FP32, ONE_CASE, body("golden", "return x.tanh()"), late).check(num_cards=1).findings
    assert finding.kind == "mismatch" and "gradient" in finding.title


SHIFTED = """
def make_cases(runtime):
    return [OperatorCase(((64, 512), (1,)))]

def golden(x, shift):
    return (x.float() + shift).softmax(-1).to(x.dtype)

class Own(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, shift):
        ctx.y = golden(x, shift)
        return ctx.y.clone()

    @staticmethod
    def backward(ctx, g):
        of_x = ctx.y * (g - (g * ctx.y).sum(-1, keepdim=True))
        return of_x, of_x.{total}.view(1)

custom_op = Own.apply
"""


@pytest.mark.parametrize(("total", "passes"), [("sum()", True), ("abs().sum()", False)])
def test_a_gradient_that_cancels_may_keep_its_rounding_and_no_more(operator, total, passes):
    assert operator(SHIFTED.format(total=total)).check(num_cards=1).passed == passes


@pytest.mark.parametrize(
    ("custom", "why"),
    [
        (body("custom_op", "return x.tanh()"), "no backward of its own"),
        ("BACKWARD = False" + function("x.tanh()", "return 7 * g"), "declares BACKWARD = False"),
        (function("x.tanh()", "raise NotImplementedError"), "not implemented"),
        (function("x.tanh()", "return None"), "gives none for input[0]"),
    ],
)
def test_a_pass_says_which_gradients_were_not_owed(operator, custom, why):
    check = operator(CASES, body("golden", "return x.tanh()"), custom).check(num_cards=1, cases=["1"])
    assert check.passed and why in not_owed(check) and "left out by --case" in not_owed(check)


def test_a_known_failure_excuses_only_its_own_case_and_way(operator, tmp_path):
    def verdict(wrong, accept=accept_known):
        file = operator(CASES, body("golden", "return x, x + 1"), body("custom_op", f"return {wrong}"))
        file.check(num_cards=1)
        return accept(file.report, tmp_path / "known.json").verdict

    doubled = "x * (1 + (len(x) == 6))"
    assert verdict(f"{doubled}, x + 1", write_known) == verdict(f"{doubled}, x + 1") == "PASSED"
    for worse in ("x * (len(x) != 6), x + 1", "x * 2, x + 1", f"{doubled}, x + (len(x) != 6)"):
        assert verdict(worse) == "FAILED"


def test_a_known_failure_does_not_keep_other_cases_from_their_check_after_timing(operator, tmp_path):
    custom = "CALLS = []" + body("custom_op", "CALLS.append(len(x))", "return x + (len(x) == 6) + ({late})")
    file = operator(CASES, body("golden", "return x"), custom.format(late=0))
    assert file.run(num_cards=1, **QUICK).account.cases("stopped")
    assert write_known(file.report, tmp_path / "known.json").passed
    file = operator(CASES, body("golden", "return x"), custom.format(late="CALLS.count(9) > 5"))
    file.run(num_cards=1, **QUICK)
    (new,) = accept_known(file.report, tmp_path / "known.json").new_findings
    assert "after timing" in new.message


@pytest.mark.parametrize(("recheck", "statuses"), [(None, ["failed", "skipped"]), ({}, ["failed", "passed"])])
def test_hangs_stop_the_run_unless_there_are_known_findings(operator, monkeypatch, recheck, statuses):
    monkeypatch.setattr(OperatorRun, "stop_rule", replace(OperatorRun.stop_rule, hangs=1))
    custom = body("custom_op", "time.sleep(600 * (len(x) == 4))", "return x + 0")
    file = operator(CASES.replace(", 9", ""), body("golden", "return x"), custom)
    assert [case.status for case in file.check(num_cards=1, timeout=HANG_SECONDS, recheck=recheck).cases] == statuses


def test_a_slow_operator_is_not_accused_of_hanging_after_the_golden_has(operator, monkeypatch):
    monkeypatch.setattr(AdaptiveTimeout, "short", HANG_SECONDS / 2)
    golden = body("golden", "time.sleep(600 * (len(x) == 4))", "return x")
    file = operator(CASES.replace(", 9", ""), golden, body("custom_op", "time.sleep(600)"))
    file.check(num_cards=1, timeout=HANG_SECONDS)
    assert file.report.verdict == "INCOMPLETE"


def test_a_baseline_that_can_show_no_regression_is_a_hole_when_one_must_fail(operator, tmp_path):
    file = operator(ONE_CASE, GOLDEN, CUSTOM)
    file.run(num_cards=1, warmup=0, repeats=1)
    (tmp_path / "old.json").write_text(file.report.to_json())
    file.run(num_cards=1, baseline=tmp_path / "old.json", fail_on_regression=True, **QUICK)
    assert file.report.verdict == "INCOMPLETE"

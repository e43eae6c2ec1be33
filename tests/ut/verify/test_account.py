"""A pass is earned: what a rule's replay owes and does not check makes it INCOMPLETE, and ordinary work passes."""

import pytest

from hyper_parallel.verify import Finding, UsageError, assert_rule, check_layouts, load_report, write_report
from hyper_parallel.verify.results import LayoutCheck, Report

RULE = """
import os, sys, time
import numpy as np
import torch
from hyper_parallel import DistributedOp, distributed_operator
from hyper_parallel.verify import OpSpec, Sample, tensor

class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, g: {backward})

def refuse(text):
    raise ValueError(text)

@distributed_operator("op")
def op(x, flag=False):
    return {kernel}

class Op(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        self._check_partial_inputs(layouts)
        return layouts[0]

Op("op")
SPEC = OpSpec("op", lambda x, flag=False: {golden}, samples=[{samples}], call=op{options})
{more}
"""
PLAIN, FLAGGED = 'Sample(tensor("m n"))', 'Sample(tensor("m n"), flag=True)'
USUAL = {"kernel": "2 * x", "golden": "x + x", "samples": f"{PLAIN}, {FLAGGED}", "backward": "2 * g"}
NUMPY = "torch.from_numpy(np.multiply(x.numpy(), 2))"
DETACHED = "torch.from_numpy(np.multiply(x.detach().numpy(), 2))"


@pytest.fixture
def rule(write):
    return lambda **changes: write(RULE.format(**{**USUAL, "options": "", "more": "", **changes}))


def checked(path, **options):
    return check_layouts([path], **{"meshes": ["2"], "effort": 0.05, **options})


HOLES = {
    "typo on one sample": ({"golden": "x.doubel() if flag else x + x"}, "the golden fails"),
    "torch rejects one sample": ({"golden": "x.view(1009) if flag else x + x"}, "the golden fails"),
    "typo at some sizes": ({"golden": "x + x if len(x) != 5 else undefined"}, "the golden fails"),
    "one dimension never sharded": (
        {"golden": "x + x if x.shape[-1] == 5 else refuse('n')", "samples": 'Sample(tensor("a b m n"))'},
        "the golden fails",
    ),
    "exit": ({"golden": "sys.exit() if flag else x + x"}, "the golden fails"),
    "hard exit": ({"golden": "os._exit(0)"}, "the golden fails"),
    "too large": ({"samples": f'{PLAIN}, Sample(tensor("70000 70000"))'}, "too large"),
    "NaN": (dict.fromkeys(("golden", "kernel"), "(-x.abs()).sqrt() if flag else x + x"), "no finite value"),
    "infinite": (dict.fromkeys(("golden", "kernel"), "x + torch.inf"), "no finite value"),
    "NaN gradients": (dict.fromkeys(("golden", "kernel"), "x + (x - x).sqrt()"), "no finite value"),
    "golden in numpy": ({"golden": NUMPY, "kernel": "Doubled.apply(x)", "backward": "7 * g"}, "no gradients"),
    "detached golden": ({"golden": DETACHED}, "no gradients"),
    "typo in the golden's backward": ({"golden": "Doubled.apply(x)", "backward": "gg"}, "no gradients"),
    "misnamed spec": ({"more": f'OTHER = OpSpec("po", torch.neg, [{PLAIN}])'}, "no rule"),
}


@pytest.mark.parametrize("changes, words", HOLES.values(), ids=HOLES)
def test_a_hole_is_incomplete_and_accuses_no_code(rule, changes, words):
    report = checked(rule(**changes), effort=0.2)
    (finding,) = report.findings
    assert (report.verdict, report.passed, finding.kind, finding.blame) == ("INCOMPLETE", False, "not-checked", None)
    assert words in finding.title and finding.details["fix"]


CORRECT = {
    "ordinary": {},
    "golden of even sizes": {"golden": "x + x if len(x) % 2 == 0 else refuse('odd')"},
    "golden of one shape": {"golden": "(x + x).view(4, 6)", "samples": "[(4, 6)]"},
    "some NaN": dict.fromkeys(("golden", "kernel"), "x.log()"),
    "NaN by design": {"golden": "x + flag", "kernel": "x + flag", "samples": 'Sample(tensor("m"), float("nan"))'},
    "empty by design": {"samples": f'{PLAIN}, Sample(tensor("m 0"))'},
    "all in numpy": {"golden": NUMPY, "kernel": NUMPY},
    "detached kernel": {"golden": DETACHED, "kernel": DETACHED},
    "backward refused": {"golden": NUMPY, "kernel": "Doubled.apply(x)", "backward": "refuse('inference only')"},
    "declared forward only": {"golden": NUMPY, "options": ", differentiable=False"},
    "boolean": dict.fromkeys(("golden", "kernel"), "x > 0"),
    "two specs": {"more": 'CUBES = OpSpec("op", lambda x: x + x, [[(2, 4, 6)]], call=op)'},
}


@pytest.mark.parametrize("changes", CORRECT.values(), ids=CORRECT)
def test_correct_work_passes(rule, changes):
    assert checked(rule(**changes)).verdict == "PASSED"


def test_outputs_that_are_always_empty_are_a_hole(write):
    source = RULE.format(**USUAL | {"golden": "x[:, :0]", "kernel": "x[:, :0]", "options": "", "more": ""})
    source = source.replace(
        "        return layouts[0]",
        "        layouts[0].tensor_map[1] == -1 or refuse('n')\n" + "        return layouts[0]",
    )
    (finding,) = checked(write(source)).findings
    assert finding.kind == "not-checked" and "empty" in finding.title


def test_the_timeout_covers_a_golden_and_a_kernel_on_whole_tensors(rule):
    assert checked(rule()).passed  # torch imports more of itself at first, which may outlast the timeout
    (hole,) = checked(rule(golden="time.sleep(30) if flag else x + x"), timeout=1).findings
    assert hole.kind == "not-checked" and "did not finish in 1 s" in hole.message
    assert [each.kind for each in checked(rule(kernel="time.sleep(30)"), timeout=1).findings] == ["hang"]


def test_a_golden_that_never_works_is_still_bad_input(rule):
    with pytest.raises(UsageError, match="works on none of its samples: NameError"):
        checked(rule(golden="undefined"))


def test_an_accident_in_a_backward_is_a_fault_even_where_no_gradient_can_be_judged(rule):
    report = checked(rule(golden=NUMPY, kernel="Doubled.apply(x)", backward="gg"))
    assert report.verdict == "FAILED" and "NameError" in report.findings[0].message


def test_the_smallest_budget_still_runs_every_sample_backward(rule):
    samples = ", ".join([PLAIN] * 11 + [FLAGGED])
    report = checked(rule(kernel="Doubled.apply(x) if flag else 2 * x", backward="g", samples=samples), effort=0.001)
    assert [finding.fault for finding in report.findings] == ["gradient"]


@pytest.mark.parametrize("form", ["OTHER = {}", "SPEC = {}", "SPECS = [{}]", "{}"])
def test_every_spec_of_a_name_is_checked_and_its_case_can_be_replayed(rule, form):
    path = rule(more=form.format('OpSpec("op", lambda x: 3 * x, [[(2, 4, 6)]], call=op)'))
    report = checked(path)
    assert [check.passed for check in report.layouts] == [True, False]
    again = check_layouts([path], cases=[report.findings[0].reproduce.split()[-1]])
    assert [each.fault for each in again.findings] == [report.findings[0].fault]


def test_a_chosen_case_is_told_as_it_was_asked_for(rule):
    path = rule(kernel="x.softmax(0)", golden="x.softmax(0)")
    (smallest,) = checked(path).findings
    (asked,) = check_layouts([path], cases=["2x3/1/even/_/tp,dp"]).findings
    assert "dp=2, tp=3" in asked.details["case"] and asked.reproduce.endswith("2x3/1/even/_/tp,dp")
    assert asked.fault == smallest.fault


def test_a_pass_says_what_was_not_owed_and_that_it_rests_on_a_sample(rule):
    (check,) = checked(rule(options=", differentiable=False")).to_dict()["layouts"]
    assert check["account"]["sampled"] and "gradients" in check["account"]["not_owed"][0]["reason"]


def test_pytest_and_a_stored_report_give_the_same_verdict(rule, tmp_path):
    path = rule(golden=NUMPY)
    with pytest.raises(AssertionError, match="INCOMPLETE"):
        assert_rule(path, meshes=["2"], effort=0.05)
    write_report(checked(path), json=tmp_path / "report.json")
    stored = load_report(tmp_path / "report.json")
    assert (stored.verdict, stored.passed, stored.content["verdict"]) == ("INCOMPLETE", False, "INCOMPLETE")


@pytest.mark.parametrize(
    "keep, verdict",
    [
        (lambda account: None, "INCOMPLETE"),
        (lambda account: account.not_owed("a", "declared"), "INCOMPLETE"),
        (lambda account: (account.owe("a", "b"), account.passed("a")), "INCOMPLETE"),
        (lambda account: (account.passed("a"), account.stopped("b")), "INCOMPLETE"),
        (lambda account: (account.not_checked("a", "why", "how"), account.passed("a")), "INCOMPLETE"),
        (lambda account: (account.failed("a"), account.passed("a")), "FAILED"),
        (lambda account: (account.owe("a", "b"), account.passed("a"), account.not_owed("b", "declared")), "PASSED"),
    ],
)
def test_the_verdict_follows_from_the_account_alone(keep, verdict):
    check = LayoutCheck("op", "built-in")
    keep(check.account)
    assert Report(0, {}, layouts=[check]).verdict == verdict


def test_a_fault_outweighs_a_hole_and_an_empty_report_is_one():
    check = LayoutCheck("op", "built-in", findings=[Finding.tell("op", "crash", None, "it crashes", {}, "")])
    check.account.not_checked("a", "why", "how")
    assert Report(0, {}, layouts=[check]).verdict == "FAILED" and Report(0, {}).verdict == "INCOMPLETE"

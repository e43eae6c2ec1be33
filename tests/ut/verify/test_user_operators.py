"""A new operator: a golden, a few shapes and a rule."""

import subprocess
import sys

import pytest
import torch

from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec, Sample, UsageError, assert_rule, check_layouts, scaffold, tensor

NEW_OPERATOR = """
import torch
from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec

class RowScaleDistributedOp(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        self._check_partial_inputs(layouts)
        if {refuse}:
            raise ValueError("rows must be whole")
        return layouts[0]

SPEC = OpSpec("row_scale", {golden}, samples=[(4, 6)])
"""


@pytest.mark.parametrize(
    "golden", ["lambda x: x / x.abs().sum(1, keepdim=True)", "lambda x: x.reshape(-1, 6).cumsum(1)"]
)
def test_ten_lines_verify_a_new_operator(write, golden):
    right = NEW_OPERATOR.format(refuse="layouts[0].tensor_map[1:] != (-1,)", golden=golden)
    assert check_layouts([write(right)], effort=0.1).passed
    assert not check_layouts([write(NEW_OPERATOR.format(refuse=False, golden=golden))], effort=0.1).passed


def test_an_operator_that_computes_in_fp32_is_no_false_alarm(write):
    golden = "lambda x: (x.float() * x.float().square().mean(1, keepdim=True).rsqrt()).to(x.dtype)"
    assert check_layouts(
        [write(NEW_OPERATOR.format(refuse="layouts[0].tensor_map[1] != -1", golden=golden))], effort=0.2
    ).passed


def test_an_operator_that_is_linear_only_near_zero_is_no_lucky_pass():
    class Linear(DistributedOp):
        def infer_layout(self, layouts, extra_args):
            if set(layouts[0].partial) - {None, "sum"}:
                raise ValueError("sums only")
            return layouts[0]

    Linear("wide_clamp")
    with pytest.raises(AssertionError, match="does not commute"):
        assert_rule(OpSpec("wide_clamp", lambda x: x.clamp(-100, 100), [(4, 6)]), meshes=["2"])


def test_small_values_are_no_lucky_pass():
    class Whole(DistributedOp):
        def infer_layout(self, layouts, extra_args):
            self._check_partial_inputs(layouts)
            return layouts[0]()

    Whole("tiny_sum")
    with pytest.raises(AssertionError, match=r"(?s)Partial status is wrong.*return \[Partial\('sum'\)\]"):
        assert_rule(OpSpec("tiny_sum", lambda x: (x * 1e-7).sum(), [Sample(tensor("n"))]), meshes=[(2,)])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: OpSpec("mine", torch.sin, []), "at least one sample"),
        (lambda: OpSpec("mine", torch.sin, ["4x4"]), "list of shapes"),
        (lambda: Sample(3), "at least one tensor"),
        (lambda: tensor("a", "wild"), "values must be one of"),
        (lambda: tensor("a", "index"), "go together"),
        (lambda: Sample(tensor("a", "index", below="v")), "names no dimension"),
        (lambda: check_layouts([OpSpec("unregistered", torch.sin, [(2,)])]), "no rule is registered"),
        (lambda: check_layouts([OpSpec("mine", torch.mm, [(2,)])]), "works on none of its samples: TypeError"),
        (lambda: check_layouts([OpSpec("mine", torch.sin, [(2,)], call=torch.sin)]), "without dispatching mine"),
    ],
)
def test_a_bad_spec_is_a_usage_error(make, cause):
    DistributedOp("mine")
    with pytest.raises(UsageError, match=cause):
        make()


def test_scaffold_writes_files_that_pass_under_xdist_and_fail_once_broken(tmp_path):
    rule, test = scaffold("ScaledProduct", tmp_path / "new")

    def run_pytest(*words):
        command = [sys.executable, "-m", "pytest", "-v", "--hp-effort=0.1", *words, test.name]
        return subprocess.run(command, cwd=test.parent, capture_output=True, text=True)

    done = run_pytest("-n2")
    assert done.returncode == 0 and "test_layouts[scaled_product-2x3]" in done.stdout and "12 passed" in done.stdout
    rule.write_text(rule.read_text().replace("linear(1)", "linear(0)"))
    done = run_pytest("--hp-mesh=4")
    assert done.returncode == 1 and "1 failed" in done.stdout and "a c; linear(1)" in done.stdout


@pytest.mark.parametrize("name", ["lambda", "torch", "isinstance", "mm", "my-op"])
def test_scaffold_works_for_awkward_names(tmp_path, name):
    assert check_layouts([scaffold(name, tmp_path)[0]], meshes=["2"]).passed


def test_scaffold_refuses_bad_names_and_overwrites_nothing(tmp_path):
    (tmp_path / "test_mine.py").write_text("precious")
    for name, cause in [("mine", "exists already"), ("../up", "cannot name"), ('x"; boom', "cannot name")]:
        with pytest.raises(UsageError, match=cause):
            scaffold(name, tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"test_mine.py": "precious"}

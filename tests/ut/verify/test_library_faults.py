"""One seeded fault of each kind in public bug reports, as a rule file: caught, once, with the right fix."""

import shlex

import pytest

from hyper_parallel.verify import check_layouts
from tests.corpus.rule_faults import FAULTS, HEADER, RIGHT


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_rule_passes(write, name):
    report = check_layouts([write(HEADER + RIGHT[name])], effort=0.4)
    assert report.passed and report.layouts[0].total("gradients")


@pytest.mark.parametrize("name", FAULTS)
def test_a_seeded_fault_is_one_finding_with_the_right_fix(write, name):
    source, words = FAULTS[name]
    findings = check_layouts([write(HEADER + source)], effort=0.5).findings
    assert [(finding.blame, words in finding.message) for finding in findings] == [("layout", True)]


@pytest.mark.parametrize(
    ("key", "passes"), [("values[1].tensor_map", False), ("values[1].mesh_shape, values[1].tensor_map", True)]
)
def test_what_a_rule_keeps_must_hold_on_another_mesh_of_the_job(write, key, passes):
    count = "values[1].get_dim_split_num(1)"
    source = RIGHT["a bias divided by the axis size"].replace(count, f"vars(self).setdefault(str([{key}]), {count})")
    path = write(HEADER + source)
    report = check_layouts([path], meshes=["2x2", "2", "4x1"], effort=0.3)
    assert report.passed == passes
    for finding in report.findings:
        cases = [word for word in shlex.split(finding.reproduce)[3:] if word != "--case"]
        assert [case[:3] for case in cases] == ["2x2", "4x1"] and not check_layouts([path], cases=cases).passed


def test_an_operator_that_is_linear_on_finite_values_only_is_no_lucky_pass(write):
    source = "class Mine(Rule):\n    def infer_layout(self, values):\n"
    source += "        if set(values[0].partial) - {None, 'sum'}: raise ValueError\n"
    source += "        return (values[0],), None\nMine('nan_to_num')"
    (finding,) = check_layouts([write(HEADER + source)], meshes=["2"], effort=0.1).findings
    assert "does not commute" in finding.message


def test_two_faults_are_two_findings(write):
    source = "class Mine(Mm):\n    def summed(self, k): return ()\n"
    source += "    def same_k(self, a, b): return set(a) == set(b)\nMine('mm')"
    titles = [finding.title for finding in check_layouts([write(HEADER + source)], effort=0.5).findings]
    assert titles == [
        "the output's Partial status is wrong",
        "the rule accepts inputs for which no output layout is right",
    ]


def test_a_fault_on_a_thousand_ranks_is_shrunk_to_two(write):
    source = FAULTS["partial of the contraction dropped"][0]
    (finding,) = check_layouts([write(HEADER + source)], meshes=["32x32"]).findings
    assert finding.details["case"].startswith("mesh (tp=2)")


@pytest.mark.parametrize(("change", "passes"), [("pass", True), ("layout.reset_partial()", False)])
def test_a_rule_file_may_subclass_a_library_rule(write, change, passes):
    source = f"""
        from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op

        class LinearDistributedOp(type(get_distributed_op("linear"))):
            def infer_layout(self, cache_values):
                (layout,), _ = super().infer_layout(cache_values)
                {change}
                return (layout,), None
    """
    assert check_layouts([write(source)], effort=0.2).passed == passes


RELU = """
class Mine(Rule):
    def infer_layout(self, values):
        self._check_partial_inputs(values[:1])
        return (values[0],), None
    {method}
Mine("relu")
"""


@pytest.mark.parametrize(
    ("method", "words"),
    [
        (
            "def wrap_output(self, out, layouts): return DTensor.from_local(out, layouts[0].mesh, ['None'] * out.ndim)"
            " if layouts[0].mesh.rank else super().wrap_output(out, layouts)",
            "the ranks claim different layouts",
        ),
        ("def wrap_output(self, out, layouts): return [super().wrap_output(out, layouts)] * 2", "returns 2 outputs"),
        (
            "def get_expand_impl(self, func, *_): return lambda x, **kw: torch.relu(x).mul_(1)",
            "in backward, rank 0 raised RuntimeError",
        ),
        (
            "def wrap_output(self, out, layouts):\n"
            "        result = super().wrap_output(out, layouts)\n"
            "        if not layouts[0].is_dev_axis_apply_shard(0): layouts[0].set_partial_by_dev_axis(0, 'max')\n"
            "        return result",
            "its outputs have other layouts",
        ),
    ],
    ids=["ranks disagree", "output count", "backward raises", "cached layout changed"],
)
def test_faults_in_wrapping_and_backward_are_caught(write, method, words):
    findings = check_layouts([write(HEADER + RELU.format(method=method))], meshes=["2"]).findings
    assert any(words in finding.message for finding in findings), [finding.message for finding in findings]

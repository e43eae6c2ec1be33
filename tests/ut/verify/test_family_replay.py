"""Layout replay of the fused family: its rules pass, and a seeded fault of each new kind is caught."""

import pytest

from hyper_parallel.verify import UsageError, check_layouts, tensor
from hyper_parallel.verify.specs import mc2_experts, mc2_linear

HEADER = """
from hyper_parallel.core.shard.ops.fused_rule import Call
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op


class Lax(Call):
    {lax}


class Mine(type(get_distributed_op("{name}"))):
    def infer_layout(self, values):
        call = Lax(*values)
        self._check_partial_inputs(call.layouts.values())
        return self.outputs(call), None

    {method}


Mine("{name}")
"""


def replayed(write, name, lax="pass", method="", meshes=("2", "2x2")):
    (check,) = check_layouts([write(HEADER.format(**locals()))], meshes=meshes, effort=0.06).layouts
    return check


def unchecked(what):
    return f"def check_alike(self, what, *rest): {what!r} in what or super().check_alike(what, *rest)"


@pytest.mark.parametrize("spec", mc2_linear.SPECS + mc2_experts.SPECS, ids=lambda spec: spec.name)
def test_the_rule_passes_forward_and_backward(spec):
    (check,) = check_layouts([spec.name], meshes=["3", "2x2"], effort=0.04, seed=1).layouts
    assert [finding.message for finding in check.findings] == []
    assert check.total("sound") and bool(check.total("gradients")) == spec.differentiable


@pytest.mark.parametrize(
    "method",
    ["", "def get_expand_impl(self, *args): return super(Mine.__base__, self).get_expand_impl(*args)\n"
     "    def gradient_hints(self, *args): return super(Mine.__base__, self).gradient_hints(*args)"],
    ids=["unchanged", "written for forward only"],
)  # fmt: skip
def test_a_right_rule_file_passes(write, method):
    check = replayed(write, "MatmulAllReduce", method=method)
    assert not check.findings and check.total("gradients")


FAULTS = {
    "bias on every rank of a pending sum": ("AllGatherLinear", "pass", "def get_expand_impl(self, *args): pass"),
    "a bias that does not lie as n does": ("LinearReduceScatter", unchecked("bias"), ""),
    "the group major, not minor": ("MatmulAllToAll", "def scattered(self, n, axes, _): return (self.axis, *axes)", ""),
    "uneven blocks": ("AllToAllMatmul", "def check_even(self, *args): pass", ""),
    "a group that is not innermost": (
        "AllGatherLinear",
        "def without_group(self, axes, _): return super().without_group((*sorted(axes, key=self.axis.__eq__),), _)",
        "",
    ),
    "scales that lie anywhere": ("AllGatherQuantMatmul", "def check_scale(self, *args): pass", ""),
    "a norm's residual that lies anywhere": ("MatmulAllReduceAddRmsNorm", unchecked("residual"), ""),
    "a whole gradient that backward never asked for": (
        "MatmulAllReduce",
        "pass",
        "def gradient_hints(self, *args): return type(super().gradient_hints(*args))()",
    ),
    "experts that lie anywhere": ("AllToAllVGroupedMatmul", unchecked("experts"), ""),
    "a pending sum over k forgotten": (
        "GroupedMatmulAllToAllV",
        "def output(self, shape, dims, summed=()): return super().output(shape, dims)",
        "",
    ),
    "weights that lie anywhere": ("MoeCombine", unchecked("weights"), ""),
    "tokens apart from their ids": ("MoeDispatch", unchecked("tokens of x"), ""),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_caught(write, fault):
    findings = replayed(write, *FAULTS[fault]).findings
    assert findings and all(each.blame == "layout" and each.kind != "nothing-checked" for each in findings)


def test_a_dimension_may_be_a_multiple_of_a_name():
    assert tensor("m 2*k").dims == ("m", "k")
    with pytest.raises(UsageError, match="whole factors"):
        tensor("m*k")

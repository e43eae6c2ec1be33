"""A rule is asked every call that its golden takes, and not only those that a sample shows."""

import shlex
from typing import Literal

import pytest
import torch

from hyper_parallel.verify import OpSpec, Sample, UsageError, check_layouts, list_calls, tensor
from hyper_parallel.verify.specs.derived import derive, in_pairs

RULE = """
import torch
import torch.distributed as dist
from hyper_parallel import DistributedOp, DTensor, distributed_operator
from hyper_parallel.collectives import all_reduce
from hyper_parallel.verify import OpSpec, Sample, tensor

def golden(x, dim=-1, *, mode="softmax", scale=1.0):
    x = x if scale == 1 else x * scale
    return x.softmax(dim) if mode == "softmax" else x.log_softmax(dim) if mode == "log" else None

class Rule(DistributedOp):
    def preprocess(self, args, kwargs):
        x, dim = args[0], {dim}
        size, options = x.shape[dim], (kwargs.get("mode", "softmax"), {scale})
        return (x.to_local(),), {{}}, [x.layout, dim, size, *options]

    def infer_layout(self, values):
        x, dim, size, mode, scale = values
        self._check_partial_inputs([x])
        if isinstance(x.alias_tensor_map[dim], tuple) or {refuses}:
            raise ValueError("one axis, and even shards")
        return (x,), None

    def get_expand_impl(self, func, answer, values):
        layout, dim, size, mode, scale = values
        axis = layout.alias_tensor_map[dim]
        total = lambda t, op="sum": t if axis == "None" else all_reduce(t, {group}, op)

        def kernel(x):
            wide = {wide} * scale
            shifted = wide - {top}
            logs = shifted - total(shifted.exp().sum(dim, keepdim=True)).log()
            return ({result}).to({dtype})

        return kernel

Rule("normalise")
SPEC = OpSpec("normalise", golden, [Sample(tensor("a b"))])
"""
RIGHT = {
    "dim": 'args[1] if len(args) > 1 else kwargs.get("dim", -1)',
    "scale": 'kwargs.get("scale", 1.0)',
    "refuses": "size % x.get_dim_split_num(dim)",
    "group": "layout.mesh.get_group(axis)",
    "wide": "x.double()",
    "top": 'total(wide.detach().amax(dim, keepdim=True), "max")',
    "result": 'logs.exp() if mode == "softmax" else logs',
    "dtype": "x.dtype",
}


@pytest.fixture
def checked(write):
    def checked(meshes=("2",), **changes):
        return check_layouts([write(RULE.format(**RIGHT | changes))], meshes=meshes, effort=0.3)

    return checked


FAULTS = {
    "dim by position only": ({"dim": "args[1] if len(args) > 1 else -1"}, "right by position, wrong by keyword"),
    "dim by keyword only": ({"dim": 'kwargs.get("dim", -1)'}, "right by keyword, wrong by position"),
    "an option ignored": ({"scale": "1.0"}, "with scale="),
    "one value of an enumeration": ({"result": "logs.exp()"}, "with mode='log'"),
    "a wider result": ({"dtype": "torch.promote_types(x.dtype, torch.float32)"}, "with bf16 inputs"),
    "an exponential that overflows": ({"top": "0"}, " values"),
    "a maximum that starts at zero": ({"top": f"{RIGHT['top']}.clamp(min=0)"}, "with very negative values"),
    "a path for whole tiles": ({"result": f"({RIGHT['result']}) * (1 + (size % 48 == 0))"}, "48"),
    "a last dimension of 1": ({"dim": f"min({RIGHT['dim']}, 1) if args[0].ndim < 3 else 1"}, "dimensions"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_that_no_sample_shows_is_found_and_its_cause_is_named(checked, name):
    changes, because = FAULTS[name]
    finding = checked(**changes).findings[0]
    assert finding.kind == "wrong-layout" and because in finding.details["because"]
    _, _, path, _, case = shlex.split(finding.reproduce)
    assert not check_layouts([path], cases=[case]).passed


@pytest.mark.parametrize(
    "changes",
    [{}, {"wide": "x.float()"}, {"refuses": "size % (24 * x.get_dim_split_num(dim))"}],
    ids=["plain", "in fp32", "multiples of 24 only"],
)
def test_a_right_rule_passes(checked, changes):
    report = checked(["2", "3-shuffled", "2x2"], **changes)
    assert report.passed, report.findings[0].message
    assert report.layouts[0].total("gradients") and report.layouts[0].derived_calls > 20


def test_a_kernel_in_half_precision_is_held_to_fp32_and_the_finding_says_so(checked):
    error = checked(wide="x.bfloat16().double()", result=f"({RIGHT['result']}).bfloat16()").findings[0].details["error"]
    assert all(words in error for words in ("got ", "expected ", "largest error", "rounding to bfloat16 would explain"))


def test_a_call_that_raises_is_listed_and_a_slip_is_a_finding(checked):
    report = checked(dim="args[1] if len(args) > 1 else [-1][len(kwargs.keys() & {'dim'})]")
    reasons = [group["reason"] for group in report.layouts[0].account.to_dict()["not_owed"]]
    assert report.passed and any("unsupported" in reason for reason in reasons)
    assert checked(dim=f"typo if 'dim' in kwargs else {RIGHT['dim']}").findings[0].kind == "crash"


def test_a_rank_of_the_job_is_no_place_in_the_mesh(checked):
    shifted = f"({RIGHT['result']}) * (1 + (dist.get_rank() != layout.mesh.get_local_rank(0)))"
    assert checked(["2"], result=shifted).passed
    for mesh in ("2-sub", "3-shuffled"):
        assert "all the job's ranks in order" in checked([mesh], result=shifted).findings[0].details["because"]


def test_calls_come_from_the_signature():
    def golden(x, bias=None, *, how: Literal["up", "down"] = "up", flag: bool = False): ...

    sample = Sample(tensor("a b"))
    spec = OpSpec("op", golden, [sample])
    calls = {str(call) for call in (*derive(spec, sample, ()), *in_pairs(spec, sample))}
    x = "tensor('a b')"
    assert {f"x={x}", f"{x}, how='down'", f"{x}, tensor('b')", f"{x}, how='down', flag=True"} <= calls
    assert {"tensor('b0 b1 b2 a b')", f"tensor('a b', {torch.bfloat16})", "tensor('a 16*b')"} <= calls


def test_an_operators_calls_are_listed_under_the_numbers_that_cases_use():
    calls = {each.call: each for each in list_calls("topk")}
    by_alias = next(each for call, each in calls.items() if "axis=" in call and call.startswith("topk(tensor('a b'),"))
    assert check_layouts(["topk"], cases=[f"2/{by_alias.number}/even/_/_,_"]).passed
    with pytest.raises(UsageError, match="Did you mean topk"):
        list_calls("topkk")


def test_an_option_that_truncates_is_found_though_the_operator_is_exact_on_integers(write):
    source = """
    from hyper_parallel import DistributedOp
    from hyper_parallel.verify import OpSpec

    class DoubleDistributedOp(DistributedOp):
        def infer_layout(self, layouts, extra_args):
            if set(layouts[0].partial) - {None, "sum"}:
                raise ValueError("sums only")
            return layouts[0]

    SPEC = OpSpec("double", lambda x, whole=False: 2 * (x.trunc() if whole else x), [(4, 6)], exact=True)
    """
    (finding,) = check_layouts([write(source)], meshes=["2"], effort=0.1).findings
    assert "whole=True" in finding.details["because"]


OWN_KERNEL = """
from hyper_parallel import DistributedOp, distributed_operator
from hyper_parallel.verify import OpSpec, Sample, tensor

@distributed_operator("centre")
def centre(x):
    return x - x.mean(-1, keepdim=True)

class Rule(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        self._check_partial_inputs(layouts)
        if len(layouts[0].tensor_map) < 2 or layouts[0].tensor_map[{whole}] != -1:
            raise ValueError("rows must be whole")
        return layouts[0]

Rule("centre")
SPEC = OpSpec("centre", lambda x: x - x.mean(1, keepdim=True), [Sample(tensor("a b"))], call=centre)
"""


@pytest.mark.parametrize(("whole", "passes"), [(-1, True), (1, False)])
def test_where_the_golden_means_another_thing_the_rule_owes_what_the_kernel_gives_on_one_device(write, whole, passes):
    report = check_layouts([write(OWN_KERNEL.format(whole=whole))], meshes=["2"], effort=0.3)
    reasons = [group["reason"] for group in report.layouts[0].account.to_dict()["not_owed"]]
    assert report.passed == passes and any("the kernel differs" in reason for reason in reasons)


SHORT = """
import torch
from hyper_parallel import factor_rule
from hyper_parallel.verify import OpSpec, Sample, tensor

def golden({parameters}):
    {body}

factor_rule("own", {rule!r})
SPEC = OpSpec("own", golden, [Sample({tensors})])
"""


@pytest.mark.parametrize(
    ("rule", "passes"), [("m n, n -> m n; writes(1); no_broadcast", True), ("m^ n, n -> m n", False)]
)
def test_an_input_that_the_golden_writes_to_is_judged_as_an_output_is(write, rule, passes):
    body = "total.add_(x.detach().sum(0)); return 2 * x"
    source = SHORT.format(parameters="x, total", body=body, rule=rule, tensors='tensor("m n"), tensor("n")')
    report = check_layouts([write(source)], meshes=["2", "2x2"], effort=0.3)
    assert report.layouts[0].total("sound") > 1
    assert [each.title for each in report.findings] == ["an input is not left as one device leaves it"] * (not passes)


@pytest.mark.parametrize("turns_rows", ["shift < 1", "shift >= x.shape[1] + 9"])
@pytest.mark.parametrize(("rule", "passes"), [("m^ n^ -> m n", True), ("m n^ -> m n", False)])
def test_any_integer_is_tried_below_one_and_past_the_lengths(write, turns_rows, rule, passes):
    body = f"return x.roll(1, int(not ({turns_rows})))"
    source = SHORT.format(parameters="x, shift=1", body=body, rule=rule, tensors='tensor("m n")')
    assert check_layouts([write(source)], meshes=["2"], effort=0.3).passed == passes


@pytest.mark.parametrize(("rule", "passes"), [("..., ... -> ...", True), ("..., ... -> ...; linear(0, 1)", False)])
def test_an_operator_that_saturates_is_not_linear(write, rule, passes):
    body = "limit = torch.finfo(torch.float16).max; return (x + y).clamp(-limit, limit)"
    source = SHORT.format(parameters="x, y", body=body, rule=rule, tensors='tensor("m n"), tensor("m n")')
    assert check_layouts([write(source)], meshes=["2"], effort=0.3).passed == passes


def test_ties_that_are_not_tried_are_listed(write):
    body = "return x.topk(2).indices"
    source = SHORT.format(parameters="x", body=body, rule="m n^ -> m _", tensors='tensor("m 9")')
    report = check_layouts([write(source)], meshes=["2"], effort=0.3)
    assert report.passed and "ties, where the golden does not settle them by place" in str(
        report.layouts[0].account.to_dict()
    )


@pytest.mark.parametrize(("rule", "passes"), [("m^ n^ -> m n", True), ("m n^ -> m n", False)])
def test_an_integer_is_tried_past_a_length_that_the_sample_fixes(write, rule, passes):
    body = "return x.roll(1, int(step <= max(x.shape[1], 50)))"
    source = SHORT.format(parameters="x, step=1", body=body, rule=rule, tensors='tensor("m 64")')
    assert check_layouts([write(source)], meshes=["2"], effort=0.3).passed == passes

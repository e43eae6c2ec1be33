"""Faults in subclasses of the built-in rules for fused operators with a bias, a norm, scales or experts."""

from collections.abc import Iterator

from .case import LAYOUT, Case, Form
from .labels import labelled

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


def unchecked(what):
    return f"def check_alike(self, what, *rest): {what!r} in what or super().check_alike(what, *rest)"


#: The operator, a method of its ``Call``, and a method of its rule.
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


def cases() -> Iterator[Case]:
    for name, (operator, lax, method) in FAULTS.items():
        source = HEADER.format(name=operator, lax=lax, method=method)
        yield labelled(name, Form.RULE, source, LAYOUT, "crash")  # pieces that a lax rule accepts may not fit

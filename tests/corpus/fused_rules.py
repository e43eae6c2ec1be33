"""Rules for the fused operators, as subclasses of the built-in ones."""

from collections.abc import Iterator

from tests.helpers import ROOT

from . import family_rule_faults, scatter_rule_faults
from .case import LAYOUT, Case, Form, Kind


def _rule(head: str, lines: tuple[str, ...]) -> str:
    imports = "from hyper_parallel import DTensor, collectives"
    return "\n    ".join([f"{scatter_rule_faults.HEADER}{imports}\nclass {head}:", *lines])


def gather(*lines: str) -> str:
    return _rule("AllGatherMatmulDistributedOp(Gather)", lines)


def scatter(*lines: str) -> str:
    return _rule("MatmulReduceScatterDistributedOp(Scatter)", lines)


def inferring(*, before: str = "pass", after: str = "pass") -> tuple[str, ...]:
    """``values`` are x1, x2, trans_x2, and for the gather gather_output; then the group's axis."""
    steps = ("x1, x2 = values[:2]", before, "out, _ = super().infer_layout(values)", after, "return out, None")
    return ("def infer_layout(self, values):", *(f"    {step}" for step in steps))


def refusing(condition: str) -> tuple[str, ...]:
    return inferring(before=f"if {condition}: raise ValueError('not these inputs')")


def unfused_scatter(axis: str, product: str = "x1 @ (x2.t() if trans_x2 else x2)") -> str:
    return scatter(
        "def get_expand_impl(self, func, result, values):",
        "    mesh, axis = values[0].mesh, values[3]",
        f"    group = mesh.get_group({axis})",
        f"    return lambda x1, x2, *_, trans_x2, **__: collectives.reduce_scatter({product}, group)",
    )


def family(operator: str, method: str = "") -> str:
    return family_rule_faults.HEADER.format(name=operator, lax="pass", method=method)


_ROWS_IN_MESH_ORDER = (
    "m, n = out.tensor_map; out.set_tensor_map((tuple(sorted(m, reverse=True)) if isinstance(m, tuple) else m, n))"
)
_K_AS_IN_X1 = (
    "k = x1.tensor_map[1]; swapped = values[2] and isinstance(k, tuple) and x2.tensor_map[1] == k[::-1]; "
    "values = [x1, x2(x2.alias_tensor_map[0], x1.alias_tensor_map[1]) if swapped and not x2.is_partial() else x2, "
    "*values[2:]]"
)
_DEFAULT_HINTS = "def gradient_hints(self, *args): return super(Gather, self).gradient_hints(*args)"
_UPSTREAMS_WRAP = (
    "def wrap_output(self, output, layouts):",
    "    return DTensor.from_local(output, layouts[0].mesh, layouts[0].placements)",
)

FAULTS = {
    Kind.JOINT_ORDER: {"the scatter's rows in mesh order": scatter(*inferring(after=_ROWS_IN_MESH_ORDER))},
    Kind.OPERAND_ORDERS: {"the gather ignores k's order if x2 is transposed": gather(*inferring(before=_K_AS_IN_X1))},
    Kind.WRONG_GROUP: {
        "the gather trusts its group": (ROOT / "examples" / "unchecked_group_rule.py").read_text(),
        "the scatter finds its group by size": unfused_scatter("mesh.mesh_shape.index(mesh.size(axis))"),
    },
    Kind.PARTIAL_DROPPED: {
        "the gather drops k's Partial under two flags": gather(
            *inferring(after="if values[2] and not values[3]: out[0].reset_partial()")
        ),
    },
    Kind.OUTPUT_RANK: {
        "the gather's empty output has a 2-D layout": gather(
            *inferring(before="values = [*values[:3], True, *values[4:]]")
        ),
    },
}
RIGHT = {
    Kind.JOINT_ORDER: {
        "the gather refuses joint rows": gather(*refusing("isinstance(x1.tensor_map[0], tuple)")),
        "the group minor": family("MatmulAllToAll"),
    },
    Kind.OPERAND_ORDERS: {"the scatter refuses a joint k": scatter(*refusing("isinstance(x1.tensor_map[1], tuple)"))},
    Kind.WRONG_GROUP: {
        "the scatter, unfused": unfused_scatter("axis"),
        "the gather takes the last axis only": gather(*refusing("values[4] != x1.alias_name[-1]")),
    },
    Kind.PARTIAL_DROPPED: {"a pending sum over k kept": family("GroupedMatmulAllToAllV")},
    Kind.TERM_ON_EVERY_RANK: {"a bias once in a pending sum": family("AllGatherLinear")},
    Kind.UNEVEN: {"even blocks": family("AllToAllMatmul")},
    Kind.OUTPUT_RANK: {
        "the gather always returns its rows": gather(*refusing("not values[3]")),
        "the gather builds its empty output's layout anew": gather(
            *inferring(after="out = out if values[3] else (out[0], x2('None'))")
        ),
    },
    Kind.CACHE: {"outputs wrapped as upstream does": scatter(*_UPSTREAMS_WRAP)},
    Kind.GRADIENT: {
        "the gather, written for forward only": gather(_DEFAULT_HINTS),
        "a whole gradient that backward asked for": family("MatmulAllReduce"),
    },
    Kind.MISPLACED: {
        "tokens beside their ids": family("MoeDispatch"),
        "weights beside their tokens": family("MoeCombine"),
        "a bias that lies as n does": family("LinearReduceScatter"),
        "scales beside their rows": family("AllGatherQuantMatmul"),
    },
}


def cases() -> Iterator[Case]:
    for table, blame in ((FAULTS, LAYOUT), (RIGHT, None)):
        for kind, sources in table.items():
            for name, source in sources.items():
                yield Case(name, Form.RULE, kind, source, blame)

"""The rules of the MoE operators.

How many rows reach an expert depends on the routing, and a layout cannot. So the experts' side is a tensor of buffers:
each rank's has a fixed number of rows, and they lie end to end, sharded as the tokens are. The group is the innermost
axis of the tokens; each place on their other axes has its own exchange::

    tokens over (dp, ep), group ep      rank (0,0) (0,1) (1,0) (1,1)
                             has experts       0-3   4-7   0-3   4-7
                    buffer has tokens of      0, 1  0, 1  2, 3  2, 3
"""

from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Axes
from hyper_parallel.core.shard.ops.fused_rule import Call, FusedRule
from hyper_parallel.core.shard.ops.fused_shapes import check_combine, check_dispatch, check_norm, grouped_sizes


class GroupedMatmulAllToAllVDistributedOp(FusedRule):
    """The group alone shards the experts. Other axes may shard the rows, k or n, as in a matmul."""

    operand_names = ("x", "weight")
    rank_local = ("send_counts", "recv_counts")

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        transposed, capacity = call.options["trans_weight"], call.options["capacity"]
        first, second = call.unpacked("x", -1), call.unpacked("weight", -1 if transposed else -2)
        experts, columns = grouped_sizes(first, second, transposed)
        if capacity is None:
            raise ValueError("a DTensor's shape cannot depend on the counts: give capacity, the rows for each rank")
        call.check_scale("x", first)
        call.check_scale("weight", second)
        (rows, k1), (owners, *matrix) = call.dims("x"), call.dims("weight")
        k2, n = reversed(matrix) if transposed else matrix
        call.gathered(first[0], rows, "rows of x")
        call.check_alike("the experts of weight", owners, (call.axis,), "the group says")
        call.check_even(experts, owners, "experts")
        call.check_alike("weight's k", k2, k1, "x's")
        return (call.output((capacity * call.count(rows), columns), (rows, n), k1),)


class AllToAllVGroupedMatmulDistributedOp(GroupedMatmulAllToAllVDistributedOp):
    """Also returns the rows that arrived."""

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        (product,) = super().outputs(call)
        rows = call.options["capacity"] * call.count(call.dims("x")[0])
        return product, call.output((rows, call.shapes["x"][1]), call.dims("x"))


def _buffers(call: Call) -> tuple[Axes, int]:
    """The axes of the tokens, and the rows of all buffers. Tokens may be uneven within a group, but not between two."""
    (tokens, top_k), (axes, choices) = call.shapes["expert_ids"], call.dims("expert_ids")
    experts, size = call.options["num_experts"], call.count((call.axis,))
    call.check_even(tokens, call.without_group(axes, "the tokens"), "tokens")
    call.check_even(experts, (call.axis,), "experts")
    if choices:
        raise ValueError("each token's row of expert_ids must be whole")
    return axes, tokens * size * min(experts // size, top_k)


class MoeDispatchDistributedOp(FusedRule):
    """Other axes may shard H, unless each token's scale has to be found."""

    operand_names = ("x", "expert_ids")

    def outputs(self, call: Call) -> tuple[Layout | None, ...]:
        experts, quantise = call.options["num_experts"], call.options["quantise"]
        check_dispatch(call.shapes["x"], call.shapes["expert_ids"], experts)
        (axes, rows), (own, columns) = _buffers(call), call.dims("x")
        call.check_alike("the tokens of x", own, axes, "those of expert_ids")
        if quantise and columns:
            raise ValueError("a token's scale depends on all of it, so with quantise=True no axis may shard H")
        counts = call.output((experts * call.count(axes) // call.count((call.axis,)),), (axes,))
        scales = call.output((rows,), (axes,)) if quantise else None
        return call.output((rows, call.shapes["x"][1]), (axes, columns)), counts, scales, None


class MoeCombineDistributedOp(FusedRule):
    """Takes rows that lie as dispatch left them, and returns tokens that lie as expert_ids does."""

    operand_names: tuple[str, ...] = ("rows", "expert_ids", "weights")
    rank_local = ("state",)

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        check_combine(call.shapes["rows"], call.shapes["expert_ids"], call.shapes["weights"])
        axes, _ = _buffers(call)
        (length, width), (own, columns) = call.shapes["rows"], call.dims("rows")
        call.check_alike("rows", own, axes, "the tokens of expert_ids")
        call.check_even(length, axes, "rows")
        for dim, (found, wanted) in enumerate(zip(call.dims("weights"), (axes, ()))):
            call.check_alike(f"dimension {dim} of weights", found, wanted, "that of expert_ids")
        return (call.output((call.shapes["expert_ids"][0], width), (axes, columns)),)


class MoeCombineAddRmsNormDistributedOp(MoeCombineDistributedOp):
    """The norm needs each token whole."""

    operand_names = ("rows", "expert_ids", "weights", "residual", "gamma")

    def outputs(self, call: Call) -> tuple[Layout, ...]:
        (total,), (tokens, _) = super().outputs(call), call.dims("expert_ids")
        check_norm(
            (call.shapes["expert_ids"][0], call.shapes["rows"][1]), call.shapes["residual"], call.shapes["gamma"]
        )
        call.check_alike("the tokens of residual", call.dims("residual")[0], tokens, "those of expert_ids")
        if any(call.dims(name)[-1] for name in ("rows", "residual", "gamma")):
            raise ValueError("the norm needs each token whole, so no axis may shard H")
        return total, total


AllToAllVGroupedMatmulDistributedOp("AllToAllVGroupedMatmul")
AllToAllVGroupedMatmulDistributedOp("AllToAllVQuantGroupedMatmul")
GroupedMatmulAllToAllVDistributedOp("GroupedMatmulAllToAllV")
GroupedMatmulAllToAllVDistributedOp("QuantGroupedMatmulAllToAllV")
MoeDispatchDistributedOp("MoeDispatch")
MoeCombineDistributedOp("MoeCombine")
MoeCombineAddRmsNormDistributedOp("MoeCombineAddRmsNorm")

"""The layout rule of MatmulReduceScatter: multiply, then sum over one mesh axis and split the rows along it."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.dtensor.base import Args, Kwargs
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.shard.ops.fused_matmul import (
    GroupValues,
    Operands,
    check_options,
    distributed_shape,
    group_axis_name,
)
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp

__all__ = ["MatmulReduceScatterDistributedOp"]

_OPTIONS = ("reduce_op", "bias", "comm_turn", "trans_input", "trans_x2")


def _normalize_mrs_args(
    x1: Any,
    x2: Any,
    group: Any = None,
    world_size: int | None = None,
    reduce_op: str = "sum",
    bias: Any = None,
    comm_turn: int = 0,
    trans_input: bool = False,
    trans_x2: bool = False,
) -> tuple[Args, Kwargs]:
    """Every argument by position, with its default."""
    return (x1, x2, group, world_size, reduce_op, bias, comm_turn, trans_input, trans_x2), {}


class MatmulReduceScatterDistributedOp(DistributedOp):
    """Returns ``x1 @ x2``, with the group's axis moved from k to m.

    The scatter splits the rows that a rank already has, so the group becomes the *minor* axis of m.
    Any other axis that shards k leaves the product Partial::

        x1: m over dp, k over tp, group tp      rank (0,0) (0,1) (1,0) (1,1)
                                      holds rows      01    01    23    23
        output: m over (dp, tp)                        0     1     2     3
    """

    operand_names = ("x1", "x2")

    def preprocess(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, list[Any]]:
        (x1, x2, group, world_size, *rest), _ = _normalize_mrs_args(*args, **kwargs)
        options = dict(zip(_OPTIONS, rest))
        check_options(**{name: options[name] for name in ("reduce_op", "bias", "comm_turn", "trans_input")})
        rows = distributed_shape(x1, x2, options["trans_x2"])[0]
        axis_name = group_axis_name(x1.device_mesh, group, x1.layout.sharding.dims[1])
        values = [x1.layout, x2.layout, options["trans_x2"], axis_name, world_size, rows]
        return (x1.to_local(), x2.to_local(), axis_name if group is None else group, world_size), options, values

    def infer_layout(self, cache_values: Sequence[Any], *_: Any) -> tuple[Layout, None]:
        """From ``[x1, x2, trans_x2]`` and then, if known, the group's axis, world_size and rows."""
        x1, x2, trans_x2, *given = cache_values
        self._check_partial_inputs([x1, x2])
        operands = Operands.read(x1, x2, trans_x2)
        if not operands.k1:
            raise ValueError("x1 k-dim (dim 1) must be Shard on the group, or the sum would count the product again")
        if operands.k1 != operands.k2:
            raise ValueError(
                f"x2 dim {int(trans_x2)} (k) layout must match x1's, but k is sharded by "
                f"{operands.named(operands.k1)} in x1 and by {operands.named(operands.k2)} in x2"
            )
        # Without a group, answer as upstream does: trust that it is the axis that shards k.
        group = GroupValues(*given) if given else GroupValues(x1.alias_name[operands.k1[-1]])
        axis = operands.group_axis(group.axis_name, group.world_size)
        if axis not in operands.k1:
            raise ValueError(f"the group {group.axis_name!r} must shard k, which {operands.named(operands.k1)} shards")
        rows = (*operands.m, axis)
        operands.check_rows(group.rows, rows)
        return operands.output(rows, operands.n, summed=tuple(other for other in operands.k1 if other != axis)), None


MatmulReduceScatterDistributedOp("MatmulReduceScatter")

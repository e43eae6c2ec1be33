"""The layout rule of AllGatherMatmul: gather x1's rows over one mesh axis, then multiply by x2."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.dtensor.base import Args, GradientHints, Kwargs
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Axes
from hyper_parallel.core.shard.ops.fused_matmul import (
    GroupValues,
    Operands,
    check_options,
    distributed_shape,
    group_axis_name,
)
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp

__all__ = ["AllGatherMatmulDistributedOp"]

_OPTIONS = ("bias", "gather_index", "gather_output", "comm_turn", "trans_input", "trans_x2")


def _normalize_agm_args(
    x1: Any,
    x2: Any,
    group: Any = None,
    world_size: int | None = None,
    bias: Any = None,
    gather_index: int = 0,
    gather_output: bool = True,
    comm_turn: int = 0,
    trans_input: bool = False,
    trans_x2: bool = False,
) -> tuple[Args, Kwargs]:
    """Every argument by position, with its default."""
    return (x1, x2, group, world_size, bias, gather_index, gather_output, comm_turn, trans_input, trans_x2), {}


class AllGatherMatmulDistributedOp(DistributedOp):
    """Returns ``(x1 @ x2, x1)``, both with the group's axis taken out of the sharding of m.

    The gather joins neighbouring blocks of rows, so the group must be the innermost axis of m.
    Other axes of m stay, and an axis that shards k leaves the product Partial::

        x1: m over (dp, tp), group tp       rank (0,0) (0,1) (1,0) (1,1)
                                  holds rows       0     1     2     3
        both outputs: m over dp                   01    01    23    23
    """

    operand_names = ("x1", "x2")

    def preprocess(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, list[Any]]:
        (x1, x2, group, world_size, *rest), _ = _normalize_agm_args(*args, **kwargs)
        options = dict(zip(_OPTIONS, rest))
        check_options(**{name: options[name] for name in ("bias", "gather_index", "comm_turn", "trans_input")})
        rows = distributed_shape(x1, x2, options["trans_x2"])[0]
        axis_name = group_axis_name(x1.device_mesh, group, x1.layout.sharding.dims[0])
        values = [x1.layout, x2.layout, options["trans_x2"], options["gather_output"], axis_name, world_size, rows]
        return (x1.to_local(), x2.to_local(), axis_name if group is None else group, world_size), options, values

    def infer_layout(self, cache_values: Sequence[Any], *_: Any) -> tuple[tuple[Layout, Layout], None]:
        """From ``[x1, x2, trans_x2, gather_output]`` and then, if known, the group's axis, world_size and rows."""
        x1, x2, trans_x2, gather_output, *group = cache_values
        self._check_partial_inputs([x1, x2])
        operands = Operands.read(x1, x2, trans_x2)
        if operands.k1 != operands.k2:
            raise ValueError(
                f"x1's k-dim placement must match x2's, but k is sharded by {operands.named(operands.k1)} "
                f"in x1 and by {operands.named(operands.k2)} in x2"
            )
        rows = _rows_after_gather(operands, GroupValues(*group)) if group else _rows_without_group(operands)
        product = operands.output(rows, operands.n, summed=operands.k1)
        # Without gather_output the kernel returns a 1-D empty tensor.
        gathered = operands.output(rows, operands.k1) if gather_output else x1("None")
        return (product, gathered), None

    def gradient_hints(self, infer_result: Any, cache_values: Sequence[Any]) -> GradientHints:
        return GradientHints(redundant_axes=tuple(range(cache_values[0].mesh.ndim)), same_graph=True)


def _rows_after_gather(operands: Operands, group: GroupValues) -> Axes:
    axis = operands.group_axis(group.axis_name, group.world_size)
    if axis not in operands.m:
        raise ValueError(f"the group {group.axis_name!r} must shard x1's rows, or the gather would repeat them")
    sizes = operands.mesh.mesh_shape
    if sizes[axis] > 1 and any(sizes[minor] > 1 for minor in operands.m[operands.m.index(axis) + 1 :]):
        raise ValueError(
            f"the group {group.axis_name!r} must be the innermost axis of x1's rows, "
            f"which are jointly sharded by {operands.named(operands.m)}"
        )
    operands.check_rows(group.rows, operands.m)
    return tuple(other for other in operands.m if other != axis)


def _rows_without_group(operands: Operands) -> Axes:
    """Upstream's answer: trust that the group is whichever axis shards m."""
    if len(operands.m) > 1:
        raise ValueError(f"x1's rows are jointly sharded by {operands.named(operands.m)}, and the group is unknown")
    return ()


AllGatherMatmulDistributedOp("AllGatherMatmul")

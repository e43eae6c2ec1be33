"""What the rules of the fused matmuls share: reading (m, k) @ (k, n), the group's axis, and the limits on a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Axes, Shape, Sharding, split_count
from hyper_parallel.core.shard.ops.parallel_ops_register import SHAPE_FUNCTIONS


class Operands(NamedTuple):
    """The mesh axes that shard each dimension, major first."""

    mesh: DeviceMesh
    m: Axes
    k1: Axes
    k2: Axes
    n: Axes

    @staticmethod
    def read(x1: Layout, x2: Layout, trans_x2: bool) -> "Operands":
        first, second = x1.sharding.dims, x2.sharding.dims
        if len(first) != 2 or len(second) != 2:
            raise ValueError("x1 and x2 must both be 2-D")
        k2, n = reversed(second) if trans_x2 else second
        return Operands(x1.mesh, first[0], first[1], k2, n)

    def named(self, axes: Axes) -> str:
        return "(" + ", ".join(self.mesh.axis_names[axis] for axis in axes) + ")" if axes else "no axis"

    def group_axis(self, name: str | None, world_size: int | None) -> int:
        if name is None:
            raise ValueError("no group was given, and the layouts imply none")
        axis = self.mesh.axis_index(name)
        if world_size not in (None, self.mesh.mesh_shape[axis]):
            raise ValueError(f"world_size is {world_size}, but axis {name!r} has {self.mesh.mesh_shape[axis]} ranks")
        return axis

    def check_rows(self, rows: int | None, axes: Axes) -> None:
        """The collective needs blocks of equal size."""
        count = split_count(axes, self.mesh.mesh_shape)
        if rows is not None and rows % count:
            raise ValueError(f"{rows} rows do not divide evenly among the {count} ranks of {self.named(axes)}")

    def output(self, rows: Axes, columns: Axes, summed: Axes = ()) -> Layout:
        both = tuple(axis for axis in rows if axis in columns)
        if both:
            raise ValueError(f"{self.named(both)} would shard both dimensions of the output")
        partial = tuple("sum" if axis in summed else None for axis in range(self.mesh.ndim))
        return Layout.from_sharding(self.mesh, Sharding((rows, columns), partial))


class GroupValues(NamedTuple):
    """The cache values that follow upstream's. With them a rule validates the group, and without them it cannot."""

    axis_name: str | None
    world_size: int | None = None
    rows: int | None = None


def group_axis_name(mesh: DeviceMesh, group: Any, likely: Axes) -> str | None:
    """The mesh axis that a group spans. With no group, the innermost of the ``likely`` axes."""
    if group is None:
        innermost = [axis for axis in likely if mesh.mesh_shape[axis] > 1] or likely
        return mesh.axis_names[innermost[-1]] if innermost else None
    if isinstance(group, str):
        if group not in mesh.axis_names:
            raise ValueError(f"group {group!r} is no axis of the mesh")
        return group
    names = mesh.axes_spanned_by(group)
    if not names:
        raise ValueError("the process group is no axis of the mesh; use an axis name or mesh.get_group(name)")
    return max(names, key=lambda name: mesh.axis_index(name) in likely)


def product_shape(first: Sequence[int], second: Sequence[int], trans_x2: bool) -> tuple[int, int, int]:
    """m, k and n."""
    if len(first) != 2 or len(second) != 2:
        raise ValueError(f"x1 and x2 must both be 2-D, not {tuple(first)} and {tuple(second)}")
    k, n = reversed(second) if trans_x2 else second
    if first[1] != k:
        raise ValueError(f"x1 {tuple(first)} and x2 {tuple(second)} differ in k (trans_x2={trans_x2})")
    return first[0], k, n


def distributed_shape(x1: Any, x2: Any, trans_x2: bool) -> Shape:
    if not (isinstance(x1, DTensorBase) and isinstance(x2, DTensorBase)):
        raise ValueError("x1 and x2 must both be DTensors; wrap a plain tensor with distribute_tensor")
    return product_shape(x1._shape, x2._shape, trans_x2)


def check_options(**options: Any) -> None:
    """The vendor's kernels implement one value of each of these."""
    supported = {"gather_index": 0, "comm_turn": 0, "trans_input": False, "reduce_op": "sum"}
    if options.pop("bias") is not None:
        raise ValueError("bias must be None; add it to the result")
    for name, value in options.items():
        if value != supported[name]:
            raise ValueError(f"{name} must be {supported[name]!r}, not {value!r}")


def _checked_sizes(x1: Any, x2: Any, group: Any, world_size: int | None, trans_x2: bool, scatters: bool) -> Shape:
    """m, k and n. A rule written for upstream sees no sizes, and blocks of unequal size would hang the ranks."""
    sizes = distributed_shape(x1, x2, trans_x2)
    if x1.dtype != x2.dtype:
        raise ValueError(f"x1 and x2 must have the same dtype, not {x1.dtype} and {x2.dtype}")
    operands = Operands.read(x1.layout, x2.layout, trans_x2)
    name = group_axis_name(operands.mesh, group, operands.k1 if scatters else operands.m)
    axis = operands.group_axis(name, world_size)
    operands.check_rows(sizes[0], (*operands.m, axis) if scatters and axis not in operands.m else operands.m)
    return sizes


def _gather_shapes(x1: Any, x2: Any, group: Any, world_size: int | None, **options: Any) -> list[Shape | None]:
    m, k, n = _checked_sizes(x1, x2, group, world_size, options.get("trans_x2", False), scatters=False)
    return [(m, n), (m, k) if options.get("gather_output", True) else (0,)]


def _scatter_shapes(x1: Any, x2: Any, group: Any, world_size: int | None, **options: Any) -> list[Shape | None]:
    m, _, n = _checked_sizes(x1, x2, group, world_size, options.get("trans_x2", False), scatters=True)
    return [(m, n)]


SHAPE_FUNCTIONS.update(AllGatherMatmul=_gather_shapes, MatmulReduceScatter=_scatter_shapes)

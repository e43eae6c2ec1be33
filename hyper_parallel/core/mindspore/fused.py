"""``mindspore.ops.all_gather_matmul`` and ``matmul_reduce_scatter`` on DTensors and plain tensors, with gradients."""

from dataclasses import dataclass
from typing import Any

from hyper_parallel.core.dtensor.base import DTensorBase, find_dtensors
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.shard.errors import RefusalError
from hyper_parallel.core.shard.ops.fused_matmul import check_options, group_axis_name, product_shape
from hyper_parallel.platform.mindspore import fused
from hyper_parallel.platform.mindspore.groups import as_group
from hyper_parallel.platform.mindspore.tensors import Tensor

#: By primitive, the dimension of x1 that the group shards.
_GROUP_DIM = {"AllGatherMatmul": 0, "MatmulReduceScatter": 1}


def fused_matmul(
    name: str, input: Any, x2: Any, group: Any = None, world_size: int | None = None, **options: Any
) -> Any:
    """``group`` is a mesh axis name, a group's name or a torch process group."""
    if not (isinstance(input, Tensor) and isinstance(x2, Tensor)):
        raise TypeError(f"x1 and x2 must both be MindSpore tensors, not {type(input)} and {type(x2)}")
    operands = find_dtensors((input, x2))
    if not operands:
        return _Kernel(name)(input, x2, group, world_size, **options)
    mesh, dims = operands[0].device_mesh, operands[0].layout.sharding.dims
    likely = dims[_GROUP_DIM[name]] if len(dims) == 2 else ()
    if group is None:
        group = group_axis_name(mesh, None, likely)
    elif group not in mesh.axis_names:
        group = _axis_of(name, group, mesh, likely)
    if world_size is None and group is not None:
        world_size = mesh.size(group)
    even = all(each.layout.sharding.is_even(each._shape, mesh.mesh_shape) for each in operands)
    return DTensorBase._dispatch(_Kernel(name, mesh, even), (input, x2, group, world_size), options)


def _axis_of(name: str, group: Any, mesh: DeviceMesh, likely: tuple[int, ...]) -> str:
    try:
        ranks = list(as_group(group).ranks)
    except ValueError as error:
        raise RefusalError(f"{name}: {error}, or an axis name of mesh {mesh}") from None
    axes = [axis for axis in range(mesh.ndim) if mesh.get_rank_list_along_axis(axis) == ranks]
    if not axes:
        raise RefusalError(f"{name}: group {group!r}, of ranks {ranks}, is no axis of mesh {mesh}")
    return mesh.axis_names[max(axes, key=lambda axis: axis in likely)]


@dataclass(frozen=True)
class _Kernel:
    """The operator on local tensors. It knows the mesh, so that a rule may pass an axis name through."""

    name: str
    mesh: DeviceMesh | None = None
    even: bool = True

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, x1: Tensor, x2: Tensor, group: Any, world_size: int | None = None, **options: Any) -> Any:
        trans_x2, gather_output = options.pop("trans_x2", False), options.pop("gather_output", True)
        check_options(**{"bias": None, **options})
        if x1.dtype != x2.dtype:
            raise ValueError(f"x1 and x2 must have the same dtype, not {x1.dtype} and {x2.dtype}")
        product_shape(x1.shape, x2.shape, trans_x2)
        if self.mesh is not None and group in self.mesh.axis_names:
            members = as_group(self.mesh.get_group(group)) if self.mesh.size(group) > 1 else None
        else:
            members = as_group(group)
        size = 1 if members is None else len(members.ranks)
        if world_size not in (None, size):
            raise ValueError(f"world_size is {world_size}, but the group has {size} ranks")
        peers = fused.Peers(members, self.even)
        if self.name == "AllGatherMatmul":
            return fused.all_gather_matmul(x1, x2, peers, trans_x2, gather_output)
        if x1.shape[0] % size:
            raise ValueError(f"the number of rows of x1, {x1.shape[0]}, does not divide among {size} ranks")
        return fused.matmul_reduce_scatter(x1, x2, peers, trans_x2)

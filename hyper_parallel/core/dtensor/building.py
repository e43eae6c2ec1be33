"""From a caller's placements to a checked layout, for a distributed tensor of any framework."""

from collections.abc import Sequence

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placement_types import Placement
from hyper_parallel.core.dtensor.sharding import Shape
from hyper_parallel.platform.rank_local import RankLocalDict

#: One placement for each mesh axis; or for each tensor dimension an axis name, a tuple of them, or "None".
Placements = Sequence[Placement] | Sequence[str | tuple[str, ...]]

_LAYOUT_CACHE = RankLocalDict("layouts")


def _build_layout(device_mesh: DeviceMesh, placements: Placements, tensor_dim: int) -> Layout:
    """The layout of a tensor with ``tensor_dim`` dimensions. The caller may change it: nobody else holds it."""
    if not isinstance(device_mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh from init_device_mesh, not {type(device_mesh).__name__}")
    if not isinstance(placements, list | tuple):
        raise TypeError(f"placements must be a list with one entry for each mesh axis, not {placements!r}")
    key = (device_mesh, tuple(placements), tensor_dim)
    sharding = _LAYOUT_CACHE.get(key)
    if sharding is None:
        layout = Layout.from_device_mesh(device_mesh)
        if all(isinstance(entry, str | tuple) for entry in placements):
            if len(placements) != tensor_dim:
                raise ValueError(f"{list(placements)} must have an entry for each of {tensor_dim} tensor dimensions")
            layout = layout(*placements)
        else:
            layout.set_placements(placements)
            layout.placement_to_tensor_map(tensor_dim)
        sharding = _LAYOUT_CACHE[key] = layout.sharding
    return Layout.from_sharding(device_mesh, sharding)


def whole_shape(local_shape: Shape, layout: Layout, shape: Sequence[int] | None) -> Shape:
    """The global shape of which this rank holds a part of ``local_shape``."""
    mesh, sharding = layout.mesh, layout.sharding
    if "weighted" in sharding.partial:
        raise ValueError('Partial("weighted") needs a weight for each piece, and only a loss supplies them')
    whole = layout.get_global_shape(local_shape) if shape is None else tuple(shape)
    expected = sharding.local_shape(whole, mesh.mesh_shape, mesh.coordinate)
    if len(whole) != len(local_shape) or expected != local_shape:
        raise ValueError(
            f"a tensor of shape {whole} with placements {list(layout.placements or ())} on mesh {mesh} "
            f"gives rank {mesh.rank} a part of shape {expected}, not {tuple(local_shape)}"
        )
    return whole


def target_layout(tensor: DTensorBase, device_mesh: DeviceMesh | None, placements: Placements | None) -> Layout:
    """Where ``redistribute`` is asked to take a tensor."""
    if placements is None:
        raise TypeError("redistribute(device_mesh, placements) needs the placements")
    layout = _build_layout(tensor.device_mesh if device_mesh is None else device_mesh, placements, len(tensor._shape))
    if layout.mesh != tensor.device_mesh and sorted(layout.rank_list) != sorted(tensor.device_mesh.rank_list):
        raise ValueError(f"cannot redistribute from ranks {tensor.device_mesh.rank_list} to {layout.rank_list}")
    return layout

"""Upstream's mutable ``Layout``, which rules read and build, as a thin cover over a ``Sharding``.

Only ``tensor_map`` and ``partial`` are state. Placements, aliases and ``compact_str`` are derived when
read, so they cannot go stale.
"""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.dtensor import sharding as shardings
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh, MeshDim, find_mesh
from hyper_parallel.core.dtensor.placement_types import Placement, checked_reduce_op
from hyper_parallel.core.dtensor.sharding import Shape, Sharding, TensorMap

__all__ = ["DeviceMesh", "Layout"]

AliasMap = tuple[str | tuple[str, ...], ...]


class Layout:
    """How a tensor lies on a mesh.

    ``tensor_map`` has an entry for each tensor dimension: -1 if it is whole, else the mesh axis that splits
    it, *counted from the last*; a tuple is joint sharding, major axis first. ``partial`` has an entry for
    each mesh axis, in mesh order. Calling a layout makes a new one on its mesh, with nothing pending: on (dp, tp),
    ``layout(("dp", "tp"), "None")`` has tensor_map ``((1, 0), -1)``.
    """

    # Defaults on the class keep copies cheap: every DTensor gets a layout of its own.
    _tensor_map: TensorMap | None = None
    _placements: tuple[Placement, ...] | None = None
    _alias_tensor_map: AliasMap | None = None
    tensor_shape: Shape | None = None
    tensor_stride: Shape | None = None
    tensor_dtype: Any = None

    def __init__(
        self,
        mesh_shape: Sequence[int],
        alias_name: Sequence[str] | None,
        rank_list: Sequence[int] | None = None,
        init_backend: bool = True,
    ) -> None:
        self.mesh = find_mesh(mesh_shape, alias_name, rank_list, init_backend)
        self._partial: list[str | None] = [None] * self.mesh.ndim

    @classmethod
    def from_device_mesh(cls, device_mesh: DeviceMesh) -> "Layout":
        """A blank layout, with no tensor_map yet."""
        layout = cls.__new__(cls)
        layout.mesh = device_mesh
        layout._partial = [None] * device_mesh.ndim
        return layout

    @classmethod
    def from_sharding(cls, device_mesh: DeviceMesh, sharding: Sharding) -> "Layout":
        layout = cls.__new__(cls)
        layout.mesh = device_mesh
        layout._partial = list(sharding.partial)
        layout._tensor_map = shardings.to_tensor_map(sharding)
        return layout

    def __call__(self, *entries: Any) -> "Layout":
        """A new layout on this mesh, from axis names (``"dp", "None"``) or from placements."""
        layout = Layout.from_device_mesh(self.mesh)
        listed = entries[0] if len(entries) == 1 and isinstance(entries[0], list | tuple) else entries
        if listed and isinstance(listed[0], Placement):
            layout.set_placements(listed)
            return layout
        groups = [entry if isinstance(entry, tuple | list) else (entry,) for entry in entries]
        names = [[name for name in group if name != "None"] for group in groups]
        used = [name for group in names for name in group]
        if len(set(used)) != len(used) or not set(used) <= set(self.alias_name):
            raise ValueError(f"{entries} must name axes of mesh {self.mesh}, each at most once")
        dims = tuple(tuple(map(self.mesh.axis_index, group)) for group in names)
        return Layout.from_sharding(self.mesh, Sharding(dims, (None,) * self.mesh.ndim))

    @property
    def sharding(self) -> Sharding:
        """The immutable value of this layout. Raises ValueError if it is incomplete or contradicts itself."""
        if self._tensor_map is None:
            raise ValueError("the layout has no tensor_map yet; call set_tensor_map or placement_to_tensor_map")
        return shardings.from_tensor_map(self._tensor_map, tuple(self._partial))

    def bare_copy(self) -> "Layout":
        """A copy with the same tensor_map and partial, and no tensor metadata."""
        layout = Layout.__new__(Layout)
        layout.mesh = self.mesh
        layout._tensor_map = self._tensor_map
        layout._partial = self._partial[:]
        return layout

    # The mesh

    @property
    def mesh_shape(self) -> Shape:
        """The size of each mesh axis."""
        return self.mesh.mesh_shape

    @property
    def alias_name(self) -> tuple[str, ...]:
        """The name of each mesh axis."""
        return self.mesh.axis_names

    @property
    def rank_list(self) -> tuple[int, ...]:
        """The mesh's ranks, in row-major order."""
        return self.mesh.rank_list

    def get_comm_group_by_axis(self, axis: MeshDim) -> Any:
        """This rank's process group along a mesh axis, for a kernel's collective."""
        return self.mesh.get_group(axis)

    def get_devices_for_axis(self, axis: MeshDim, rank: int) -> list[int]:
        """The ranks in a line with ``rank`` along a mesh axis."""
        return self.mesh.get_devices_for_axis(axis, rank)

    # Three spellings of the sharding

    @property
    def tensor_map(self) -> TensorMap | None:
        """For each dimension: -1, a mesh axis counted from the last, or a tuple of those."""
        return self._tensor_map

    def set_tensor_map(self, tensor_map: Sequence[Any]) -> None:
        """Say how each dimension is sharded. The pending reductions stay."""
        self._tensor_map = tuple(tuple(entry) if isinstance(entry, list) else entry for entry in tensor_map)
        self._placements = self._alias_tensor_map = None

    @property
    def placements(self) -> tuple[Placement, ...] | None:
        """A placement for each mesh axis."""
        if self._placements is not None or self._tensor_map is None:
            return self._placements
        return shardings.to_placements(self.sharding, self.mesh_shape)

    def set_placements(self, placements: Sequence[Placement]) -> None:
        """Record placements. They take effect with ``placement_to_tensor_map``."""
        self._placements = tuple(placements)

    def placement_to_tensor_map(self, dim: int) -> list[Any]:
        """Set tensor_map and partial from the placements, for a tensor of ``dim`` dimensions."""
        if self.placements is None:
            raise ValueError("the layout has no placements yet; call set_placements")
        sharding = shardings.from_placements(self.placements, dim, self.mesh_shape)
        self.set_tensor_map(shardings.to_tensor_map(sharding))
        self._partial = list(sharding.partial)
        return list(shardings.to_tensor_map(sharding))

    def tensor_map_to_placement(self) -> list[Placement]:
        """The placements that tensor_map and partial imply."""
        self._placements = None
        return list(shardings.to_placements(self.sharding, self.mesh_shape))

    @property
    def alias_tensor_map(self) -> AliasMap | None:
        """For each dimension: ``"None"``, a mesh axis's name, or a tuple of names, major first."""
        if self._alias_tensor_map is not None or self._tensor_map is None:
            return self._alias_tensor_map
        return self._build_readable_tensor_map()

    def set_alias_tensor_map(self, alias_tensor_map: Sequence[Any]) -> None:
        self._alias_tensor_map = tuple(alias_tensor_map)

    def _build_readable_tensor_map(self) -> AliasMap:
        names = [tuple(self.alias_name[axis] for axis in axes) or ("None",) for axes in self.sharding.dims]
        return tuple(group if len(group) > 1 else group[0] for group in names)

    @property
    def alias_placements(self) -> AliasMap | tuple[Placement, ...] | None:
        joint = any(isinstance(entry, tuple) for entry in self._tensor_map or ())
        return self.alias_tensor_map if joint else self.placements

    # Pending reductions

    @property
    def partial(self) -> list[str | None]:
        """For each mesh axis: None, or the pending reduction, such as ``"sum"``."""
        return self._partial

    def is_partial(self) -> bool:
        """Whether any reduction is pending."""
        return any(self._partial)

    def get_partial_by_dev_id(self, axis: MeshDim) -> str | None:
        """The reduction that is pending on a mesh axis, or None."""
        return self._partial[self.mesh.axis_index(axis)]

    def set_partial_by_dev_axis(self, axis: MeshDim, op: str | None) -> None:
        """Leave a reduction pending on a mesh axis. Raises ValueError if that axis shards a dimension."""
        op = op and checked_reduce_op(op)
        if op and self._tensor_map is not None and self.is_dev_axis_apply_shard(axis):
            raise ValueError(f"Partial dim must be replicate. Axis {axis!r} already shards {self.alias_tensor_map}")
        self._partial[self.mesh.axis_index(axis)] = op
        if self._tensor_map is not None:
            self._placements = None

    def reset_partial(self) -> None:
        """Leave no reduction pending."""
        for axis in range(self.mesh.ndim):
            self.set_partial_by_dev_axis(axis, None)

    # Queries

    def get_dev_axis_apply_shard_axis(self, axis: MeshDim) -> int | None:
        """The tensor dimension that a mesh axis splits."""
        return self.sharding.dim_of(self.mesh.axis_index(axis))

    def is_dev_axis_apply_shard(self, axis: MeshDim) -> bool:
        """Whether a mesh axis splits any dimension."""
        return self.get_dev_axis_apply_shard_axis(axis) is not None

    def get_dim_split_num(self, dim: int) -> int:
        """Into how many blocks a dimension is cut."""
        return shardings.split_count(self.sharding.dims[dim], self.mesh_shape)

    def get_split_id(self, dim: int) -> int:
        """Which block of a dimension this rank holds."""
        block = 0
        for axis in self.sharding.dims[dim]:
            block = block * self.mesh_shape[axis] + self.mesh.coordinate[axis]
        return block

    def repeat_num(self) -> int:
        """How many ranks hold each block."""
        return self.mesh.size() // shardings.split_count(sum(self.sharding.dims, ()), self.mesh_shape)

    def get_global_shape(self, slice_shape: Sequence[int]) -> Shape:
        """The stated shape, or else the one that even shards of ``slice_shape`` make."""
        even = self.mesh.get_global_shape(slice_shape, shardings.to_tensor_map(self.sharding))
        return even if self.tensor_shape is None else self.tensor_shape

    def set_tensor_meta(self, shape: Sequence[int], stride: Sequence[int] | None = None, dtype: Any = None) -> None:
        """State the global shape. On a layout that a rule returns, it becomes the output's."""
        self.tensor_shape = tuple(shape)
        self.tensor_stride = None if stride is None else tuple(stride)
        self.tensor_dtype = dtype

    def to_dict(self) -> dict[str, Any]:
        return {
            "mesh_shape": self.mesh_shape,
            "tensor_map": shardings.to_tensor_map(self.sharding),
            "interleaved_parallel": "interleaved_parallel" in self.alias_name,
            "alias_name": self.alias_name,
            "rank_list": self.rank_list,
        }

    @property
    def compact_str(self) -> str:
        """Equal for equal layouts, and so fit for a cache key."""
        return str((*self.mesh.to_hash(), self._tensor_map, self._partial))

    def update_compact_str(self) -> None:
        """Rules call this after a change. ``compact_str`` is always current here."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Layout):
            return NotImplemented
        return (self._tensor_map, self._partial, self.mesh) == (other._tensor_map, other._partial, other.mesh)

    def __copy__(self) -> "Layout":
        layout = type(self).__new__(type(self))
        layout.__dict__.update(self.__dict__, _partial=self._partial[:])
        return layout

    def __deepcopy__(self, memo: dict[int, Any]) -> "Layout":
        return self.__copy__()

    def __repr__(self) -> str:
        return f"Layout(mesh={self.mesh}, tensor_map={self._tensor_map}, partial={self._partial})"

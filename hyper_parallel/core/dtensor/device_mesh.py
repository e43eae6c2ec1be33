"""An N-dimensional arrangement of ranks, with a process group along each axis."""

from collections.abc import Sequence
from math import prod
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from hyper_parallel.core.dtensor.sharding import Shape, TensorMap, from_tensor_map
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.devices import BACKENDS
from hyper_parallel.platform.rank_local import RankLocalDict

__all__ = ["DeviceMesh", "init_device_mesh"]

platform = get_platform()

_DEVICE_MESH_MAP = RankLocalDict("meshes")

MeshDim = int | str | None


class DeviceMesh:
    """Ranks on a grid. A mesh belongs to the rank that built it, and needs no process group until it communicates.

    On ``DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))``, rank 2 is at (1, 0), its dp
    group is ranks 0 and 2, and its tp group is ranks 2 and 3.
    """

    def __init__(
        self,
        device_type: str,
        mesh: Any = None,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        _init_backend: bool = True,
        _siblings: np.ndarray | None = None,
    ) -> None:
        _check_device_type(device_type)
        if _init_backend:
            platform.join_launcher(device_type)
        self._ranks = _checked_ranks(range(platform.get_world_size()) if mesh is None else mesh)
        self.device_type = device_type
        self.mesh_shape: Shape = self._ranks.shape
        self.ndim: int = self._ranks.ndim
        self.rank_list: tuple[int, ...] = tuple(self._ranks.ravel().tolist())
        self.mesh_dim_names = _checked_names(mesh_dim_names, self.ndim)
        self.axis_names: tuple[str, ...] = self.mesh_dim_names or tuple(f"dim_{axis}" for axis in range(self.ndim))
        self.rank: int = platform.get_rank()
        self.root_mesh: DeviceMesh | None = None
        #: The dispatcher's cache. It lives here because its entries belong to this mesh and this rank.
        self.dispatch_cache: dict[Any, Any] = {}
        #: Tensors keep theirs, so they outlive the cache's entries.
        self.signatures: WeakValueDictionary[Any, Any] = WeakValueDictionary()
        #: Set for a mesh that has a model on it: finds the one that is running and has asked for moves, if any is.
        self.find_asker: Any = None
        self._coordinate = self._coordinate_of(self.rank) if self.rank in self.rank_list else None
        # This mesh stacked with the ones that other ranks build in the same call: all make their groups together.
        self._siblings = self._ranks[np.newaxis] if _siblings is None else _siblings
        self._groups: dict[int, Any] = {}
        self._derived: dict[tuple[str, ...], DeviceMesh] = {}
        if _init_backend and platform.has_process_group():
            for axis in range(self.ndim):
                self.get_group(axis)

    @staticmethod
    def from_group(
        group: Any, device_type: str, mesh: Any = None, mesh_dim_names: Sequence[str] | None = None
    ) -> "DeviceMesh":
        """A mesh over existing groups: one group, or one for each axis of ``mesh``."""
        groups = list(group) if isinstance(group, list | tuple) else [group]
        if mesh is None:
            mesh = platform.get_process_group_ranks(groups[0])
        built = DeviceMesh(device_type, mesh, mesh_dim_names=mesh_dim_names, _init_backend=False)
        spans = [list(platform.get_process_group_ranks(member)) for member in groups]
        if spans != [built.get_rank_list_along_axis(axis) for axis in range(built.ndim)]:
            raise ValueError(f"groups of ranks {spans} are not the axes of mesh {built._ranks.tolist()}")
        built._groups = dict(enumerate(groups))
        return built

    @property
    def shape(self) -> Shape:
        return self.mesh_shape

    @property
    def mesh(self) -> Any:
        """The ranks, as a tensor."""
        return platform.Tensor(self._ranks.tolist()).int()

    @property
    def sub_mesh(self) -> list["DeviceMesh"]:
        return list(self._derived.values())

    @property
    def coordinate(self) -> Shape:
        """Where this rank is. Unlike ``get_coordinate``, it raises for a rank outside the mesh."""
        return self._coordinate or self._coordinate_of(self.rank)

    def get_coordinate(self) -> Shape | None:
        return self._coordinate

    def size(self, mesh_dim: MeshDim = None) -> int:
        return len(self.rank_list) if mesh_dim is None else self.mesh_shape[self.axis_index(mesh_dim)]

    def axis_index(self, axis: MeshDim) -> int:
        """The position of an axis, given by name or position. A 1-D mesh needs neither."""
        if isinstance(axis, int) and -self.ndim <= axis < self.ndim:
            return axis % self.ndim
        if axis in self.axis_names:
            return self.axis_names.index(axis)
        if axis is None and self.ndim == 1:
            return 0
        raise ValueError(f"{axis!r} is no axis of mesh {self}")

    def axis_id(self, axis: MeshDim) -> int:
        """The number of an axis in a ``tensor_map``: 0 for the last one, -1 for ``"None"``."""
        return -1 if axis == "None" else self.ndim - 1 - self.axis_index(axis)

    def get_device_num_along_axis(self, axis: MeshDim) -> int:
        return self.mesh_shape[self.axis_index(axis)]

    def get_local_rank(self, mesh_dim: MeshDim = None) -> int:
        return self.coordinate[self.axis_index(mesh_dim)]

    def get_devices_for_axis(self, mesh_dim: MeshDim, rank: int) -> list[int]:
        """The ranks that differ from ``rank`` only along this axis, in order."""
        line: list[int | slice] = list(self._coordinate_of(rank))
        line[self.axis_index(mesh_dim)] = slice(None)
        return self._ranks[tuple(line)].tolist()

    def get_rank_list_along_axis(self, mesh_dim: MeshDim) -> list[int]:
        return self.get_devices_for_axis(mesh_dim, self.rank)

    def get_group(self, mesh_dim: MeshDim = None) -> Any:
        """This rank's process group along an axis, or along a flattened mesh of that name."""
        if isinstance(mesh_dim, str) and mesh_dim not in self.axis_names and (mesh_dim,) in self._root._derived:
            return self[mesh_dim].get_group()
        axis = self.axis_index(mesh_dim)
        if axis not in self._groups:
            if not platform.has_process_group():
                raise RuntimeError(
                    f"mesh {self} cannot communicate without a process group: "
                    "start the program with torchrun, or call torch.distributed.init_process_group first"
                )
            if max(self.rank_list) >= platform.get_world_size():
                raise ValueError(
                    f"mesh {self} needs rank {max(self.rank_list)}, but the job has {platform.get_world_size()} ranks"
                )
            lines = np.moveaxis(self._siblings, axis + 1, -1).reshape(-1, self.mesh_shape[axis])
            self._groups[axis] = platform.split_group([tuple(line) for line in lines.tolist()])
        return self._groups[axis]

    get_comm_group_by_axis = get_group

    def axes_spanned_by(self, group: Any) -> list[str]:
        """The axes whose ranks are those of a process group, in its order. Only axes of size 1 can share a group."""
        ranks = list(platform.get_process_group_ranks(group))
        return [name for name in self.axis_names if self.get_rank_list_along_axis(name) == ranks]

    def get_global_shape(self, slice_shape: Sequence[int], tensor_map: TensorMap) -> Shape:
        """The global shape of even shards."""
        if tensor_map is None or len(tensor_map) != len(slice_shape):
            raise ValueError(f"tensor_map {tensor_map} does not fit a shard of shape {tuple(slice_shape)}")
        return from_tensor_map(tuple(tensor_map), (None,) * self.ndim).even_shape(tuple(slice_shape), self.mesh_shape)

    def __getitem__(self, names: str | Sequence[str]) -> "DeviceMesh":
        """The sub-mesh through this rank along the named axes, or a flattened mesh by its name."""
        names = (names,) if isinstance(names, str) else tuple(names)
        if names == self.axis_names:
            return self
        if names not in self._root._derived:
            unknown = [name for name in names if name not in self.axis_names]
            if unknown or not names:
                raise KeyError(f"{unknown} names no axis of mesh {self}")
            kept = [self.axis_index(name) for name in names]
            if kept != sorted(set(kept)):
                raise ValueError(f"name the axes {names} once each, in the order of mesh {self}")
            moved = np.moveaxis(self._siblings, [axis + 1 for axis in kept], range(-len(kept), 0))
            self._derive(names, moved.reshape(-1, *moved.shape[-len(kept) :]))
        return self._root._derived[names]

    def flatten(self, mesh_dim_name: str | None = None) -> "DeviceMesh":
        """These ranks as a 1-D mesh, which the root mesh then knows by that name (by default, ``"dp_tp"``)."""
        names = (mesh_dim_name or "_".join(self.axis_names),)
        if names == self.axis_names:
            return self
        known = self._root._derived.get(names)
        if names[0] in self._root.axis_names or (known is not None and known.rank_list != self.rank_list):
            raise ValueError(f"the name {names[0]!r} is already taken in mesh {self._root}")
        return known or self._derive(names, self._siblings.reshape(len(self._siblings), -1))

    def to_hash(self) -> tuple[Any, ...]:
        return self.mesh_shape, self.mesh_dim_names, self.rank_list

    @property
    def _root(self) -> "DeviceMesh":
        return self.root_mesh or self

    def _derive(self, names: tuple[str, ...], siblings: np.ndarray) -> "DeviceMesh":
        self._coordinate_of(self.rank)  # a rank outside the mesh is in none of its parts
        own = next(ranks for ranks in siblings if self.rank in ranks)
        mesh = DeviceMesh(self.device_type, own, mesh_dim_names=names, _init_backend=False, _siblings=siblings)
        if self._groups:
            for axis, name in enumerate(names):
                mesh._groups[axis] = self.get_group(name) if name in self.axis_names else mesh.get_group(axis)
        mesh.root_mesh = self._root
        self._root._derived[names] = mesh
        _DEVICE_MESH_MAP.setdefault((self.device_type, *mesh.to_hash(), False), mesh)
        return mesh

    def _coordinate_of(self, rank: int) -> Shape:
        if rank not in self.rank_list:
            raise ValueError(f"rank {rank} is not in mesh {self}, whose ranks are {list(self.rank_list)}")
        position, coordinate = self.rank_list.index(rank), []
        for size in reversed(self.mesh_shape):
            position, index = divmod(position, size)
            coordinate.append(index)
        return tuple(reversed(coordinate))

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, DeviceMesh) and self.to_hash() == other.to_hash())

    def __hash__(self) -> int:
        return hash((self.mesh_shape, self.mesh_dim_names))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DeviceMesh":
        return self  # it owns communicators, and rules deep-copy layouts freely

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.device_type, *self.to_hash())

    def __str__(self) -> str:
        return "(" + ", ".join(f"{name}={size}" for name, size in zip(self.axis_names, self.mesh_shape)) + ")"

    def __repr__(self) -> str:
        return f"DeviceMesh({self.device_type!r}, {self._ranks.tolist()}, mesh_dim_names={self.mesh_dim_names})"


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    rank_list: Sequence[int] | None = None,
    init_backend: bool = True,
) -> DeviceMesh:
    """The mesh of this shape, over ``rank_list`` in row-major order or else the block of ranks around this one.

    It uses the default process group, starts one under torchrun, and otherwise serves for inference alone.
    The same arguments give the same object.
    """
    if not isinstance(mesh_shape, Sequence) or not mesh_shape or not all(map(_is_size, mesh_shape)):
        raise ValueError(f"mesh_shape must be a sequence of positive integers such as (2, 4), not {mesh_shape!r}")
    _check_device_type(device_type)
    if init_backend:
        platform.join_launcher(device_type)
    shape, size, siblings = tuple(mesh_shape), prod(mesh_shape), None
    if rank_list is None:
        first = platform.get_rank() // size * size
        rank_list = range(first, first + size)
        if platform.get_world_size() % size == 0:
            siblings = np.arange(platform.get_world_size()).reshape(-1, *shape)
    if len(rank_list) != size:
        raise ValueError(f"a mesh of shape {shape} needs {size} ranks, but rank_list has {len(rank_list)}")
    names = _checked_names(mesh_dim_names, len(shape))
    # A mesh that shares the job with siblings is built by all ranks together, so none may find it cached alone.
    key = (device_type, shape, names, tuple(rank_list), siblings is not None and len(siblings) > 1)
    known = _DEVICE_MESH_MAP.get(key)
    if known is None or known.rank != platform.get_rank():
        ranks = np.reshape(rank_list, shape)
        _DEVICE_MESH_MAP[key] = DeviceMesh(
            device_type, ranks, mesh_dim_names=names, _init_backend=init_backend, _siblings=siblings
        )
    return _DEVICE_MESH_MAP[key]


def find_mesh(
    mesh_shape: Sequence[int], names: Sequence[str] | None, rank_list: Sequence[int] | None, init_backend: bool
) -> DeviceMesh:
    """A mesh that this rank has already built, on whichever device; failing that, a new NPU mesh."""
    for mesh in reversed(list(_DEVICE_MESH_MAP.values())):
        if (
            mesh.mesh_shape == tuple(mesh_shape)
            and (mesh.axis_names == tuple(names) if names else mesh.mesh_dim_names is None)
            and (rank_list is None or mesh.rank_list == tuple(rank_list))
        ):
            return mesh
    # Groups are made on first use here: a rule calls this while inferring, which must not communicate.
    if init_backend:
        platform.join_launcher("npu")
    return init_device_mesh("npu", mesh_shape, mesh_dim_names=names, rank_list=rank_list, init_backend=False)


def _unpickle(device_type: str, shape: Shape, names: tuple[str, ...] | None, ranks: tuple[int, ...]) -> DeviceMesh:
    return init_device_mesh(device_type, shape, mesh_dim_names=names, rank_list=ranks, init_backend=False)


def _is_size(size: object) -> bool:
    return isinstance(size, int | np.integer) and bool(size > 0)


def _check_device_type(device_type: str) -> None:
    if device_type not in BACKENDS:
        raise ValueError(f"device_type must be one of {', '.join(BACKENDS)}, not {device_type!r}")


def _checked_ranks(mesh: Any) -> np.ndarray:
    ranks = np.array(mesh.tolist() if hasattr(mesh, "tolist") else mesh)
    if (
        ranks.ndim == 0
        or ranks.dtype.kind != "i"
        or len({rank for rank in ranks.ravel().tolist() if rank >= 0}) != ranks.size
    ):
        raise ValueError(f"a mesh is an array of distinct, non-negative ranks, not {ranks.tolist()}")
    return ranks


def _checked_names(names: Sequence[str] | None, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    usable = {name for name in names if isinstance(name, str) and name not in ("", "None")}
    if isinstance(names, str) or not len(names) == len(usable) == ndim:
        raise ValueError(f"mesh_dim_names must be {ndim} distinct names other than 'None', not {names!r}")
    return tuple(names)

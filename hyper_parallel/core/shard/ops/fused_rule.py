"""What the rules of the fused operators share: reading a call, moving the group's axis, and where scales must lie."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs, find_dtensors, framework_of, map_dtensors
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Axes, Shape, Sharding, split_count
from hyper_parallel.core.shard.ops.fused_matmul import group_axis_name
from hyper_parallel.core.shard.ops.fused_shapes import packing, scale_units
from hyper_parallel.core.shard.ops.parallel_ops import DistributedOp

Dims = tuple[Axes, ...]


class Call(NamedTuple):
    """The cache values. Tensors are known by name; a plain one counts as replicated."""

    layouts: dict[str, Layout]
    shapes: dict[str, Shape]
    #: The tensors that hold two values an element.
    packed: tuple[str, ...]
    options: dict[str, Any]
    group: str | None

    @property
    def mesh(self) -> DeviceMesh:
        return next(iter(self.layouts.values())).mesh

    @property
    def axis(self) -> int:
        if self.group is None:
            raise ValueError("no group was given, and the layouts imply none")
        axis, stated = self.mesh.axis_index(self.group), self.options.get("world_size")
        if stated not in (None, self.count((axis,))):
            raise ValueError(f"world_size is {stated}, but axis {self.group!r} has {self.count((axis,))} ranks")
        return axis

    def dims(self, name: str) -> Dims:
        return self.layouts[name].sharding.dims

    def count(self, axes: Axes) -> int:
        return split_count(axes, self.mesh.mesh_shape)

    def named(self, axes: Axes) -> str:
        return "(" + ", ".join(self.mesh.axis_names[axis] for axis in axes) + ")" if axes else "no axis"

    def unpacked(self, name: str, k_dim: int) -> Shape:
        """Shards of k must hold whole pairs."""
        shape = list(self.shapes[name])
        if name in self.packed and len(shape) > 1:
            self.check_even(shape[k_dim], self.dims(name)[k_dim], f"pairs along {name}'s k")
            shape[k_dim] *= 2
        return tuple(shape)

    def check_even(self, length: int, axes: Axes, what: str) -> None:
        if length % self.count(axes):
            raise ValueError(
                f"{length} {what} do not divide evenly among the {self.count(axes)} ranks of {self.named(axes)}"
            )

    def check_alike(self, what: str, axes: Axes, wanted: Axes, like: str) -> None:
        if axes != wanted:
            raise ValueError(f"{what} must be sharded as {like}, by {self.named(wanted)}, not by {self.named(axes)}")

    def without_group(self, axes: Axes, what: str) -> Axes:
        """A collective joins neighbouring blocks, so the group must be the innermost axis."""
        axis = self.axis
        if axis not in axes:
            raise ValueError(f"the group {self.group!r} must shard {what}")
        if self.count((axis,)) > 1 and self.count(axes[axes.index(axis) + 1 :]) > 1:
            raise ValueError(f"the group {self.group!r} must be the innermost axis of {what}: {self.named(axes)}")
        return tuple(other for other in axes if other != axis)

    def gathered(self, length: int, axes: Axes, what: str) -> Axes:
        rest = self.without_group(axes, what)
        self.check_even(length, axes, what)
        return rest

    def scattered(self, length: int, axes: Axes, what: str) -> Axes:
        """The group splits what a rank already has, and so becomes the minor axis."""
        split = (*axes, self.axis)
        self.check_even(length, split, what)
        return split

    def check_scale(self, name: str, shape: Shape) -> None:
        """A scale lies as its operand does, except along dimensions where it has one entry."""
        scale, dims = f"{name}_scale", self.dims(name)
        if scale not in self.layouts:
            return
        shards = [self.count(axes) for axes in dims]
        units = scale_units(name, shape, self.shapes[scale], self.options["block_size"], shards)
        for dim, (axes, unit) in enumerate(zip(self.dims(scale), units)):
            wanted, like = (dims[dim], f"{name}'s") if unit != 0 else ((), "a single entry is")
            self.check_alike(f"dimension {dim} of {scale}", axes, wanted, like)
            if unit and unit > 1 and shards[dim] > 1 and shape[dim] % (unit * shards[dim]):
                raise ValueError(f"the shards of dimension {dim} of {name} must be equal, and whole blocks of {unit}")

    def output(self, shape: Shape, dims: Dims, summed: Axes = ()) -> Layout:
        used = [*summed, *(axis for axes in dims for axis in axes)]
        twice = tuple(axis for axis in range(self.mesh.ndim) if used.count(axis) > 1)
        if twice:
            raise ValueError(f"{self.named(twice)} would shard two dimensions of the output")
        partial = tuple("sum" if axis in summed else None for axis in range(self.mesh.ndim))
        layout = Layout.from_sharding(self.mesh, Sharding(dims, partial))
        layout.tensor_shape = shape
        return layout


class FusedRule(DistributedOp):
    """For an operator called as ``(*operands, group, **options)``. A subclass says what its outputs are."""

    #: Arguments that differ between ranks, and that no layout depends on.
    rank_local: Sequence[str] = ()
    _states_shapes = True

    def preprocess(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Sequence[Any]]:
        *operands, group = args
        mesh = find_dtensors(args, kwargs)[0].device_mesh
        call, packed = Call({}, {}, (), {}, None), []
        for name, value in (*zip(self.operand_names, operands), *kwargs.items()):
            if name in self.rank_local:
                continue
            if isinstance(value, DTensorBase):
                call.layouts[name] = value._layout
            elif framework_of(value):
                call.layouts[name] = Layout.from_sharding(mesh, Sharding.replicated(value.ndim, mesh.ndim))
            else:
                call.options[name] = value
                continue
            call.shapes[name] = tuple(value.shape)
            packed += [name] * (packing(value) > 1)
        dims, dim = call.dims(self.operand_names[0]), self.group_dim(call)
        axis_name = group_axis_name(mesh, group, dims[dim] if -len(dims) <= dim < len(dims) else ())
        local_args, local_kwargs = map_dtensors(lambda tensor: tensor.to_local(), (tuple(operands), kwargs))
        values = call._replace(packed=tuple(packed), group=axis_name)
        return (*local_args, axis_name if group is None else group), local_kwargs, values

    def infer_layout(self, cache_values: Sequence[Any], *_: Any) -> tuple[tuple[Layout | None, ...], None]:
        call = Call(*cache_values)
        for name, layout in call.layouts.items():
            if layout.is_partial():
                raise ValueError(f"{name} has Partial status, which {self.op_name} cannot take")
        return self.outputs(call), None

    def _allows_moves(self, kwargs: Kwargs) -> bool:
        """Rows are routed from the rank that holds them, and a scale may have an entry for each shard."""
        return not (self.rank_local or kwargs.keys() & {"num_experts", "block_size"})

    def group_dim(self, call: Call) -> int:
        """The dimension of the first operand whose innermost axis is the group, if none is given."""
        return 0

    def outputs(self, call: Call) -> tuple[Layout | None, ...]:
        raise NotImplementedError(f"{type(self).__name__} must say what its outputs are")

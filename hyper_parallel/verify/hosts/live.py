"""This project's layer inside a user's program: its operator calls, and the ranks of their mesh."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from hyper_parallel.core.dtensor.base import find_dtensors, writes_in_place
from hyper_parallel.core.dtensor.dtensor import DTensor
from hyper_parallel.core.dtensor.layout import Layout as TheirLayout
from hyper_parallel.core.dtensor.sharding import Sharding
from hyper_parallel.core.shard._op_dispatch import _OP_DISPATCHER, overriding
from hyper_parallel.core.shard.moves import users_line
from hyper_parallel.core.shard.overrides import OVERRIDES
from hyper_parallel.mc2.calling import AROUND

from ..numerics.geometry import Layout, Mesh, Shape
from .host import Held

__all__ = [
    "LiveCall",
    "LocalCall",
    "intercepting",
    "is_distributed",
    "observe",
    "replica_groups",
    "users_line",
]


@contextmanager
def intercepting(handle: Callable[["LiveCall"], Any], handle_local: Callable[["LocalCall"], Any]) -> Iterator[None]:
    """In this thread, ``handle`` makes each call on DTensors, and ``handle_local`` a rank's part of each fused call."""

    def around(operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        operands = find_dtensors(args, kwargs)
        if not operands or not isinstance(operands[0], DTensor):
            return _OP_DISPATCHER.dispatch(operator, args, kwargs)
        return handle(LiveCall(operator, args, kwargs, operands[0].device_mesh))

    def around_local(operator: Any, group: Any, tensors: Any, options: Any, work: Callable[[], Any]) -> Any:
        if group is None or not all(isinstance(each, Tensor) and not each.is_meta for each in tensors):
            return work()
        return handle_local(LocalCall(operator, group, tensors, options, work))

    token = AROUND.set(around_local)
    try:
        with overriding(replace(OVERRIDES.get(), around=around)):
            yield
    finally:
        AROUND.reset(token)


def replica_groups(tensor: Any) -> list[Any]:
    """Those whose ranks a DTensor claims to have the same values on."""
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    return [mesh.get_group(axis) for axis, each in placements if each.is_replicate() and mesh.mesh_shape[axis] > 1]


def is_distributed(value: Any) -> bool:
    return isinstance(value, DTensor)


def observe(tensor: Tensor) -> Held:
    if not isinstance(tensor, DTensor):
        return Held(tensor.detach(), None, tuple(tensor.shape))
    weight = None if tensor._weight is None else float(tensor._weight)
    layout = Layout(tensor.layout.sharding.dims, tuple(tensor.layout.partial))
    return Held(tensor._local.detach(), layout, tuple(tensor._shape), weight)


class LiveCall:
    def __init__(self, operator: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], mesh: Any) -> None:
        self.operator, self.args, self.kwargs, self._mesh = operator, args, kwargs, mesh
        self.name: str = operator.__name__
        self.in_place = writes_in_place(self.name, kwargs)
        self.mesh = Mesh(tuple(mesh.mesh_shape))
        self.axis_names: tuple[str, ...] = tuple(mesh.axis_names)
        #: This rank's place in the mesh, in row-major order.
        self.place = int(np.ravel_multi_index(mesh.coordinate, self.mesh.shape))

    def groups(self) -> list[Any]:
        return [self._mesh.get_group(axis) for axis, size in enumerate(self.mesh.shape) if size > 1]

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _OP_DISPATCHER.dispatch(self.operator, args, kwargs)

    def distribute(self, local: Tensor, layout: Layout, shape: Shape) -> Tensor:
        return DTensor._wrap(local, TheirLayout.from_sharding(self._mesh, Sharding(*layout)), shape)


class LocalCall:
    """One rank's part of a fused call: plain tensors, and a process group."""

    def __init__(
        self, operator: Any, group: Any, tensors: Sequence[Tensor], options: dict[str, Any], work: Callable[[], Any]
    ) -> None:
        self.name: str = operator.__name__
        self.tensors, self.options, self.run, self._group = tensors, options, work, group
        self.of_dtensors = operator.mesh is not None
        self.is_vendors = tensors[0].device.type == "npu" and operator.backend in (None, "torch_npu")
        self.mesh, self.place = Mesh((group.size(),)), group.rank()

    def groups(self) -> list[Any]:
        return [self._group]

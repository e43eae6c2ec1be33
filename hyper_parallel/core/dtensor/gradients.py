"""The layout of a gradient, and backward through a change of layout or to and from plain tensors.

A gradient is the gradient of the *whole* tensor, as a DTensor. On each mesh axis:

    tensor       its gradient
    Shard        the same Shard
    Partial      Replicate
    Replicate    Partial(sum) if ranks used the tensor differently, else Replicate
"""

from dataclasses import dataclass
from math import inf, prod
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel import torch_versions
from hyper_parallel.core.dtensor.base import (
    INSIDE_RULE,
    DTensorBase,
    Epoch,
    GradientRefusal,
    wrap_local,
)
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placement_types import REDUCE_OPS
from hyper_parallel.core.dtensor.redistribution import redistribute_local, weighted_as_sum
from hyper_parallel.core.dtensor.sharding import Shape, Sharding, nonlinear_kinds
from hyper_parallel.core.dtensor.torch_kernels import as_whole_would

D = TypeVar("D", bound=DTensorBase)

requires_grad = torch_versions.any_requires_grad


class Writes:
    """A recorded in-place write gives its target a new history, but not the target's other views."""

    @classmethod
    def note(cls, target: Any) -> None:
        Epoch.now += 1
        storage, base = target._local.untyped_storage(), target._local._base
        target._wrote_after = _last_write(storage)
        target._epoch = storage._written_in_epoch = Epoch.now
        if base is not None:  # even a detached tensor gets a history from its own views
            base._written_in_epoch = Epoch.now

    @staticmethod
    def is_only_change(writer: Any, tensor: Any) -> bool:
        """Whether ``tensor`` has missed one write, the last that was made to ``writer``."""
        storage = tensor._local.untyped_storage()
        return (
            getattr(writer, "_wrote_after", None) is not None
            and writer._local.untyped_storage() is storage
            and writer._epoch == _last_write(storage)
            and tensor._epoch >= writer._wrote_after
        )

    @classmethod
    def check(cls, tensor: Any) -> None:
        """Also for a tensor that requires no grad: on one device, the write would have made it require it."""
        if tensor._epoch == inf:
            missed = _last_write(tensor._local) > 0
        else:
            missed = tensor._epoch < Epoch.now and tensor._epoch < _last_write(tensor._local.untyped_storage())
        if missed:
            raise GradientRefusal(
                "this DTensor was changed in place through another view of it, so its gradient would be wrong; "
                "write to the tensor itself, as in x[i, j] = y or x[i] += y, and take other views afterwards"
            )


def _last_write(memory: Any) -> int:
    return getattr(memory, "_written_in_epoch", 0)


@dataclass
class Slot:
    """A tensor as it was in forward. Backward must not see a later change, nor keep the data alive."""

    mesh: DeviceMesh
    sharding: Sharding
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    is_leaf: bool

    @staticmethod
    def of(tensor: Any) -> "Slot":
        layout, local = tensor._layout, tensor._local
        with torch_versions.DisableTorchFunctionSubclass():
            return Slot(layout.mesh, layout.sharding, tensor._shape, local.dtype, local.device, tensor.is_leaf)

    def averaged_over(self) -> int:
        return prod([size for size, kind in zip(self.mesh.mesh_shape, self.sharding.partial) if kind == "avg"])

    def nonlinear_kinds(self) -> list[str]:
        return nonlinear_kinds(self.sharding.partial, self.mesh.mesh_shape)

    def gradient(self, local: Tensor, sharding: Sharding, fresh: bool = False) -> Any:
        if self.is_leaf:  # it will be accumulated into and updated in place, and may alias another gradient now
            local = local.contiguous() if fresh else local.clone(memory_format=torch.contiguous_format)
        layout = Layout.from_sharding(self.mesh, sharding)
        layout.tensor_shape = self.shape
        return wrap_local(local, layout)


def local_under(tensor: Any, mesh: DeviceMesh, sharding: Sharding) -> Tensor:
    """A tensor's part under ``sharding``. A plain tensor counts as replicated."""
    everywhere = Sharding.replicated(len(sharding.dims), mesh.ndim)
    if not isinstance(tensor, DTensorBase):
        return redistribute_local(tensor, tuple(tensor.shape), mesh, everywhere, sharding)
    local, own_mesh, source = tensor._local, tensor._layout.mesh, tensor._layout.sharding
    if "weighted" in source.partial:
        local, source = weighted_as_sum(local, tensor._weight, own_mesh, source)
    if own_mesh != mesh:
        whole = Sharding.replicated(len(sharding.dims), own_mesh.ndim)
        local, source = redistribute_local(local, tensor._shape, own_mesh, source, whole), everywhere
    return redistribute_local(local, tensor._shape, mesh, source, sharding)


def partial_axes(gradient: Any, mesh: DeviceMesh) -> set[int]:
    if not isinstance(gradient, DTensorBase) or gradient._layout.mesh != mesh:
        return set()
    return {axis for axis, kind in enumerate(gradient._layout.partial) if kind}


def varying_axes(slots: list[Slot]) -> set[int]:
    return {axis for slot in slots for axis in range(slot.mesh.ndim) if not slot.sharding.is_replicated_on(axis)}


def first_order_only() -> None:
    if torch.is_grad_enabled():
        raise GradientRefusal("DTensors have first derivatives only: call backward without create_graph=True")


def is_tracked(tensor: Any) -> bool:
    """Whether its use must be recorded for backward."""
    if not torch.is_grad_enabled():
        return False
    Writes.check(tensor)
    return requires_grad(tensor)


def detach(tensor: D, for_good: bool = True) -> D:
    """``for_good`` says that no later write to its memory can give it a history."""
    detached: Any = tensor._holding(tensor._local.detach(), tensor._layout.bare_copy())
    if tensor._copy_of is not None:
        detached._copy_of = tensor._copy_of
    if for_good:
        detached._epoch = inf
    return detached


def redistribute(tensor: D, mesh: DeviceMesh, sharding: Sharding) -> D:
    """The result never shares memory with ``tensor``."""
    return _Redistribute.apply(tensor, mesh, sharding) if is_tracked(tensor) else _moved(tensor, mesh, sharding)


def _moved(tensor: Any, mesh: DeviceMesh, sharding: Sharding) -> Any:
    if sharding == tensor._layout.sharding and mesh == tensor._layout.mesh:
        return tensor._holding(tensor._local.clone(), tensor._layout.bare_copy())
    if not set(sharding.partial) <= {None, *REDUCE_OPS}:
        raise ValueError(f"only an operator can leave {list(filter(None, sharding.partial))} pending; reduce it whole")
    local = local_under(tensor, mesh, sharding)
    if torch_versions.is_alias_of(local, tensor._local):
        local = local.clone(memory_format=torch.contiguous_format)
    # A slice of what was gathered has gaps. A reshape of it would be a copy, and a write to that would be lost.
    local = as_whole_would(local, tensor._shape, [slice(None)], unit_stride=True)
    return tensor._wrap(local, Layout.from_sharding(mesh, sharding), tensor._shape)


class _Redistribute(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, mesh: DeviceMesh, sharding: Sharding) -> Any:
        moved = _moved(tensor, mesh, sharding)
        ctx.source = Slot.of(tensor)
        ctx.varying = varying_axes([Slot.of(moved)]) if mesh == ctx.source.mesh else set()
        return moved

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        first_order_only()
        slot: Slot = ctx.source
        sharding = slot.sharding.dual(ctx.varying | partial_axes(gradient, slot.mesh))
        return slot.gradient(local_under(gradient, slot.mesh, sharding), sharding), None, None


def from_local(kind: type[D], local: Tensor, layout: Layout, shape: Shape) -> Any:
    if not local.requires_grad or INSIDE_RULE.get():
        return kind._wrap(local, layout, shape)
    if not torch.is_grad_enabled():
        return kind._wrap(local.detach(), layout, shape)
    made = _FromLocal.apply(local, kind, layout, shape)
    if local.is_leaf:
        made.retain_grad()  # upstream's users read the gradient from the DTensor
    return made


class _FromLocal(Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, kind: type[DTensorBase], layout: Layout, shape: Shape) -> Any:
        made = kind._wrap(local.detach(), layout, shape)
        ctx.slot = Slot.of(made)
        if ctx.slot.nonlinear_kinds():
            ctx.save_for_backward(local)
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        """A plain tensor cannot say that it is Partial, so a pending sum is carried out here."""
        first_order_only()
        slot: Slot = ctx.slot
        if not slot.nonlinear_kinds():
            return local_under(gradient, slot.mesh, slot.sharding.dual(set())) / slot.averaged_over(), None, None, None
        pending = tuple(kind and "sum" for kind in slot.sharding.partial)
        once = local_under(gradient, slot.mesh, Sharding(slot.sharding.dims, pending))
        with torch.enable_grad():
            piece = ctx.saved_tensors[0].detach().requires_grad_()
            combined = redistribute_local(piece, slot.shape, slot.mesh, slot.sharding, slot.sharding.reduced())
        return torch.autograd.grad(combined, piece, once)[0], None, None, None


def to_local(tensor: Any, declared: Sharding | None) -> Tensor:
    return _ToLocal.apply(tensor, declared)


class _ToLocal(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, declared: Sharding | None) -> Tensor:
        ctx.slot, ctx.declared = Slot.of(tensor), declared
        # As a view, it makes torch refuse a write that the DTensor's history would miss.
        return tensor._local.view_as(tensor._local)

    @staticmethod
    def backward(ctx: Any, piece: Tensor) -> tuple[Any, ...]:
        first_order_only()
        slot: Slot = ctx.slot
        if ctx.declared is not None:
            return slot.gradient(piece, ctx.declared), None
        if slot.nonlinear_kinds():
            raise GradientRefusal(f"a piece of Partial({slot.nonlinear_kinds()[0]!r}) has no gradient; reduce it first")
        return slot.gradient(
            piece * slot.averaged_over() if slot.averaged_over() > 1 else piece, slot.sharding.dual(set())
        ), None


def accumulate(total: Any, term: Any) -> Any:
    """The sum of two gradients of one tensor. One may be Partial where the other is Replicate."""
    mesh = total._layout.mesh
    sharding = Slot.of(total).sharding
    for axis in partial_axes(term, mesh):
        if sharding.is_replicated_on(axis):
            sharding = sharding.with_partial(axis, "sum")
    local = local_under(total, mesh, sharding) + local_under(term, mesh, sharding)
    return total._wrap(local, Layout.from_sharding(mesh, sharding), total._shape)

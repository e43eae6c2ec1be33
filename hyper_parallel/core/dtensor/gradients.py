"""Backward for distributed tensors.

A gradient is the gradient of the *whole* tensor, as a DTensor. On each mesh axis:

    tensor       its gradient
    Shard        the same Shard
    Partial      Replicate
    Replicate    Partial(sum) if ranks used the tensor differently, else Replicate

An operator is recorded as ``_Enter``, then torch's own graph of the local computation, then ``_Leave``.
Local graphs and collectives give the gradient of the sum over ranks. So on an axis where ranks differ,
``_Leave`` lets a replicated output's gradient in on one rank only, and ``_Enter`` labels what comes out Partial.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from math import inf, prod
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel.core.dtensor.base import (
    Args,
    DTensorBase,
    GradientHints,
    Kwargs,
    find_dtensors,
    map_dtensors,
    wrap_local,
    writes_in_place,
)
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.placement_types import REDUCE_OPS
from hyper_parallel.core.dtensor.redistribution import redistribute_local, weighted_as_sum
from hyper_parallel.core.dtensor.sharding import LINEAR, Shape, Sharding

D = TypeVar("D", bound=DTensorBase)

_requires_grad = torch._C._any_requires_grad  # reads the flag without a trip through __torch_function__
#: While a rule runs, DTensors are twins whose local tensors carry the graph, and so are those that it makes.
_INSIDE_RULE: ContextVar[bool] = ContextVar("inside_rule", default=False)


class GradientRefusal(NotImplementedError):
    """A gradient that cannot be had without communication that the program did not ask for."""


class Writes:
    """Counts recorded in-place writes. One gives its target a new history, but not the target's other views."""

    epoch = 0

    @classmethod
    def note(cls, target: Any) -> None:
        cls.epoch += 1
        target._epoch = target._local.untyped_storage()._written_in_epoch = cls.epoch

    @classmethod
    def check(cls, tensor: Any) -> None:
        """Also for a tensor that requires no grad: on one device, the write would have made it require it."""
        if tensor._epoch < cls.epoch and tensor._epoch < getattr(
            tensor._local.untyped_storage(), "_written_in_epoch", 0
        ):
            raise GradientRefusal(
                "this DTensor was changed in place through another view of it, so its gradient would be wrong; "
                "use the out-of-place operator"
            )


@dataclass
class _Slot:
    """A tensor as it was in forward. Backward must not see a later change, nor keep the data alive."""

    mesh: DeviceMesh
    sharding: Sharding
    shape: Shape
    dtype: torch.dtype
    device: torch.device
    is_leaf: bool

    @staticmethod
    def of(tensor: Any) -> "_Slot":
        layout, local = tensor._layout, tensor._local
        with torch._C.DisableTorchFunctionSubclass():
            return _Slot(layout.mesh, layout.sharding, tensor._shape, local.dtype, local.device, tensor.is_leaf)

    def dual(self, summed: set[int]) -> Sharding:
        """The gradient's sharding, given the axes on which a replicated tensor's gradient is Partial."""
        axes = range(self.mesh.ndim)
        partial = ["sum" if axis in summed and self.sharding.is_replicated_on(axis) else None for axis in axes]
        return Sharding(self.sharding.dims, tuple(partial))

    def averaged_over(self) -> int:
        return prod([size for size, kind in zip(self.mesh.mesh_shape, self.sharding.partial) if kind == "avg"])

    def nonlinear_kinds(self) -> list[str]:
        pending = zip(self.mesh.mesh_shape, self.sharding.partial)
        return [kind for size, kind in pending if size > 1 and kind and kind not in LINEAR]

    def gradient(self, local: Tensor, sharding: Sharding) -> Any:
        if self.is_leaf:  # it will be accumulated into and updated in place, and may alias another gradient now
            local = local.clone(memory_format=torch.contiguous_format)
        layout = Layout.from_sharding(self.mesh, sharding)
        layout.tensor_shape = self.shape
        return wrap_local(local, layout)


def _local_under(tensor: Any, mesh: DeviceMesh, sharding: Sharding) -> Tensor:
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


def _partial_axes(gradient: Any, mesh: DeviceMesh) -> set[int]:
    if not isinstance(gradient, DTensorBase) or gradient._layout.mesh != mesh:
        return set()
    return {axis for axis, kind in enumerate(gradient._layout.partial) if kind}


def _varying_axes(slots: list[_Slot]) -> set[int]:
    return {axis for slot in slots for axis in range(slot.mesh.ndim) if not slot.sharding.is_replicated_on(axis)}


def _first_order_only() -> None:
    if torch.is_grad_enabled():
        raise GradientRefusal("DTensors have first derivatives only: call backward without create_graph=True")


def is_tracked(tensor: Any) -> bool:
    """Whether its use must be recorded for backward."""
    if not torch.is_grad_enabled():
        return False
    Writes.check(tensor)
    return _requires_grad(tensor)


# Operators


@dataclass
class _Call:
    """What the two ends of one operator share."""

    name: str
    inputs: list[_Slot]
    input_axes: set[int]
    hints: GradientHints = field(default_factory=GradientHints)
    outputs: list[_Slot] = field(default_factory=list)
    summed: set[int] = field(default_factory=set)  # set by _Leave.backward, read by _Enter.backward


def record(name: str, run: Callable[[Args, Kwargs], tuple[Any, GradientHints]], args: Args, kwargs: Kwargs) -> Any:
    map_dtensors(lambda tensor: _check_operand(name, tensor), (args, kwargs), Tensor)
    operands: dict[int, Any] = {id(tensor): tensor for tensor in find_dtensors(args, kwargs)}
    slots = {key: _Slot.of(tensor) for key, tensor in operands.items()}
    if (
        writes_in_place(name, kwargs)
        and args
        and id(args[0]) in slots
        and slots[id(args[0])].is_leaf
        and _requires_grad(args[0])
    ):
        raise RuntimeError(f"{name} would write in place to a leaf that requires grad; do that under torch.no_grad()")
    wanted = [key for key, tensor in operands.items() if _requires_grad(tensor)]
    call = _Call(name, [slots[key] for key in wanted], _varying_axes(list(slots.values())))
    token, *entered = _Enter.apply(call, *[operands[key] for key in wanted])

    # The rule sees twins whose local tensors carry the graph.
    locals_ = {key: tensor._local.detach() for key, tensor in operands.items()} | dict(zip(wanted, entered))
    twins = {key: tensor._holding(locals_[key], tensor._layout) for key, tensor in operands.items()}
    outer = _INSIDE_RULE.set(True)
    try:
        result, call.hints = run(*map_dtensors(lambda tensor: twins[id(tensor)], (args, kwargs)))
    finally:
        _INSIDE_RULE.reset(outer)

    originals = {id(twin): operands[key] for key, twin in twins.items()}
    outputs = [output for output in find_dtensors([result]) if _has_gradient(output, call.hints)]
    replacements = dict(originals)
    if outputs:
        call.outputs = [_Slot.of(output) for output in outputs]
        written = originals.get(id(outputs[0]))  # only an in-place operator returns its own input
        left = _Leave.apply(written, call, outputs, token, *[output._local for output in outputs])
        replacements.update(zip(map(id, outputs), left))
        if written is not None:
            written._layout = outputs[0]._layout
            Writes.note(written)
    return map_dtensors(
        lambda output: replacements[id(output)] if id(output) in replacements else detach(output, name == "detach"),
        result,
    )


def detach(tensor: D, for_good: bool = True) -> D:
    """``for_good`` says that no later write to its memory can give it a history."""
    detached: Any = tensor._holding(tensor._local.detach(), tensor._layout.bare_copy())
    if for_good:
        detached._epoch = inf
    return detached


def _check_operand(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, DTensorBase) and tensor.requires_grad:
        raise GradientRefusal(
            f"{name}: a plain tensor of shape {tuple(tensor.shape)} requires grad beside a DTensor, and could not "
            "hold a Partial gradient; make it a DTensor with distribute_tensor(tensor, mesh, [Replicate(), ...])"
        )


def _has_gradient(output: DTensorBase, hints: GradientHints) -> bool:
    """A rule may drop a term on all ranks of a Partial axis but one. Every rank must still take part in backward."""
    local = output._local
    return hints.differentiable and (local.requires_grad or (local.is_floating_point() and output._layout.is_partial()))


class _Enter(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        # The token ties _Leave to this node even on a rank whose local graph ignores the inputs.
        return torch.empty(0), *[tensor._local.detach() for tensor in tensors]

    @staticmethod
    def backward(ctx: Any, token: None, *pieces: Tensor | None) -> tuple[Any, ...]:
        call: _Call = ctx.call
        gradients: list[Any] = []
        for slot, piece in zip(call.inputs, pieces):
            mesh = slot.mesh
            if piece is None and call.hints.same_graph:
                gradients.append(None)
                continue
            if piece is None:
                local_shape = slot.sharding.local_shape(slot.shape, mesh.mesh_shape, mesh.coordinate)
                piece = torch.zeros(local_shape, dtype=slot.dtype, device=slot.device)
            if slot.averaged_over() > 1:
                piece = piece * slot.averaged_over()
            # Where all replicas were let in, a gather's adjoint has added them up.
            repeats = prod([mesh.mesh_shape[axis] for axis in _varying_axes([slot]) - call.summed])
            gradients.append(slot.gradient(piece / repeats if repeats > 1 else piece, slot.dual(call.summed)))
        return None, *gradients


class _Leave(Function):
    @staticmethod
    def forward(ctx: Any, written: Any, call: _Call, outputs: list[Any], token: Tensor, *pieces: Tensor) -> Args:
        ctx.call = call
        ctx.set_materialize_grads(False)
        made = [output._holding(piece.detach(), output._layout) for output, piece in zip(outputs, pieces)]
        if written is not None:
            ctx.mark_dirty(written)
            made[0] = written
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        _first_order_only()
        call: _Call = ctx.call
        kinds = [kind for slot in call.inputs + call.outputs for kind in slot.nonlinear_kinds()]
        if kinds and not call.hints.whole_gradient:
            raise GradientRefusal(
                f"the gradient of {call.name} through Partial({kinds[0]!r}) needs communication; "
                "redistribute the input so that the result is not Partial, or detach it"
            )
        call.summed = _varying_axes(call.outputs) | (call.input_axes - set(call.hints.redundant_axes))
        for slot, gradient in zip(call.outputs, gradients):
            call.summed |= _partial_axes(gradient, slot.mesh)
        pieces = []
        for slot, gradient in zip(call.outputs, gradients):
            piece = None if gradient is None else _local_under(gradient, slot.mesh, slot.dual(call.summed))
            pieces.append(piece / slot.averaged_over() if piece is not None and slot.averaged_over() > 1 else piece)
        return None, None, None, None, *pieces


# Changing layout, and crossing between plain and distributed tensors


def redistribute(tensor: D, mesh: DeviceMesh, sharding: Sharding) -> D:
    """The result never shares memory with ``tensor``."""
    return _Redistribute.apply(tensor, mesh, sharding) if is_tracked(tensor) else _moved(tensor, mesh, sharding)


def _moved(tensor: Any, mesh: DeviceMesh, sharding: Sharding) -> Any:
    if sharding == tensor._layout.sharding and mesh == tensor._layout.mesh:
        return tensor._holding(tensor._local.clone(), tensor._layout.bare_copy())
    if not set(sharding.partial) <= {None, *REDUCE_OPS}:
        raise ValueError(f"only an operator can leave {list(filter(None, sharding.partial))} pending; reduce it whole")
    local = _local_under(tensor, mesh, sharding)
    if torch._C._is_alias_of(local, tensor._local):  # type: ignore[attr-defined]
        local = local.clone(memory_format=torch.contiguous_format)
    return tensor._wrap(local, Layout.from_sharding(mesh, sharding), tensor._shape)


class _Redistribute(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, mesh: DeviceMesh, sharding: Sharding) -> Any:
        moved = _moved(tensor, mesh, sharding)
        ctx.source = _Slot.of(tensor)
        ctx.varying = _varying_axes([_Slot.of(moved)]) if mesh == ctx.source.mesh else set()
        return moved

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        _first_order_only()
        slot: _Slot = ctx.source
        sharding = slot.dual(ctx.varying | _partial_axes(gradient, slot.mesh))
        return slot.gradient(_local_under(gradient, slot.mesh, sharding), sharding), None, None


def from_local(kind: type[D], local: Tensor, layout: Layout, shape: Shape) -> Any:
    if not local.requires_grad or _INSIDE_RULE.get():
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
        ctx.slot = _Slot.of(made)
        if ctx.slot.nonlinear_kinds():
            ctx.save_for_backward(local)
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        """A plain tensor cannot say that it is Partial, so a pending sum is carried out here."""
        _first_order_only()
        slot: _Slot = ctx.slot
        if not slot.nonlinear_kinds():
            return _local_under(gradient, slot.mesh, slot.dual(set())) / slot.averaged_over(), None, None, None
        pending = tuple(kind and "sum" for kind in slot.sharding.partial)
        once = _local_under(gradient, slot.mesh, Sharding(slot.sharding.dims, pending))
        with torch.enable_grad():
            piece = ctx.saved_tensors[0].detach().requires_grad_()
            combined = redistribute_local(piece, slot.shape, slot.mesh, slot.sharding, slot.sharding.reduced())
        return torch.autograd.grad(combined, piece, once)[0], None, None, None


def to_local(tensor: Any, declared: Sharding | None) -> Tensor:
    return _ToLocal.apply(tensor, declared)


class _ToLocal(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Any, declared: Sharding | None) -> Tensor:
        ctx.slot, ctx.declared = _Slot.of(tensor), declared
        # As a view, it makes torch refuse a write that the DTensor's history would miss.
        return tensor._local.view_as(tensor._local)

    @staticmethod
    def backward(ctx: Any, piece: Tensor) -> tuple[Any, ...]:
        _first_order_only()
        slot: _Slot = ctx.slot
        if ctx.declared is not None:
            return slot.gradient(piece, ctx.declared), None
        if slot.nonlinear_kinds():
            raise GradientRefusal(f"a piece of Partial({slot.nonlinear_kinds()[0]!r}) has no gradient; reduce it first")
        return slot.gradient(
            piece * slot.averaged_over() if slot.averaged_over() > 1 else piece, slot.dual(set())
        ), None


def accumulate(total: Any, term: Any) -> Any:
    """The sum of two gradients of one tensor. One may be Partial where the other is Replicate."""
    mesh = total._layout.mesh
    sharding = _Slot.of(total).sharding
    for axis in _partial_axes(term, mesh):
        if sharding.is_replicated_on(axis):
            sharding = sharding.with_partial(axis, "sum")
    local = _local_under(total, mesh, sharding) + _local_under(term, mesh, sharding)
    return total._wrap(local, Layout.from_sharding(mesh, sharding), total._shape)

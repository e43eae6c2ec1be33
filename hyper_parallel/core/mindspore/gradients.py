"""Backward through MindSpore DTensors.

MindSpore's engine hands back plain tensors, which cannot carry a layout. So a gradient's layout is fixed: it is this
rank's part of the *whole* tensor's gradient, sharded as the tensor is, with nothing pending. Where torch's DTensor
would leave a Partial gradient, the sum is carried out at once.
"""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import (
    INSIDE_RULE,
    Args,
    DTensorBase,
    GradientHints,
    GradientRefusal,
    Kwargs,
    find_dtensors,
    map_dtensors,
    writes_in_place,
)
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import LINEAR, Shape, Sharding
from hyper_parallel.core.mindspore.kernels import redistribute_local
from hyper_parallel.platform.mindspore.tensors import Tensor, dataless, full, is_recording, linear_map, with_gradient


class Slot(NamedTuple):
    """How a tensor lay in forward."""

    mesh: DeviceMesh
    sharding: Sharding
    shape: Shape

    @staticmethod
    def of(tensor: Any, mesh: DeviceMesh) -> "Slot":
        """A plain tensor counts as replicated."""
        if isinstance(tensor, DTensorBase):
            return Slot(tensor._layout.mesh, tensor._layout.sharding, tensor._shape)
        return Slot(mesh, Sharding.replicated(tensor.ndim, mesh.ndim), tensor.shape)

    def reduced(self) -> "Slot":
        return self._replace(sharding=self.sharding.reduced())

    def summed_on(self, axes: set[int]) -> "Slot":
        """As its gradient lies while ranks along these axes each hold a term."""
        pending = [axis in axes and self.sharding.is_replicated_on(axis) for axis in range(self.mesh.ndim)]
        return self._replace(sharding=Sharding(self.sharding.dims, tuple("sum" if each else None for each in pending)))

    def varying_axes(self) -> set[int]:
        return {axis for axis in range(self.mesh.ndim) if not self.sharding.is_replicated_on(axis)}

    def averaged_over(self) -> int:
        return prod([size for size, kind in zip(self.mesh.mesh_shape, self.sharding.partial) if kind == "avg"])

    def is_linear(self) -> bool:
        return all(
            size == 1 or kind in (None, *LINEAR) for size, kind in zip(self.mesh.mesh_shape, self.sharding.partial)
        )

    def move(self, local: Tensor, target: "Slot") -> Tensor:
        source = self.sharding
        if target.mesh != self.mesh:
            whole = Sharding.replicated(len(self.shape), self.mesh.ndim)
            local = redistribute_local(local, self.shape, self.mesh, source, whole)
            source = Sharding.replicated(len(self.shape), target.mesh.ndim)
        return redistribute_local(local, self.shape, target.mesh, source, target.sharding)


def is_tracked(tensor: Any) -> bool:
    if not is_recording() or INSIDE_RULE.get():
        return False
    return tensor._requires_grad or (isinstance(tensor, DTensorBase) and tensor._local._requires_grad)


def from_local(kind: Any, local: Tensor, layout: Layout, shape: Shape) -> Any:
    if not is_tracked(local):
        return kind._wrap(local, layout, shape)
    slot = Slot(layout.mesh, layout.sharding, shape)
    return kind._standing_on(_handle(local, lambda whole: _of_piece(whole, slot)), local.data, layout, shape)


def to_local(tensor: Any, declared: Sharding | None) -> Tensor:
    slot = Slot.of(tensor, tensor.device_mesh)

    def backward(piece: Tensor) -> Tensor:
        if declared is not None:
            return slot._replace(sharding=declared).move(piece, slot.reduced())
        _require_linear(slot)
        return _scaled(piece, slot.averaged_over())

    return linear_map(_opened(tensor), lambda same: same, backward)


def moved(tensor: Any, local: Tensor, layout: Layout) -> Any:
    """The result of a redistribution, given its local tensor."""
    if not is_tracked(tensor):
        return tensor._wrap(local, layout, tensor._shape)
    source, target = Slot.of(tensor, layout.mesh), Slot(layout.mesh, layout.sharding, tensor._shape)
    handle = _handle(_opened(tensor), lambda gradient: target.reduced().move(gradient, source.reduced()), like=local)
    return tensor._standing_on(handle, local, layout, tensor._shape)


def record(name: str, run: Callable[[Args, Kwargs], tuple[Any, GradientHints]], args: Args, kwargs: Kwargs) -> Any:
    """An operator is MindSpore's own graph of the local kernel, between nodes that let gradients in and out.

    Local graphs and collectives give the gradient of the sum over ranks. So on an axis where ranks differ, a replicated
    output's gradient is let in on one rank only, and a replicated input's is added up on its way out.
    """
    if writes_in_place(name, kwargs):
        raise GradientRefusal(f"{name} writes to a DTensor in place inside grad; use the out-of-place operator")
    mesh = find_dtensors(args, kwargs)[0].device_mesh
    operands: dict[int, Any] = {}
    map_dtensors(lambda tensor: operands.setdefault(id(tensor), tensor), (args, kwargs), Tensor)
    slots = {key: Slot.of(tensor, mesh) for key, tensor in operands.items()}
    wanted = {key: _opened(tensor) for key, tensor in operands.items() if is_tracked(tensor)}
    summed: set[int] = set()

    def let_out(_token: Any, *pieces: Any) -> list[Any]:
        gradients: list[Any] = []
        for (key, local), piece in zip(wanted.items(), pieces):
            slot = slots[key]
            if piece is None and hints.same_graph:
                gradients.append(None)
                continue
            piece = full(local.shape, 0, local.dtype) if piece is None else piece
            # Where all replicas were let in, a gather's adjoint has added them up.
            repeats = prod([mesh.mesh_shape[axis] for axis in slot.varying_axes() - summed])
            gradients.append(
                slot.summed_on(summed).move(_scaled(piece, slot.averaged_over() / repeats), slot.reduced())
            )
        return gradients

    # The token ties the two nodes together even on a rank whose local graph ignores the inputs.
    first = next(iter(wanted.values()))
    token, *entered = with_gradient(
        lambda: [dataless((), first.dtype), *[local.data for local in wanted.values()]], let_out, *wanted.values()
    )
    twins = dict(operands)
    for key, local in zip(wanted, entered):
        tensor = operands[key]
        twins[key] = tensor._holding(local, tensor._layout) if isinstance(tensor, DTensorBase) else local
    outer = INSIDE_RULE.set(True)
    try:
        result, hints = run(*map_dtensors(lambda tensor: twins[id(tensor)], (args, kwargs), Tensor))
    finally:
        INSIDE_RULE.reset(outer)

    outputs = [each for each in find_dtensors([result]) if hints.differentiable and each._local.dtype.is_floating_point]
    results = [Slot.of(output, mesh) for output in outputs]
    summed.update(*[slot.varying_axes() for slot in results])
    summed.update(*[slot.varying_axes() - set(hints.redundant_axes) for slot in slots.values()])

    def let_in(*gradients: Any) -> list[Any]:
        if not hints.whole_gradient:
            for slot in (*slots.values(), *results):
                _require_linear(slot)
        pieces = [
            None
            if whole is None
            else _scaled(slot.reduced().move(whole, slot.summed_on(summed)), 1 / slot.averaged_over())
            for slot, whole in zip(results, gradients)
        ]
        return [full((), 0, token.dtype), *pieces]

    pieces = [output._local for output in outputs]
    handles = outputs and with_gradient(lambda: [dataless(x.shape, x.dtype) for x in pieces], let_in, token, *pieces)
    by_output = dict(zip(map(id, outputs), handles))

    def finished(output: Any) -> Any:
        local = output._local.data
        if id(output) not in by_output:
            return output._holding(local, output._layout)
        return output._standing_on(by_output[id(output)], local, output._layout, output._shape)

    return map_dtensors(finished, result)


def _opened(tensor: Any) -> Tensor:
    """Its local values, as a plain tensor whose gradient is the whole tensor's.

    A DTensor that was made outside ``grad`` from a Parameter passes that gradient on to the Parameter too.
    """
    if not isinstance(tensor, DTensorBase):
        return tensor
    slot, local = Slot.of(tensor, tensor.device_mesh), tensor._local

    def backward(whole: Tensor) -> list[Any]:
        return [whole, _of_piece(whole, slot) if local._requires_grad else None]

    return with_gradient(lambda: [local.data], backward, tensor, local)[0]


def _handle(source: Tensor, backward: Callable[[Tensor], Tensor], like: Tensor | None = None) -> Tensor:
    like = source if like is None else like
    return with_gradient(lambda: [dataless(like.shape, like.dtype)], lambda whole: [backward(whole)], source)[0]


def _of_piece(whole: Tensor, slot: Slot) -> Tensor:
    _require_linear(slot)
    return _scaled(whole, 1 / slot.averaged_over())


def _scaled(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _require_linear(slot: Slot) -> None:
    if not slot.is_linear():
        kinds = [kind for kind in slot.sharding.partial if kind]
        raise GradientRefusal(f"a piece of a pending {kinds} has no gradient here; call reduce_partial() on it first")

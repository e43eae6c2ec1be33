"""Gives an operator's outputs their history.

An operator is recorded as ``_Enter``, then torch's own graph of the local computation, then ``_Leave``.
Local graphs and collectives give the gradient of the sum over ranks. So on an axis where ranks differ,
``_Leave`` lets a replicated output's gradient in on one rank only, and ``_Enter`` labels what comes out Partial.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import prod
from typing import Any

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
    writes_in_place,
)
from hyper_parallel.core.dtensor.gradients import (
    INSIDE_RULE,
    GradientRefusal,
    Slot,
    Writes,
    detach,
    first_order_only,
    local_under,
    partial_axes,
    requires_grad,
    varying_axes,
)
from hyper_parallel.torch_versions import bare_apply


@dataclass
class _Call:
    """What the two ends of one operator share."""

    name: str
    inputs: list[Slot]
    input_axes: set[int]
    hints: GradientHints = field(default_factory=GradientHints)
    outputs: list[Slot] = field(default_factory=list)
    summed: set[int] = field(default_factory=set)  # set by _Leave.backward, read by _Enter.backward


def record(name: str, run: Callable[[Args, Kwargs], tuple[Any, GradientHints]], args: Args, kwargs: Kwargs) -> Any:
    map_dtensors(lambda tensor: _check_operand(name, tensor), (args, kwargs), Tensor)
    operands: dict[int, Any] = {id(tensor): tensor for tensor in find_dtensors(args, kwargs)}
    slots = {key: Slot.of(tensor) for key, tensor in operands.items()}
    if (
        writes_in_place(name, kwargs)
        and args
        and id(args[0]) in slots
        and slots[id(args[0])].is_leaf
        and requires_grad(args[0])
    ):
        raise RuntimeError(f"{name} would write in place to a leaf that requires grad; do that under torch.no_grad()")
    wanted = [key for key, tensor in operands.items() if requires_grad(tensor)]
    call = _Call(name, [slots[key] for key in wanted], varying_axes(list(slots.values())))
    token, *entered = _enter(call, *[operands[key] for key in wanted])

    # The rule sees twins whose local tensors carry the graph.
    locals_ = {key: tensor._local.detach() for key, tensor in operands.items()} | dict(zip(wanted, entered))
    twins = {key: tensor._holding(locals_[key], tensor._layout) for key, tensor in operands.items()}
    histories = [local.grad_fn for local in locals_.values()]
    outer = INSIDE_RULE.set(True)
    try:
        result, call.hints = run(*map_dtensors(lambda tensor: twins[id(tensor)], (args, kwargs)))
    finally:
        INSIDE_RULE.reset(outer)

    originals = {id(twin): operands[key] for key, twin in twins.items()}
    outputs = [output for output in find_dtensors([result]) if _has_gradient(output, call.hints)]
    # An input that was written to is an output too, whether or not it is returned.
    rewritten = [twins[key] for (key, local), old in zip(locals_.items(), histories) if local.grad_fn is not old]
    outputs = list({id(each): each for each in (*outputs, *rewritten)}.values())
    replacements = dict(originals)
    if outputs:
        call.outputs = [Slot.of(output) for output in outputs]
        written = {place: originals[id(each)] for place, each in enumerate(outputs) if id(each) in originals}
        for place, target in written.items():
            target._set_layout(outputs[place]._layout)
            Writes.note(target)
        left = _leave(call, outputs, written, token, *[output._local for output in outputs], *written.values())
        replacements.update(zip(map(id, outputs), left))
    return map_dtensors(
        lambda output: replacements[id(output)] if id(output) in replacements else detach(output, name == "detach"),
        result,
    )


def _check_operand(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, DTensorBase) and tensor.requires_grad:
        raise GradientRefusal(
            f"{name}: a plain tensor of shape {tuple(tensor.shape)} requires grad beside a DTensor, and could not "
            "hold a Partial gradient; pass DTensor.from_local(tensor, mesh, [Replicate(), ...]), "
            "whose gradient goes on to the tensor"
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
            gathered = varying_axes([slot]).difference(call.summed, call.hints.reduced_axes)
            repeats = prod([mesh.mesh_shape[axis] for axis in gathered])
            piece = piece / repeats if repeats > 1 else piece
            gradients.append(slot.gradient(piece, slot.sharding.dual(call.summed), call.hints.fresh))
        return None, *gradients


class _Leave(Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, outputs: list[Any], written: dict[int, Any], token: Tensor, *rest: Tensor
    ) -> Args:
        """``rest`` are the outputs' local tensors, and then those in ``written``."""
        ctx.call, ctx.written = call, len(written)
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(*written.values())
        made = [
            written[place] if place in written else output._holding(piece.detach(), output._layout)
            for place, (output, piece) in enumerate(zip(outputs, rest))
        ]
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        first_order_only()
        call: _Call = ctx.call
        kinds = [kind for slot in call.inputs + call.outputs for kind in slot.nonlinear_kinds()]
        if kinds and not call.hints.whole_gradient:
            raise GradientRefusal(
                f"the gradient of {call.name} through Partial({kinds[0]!r}) needs communication; "
                "redistribute the input so that the result is not Partial, or detach it"
            )
        call.summed = varying_axes(call.outputs) | (call.input_axes - set(call.hints.redundant_axes))
        for slot, gradient in zip(call.outputs, gradients):
            call.summed |= partial_axes(gradient, slot.mesh)
        call.summed.difference_update(call.hints.reduced_axes)
        pieces = []
        for slot, gradient in zip(call.outputs, gradients):
            piece = None if gradient is None else local_under(gradient, slot.mesh, slot.sharding.dual(call.summed))
            pieces.append(piece / slot.averaged_over() if piece is not None and slot.averaged_over() > 1 else piece)
        return None, None, None, None, *pieces, *[None] * ctx.written


_enter, _leave = map(bare_apply, (_Enter, _Leave))

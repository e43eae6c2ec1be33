"""Calls that torch records by itself, on the local tensors.

Where a result is replicated on no axis, the layout of every gradient is known in forward: a shard's is a shard, a
piece's is whole, and a replica's is a piece of a sum. Such a result keeps its local tensor with torch's own history, as
``_live``, and the next such call goes on from there. Backward then runs no Python between the two.

    x -> _Open -> kernel -> live -> kernel -> live          y and z have histories too, for whatever uses them
                             |                 |            as tensors: other calls, custom functions, backward()
                           _Wrap -> y        _Wrap -> z

The gradient of a replicated result may come whole or in pieces. Such a call is opened and wrapped by itself, and
``_Wrap`` tells ``_Open`` which it was.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel import torch_versions
from hyper_parallel.core.dtensor.base import INSIDE_RULE, Backward, DTensorBase, Epoch, Signature
from hyper_parallel.core.dtensor.gradients import Writes, first_order_only, local_under, partial_axes, requires_grad
from hyper_parallel.core.dtensor.layout import Layout

_make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
_STRIDED, _is_grad_enabled = torch.strided, torch.is_grad_enabled


@dataclass(slots=True)
class _Labels:
    """Shared by the two ends of a call that does not chain."""

    backward: Backward
    summed: frozenset[int]  # set by _Wrap.backward, read by _Open.backward


def parts_to_call(tensors: Sequence[Any], backward: Backward | None, wrap: Any) -> tuple[list[Tensor], Any] | None:
    """What a kernel gets for these DTensors and what wraps its result, or None if the call must be recorded in full."""
    parts: list[Any] = []
    closed, is_recording = [], _is_grad_enabled()
    chains = is_recording and backward and backward.chains
    for tensor in tensors:
        if is_recording and Epoch.now:
            Writes.check(tensor)
        live = tensor._live if chains else None
        if live is not None and live._version == tensor._live_version:  # a write may have given it another history
            tensor._is_bypassed = True
            parts.append(live)
        elif is_recording and requires_grad(tensor):
            closed.append(tensor)
            parts.append(None)
        else:
            parts.append(tensor._local)
    if not closed:
        return parts, wrap
    if not backward:
        return None
    labels = None if chains else _Labels(backward, backward.summed)
    opened = [*_open((backward.fresh, labels), *closed)]
    parts = opened if len(closed) == len(parts) else [opened.pop(0) if each is None else each for each in parts]
    return parts, wrap if chains else partial(wrap, labels=labels)


def wrap_signed(kind: type, local: Tensor, signature: Signature, labels: _Labels | None = None) -> Any:
    if (dtype := local.dtype) is not signature.dtype:  # under autocast
        signature = Signature.of(signature.layout(), signature.shape, dtype)
    if local.requires_grad and _is_grad_enabled() and not INSIDE_RULE.get():
        made = _wrap(local, (kind, signature, labels))
        if labels is None:
            made._live, made._live_version = local, local._version
        else:
            made._local = local.detach()
    else:
        made = _make_wrapper(kind, signature.shape, None, None, None, dtype, _STRIDED, local.device)
        made._local = local
    made._signature, made._shape = signature, signature.shape
    if Epoch.now:
        made._epoch = Epoch.now
    return made


class _Open(Function):
    @staticmethod
    def forward(ctx: Any, manner: tuple[bool, _Labels | None], *tensors: Any) -> tuple[Tensor, ...]:
        signatures, opened = [], []
        for tensor in tensors:
            signatures.append(tensor._signature or tensor._sign())
            opened.append(tensor._local.detach())
        ctx.manner, ctx.signatures = manner, signatures
        ctx.set_materialize_grads(False)
        return tuple(opened)

    @staticmethod
    def backward(ctx: Any, *pieces: Tensor | None) -> tuple[Any, ...]:
        first_order_only()
        gradients, (fresh, labels) = [], ctx.manner
        for piece, signature, (node, _) in zip(pieces, ctx.signatures, ctx.next_functions):
            if piece is not None and hasattr(node, "variable"):  # a leaf keeps it, and it may alias another gradient
                piece = piece.contiguous() if fresh else piece.clone(memory_format=torch.contiguous_format)
            gradients.append(_as_gradient(piece, signature, labels))
        return None, *gradients


class _Wrap(Function):
    @staticmethod
    def forward(ctx: Any, live: Tensor, form: tuple[type, Signature, _Labels | None]) -> Any:
        kind, signature, _ = ctx.form = form
        ctx.set_materialize_grads(False)
        return _make_wrapper(kind, signature.shape, None, None, None, signature.dtype, _STRIDED, live.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        first_order_only()
        _, signature, labels = ctx.form
        if labels is not None:
            known = labels.backward
            labels.summed = known.summed | (known.following & partial_axes(gradient, signature.mesh))
        return _as_piece(gradient, signature, labels), None


_open, _wrap = map(torch_versions.bare_apply, (_Open, _Wrap))


def _of_gradient(signature: Signature, labels: _Labels | None) -> Signature:
    summed, mesh = labels and labels.summed, signature.mesh
    if summed not in signature.gradients:
        axes = [axis for axis, size in enumerate(mesh.mesh_shape) if size > 1] if labels is None else labels.summed
        layout = Layout.from_sharding(mesh, signature.layout().sharding.dual(axes))
        signature.gradients[summed] = Signature.of(layout, signature.shape, signature.dtype)
    return signature.gradients[summed]


def _as_gradient(piece: Tensor | None, signature: Signature, labels: _Labels | None = None) -> Any:
    return None if piece is None else wrap_signed(DTensorBase._wrappers[Tensor], piece, _of_gradient(signature, labels))


def _as_piece(gradient: Any, signature: Signature, labels: _Labels | None = None) -> Tensor | None:
    if gradient is None:
        return None
    wanted = _of_gradient(signature, labels)
    if getattr(gradient, "_signature", None) is wanted:
        return gradient._local
    return local_under(gradient, wanted.mesh, wanted.layout().sharding)


def stop_chaining(tensor: Any) -> None:
    """Later calls take its own history."""
    tensor._local  # noqa: B018  (made from the live one)
    tensor._live = None


def bypassed(tensor: Any) -> tuple[Tensor, Signature] | None:
    """For whoever wants a tensor's gradient. If some of it passes the tensor by, then all of it reaches this one."""
    if not isinstance(tensor, DTensorBase) or getattr(tensor, "_live", None) is None:
        return None
    with torch_versions.DisableTorchFunctionSubclass():
        node = tensor.grad_fn  # type: ignore[attr-defined]
    if tensor._is_bypassed and type(node) is _Wrap._backward_cls:  # type: ignore[attr-defined]
        return tensor._live, node.form[1]
    stop_chaining(tensor)
    return None


def register_hook(live: Tensor, signature: Signature, hook: Callable[[Any], Any]) -> Any:
    return live.register_hook(lambda piece: _as_piece(hook(_as_gradient(piece, signature)), signature))


def retain_grad(tensor: Any, live: Tensor, signature: Signature) -> None:
    owner = weakref.ref(tensor)

    def keep(gradient: Any) -> None:
        if gradient is not None and (own := owner()) is not None:
            own.grad = own._retained = (
                gradient.clone() if own._retained is None or own.grad is None else own.grad + gradient
            )

    if "_retained" not in vars(tensor):
        tensor._retained = None
        register_hook(live, signature, keep)


def gradients_of(inputs: Sequence[Any], compute: Callable[[tuple[Any, ...]], Sequence[Any]]) -> tuple[Any, ...]:
    """``compute`` gives the gradient of each tensor that it is given."""
    found = list(map(bypassed, inputs))
    results = compute(tuple(own[0] if own else tensor for own, tensor in zip(found, inputs)))
    return tuple(_as_gradient(result, own[1]) if own else result for own, result in zip(found, results))

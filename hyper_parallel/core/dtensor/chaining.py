"""Calls that torch records by itself, on the local tensors.

Where a result is replicated on no axis, the layout of every gradient is known in forward: a shard's is a shard, a
piece's is whole, and a replica's is a piece of a sum. Such a result keeps its local tensor with torch's own history, as
``_live``, and the next such call goes on from there. Backward then runs no Python between the two.

    x -> _Open -> kernel -> live -> kernel -> live          y and z have histories too, for whatever uses them
                             |                 |            as tensors: other calls, custom functions, backward()
                           _Wrap -> y        _Wrap -> z
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel import torch_versions
from hyper_parallel.core.dtensor.base import INSIDE_RULE, DTensorBase, Epoch, GradientHints, Signature, wrap_local
from hyper_parallel.core.dtensor.gradients import Writes, first_order_only, local_under, requires_grad
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Sharding, from_tensor_map

_make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
_STRIDED, _is_grad_enabled = torch.strided, torch.is_grad_enabled


def parts_to_call(tensors: Sequence[Any], hints: GradientHints | None) -> list[Tensor] | None:
    """What a kernel gets for these DTensors, or None if the call must be recorded in full."""
    parts: list[Any] = []
    closed, is_recording = [], _is_grad_enabled()
    for tensor in tensors:
        if is_recording and Epoch.now:
            Writes.check(tensor)
        live = tensor._live if is_recording else None
        if live is not None and live._version == tensor._live_version:  # a write may have given it another history
            if not hints:
                return None
            tensor._is_bypassed = True
            parts.append(live)
        elif is_recording and requires_grad(tensor):
            closed.append(tensor)
            parts.append(None)
        else:
            parts.append(tensor._local)
    if not closed:
        return parts
    if not hints:
        return None
    opened = [*_open(hints.fresh, *closed)]
    return opened if len(closed) == len(parts) else [opened.pop(0) if each is None else each for each in parts]


def wrap_signed(kind: type, local: Tensor, signature: Signature) -> Any:
    if (dtype := local.dtype) is not signature.dtype:  # under autocast
        signature = Signature.of(signature.layout(), signature.shape, dtype)
    if local.requires_grad and _is_grad_enabled() and not INSIDE_RULE.get():
        made = _wrap(local, (kind, signature))
        made._live, made._live_version = local, local._version
    else:
        made = _make_wrapper(kind, signature.shape, None, None, None, dtype, _STRIDED, local.device)
        made._local = local
    made._signature, made._shape = signature, signature.shape
    if Epoch.now:
        made._epoch = Epoch.now
    return made


class _Open(Function):
    @staticmethod
    def forward(ctx: Any, fresh: bool, *tensors: Any) -> tuple[Tensor, ...]:
        signatures, opened = [], []
        for tensor in tensors:
            signatures.append(tensor._signature or tensor._sign())
            opened.append(tensor._local.detach())
        ctx.fresh, ctx.signatures = fresh, signatures
        ctx.set_materialize_grads(False)
        return tuple(opened)

    @staticmethod
    def backward(ctx: Any, *pieces: Tensor | None) -> tuple[Any, ...]:
        first_order_only()
        gradients = []
        for piece, signature, (node, _) in zip(pieces, ctx.signatures, ctx.next_functions):
            if piece is not None and hasattr(node, "variable"):  # a leaf keeps it, and it may alias another gradient
                piece = piece.contiguous() if ctx.fresh else piece.clone(memory_format=torch.contiguous_format)
            gradients.append(_as_gradient(piece, signature))
        return None, *gradients


class _Wrap(Function):
    @staticmethod
    def forward(ctx: Any, live: Tensor, form: tuple[type, Signature]) -> Any:
        kind, ctx.signature = _, signature = form
        ctx.set_materialize_grads(False)
        return _make_wrapper(kind, signature.shape, None, None, None, signature.dtype, _STRIDED, live.device)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        first_order_only()
        return _as_piece(gradient, ctx.signature), None


_open, _wrap = map(torch_versions.bare_apply, (_Open, _Wrap))


def _gradient_sharding(signature: Signature) -> Sharding:
    assert signature.tensor_map is not None
    own, sizes = from_tensor_map(signature.tensor_map, signature.partial), signature.mesh.mesh_shape
    kinds = ["sum" if size > 1 and own.is_replicated_on(axis) else None for axis, size in enumerate(sizes)]
    return Sharding(own.dims, tuple(kinds))


def _as_gradient(piece: Tensor | None, signature: Signature) -> Any:
    layout = Layout.from_sharding(signature.mesh, _gradient_sharding(signature))
    layout.tensor_shape = signature.shape
    return wrap_local(piece, layout)


def _as_piece(gradient: Any, signature: Signature) -> Tensor | None:
    return None if gradient is None else local_under(gradient, signature.mesh, _gradient_sharding(signature))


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
        return tensor._live, node.signature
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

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
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel import torch_versions
from hyper_parallel.core.dtensor.base import INSIDE_RULE, DTensorBase, GradientHints, Signature, wrap_local
from hyper_parallel.core.dtensor.gradients import Writes, first_order_only, local_under, requires_grad
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Sharding, from_tensor_map

_make_wrapper: Callable[..., Any] = Tensor._make_wrapper_subclass
_STRIDED, _is_grad_enabled = torch.strided, torch.is_grad_enabled
_local_of = attrgetter("_local")


def parts_to_call(tensors: Sequence[Any], hints: GradientHints | None) -> list[Tensor] | None:
    """What a kernel gets for these DTensors, or None if the call must be recorded in full."""
    if _is_grad_enabled():
        if Writes.epoch:
            for tensor in tensors:
                Writes.check(tensor)
        if requires_grad(*tensors):
            return hints and _with_history(tensors, hints)
    return [*map(_local_of, tensors)]


def _with_history(tensors: Sequence[Any], hints: GradientHints) -> list[Tensor]:
    parts, closed = [], []
    for tensor in tensors:
        live = tensor._live
        if live is not None and live._version == tensor._live_version:  # a write may have given it another history
            tensor._is_bypassed = True
        elif requires_grad(tensor):
            closed.append(tensor)
            live = None
        else:
            live = tensor._local
        parts.append(live)
    if not closed:
        return parts
    opened = [*_open(hints.fresh, *closed)]
    if len(closed) == len(parts):
        return opened
    return [opened.pop(0) if each is None else each for each in parts]


def wrap_signed(kind: type, local: Tensor, signature: Signature) -> Any:
    if local.requires_grad and _is_grad_enabled() and not INSIDE_RULE.get():
        return _wrap(local, kind, signature)
    made = _make_wrapper(kind, signature.shape, None, None, None, local.dtype, _STRIDED, local.device)
    made.__dict__ = {"_local": local, "_signature": signature, "_shape": signature.shape, "_epoch": Writes.epoch}
    return made


class _Open(Function):
    @staticmethod
    def forward(ctx: Any, fresh: bool, *tensors: Any) -> tuple[Tensor, ...]:
        ctx.fresh, ctx.signatures = fresh, [each._signature or each._sign() for each in tensors]
        ctx.set_materialize_grads(False)
        return (*map(Tensor.detach, map(_local_of, tensors)),)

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
    def forward(ctx: Any, live: Tensor, kind: type, signature: Signature) -> Any:
        ctx.signature = signature
        ctx.set_materialize_grads(False)
        made = _make_wrapper(kind, signature.shape, None, None, None, live.dtype, _STRIDED, live.device)
        made.__dict__ = {
            "_live": live,
            "_live_version": live._version,
            "_signature": signature,
            "_shape": signature.shape,
            "_epoch": Writes.epoch,
        }
        return made

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Any, ...]:
        first_order_only()
        return _as_piece(gradient, ctx.signature), None, None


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
        return tensor._live, node.signature  # type: ignore[attr-defined]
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

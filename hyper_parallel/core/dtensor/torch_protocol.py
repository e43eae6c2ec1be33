"""How torch's calls reach a DTensor.

A program's calls arrive at ``__torch_function__`` and go to the dispatcher, except those that concern the
tensor object and not its values. The autograd engine's few bookkeeping calls arrive at ``__torch_dispatch__``.
"""

import inspect
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyper_parallel.core.dtensor import chaining, foreach, gradients, indexing, parameter_gradients
from hyper_parallel.core.dtensor.base import SKIP_DISPATCH, Args, DTensorBase, Kwargs, map_dtensors
from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.sharding import Shape, Sharding
from hyper_parallel.core.dtensor.torch_kernels import is_packed
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.torch_versions import DisableTorchFunctionSubclass, redispatch_function, weight_of_l1_loss

aten = torch.ops.aten
_Handler = Callable[[Any, Args, Kwargs], Any]


@untraced
def torch_function(func: Any, args: Args, kwargs: Kwargs) -> Any:
    result = HANDLERS.get(func.__name__, DTensorBase._dispatch)(func, args, kwargs)
    first: Any = args[0] if args else None
    if isinstance(first, DTensorBase) and first._packed is not None and type(result) is type(first):
        _follow_packing(first, result)
    return result


def _follow_packing(packed: Any, result: Any) -> None:
    """So a packed weight's copies, gradient and optimizer state are stored as it is."""
    find_asker = packed.device_mesh.find_asker
    if result._shape == packed._shape:
        result._packed = packed._packed
    elif prod(result._shape) > 1 and (asker := find_asker and find_asker()) and asker.is_optimizer:
        raise NotImplementedError(
            "this optimizer works along a weight's rows or columns, and a layer with parts has them in two dimensions; "
            "give that layer the style 'colwise_gather_output', or use an optimizer that works element by element"
        )


def _on_wrapper(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The wrapper has the global shape and the autograd state, so torch's own answer is right."""
    with DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _requires_grad(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """The only call that ``load_state_dict(assign=True)`` makes on a parameter."""
    args[0]._require_own()
    return _on_wrapper(func, args, kwargs)


def _on_local(func: Any, args: Args, kwargs: Kwargs) -> Any:
    return func(args[0]._local, *args[1:], **kwargs)


def _read_values(func: Any, args: Args, kwargs: Kwargs) -> Any:
    tensor, mesh = args[0], args[0].device_mesh
    tensor._require_current()
    if tensor._is_split() and not SKIP_DISPATCH.get():
        whole = DTensorBase._moved_if_asked(
            func.__name__, gradients.detach(tensor), Sharding.replicated(tensor.ndim, mesh.ndim)
        )
        if whole is not None:
            return _on_local(func, (whole, *args[1:]), kwargs)
        raise ValueError(
            f"{func.__name__} needs the whole tensor, but it has shape {tensor._shape} and placements "
            f"{list(tensor.placements)} on mesh {mesh}; call full_tensor() first, or "
            f"redistribute(mesh, [{', '.join(['Replicate()'] * mesh.ndim)}])"
        )
    return _on_local(func, args, kwargs)


def _is_contiguous(func: Any, args: Args, kwargs: Kwargs) -> bool:
    if kwargs.get("memory_format", torch.contiguous_format) != torch.contiguous_format:
        return _on_local(func, args, kwargs)
    return is_packed(args[0]._local, args[0]._shape, slice(None), unit_stride=True)


def _composite(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A Python function of torch's that only calls others: each of those is dispatched."""
    if inspect.isfunction(func):
        return redispatch_function(func, (), args, kwargs)
    return DTensorBase._dispatch(func, args, kwargs)


def _l1_loss(func: Any, args: Args, kwargs: Kwargs) -> Any:
    weight = weight_of_l1_loss()
    return DTensorBase._dispatch(func, args, kwargs if weight is None else kwargs | {"weight": weight})


def _format(func: Any, args: Args, kwargs: Kwargs) -> str:
    return _read_values(func, args, kwargs) if args[1] else repr(args[0])


def _get_property(func: Any, args: Args, kwargs: Kwargs) -> Any:
    name, tensor = getattr(func.__self__, "__name__", None), args[0]
    if name == "T":
        return tensor.permute(tuple(reversed(range(tensor.ndim))))
    if name == "mT" or (name in ("mH", "H") and not tensor.is_complex()):
        return tensor.transpose(-2, -1)
    if name == "data":
        return gradients.detach(tensor)
    if name == "grad_fn":  # whoever asks may put a hook on it
        chaining.bypassed(tensor)
    return (name == "retains_grad" and "_retained" in vars(tensor)) or _on_wrapper(func, args, kwargs)


def _watch_gradient(func: Any, args: Args, kwargs: Kwargs) -> Any:
    if args[0]._reduces_gradient and func.__name__ == "register_hook":
        args, kwargs = (args[0], partial(parameter_gradients.on_summed, *args[1:], *kwargs.values())), {}
    if (found := chaining.bypassed(args[0])) is None:
        return _on_wrapper(func, args, kwargs)
    if func.__name__ == "retain_grad":
        return chaining.retain_grad(args[0], *found)
    return chaining.register_hook(*found, *args[1:], *kwargs.values())


def _detach_in_place(func: Any, args: Args, kwargs: Kwargs) -> Any:
    chaining.stop_chaining(args[0])
    return _on_wrapper(func, args, kwargs)


def _set_property(func: Any, args: Args, kwargs: Kwargs) -> None:
    tensor, value = args
    if getattr(func.__self__, "__name__", None) != "data":
        return _on_wrapper(func, args, kwargs)
    if not isinstance(value, DTensorBase):
        raise TypeError("the .data of a DTensor must be a DTensor")
    detached = gradients.detach(value)
    _on_wrapper(func, args, kwargs)
    return _become(tensor, detached)


def _become(tensor: Any, other: Any) -> None:
    if tensor._shape != other._shape:
        tensor._packed = None
    tensor._local, tensor._layout, tensor._shape = other._local, other._layout, other._shape
    tensor._signature = tensor._foreign = tensor._live = tensor._copy_of = None
    tensor._weight = other._weight


def _backward(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run the engine with ``__torch_function__`` still on, for the hooks and custom functions that it calls."""
    if func is Tensor.backward:
        kwargs = dict(kwargs)
        return torch.autograd.backward(args[0], kwargs.pop("gradient", None), **kwargs)
    if func is torch.autograd.backward or func is torch.autograd.grad:
        return _run_engine(func, args, kwargs)
    return DTensorBase._dispatch(func, args, kwargs)


def _run_engine(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A scalar's implicit gradient is a replicated one, so that the loss counts once."""
    keyword = "grad_outputs" if func is torch.autograd.grad else "grad_tensors"
    if kwargs.get(keyword) is None:
        roots = [args[0]] if isinstance(args[0], Tensor) else args[0]
        grad_outputs = [
            _constant(root, 1) if isinstance(root, DTensorBase) and prod(root._shape) == 1 else None for root in roots
        ]
        kwargs = {**kwargs, keyword: grad_outputs}
    wanted = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
    listed = (
        [wanted] if isinstance(wanted, Tensor) else list(wanted.values() if isinstance(wanted, dict) else wanted or ())
    )
    found = list(map(chaining.bypassed, listed))
    if not any(found):
        return redispatch_function(func, (), args, kwargs)
    if func is torch.autograd.grad:
        results = chaining.gradients_of(listed, lambda own: redispatch_function(func, (), (args[0], own), kwargs))
        return dict(zip(wanted, results)) if isinstance(wanted, dict) else results
    for tensor, own in zip(listed, found):
        if own:
            chaining.retain_grad(tensor, *own)
    inputs = [own[0] if own else tensor for tensor, own in zip(listed, found)]
    return redispatch_function(func, (), args, {**kwargs, "inputs": inputs})


def _constant(like: Any, value: int) -> Any:
    sharding = like._layout.sharding.reduced()
    return like._wrap(
        torch.full_like(like._local, value), Layout.from_sharding(like.device_mesh, sharding), like._shape
    )


def _named(handler: _Handler, names: str) -> dict[str, _Handler]:
    return dict.fromkeys(names.split(), handler)


HANDLERS: dict[str, _Handler] = {
    **_named(
        _on_wrapper,
        "size dim ndimension numel nelement element_size is_floating_point is_complex is_signed get_device stride "
        "storage_offset is_inference is_conj is_neg is_same_size result_type __len__ __hash__ __dir__ _is_view "
        "register_post_accumulate_grad_hook _has_compatible_shallow_copy_type __delete__",
    ),
    **_named(_on_local, "data_ptr untyped_storage is_pinned is_shared"),
    **_named(_read_values, "item tolist numpy __array__ __bool__ __float__ __int__ __index__ __complex__"),
    **_named(_backward, "backward grad"),
    **_named(_composite, "multi_head_attention_forward normalize constant_ normal_ uniform_ kaiming_uniform_"),
    **_named(foreach.one_by_one, foreach.FOREACH),
    **_named(foreach.fused_step, foreach.FUSED_STEPS),
    **_named(_watch_gradient, "retain_grad register_hook"),
    "_amp_foreach_non_finite_check_and_unscale_": foreach.unscale,
    "l1_loss": _l1_loss,
    "detach_": _detach_in_place,
    "requires_grad_": _requires_grad,
    "__getitem__": indexing.get_item,
    "__setitem__": indexing.set_item,
    "is_contiguous": _is_contiguous,
    "__format__": _format,
    "__get__": _get_property,
    "__set__": _set_property,
}


@untraced
def torch_dispatch(cls: type, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
    first, kwargs = args[0], kwargs or {}
    if func in (aten.add.Tensor, aten.add_.Tensor) and not kwargs and isinstance(args[1], Tensor):
        if isinstance(first, DTensorBase):
            total = gradients.accumulate(first, args[1])
        else:
            total = gradients.accumulate(args[1], first)
        if func is aten.add.Tensor or not isinstance(first, DTensorBase):
            return total
        if total._layout == first._layout:  # .grad may be a view of a bucket, or have views of its own
            first._local.copy_(total._local)
        else:
            _become(first, total)
        return first
    if func in (aten.detach.default, aten.alias.default, aten.clone.default, aten._to_copy.default):
        return first._wrap(func(first._local, **kwargs), first._layout.bare_copy(), first._shape)
    if func is aten.view.default and tuple(args[1]) == first._shape:
        return gradients.detach(first)
    if func is aten.ones_like.default:
        return _constant(first, 1)
    if func is aten.new_empty_strided.default and tuple(args[1]) == first._shape:
        return _constant(first, 0)
    if func is aten.copy_.default and isinstance(args[1], DTensorBase):
        source = args[1]
        _become(
            first, source._wrap(source._local.to(first.dtype, copy=True), source._layout.bare_copy(), source._shape)
        )
        return first
    raise NotImplementedError(f"{func} reached a DTensor below __torch_function__, where no layout rule applies")


class _NoCollectives(TorchFunctionMode):
    """A collective's result on whole tensors says nothing about its global shape."""

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise RuntimeError("the operator communicates")
        return func(*args, **(kwargs or {}))


def trace_shapes(operator: Callable[..., Any], args: Args, kwargs: Kwargs) -> list[Shape | None] | None:
    meta = map_dtensors(lambda like: torch.empty(like.shape, dtype=like.dtype, device="meta"), (args, kwargs), Tensor)
    try:
        with _NoCollectives():
            result = operator(*meta[0], **meta[1])
    except Exception:  # whatever the cause, the shapes cannot be had this way; the real call reports real errors
        return None
    outputs = result if isinstance(result, list | tuple) else [result]
    return [tuple(output.shape) if isinstance(output, Tensor) else None for output in outputs]

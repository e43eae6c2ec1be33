"""The pending sums of parameters' gradients, and users' hooks around them. Small gradients share a collective."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch

from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.redistribution import redistribute_local
from hyper_parallel.core.dtensor.sharding import Sharding
from hyper_parallel.torch_versions import after_backward, backward_id, gradient_hooks

_SMALL_BYTES, _MOST_WAITING = 1 << 20, 64
#: For each backward that is running. Its callback owns the parameters, so one that raises keeps none alive.
_WAITING: WeakValueDictionary[int, deque[Any]] = WeakValueDictionary()


def reduce_gradient(parameter: Any) -> None:
    """A hook for after accumulation. The sum is complete when backward ends, or before another such hook runs."""
    gradient = parameter.grad
    if gradient is None or not gradient._layout.is_partial():
        return
    # By the whole's size, on which all ranks agree.
    if gradient.shape.numel() * gradient.dtype.itemsize > _SMALL_BYTES or len(gradient_hooks(parameter)[1]) > 1:
        parameter.grad = gradient.reduce_partial()
        return
    if (waiting := _WAITING.get(backward_id())) is None:
        waiting = _WAITING[backward_id()] = deque()
        after_backward(partial(_reduce_together, waiting))
    waiting.append(parameter)
    if len(waiting) >= _MOST_WAITING:
        _reduce_together(waiting)


def _reduce_together(waiting: deque[Any]) -> None:
    alike = defaultdict(list)
    for parameter in waiting:
        if (gradient := parameter.grad) is not None and gradient._layout.is_partial():  # a nested backward may have run
            kind = gradient.device_mesh, gradient._layout.sharding.partial, gradient.dtype, gradient._local.device
            alike[kind].append(parameter)
    waiting.clear()
    for (mesh, pending, *_), parameters in alike.items():
        gradients = [each.grad for each in parameters]
        parts = [each._local for each in gradients]
        flat, source = torch.cat([each.flatten() for each in parts]), Sharding(((),), pending)
        totals = redistribute_local(flat, tuple(flat.shape), mesh, source, source.reduced())
        for parameter, gradient, total in zip(parameters, gradients, totals.split([each.numel() for each in parts])):
            layout = Layout.from_sharding(mesh, gradient._layout.sharding.reduced())
            parameter.grad = gradient._holding(total.view(gradient._local.shape).clone(), layout)


def on_summed(hook: Callable[[Any], Any], gradient: Any) -> Any:
    """A parameter's hook gets what it would on one device."""
    summed = gradient if gradient is None else gradient.reduce_partial()
    changed = hook(summed)
    return summed if changed is None else changed


def inherit_hooks(parameter: Any, original: Any) -> None:
    """It reads the original's own tables, so that the handles of those hooks still remove them."""
    before, after = gradient_hooks(original)

    def in_turn(gradient: Any) -> Any:
        for hook in list(before.values()):
            gradient = gradient if (changed := hook(gradient)) is None else changed
        return gradient

    def afterwards(own: Any) -> None:
        for hook in list(after.values()):
            hook(own)

    if before and parameter.requires_grad:
        parameter.register_hook(in_turn)
    if after and parameter.requires_grad:
        parameter.register_post_accumulate_grad_hook(afterwards)

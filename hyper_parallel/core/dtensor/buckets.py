"""Carries out the pending sums of parameters' gradients. Small ones, such as a norm's, share a collective."""

from collections import defaultdict
from functools import partial
from typing import Any

import torch

from hyper_parallel.core.dtensor.layout import Layout
from hyper_parallel.core.dtensor.redistribution import redistribute_local
from hyper_parallel.core.dtensor.sharding import Sharding
from hyper_parallel.torch_versions import after_backward, hooks_after_accumulation

_SMALL_BYTES, _MOST_WAITING = 1 << 20, 64


def reduce_gradient(parameter: Any) -> None:
    """A hook for after accumulation. The sum is complete when backward ends, or before another such hook runs."""
    gradient = parameter.grad
    if gradient is None or not gradient._layout.is_partial():
        return
    # By the whole's size, on which all ranks agree.
    if gradient.shape.numel() * gradient.dtype.itemsize > _SMALL_BYTES or hooks_after_accumulation(parameter) > 1:
        parameter.grad = gradient.reduce_partial()
        return
    waiting = gradient.device_mesh.unreduced
    waiting[id(parameter)] = parameter
    after_backward(partial(_reduce_together, waiting))
    if len(waiting) >= _MOST_WAITING:
        _reduce_together(waiting)


def _reduce_together(waiting: dict[int, Any]) -> None:
    alike = defaultdict(list)
    for parameter in waiting.values():  # a backward that raised may have left some
        if (gradient := parameter.grad) is not None and gradient._layout.is_partial():
            alike[gradient.dtype, gradient._local.device, gradient._layout.sharding.partial].append(parameter)
    waiting.clear()
    for (*_, pending), parameters in alike.items():
        gradients = [each.grad for each in parameters]
        mesh, parts = gradients[0].device_mesh, [each._local for each in gradients]
        flat, source = torch.cat([each.flatten() for each in parts]), Sharding(((),), pending)
        totals = redistribute_local(flat, tuple(flat.shape), mesh, source, source.reduced())
        for parameter, gradient, total in zip(parameters, gradients, totals.split([each.numel() for each in parts])):
            layout = Layout.from_sharding(mesh, gradient._layout.sharding.reduced())
            parameter.grad = gradient._holding(total.view(gradient._local.shape).clone(), layout)

"""The layer's function and kernel for each fused operator, and how layout replay calls the function.

A sample has only tensors and a group. What the MoE operators take besides is supplied by the parameter's name.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from hyper_parallel.core.dtensor.sharding import span, split_count
from hyper_parallel.mc2.calling import OPERATORS
from hyper_parallel.mc2.operators.moe import Routing

from ..specs import OpSpec, mc2_experts


def function_of(name: str) -> Callable[..., Any]:
    return OPERATORS[name].function


def kernel_of(name: str) -> str:
    """The name under which a back end has it."""
    return OPERATORS[name].kernel.name


def takes(name: str, parameter: str) -> bool:
    return parameter in inspect.signature(function_of(name)).parameters


def fused_call(spec: OpSpec) -> Callable[..., Any] | None:
    if spec.fusion is None:
        return None
    function = function_of(spec.name)
    suppliers: dict[str, Any] = {"send_counts": _with_counts, "num_experts": _with_experts, "routing": _with_routing}
    return next((partial(supply, function) for name, supply in suppliers.items() if takes(spec.name, name)), function)


def _size(tensor: Any, group: Any) -> int:
    return tensor.device_mesh.size(group) if isinstance(group, str) else group.size()


def _with_counts(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    x, weight, group = args[0], args[1], args[-1]
    mesh, axes = x.device_mesh, x.layout.sharding.dims[0]
    count = split_count(axes, mesh.mesh_shape)
    block, rows = span(count, axes, mesh.mesh_shape, mesh.coordinate)[0], x.shape[0] // count
    counts = mc2_experts.counts_of(block, rows, weight.shape[0])
    return function(*args[:-1], counts, None, group, capacity=mc2_experts.capacity_of(rows, _size(x, group)), **options)


def _with_experts(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """The last output is the routing, which is opaque."""
    *tensors, group = args
    return function(*tensors, mc2_experts.EXPERTS * _size(tensors[0], group), group, **options)[:-1]


def _with_routing(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    *tensors, group = args
    return function(*tensors, Routing(mc2_experts.EXPERTS * _size(tensors[0], group)), group, **options)

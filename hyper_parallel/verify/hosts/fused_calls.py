"""How layout replay calls each fused operator. The MoE ones need arguments that differ between ranks."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from hyper_parallel import mc2
from hyper_parallel.core.dtensor.sharding import span, split_count
from hyper_parallel.mc2.moe import Routing

from ..specs import OpSpec, mc2_experts

_OTHER_NAMES = {"AllGatherLinear": "all_gather_matmul", "LinearReduceScatter": "matmul_reduce_scatter"}


def function_of(name: str) -> Callable[..., Any]:
    return getattr(mc2, _OTHER_NAMES.get(name) or re.sub("(?<=.)(?=[A-Z])", "_", name).lower())


def fused_call(spec: OpSpec) -> Callable[..., Any] | None:
    if spec.fusion is None:
        return None
    if spec.name in [each.name for each in mc2_experts.GROUPED]:
        return partial(_grouped, function_of(spec.name))
    routed: dict[str, Callable[..., Any]] = {"MoeDispatch": _dispatch, "MoeCombine": _combine}
    return routed.get(spec.name) or function_of(spec.name)


def _size(tensor: Any, group: Any) -> int:
    return tensor.device_mesh.size(group) if isinstance(group, str) else group.size()


def _grouped(function: Callable[..., Any], x: Any, weight: Any, group: Any, **options: Any) -> Any:
    mesh, axes = x.device_mesh, x.layout.sharding.dims[0]
    count = split_count(axes, mesh.mesh_shape)
    block, rows = span(count, axes, mesh.mesh_shape, mesh.coordinate)[0], x.shape[0] // count
    counts = mc2_experts.counts_of(block, rows, weight.shape[0])
    return function(x, weight, counts, None, group, capacity=mc2_experts.capacity_of(rows, _size(x, group)), **options)


def _dispatch(x: Any, expert_ids: Any, group: Any, **options: Any) -> Any:
    """The routing is opaque."""
    return mc2.moe_dispatch(x, expert_ids, mc2_experts.EXPERTS * _size(x, group), group, **options)[:3]


def _combine(rows: Any, expert_ids: Any, weights: Any, group: Any) -> Any:
    return mc2.moe_combine(rows, expert_ids, weights, Routing(mc2_experts.EXPERTS * _size(rows, group)), group)

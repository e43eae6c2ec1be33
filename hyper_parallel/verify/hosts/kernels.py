"""The built-in kernels, each as a kernel file's ``custom_op``."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from hyper_parallel import collectives, mc2
from hyper_parallel.mc2 import backends

from .chips import forms_of
from .fused_calls import function_of, kernel_of, takes

BACKENDS = tuple(backends.LOADERS)
PORTABLE = backends.PORTABLE

_PLAIN: dict[str, Callable[..., Any]] = {
    "AllGather": collectives.all_gather,
    "AllReduce": collectives.all_reduce,
    "ReduceScatter": collectives.reduce_scatter,
    "AllToAll": partial(collectives.all_to_all, split_dim=0, concat_dim=0),
}


def default_backend(device: str) -> str:
    """The one that a user's call gets."""
    return backends.default_for(device)


def has_kernel(name: str, backend: str) -> bool:
    if name in _PLAIN:
        return backend == BACKENDS[0]
    if backend == "torch_npu":
        return bool(forms_of(name))
    try:
        return hasattr(backends.load(backend), kernel_of(name))
    except ImportError:  # the ranks say what is missing
        return True


def built_in_kernel(name: str, backend: str) -> Callable[..., Any]:
    backends.load(backend)  # a missing extra is no crash of the kernel
    if backend == "torch_npu" and getattr(sys.modules["torch_npu"].__spec__, "origin", None) == "emulated":
        raise ImportError("backend='torch_npu' needs an Ascend NPU, with torch_npu and CANN, and --device npu")
    if name in _PLAIN:
        return _PLAIN[name]
    function = function_of(name)
    return partial(partial(_round_trip, function) if takes(name, "routing") else function, backend=backend)


def _round_trip(combine: Callable[..., Any], *args: Any, group: Any, backend: str, **options: Any) -> Any:
    """A dispatch, the experts, and an operator that takes the dispatch's routing."""
    x, expert_ids, weights, num_experts, experts, *more = args
    rows, counts, _, routing = mc2.moe_dispatch(x, expert_ids, num_experts, group, backend=backend)
    return combine(experts(rows, counts), expert_ids, weights, *more, routing, group, **options)

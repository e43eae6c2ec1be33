"""The built-in kernels, each as a kernel file's ``custom_op``."""

from collections.abc import Callable
from functools import partial
from typing import Any

from hyper_parallel import collectives, mc2
from hyper_parallel.mc2 import backends

BACKENDS = tuple(backends.LOADERS)

_FUSED = {
    "AllGatherMatmul": "all_gather_matmul",
    "MatmulReduceScatter": "matmul_reduce_scatter",
    "MatmulAllReduce": "matmul_all_reduce",
    "ReverseAllToAll": "reverse_all_to_all",
    "QkvAllToAll": "qkv_all_to_all",
}
_PLAIN: dict[str, Callable[..., Any]] = {
    "AllGather": collectives.all_gather,
    "AllReduce": collectives.all_reduce,
    "ReduceScatter": collectives.reduce_scatter,
    "AllToAll": partial(collectives.all_to_all, split_dim=0, concat_dim=0),
}


def has_kernel(name: str, backend: str) -> bool:
    return name in _FUSED or (name in _PLAIN and backend == BACKENDS[0])


def built_in_kernel(name: str, backend: str) -> Callable[..., Any]:
    backends.load(backend)  # a missing extra is no crash of the kernel
    return _PLAIN[name] if name in _PLAIN else partial(getattr(mc2, _FUSED[name]), backend=backend)

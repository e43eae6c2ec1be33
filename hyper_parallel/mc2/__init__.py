"""Operators that fuse a collective with the work beside it (MC2).

``all_gather_matmul`` and ``matmul_reduce_scatter`` take DTensors or plain local tensors; the others, plain tensors.
"""

from hyper_parallel.mc2.functions import (
    all_gather_matmul,
    matmul_all_reduce,
    matmul_reduce_scatter,
    qkv_all_to_all,
    reverse_all_to_all,
)

__all__ = ["all_gather_matmul", "matmul_all_reduce", "matmul_reduce_scatter", "qkv_all_to_all", "reverse_all_to_all"]

"""Operators that fuse a collective with a matmul (MC2). They take DTensors or plain local tensors."""

from hyper_parallel.mc2.functions import all_gather_matmul, matmul_reduce_scatter

__all__ = ["all_gather_matmul", "matmul_reduce_scatter"]

"""Kernels that are one collective and at most one matmul, all in one dtype: each element can be traced to a rank."""

"""The framework and the device. Importing this package imports no framework."""

from hyper_parallel.platform.platform import PlatformType, get_platform

#: The fused operators that take MindSpore tensors, and MindSpore's primitive for each.
MINDSPORE_OPERATORS = {"all_gather_matmul": "AllGatherMatmul", "matmul_reduce_scatter": "MatmulReduceScatter"}

__all__ = ["MINDSPORE_OPERATORS", "PlatformType", "get_platform"]

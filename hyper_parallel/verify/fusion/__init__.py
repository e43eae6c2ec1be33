"""The three layers of a fused kernel, on real ranks: computation alone, communication alone, and both."""

from .check import Kernel, PrecisionOptions, check_kernels

__all__ = ["Kernel", "PrecisionOptions", "check_kernels"]

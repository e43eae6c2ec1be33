"""The three layers of a fused kernel, on real ranks: computation alone, communication alone, and both."""

from .check import KernelCheck
from .options import Kernel, PrecisionOptions

__all__ = ["Kernel", "KernelCheck", "PrecisionOptions"]

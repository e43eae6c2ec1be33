"""The three layers for kernels whose operands differ in dtype and length: bias, norm, scales and experts."""

from .check import FamilyCheck
from .ranks import FamilyKernel, Pool

__all__ = ["FamilyCheck", "FamilyKernel", "Pool"]

"""Kernels whose operands differ in dtype and length: bias, norm, scales and experts."""

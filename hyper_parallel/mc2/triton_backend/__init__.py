"""The fused operators in Triton, over symmetric memory. docs/reference/triton-kernels.md describes their protocol."""

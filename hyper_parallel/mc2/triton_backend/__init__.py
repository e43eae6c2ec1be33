"""The fused operators in Triton, over symmetric memory. docs/kernels.md describes their protocol."""

"""The fused operators in Triton, over symmetric memory. docs/triton.md describes their protocol."""

"""Symmetric memory: every rank of a group holds the same buffers at the same offsets, and can address its peers'."""

from hyper_parallel.shmem.heap import SymmetricHeap

__all__ = ["SymmetricHeap"]

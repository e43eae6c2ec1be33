"""The verifier's way to symmetric memory."""

from hyper_parallel.shmem import SymmetricHeap
from hyper_parallel.shmem.allocator import ALIGNMENT, Allocation
from hyper_parallel.shmem.heap import ENGINES
from hyper_parallel.shmem.watch import bookkeeping, in_bookkeeping, live_heaps, observe

__all__ = [
    "ALIGNMENT",
    "ENGINES",
    "Allocation",
    "SymmetricHeap",
    "bookkeeping",
    "in_bookkeeping",
    "live_heaps",
    "observe",
]

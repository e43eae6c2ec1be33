"""``nvshmem.core`` and ``triton_dist.utils``: NVSHMEM's calls outside kernels, for the ranks of one node."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .symmetric_memory import heap_for

__all__ = [
    "NVSHMEM_SIGNAL_DTYPE", "dist_print", "finalize", "initialize_distributed", "my_pe", "n_pes",
    "nvshmem_barrier_all_on_stream", "nvshmem_create_tensor", "nvshmem_create_tensors", "nvshmem_free_tensor_sync",
    "requires_p2p_native_atomic", "supports_p2p_native_atomic",
]  # fmt: skip

NVSHMEM_SIGNAL_DTYPE = torch.int64
my_pe, n_pes = dist.get_rank, dist.get_world_size


def initialize_distributed(*args: Any, **options: Any) -> Any:
    heap_for(dist.group.WORLD)
    return dist.group.WORLD


def finalize() -> None:
    """The heap goes with the rank."""


def nvshmem_create_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return heap_for(dist.group.WORLD).empty(shape, dtype)


def nvshmem_create_tensors(
    shape: Sequence[int], dtype: torch.dtype, rank: int, local_world_size: int
) -> list[torch.Tensor]:
    """The copy of each rank of this node."""
    own, first = nvshmem_create_tensor(shape, dtype), rank - rank % local_world_size
    return [heap_for(dist.group.WORLD).peer(own, first + peer) for peer in range(local_world_size)]


def nvshmem_free_tensor_sync(tensor: torch.Tensor) -> None:
    dist.barrier()
    heap_for(dist.group.WORLD).free(tensor)


def nvshmem_barrier_all_on_stream(stream: Any = None) -> None:
    dist.barrier()


def dist_print(
    *values: Any, need_sync: bool = False, allowed_ranks: Any = (0,), prefix: bool = False, **options: Any
) -> None:
    if need_sync:
        dist.barrier()
    if allowed_ranks == "all" or dist.get_rank() in allowed_ranks:
        print(*values, **options)


def supports_p2p_native_atomic() -> bool:
    return True


def requires_p2p_native_atomic(function: Any) -> Any:
    return function

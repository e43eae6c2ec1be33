"""Triton-distributed's calls for a block's threads on a GPU. A program is one thread here."""

from typing import Any

import triton

from . import device_library

__all__ = ["__syncthreads", "barrier_all_intra_node_atomic_cas_block"]


def __syncthreads() -> None:
    """A program's own accesses are in order already."""


@triton.jit
def barrier_all_intra_node_atomic_cas_block(
    local_rank: Any, rank: Any, local_world_size: Any, symm_flag_ptr: Any
) -> None:
    device_library.sync_all()

"""Symmetric memory on GPUs, through torch's own."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel import torch_versions
from hyper_parallel.shmem.memory import on_every_rank


class CudaMemory:
    def __init__(self, size: int, group: ProcessGroup, device: torch.device) -> None:
        symmetric = torch_versions.symmetric_memory()
        own: list[Tensor] = []
        on_every_rank(lambda: own.append(symmetric.empty(size, dtype=torch.uint8, device=device)), group)
        handle = symmetric.rendezvous(own[0], group)
        self._handle: object = handle
        self._stretches = [
            own[0] if rank == group.rank() else handle.get_buffer(rank, (size,), torch.uint8)
            for rank in range(group.size())
        ]
        self.bases = [stretch.data_ptr() for stretch in self._stretches]
        self._device = device

    def window(self, rank: int, offset: int, size: int) -> Tensor:
        return self._stretches[rank][offset : offset + size].data  # writing one must not outdate all the others

    def close(self) -> None:
        torch.cuda.synchronize(self._device)
        self._stretches, self._handle = [], None

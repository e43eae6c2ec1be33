"""Symmetric memory on Ascend NPUs, through aclshmem."""

import importlib
import os
import socket
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.platform.devices import synchronize
from hyper_parallel.shmem.allocator import round_up
from hyper_parallel.shmem.memory import on_every_rank

_PAGE = 2 << 20
_LOOPBACK = "127.0.0.1"


class AclshmemMemory:
    """The whole of aclshmem's heap as one allocation, which ``SymmetricHeap`` then divides."""

    _in_use: ClassVar[set[int]] = set()  # process ids

    def __init__(self, size: int, group: ProcessGroup, device: torch.device, engine: str) -> None:
        self._device = device
        endpoint = on_every_rank(self._prepare, group)[0]
        attributes = self._library.InitAttr()
        attributes.my_rank, attributes.n_ranks = group.rank(), group.size()
        attributes.local_mem_size = round_up(size, _PAGE)
        attributes.ip_port = endpoint
        attributes.option_attr.data_op_engine_type = getattr(self._library.OpEngineType, engine)
        _check("aclshmem_init", self._library.aclshmem_init(attributes))
        try:
            self._own = self._library.aclshmem_malloc(size)
        except RuntimeError:
            self._library.aclshmem_finalize()
            raise
        self._in_use.add(os.getpid())
        self.bases = [
            self._own if rank == group.rank() else self._library.aclshmem_ptr(self._own, rank)
            for rank in range(group.size())
        ]

    def _prepare(self) -> str:
        """Load the library, and propose an endpoint. Rank 0's is used."""
        if os.getpid() in self._in_use:
            raise RuntimeError("aclshmem gives a process one heap at a time; close the other first")
        try:
            self._library: Any = importlib.import_module("shmem")
        except ImportError as error:
            raise RuntimeError(f"an NPU needs the shmem package of CANN SHMEM ({error})") from error
        _check("set_conf_store_tls", self._library.set_conf_store_tls(False, ""))
        address = os.environ.get("ASH_MASTER_ADDR") or _LOOPBACK
        return f"tcp://{address}:{os.environ.get('ASH_MASTER_PORT') or _free_port()}"

    def window(self, rank: int, offset: int, size: int) -> Tensor:
        if not self.bases[rank]:
            raise RuntimeError(f"rank {rank}'s memory cannot be addressed from here; use putmem and getmem")
        return self._library.construct_tensor_from_ptr(self.bases[rank] + offset, (size,), torch.uint8, self._device)

    def close(self) -> None:
        self._in_use.discard(os.getpid())
        synchronize(self._device.type)
        self._library.aclshmem_free(self._own)
        self._library.aclshmem_finalize()


def _check(call: str, status: int) -> None:
    if status != 0:
        raise RuntimeError(f"{call} failed with status {status}")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((_LOOPBACK, 0))
        return probe.getsockname()[1]

"""``import shmem``: aclshmem's calls outside kernels, over the symmetric heap. Nothing listens on ``ip_port``."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist

from .... import torch_versions
from ...hosts.shmem import SymmetricHeap, live_heaps
from ...results.errors import UsageError

__all__ = [
    "InitAttr",
    "OpEngineType",
    "aclshmem_create_tensor",
    "aclshmem_finalize",
    "aclshmem_finialize",
    "aclshmem_free_tensor",
    "aclshmem_init",
    "my_pe",
    "pe_count",
    "set_conf_store_tls",
]

_MAX_SIZE = 40 << 30
_session: list[SymmetricHeap] = []


class OpEngineType(Enum):
    MTE = 1
    SDMA = 2
    ROCE = 4
    UDMA = 8


@dataclass(slots=True)
class _Options:
    data_op_engine_type: OpEngineType = OpEngineType.MTE


@dataclass(slots=True)
class InitAttr:
    my_rank: int = 0
    n_ranks: int = 0
    local_mem_size: int = 0
    ip_port: str = ""
    option_attr: _Options = field(default_factory=_Options)


def set_conf_store_tls(enable: bool, info: str) -> int:
    return 0


def aclshmem_init(attributes: InitAttr) -> int:
    if _session and _session[0] in live_heaps():
        raise RuntimeError("aclshmem_init is called twice, with no aclshmem_finalize in between")
    if not 0 < attributes.local_mem_size <= _MAX_SIZE:
        raise ValueError(f"local_mem_size must be from 1 byte to 40 GB, not {attributes.local_mem_size}")
    engine = "UDMA" if attributes.option_attr.data_op_engine_type == OpEngineType.UDMA else "MTE"
    _session[:] = [
        SymmetricHeap(attributes.local_mem_size, _group(attributes.my_rank, attributes.n_ranks), "cpu", engine)
    ]
    return 0


def aclshmem_create_tensor(shape: Any, dtype: torch.dtype = torch.float32, device_id: Any = 0) -> torch.Tensor:
    return _heap().empty(shape, dtype)


def aclshmem_free_tensor(tensor: torch.Tensor) -> None:
    _heap().free(tensor)


def aclshmem_finalize() -> int:
    while _session:
        _session.pop().close()
    return 0


aclshmem_finialize = aclshmem_finalize  # the real package has this spelling too


def my_pe() -> int:
    return _heap().rank


def pe_count() -> int:
    return len(_heap().ranks)


def _heap() -> SymmetricHeap:
    """The session's heap, or the one that the harness made for a file that declares it."""
    heaps = [heap for heap in _session if heap in live_heaps()] or live_heaps()
    if not heaps:
        raise RuntimeError("there is no symmetric heap: call aclshmem_init first")
    return heaps[-1]


def _group(rank: int, size: int) -> Any:
    """aclshmem names no process group, so take the newest in which this rank has that place."""
    groups = [group for group in torch_versions.all_groups() if (group.rank(), group.size()) == (rank, size)]
    if not groups:
        raise UsageError(
            f"aclshmem_init is given my_rank={rank} and n_ranks={size}, but rank {dist.get_rank()} of "
            f"{dist.get_world_size()} has that place in no process group"
        )
    return dist.group.WORLD if size == dist.get_world_size() else groups[-1]

"""Symmetric memory on a CPU: each rank makes a sparse file with no name, and every rank maps them all.

The kernel frees such a file with its last mapping, however the processes end.
"""

import mmap
import os
import tempfile
import uuid
from contextlib import ExitStack

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.shmem.memory import on_every_rank


class SharedMemory:
    def __init__(self, size: int, group: ProcessGroup) -> None:
        self._maps: list[mmap.mmap] = []
        with ExitStack() as until_mapped:
            files = on_every_rank(lambda: _create(size, until_mapped), group)
            on_every_rank(lambda: self._maps.extend(_map(path, name, size) for path, name in files), group)
        self.bases = [self.window(rank, 0, 1).data_ptr() for rank in range(group.size())]

    def window(self, rank: int, offset: int, size: int) -> Tensor:
        # A storage of its own, so that copying or saving the tensor does not touch the whole heap.
        return torch.frombuffer(self._maps[rank], dtype=torch.uint8, offset=offset, count=size)

    def close(self) -> None:
        self._maps.clear()  # each is unmapped with the last tensor that uses it


def _create(size: int, stack: ExitStack) -> tuple[str, str]:
    """A path by which the other ranks can open the file until the stack closes, and the file's unique name."""
    name = f"hp-heap-{uuid.uuid4().hex}"
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create(name)
        path = f"/proc/{os.getpid()}/fd/{descriptor}"
    else:
        descriptor, path = tempfile.mkstemp(prefix=name)
        stack.callback(os.unlink, path)
    stack.callback(os.close, descriptor)
    os.ftruncate(descriptor, size)
    return path, name


def _map(path: str, name: str, size: int) -> mmap.mmap:
    if name not in os.path.realpath(path) or not os.path.exists(path):
        raise RuntimeError("on a CPU, all ranks of the group must run on one machine, as one user")
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), size)

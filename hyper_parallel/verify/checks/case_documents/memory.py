"""The memory that a case may take. This happens on a rank."""

import math
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from .phrases import CannotRun
from .rows import Shape

#: The input and its copy, two outputs, and a reference's work in float32 or float64.
_COPIES, _WORKING_BYTES = 4, 16


def require_room(shape: Shape, dtype: torch.dtype) -> None:
    needed, free = math.prod(shape) * (_COPIES * dtype.itemsize + _WORKING_BYTES), free_memory()
    if needed > free or max(shape, default=0) >= 2**63:
        raise CannotRun("too-large", shape=shape, needed=min(needed, 10**300) / 2**30, free=free / 2**30)


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's own limit
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free


@contextmanager
def memory_limit(share: float, device: str) -> Iterator[None]:
    """Users' code decides what it allocates. Past this share of free memory it is refused, not granted and killed.

    A card's runtime reserves far more address space than it uses, so there the limit is left alone.
    """
    if sys.platform != "linux" or device != "cpu":
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + int(free_memory() * share)
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)

"""A group's symmetric buffers, kept from call to call.

There are two sets, which calls use in turn. In every call a rank waits, directly or through another, for something
from each peer. So when it starts call n + 2, every peer has started n + 1 and is done with the buffers of n.
"""

import weakref
import zlib
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.platform.devices import synchronize
from hyper_parallel.platform.rank_local import RankLocalDict
from hyper_parallel.shmem import SymmetricHeap
from hyper_parallel.shmem.allocator import ALIGNMENT, round_up

_SETS = 2
_LEAST_FLAGS, _LEAST_BYTES = 1 << 12, 1 << 22
_SIGNATURE_BITS = 20

_WORKSPACES = RankLocalDict("triton workspaces")

Need = tuple[int, torch.dtype]  # how many elements, of which type


class Lease(NamedTuple):
    """One call's share of the workspace."""

    inboxes: list[Tensor]
    flags: Tensor
    stamp: int  # what a flag holds once it has been raised in this call
    distances: Tensor  # in bytes, from an address here to the same place on each rank


def lease(group: ProcessGroup | None, device: torch.device, flags: int, needs: Sequence[Need], call: object) -> Lease:
    """Collective. ``call`` is what the ranks must agree on: if they do not, they never see each other's flags."""
    if group is None:
        inboxes = [torch.empty(count, dtype=dtype, device=device) for count, dtype in needs]
        zeros = [torch.zeros(count, dtype=torch.int64, device=device) for count in (flags, 1)]
        return Lease(inboxes, zeros[0], _stamp(0, call), zeros[1])
    if (group, device) not in _WORKSPACES:
        _WORKSPACES[group, device] = _Workspace(group, device)
    return _WORKSPACES[group, device].lease(flags, needs, call)


class _Workspace:
    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._calls = self._flag_count = self._byte_count = 0
        self._release: weakref.finalize | None = None
        self._stream: torch.cuda.Stream | None = None

    def lease(self, flag_count: int, needs: Sequence[Need], call: object) -> Lease:
        *starts, byte_count = accumulate((round_up(n * dtype.itemsize, ALIGNMENT) for n, dtype in needs), initial=0)
        if flag_count > self._flag_count or byte_count > self._byte_count:
            self._replace(
                _grown(self._flag_count, flag_count, _LEAST_FLAGS), _grown(self._byte_count, byte_count, _LEAST_BYTES)
            )
        if self._device.type == "cuda":
            self._follow_the_last_call()
        self._calls += 1
        flags, inbox = self._flags[self._calls % _SETS], self._inboxes[self._calls % _SETS]
        inboxes = [inbox[start : start + n * dtype.itemsize].view(dtype) for start, (n, dtype) in zip(starts, needs)]
        return Lease(inboxes, flags, _stamp(self._calls, call), self._distances)

    def _replace(self, flag_count: int, byte_count: int) -> None:
        self._flag_count = self._byte_count = 0
        if self._release is not None:
            self._release()  # peers only write here, and this rank has waited for all that they wrote
        heap = SymmetricHeap(_SETS * (8 * flag_count + byte_count), self._group, self._device)
        self._release = weakref.finalize(self, heap.close)
        self._release.atexit = False
        self._flags = [heap.empty(flag_count, torch.int64, label=f"mc2 flags {n}").zero_() for n in range(_SETS)]
        self._inboxes = [heap.empty(byte_count, torch.uint8, label=f"mc2 inbox {n}") for n in range(_SETS)]
        self._distances = torch.tensor([base - heap.bases[heap.rank] for base in heap.bases], device=self._device)
        synchronize(self._device.type)
        dist.barrier(self._group)  # or a flag could be raised before it is cleared
        self._flag_count, self._byte_count = flag_count, byte_count

    def _follow_the_last_call(self) -> None:
        stream = torch.cuda.current_stream(self._device)
        if self._stream is not None and self._stream != stream:
            stream.wait_stream(self._stream)
        self._stream = stream


def _grown(have: int, need: int, least: int) -> int:
    return max(have, least) if need <= have else round_up(max(need, have * 3 // 2, least), ALIGNMENT)


def _stamp(number: int, call: object) -> int:
    """Never 0, never repeated, and always an int64, so that no call compiles the kernel again."""
    return 1 << 62 | number << _SIGNATURE_BITS | zlib.crc32(repr(call).encode()) % (1 << _SIGNATURE_BITS)

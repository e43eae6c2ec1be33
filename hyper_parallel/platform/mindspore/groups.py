"""Ranks and groups for MindSpore, which knows a group by its name.

On Ascend they are MindSpore's own, over HCCL. On a CPU they are torch's, over gloo, because MindSpore's CPU
collectives lack reduce-scatter, all-to-all, bf16 and all-gather on a sub-group.
"""

import os
import zlib
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, communication
from mindspore.communication import GlobalComm

from hyper_parallel.platform.platform import PlatformType, TorchPlatform
from hyper_parallel.platform.rank_local import RankLocalDict, default_group

_BY_NAME = RankLocalDict("mindspore groups")


class Group(str):
    """A group's name, as MindSpore's operators take it, that also knows the group."""

    ranks: tuple[int, ...]
    position: int  # this rank's
    gloo: Any  # torch's process group, or None for one of MindSpore's

    def __new__(cls, name: str, ranks: Sequence[int], rank: int, gloo: Any = None) -> "Group":
        group = super().__new__(cls, name)
        group.ranks, group.position, group.gloo = tuple(ranks), ranks.index(rank), gloo
        return group


def on_hccl() -> bool:
    return bool(GlobalComm.INITED) and GlobalComm.BACKEND == "hccl"


def name_of(ranks: Sequence[int]) -> str:
    """The same on every member, and within HCCL's 127 characters."""
    return f"hp_{ranks[0]}_{len(ranks)}_{zlib.crc32(repr(tuple(ranks)).encode()):08x}"


def as_group(group: Any) -> Group:
    """From a group's name or a torch process group. None is the whole job."""
    if isinstance(group, Group):
        return group
    if group is None:
        group = GlobalComm.WORLD_COMM_GROUP
    if not isinstance(group, str):
        ranks = _TORCH.get_process_group_ranks(group)
        return Group(name_of(ranks), ranks, _TORCH.get_rank(), group)
    if group in _BY_NAME:
        return _BY_NAME[group]
    if on_hccl():
        try:
            return Group(group, list(communication.get_process_group_ranks(group)), communication.get_rank())
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"this rank is in no MindSpore group called {group!r}") from error
    if group == GlobalComm.WORLD_COMM_GROUP and default_group() is not None:
        return as_group(default_group())
    raise ValueError(f"this rank is in no group called {group!r}; use mesh.get_group(axis)")


class MindSporePlatform(TorchPlatform):
    platform_type = PlatformType.MINDSPORE

    @property
    def Tensor(self) -> type:
        return Tensor

    def get_rank(self) -> int:
        return communication.get_rank() if on_hccl() else super().get_rank()

    def get_world_size(self) -> int:
        return communication.get_group_size() if on_hccl() else super().get_world_size()

    def has_process_group(self) -> bool:
        return on_hccl() or super().has_process_group()

    def join_launcher(self, device_type: str) -> None:
        """Join msrun's job on Ascend, or torchrun's on a CPU."""
        if self.has_process_group():
            return
        if device_type == "cpu":
            if "MS_WORKER_NUM" in os.environ:
                raise RuntimeError("on a CPU, MindSpore tensors travel over gloo: start with torchrun, not msrun")
            super().join_launcher(device_type)
        elif device_type == "npu" and "MS_WORKER_NUM" in os.environ:
            communication.init("hccl")

    def split_group(self, partition: Sequence[tuple[int, ...]]) -> Group | None:
        rank = self.get_rank()
        ranks = next((ranks for ranks in partition if rank in ranks), None)
        gloo = None if on_hccl() else super().split_group(partition)
        if ranks is None:
            return None
        if gloo is None and ranks == tuple(range(self.get_world_size())):
            return Group(GlobalComm.WORLD_COMM_GROUP, ranks, rank)
        name = name_of(ranks)
        if name not in _BY_NAME:
            if gloo is None:
                if list(ranks) != sorted(ranks):
                    raise ValueError(f"MindSpore numbers a group's ranks in rising order, so {list(ranks)} is no axis")
                communication.create_group(name, list(ranks))
            _BY_NAME[name] = Group(name, ranks, rank, gloo)
        return _BY_NAME[name]

    def get_process_group_ranks(self, group: Any) -> tuple[int, ...]:
        return as_group(group).ranks

    def differentiable_all_reduce(self, data: Any, op: str, group: Any) -> Any:
        from hyper_parallel.platform.mindspore.collectives import differentiable_all_reduce

        return differentiable_all_reduce(data, group, op)


_TORCH = TorchPlatform()
PLATFORM = MindSporePlatform()

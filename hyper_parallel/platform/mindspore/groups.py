"""Ranks and groups for MindSpore, which knows a group by its name.

On Ascend they are MindSpore's own, over HCCL. On a CPU they are torch's, over gloo, because MindSpore's CPU
collectives lack reduce-scatter, all-to-all, bf16 and all-gather on a sub-group.
"""

import zlib
from collections.abc import Sequence
from typing import Any

from mindspore import communication
from mindspore.communication import GlobalComm

from hyper_parallel.platform.rank_local import RankLocalDict, default_group
from hyper_parallel.platform.torch_platform import TORCH

BY_NAME = RankLocalDict("mindspore groups")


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
        ranks = TORCH.get_process_group_ranks(group)
        return Group(name_of(ranks), ranks, TORCH.get_rank(), group)
    if group in BY_NAME:
        return BY_NAME[group]
    if on_hccl():
        try:
            return Group(group, list(communication.get_process_group_ranks(group)), communication.get_rank())
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"this rank is in no MindSpore group called {group!r}") from error
    if group == GlobalComm.WORLD_COMM_GROUP and default_group() is not None:
        return as_group(default_group())
    raise ValueError(f"this rank is in no group called {group!r}; use mesh.get_group(axis)")

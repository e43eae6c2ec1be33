"""Ranks and process groups on ``torch.distributed``."""

import os
from collections.abc import Sequence
from enum import Enum
from typing import Any

from hyper_parallel.platform import devices
from hyper_parallel.platform.rank_local import RankLocalDict, default_group

#: Process groups by their ranks, so that meshes share communicators.
EXISTING_COMM_GROUPS = RankLocalDict("groups")


class PlatformType(Enum):
    MINDSPORE = "mindspore"
    PYTORCH = "pytorch"


class TorchPlatform:
    """torch, imported on first need: layout inference runs without it."""

    platform_type = PlatformType.PYTORCH

    @property
    def Tensor(self) -> type:
        import torch

        return torch.Tensor

    def get_rank(self) -> int:
        world = default_group()
        return 0 if world is None else world.rank()

    def get_world_size(self) -> int:
        world = default_group()
        return 1 if world is None else world.size()

    def has_process_group(self) -> bool:
        return default_group() is not None

    def join_launcher(self, device_type: str) -> None:
        """Start the default process group if there is none and a launcher such as torchrun describes one."""
        if self.has_process_group() or not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            return
        import torch.distributed as dist

        if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
            devices.listen_on_loopback()
        devices.claim(device_type, int(os.environ.get("LOCAL_RANK", "0")))
        dist.init_process_group(devices.BACKENDS[device_type])

    def split_group(self, partition: Sequence[tuple[int, ...]]) -> Any:
        """Make a process group of each set of ranks, in the given order, and return this rank's."""
        import torch.distributed as dist

        from hyper_parallel.torch_versions import new_group, new_group_of_members_only

        rank, everyone = self.get_rank(), tuple(range(self.get_world_size()))
        # All ranks of a job come here together, and must all create the same groups: hence one key for the lot.
        whole_job = sum(map(len, partition)) == len(everyone)
        key = tuple(sorted(ranks for ranks in partition if whole_job or rank in ranks))
        if key not in EXISTING_COMM_GROUPS:
            if key == (everyone,):
                groups = [dist.group.WORLD]
            elif whole_job:
                groups = [new_group(ranks) for ranks in key]
            else:
                groups = [new_group_of_members_only(ranks) for ranks in key]
            EXISTING_COMM_GROUPS[key] = next((group for group, ranks in zip(groups, key) if rank in ranks), None)
        return EXISTING_COMM_GROUPS[key]

    def get_process_group_ranks(self, group: Any) -> tuple[int, ...]:
        import torch.distributed as dist

        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(f"{group!r} is not a process group that this rank belongs to")
        return tuple(dist.get_process_group_ranks(group))

    def differentiable_all_reduce(self, data: Any, op: str, group: Any) -> Any:
        from hyper_parallel.collectives import all_reduce

        return all_reduce(data, group, op)


TORCH = TorchPlatform()

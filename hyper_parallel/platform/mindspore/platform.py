"""What ``get_platform()`` gives under HYPER_PARALLEL_PLATFORM=mindspore."""

import os
from collections.abc import Sequence
from typing import Any

from mindspore import Tensor, communication
from mindspore.communication import GlobalComm

from hyper_parallel.platform.mindspore.collectives import differentiable_all_reduce
from hyper_parallel.platform.mindspore.groups import BY_NAME, Group, as_group, name_of, on_hccl
from hyper_parallel.platform.torch_platform import PlatformType, TorchPlatform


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
        if name not in BY_NAME:
            if gloo is None:
                if list(ranks) != sorted(ranks):
                    raise ValueError(f"MindSpore numbers a group's ranks in rising order, so {list(ranks)} is no axis")
                communication.create_group(name, list(ranks))
            BY_NAME[name] = Group(name, ranks, rank, gloo)
        return BY_NAME[name]

    def get_process_group_ranks(self, group: Any) -> tuple[int, ...]:
        return as_group(group).ranks

    def differentiable_all_reduce(self, data: Any, op: str, group: Any) -> Any:
        return differentiable_all_reduce(data, group, op)


PLATFORM = MindSporePlatform()

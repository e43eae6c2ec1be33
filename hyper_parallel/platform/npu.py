"""torch_npu's fused operators, and what they need to be told: the chip, and the communicator's name."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from hyper_parallel import torch_versions
from hyper_parallel.platform import devices
from hyper_parallel.platform.rank_local import RankLocalDict

_NAMES = RankLocalDict("communicator names")
_TWINS = RankLocalDict("twin groups")

#: Arguments that name a dtype are integers: torch's own numbering, and torch_npu's for its packed formats.
DTYPE_CODES = {
    torch.float16: 5,
    torch.float32: 6,
    torch.bfloat16: 15,
    torch.float8_e8m0fnu: 293,
    torch_versions.FP4: 296,
}


@cache
def require() -> None:
    found = devices.probe("npu")
    if not found.count:
        raise ImportError(f"backend='torch_npu' needs an Ascend NPU: {found.detail}", name="torch_npu")


def operator(name: str) -> Any:
    """None if this release of torch_npu lacks it."""
    return getattr(torch.ops.npu, name, None)


def device_name(tensor: torch.Tensor) -> str | None:
    """Such as "Ascend910B3"; None for a tensor that is on no NPU."""
    return torch.npu.get_device_name(tensor.device.index) if tensor.is_npu else None  # type: ignore[attr-defined]


def communicator_name(group: ProcessGroup) -> str:
    """The first call may create the communicator, so all members must make it. It takes the global rank."""
    if group not in _NAMES:
        hccl: Any = torch_versions.backend_of(group, "npu")
        _NAMES[group] = hccl.get_hccl_comm_name(dist.get_rank())
    return _NAMES[group]


def twin(group: ProcessGroup) -> ProcessGroup:
    """The same ranks over a second communicator, for operators that allow no others on theirs."""
    if group not in _TWINS:
        _TWINS[group] = torch_versions.new_group_of_members_only(tuple(dist.get_process_group_ranks(group)))
    return _TWINS[group]

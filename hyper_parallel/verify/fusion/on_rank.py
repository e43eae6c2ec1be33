"""What runs in a rank's process: load the kernel once, call it, and send back what it returned."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ..errors import one_line
from ..hosts import devices
from ..hosts.native import built_in_kernel
from ..hosts.user_files import UserFile


class Returned(NamedTuple):
    #: Each output's dtype and values; for anything that is not a tensor, its type and None.
    outputs: list[tuple[str, np.ndarray | None]]
    modified: list[str]
    #: What the kernel raised on a group of one rank, which it need not support.
    declined: str | None = None


def prepare(operator: str, source: Path | None) -> None:
    _kernel(operator, source)
    # The bound allows fp32 accumulation and nothing coarser.
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False


def call(
    operator: str, source: Path | None, device: str, dtype: torch.dtype, groups: int, *arrays: np.ndarray
) -> Returned:
    originals = [torch.from_numpy(array).to(dtype) for array in arrays]
    tensors = [tensor.to(devices.claim(device, dist.get_rank()), copy=True) for tensor in originals]
    group = _own_group(groups)
    try:
        result = _kernel(operator, source)(*tensors, group=group)
    except Exception as error:
        if group.size() > 1 or groups == 1 or source is None:
            raise
        return Returned([], [], one_line(error))
    outputs: list[tuple[str, np.ndarray | None]] = [
        (str(output.dtype), output.detach().cpu().double().numpy())
        if isinstance(output, torch.Tensor)
        else (type(output).__name__, None)
        for output in (result if isinstance(result, tuple | list) else [result])
    ]
    changed = [not torch.equal(now.cpu(), before) for now, before in zip(tensors, originals)]
    return Returned(outputs, [name for name, differs in zip(("x1", "x2"), changed) if differs])


@cache
def _kernel(operator: str, source: Path | None) -> Callable[..., Any]:
    return built_in_kernel(operator) if source is None else UserFile(source).namespace["custom_op"]


@cache
def _own_group(groups: int) -> Any:
    if groups == 1:
        return dist.group.WORLD
    made = [dist.new_group(list(range(first, dist.get_world_size(), groups))) for first in range(groups)]
    return made[dist.get_rank() % groups]

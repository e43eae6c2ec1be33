"""What a heap needs from a device, and how the ranks agree while they set it up."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

T = TypeVar("T")


class Memory(Protocol):
    """One stretch of bytes on each rank of a group."""

    bases: list[int]

    def window(self, rank: int, offset: int, size: int) -> Tensor:
        """``size`` bytes of a rank's stretch, as uint8."""

    def close(self) -> None: ...


def gather(value: T, group: ProcessGroup) -> list[T]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def on_every_rank(step: Callable[[], T], group: ProcessGroup) -> list[T]:
    """Each rank's result. If one rank fails they all do, so that none is left waiting for it."""
    try:
        outcome: tuple[Any, str | None] = step(), None
    except (ImportError, OSError, OverflowError, RuntimeError) as error:
        outcome = None, str(error)
    outcomes = gather(outcome, group)
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"rank {rank} cannot set up the symmetric heap: {failure}")
    return [value for value, _ in outcomes]

"""What the cases of every kernel have in common: the layers, the sub-groups, and where their values come from."""

import zlib
from typing import Any, NamedTuple

import torch

LAYERS = ("computation", "communication", "fused")
COMPUTING, MOVING = ("computation", "fused"), ("communication", "fused")
NEIGHBOURS, TWICE = "neighbour-sub-groups", "backward-twice"
PLAIN_COLLECTIVES = "plain-collectives"
VERY_LATE_SECONDS = 0.25


class Task(NamedTuple):
    """One case in one layer, in one dtype and on one number of ranks: what a check owes."""

    size: int
    dtype: str
    layer: str
    case: Any  # the basic or the family's Case
    #: To learn what a refusal is about: a backward case's calls, on inputs that require no grad.
    without_gradients: bool = False

    @property
    def is_alone(self) -> bool:
        return self.layer == "computation" and self.size > 1

    @property
    def ranks(self) -> int:
        """How many take part in a call, but for sub-groups."""
        return 1 if self.is_alone else self.size

    @property
    def is_backward(self) -> bool:
        return self.case.name.startswith("backward")

    def name(self, device: str) -> str:
        """In the account."""
        options = f"--num-cards={self.size} --dtype={self.dtype} --case={self.layer}/{self.case.name}"
        return options if device == "cpu" else f"--device={device} {options}"


def groups_of(case: str, size: int) -> list[tuple[int, ...]]:
    """Sub-groups run two at once. A mesh gives a rank both kinds, of one size: every other rank, and its neighbours."""
    if size == 1 or not case.endswith("sub-groups"):
        return [tuple(range(size))]
    ranks, half = tuple(range(size)), (size + 1) // 2
    groups = [ranks[:half], ranks[half:]] if case == NEIGHBOURS else [ranks[::2], ranks[1::2]]
    return [group for group in groups if len(group) > 1]  # a kernel may need peers


def extreme_exponents(dtype: torch.dtype) -> dict[str, int]:
    """A power of two changes no digit, so a result stays exact unless some step has a narrower range."""
    return {"large": 7, "tiny": -14} if dtype == torch.float16 else {"large": 40, "tiny": -40}


def generator_for(*facts: object) -> torch.Generator:
    """A case draws the same values whichever cases ran before it, so that it can be replayed alone."""
    return torch.Generator().manual_seed(zlib.crc32(" ".join(map(str, facts)).encode()))


def rounded_up(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple

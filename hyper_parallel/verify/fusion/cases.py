"""What the cases of every kernel have in common: the layers, the sub-groups, and where their values come from."""

import zlib

import torch

LAYERS = ("computation", "communication", "fused")
COMPUTING, MOVING = ("computation", "fused"), ("communication", "fused")
NEIGHBOURS, TWICE = "neighbour-sub-groups", "backward-twice"
VERY_LATE_SECONDS = 0.25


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

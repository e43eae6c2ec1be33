"""Kernel inputs, as fp64 tensors whose values the kernel's dtype holds exactly.

No one input can answer every question. Random values cannot show a wrong element beneath the rounding, and
exact ones cannot show poor rounding. bf16 holds integers only to 256, so every exact sum here stays within it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_EXACT_LIMIT = 256
_DIGIT_BASE = 16


def position_digits(shape: tuple[int, int]) -> Iterator[Tensor]:
    """Passes of values from 1 to 16 that together spell each element's position. Eight of them add up exactly."""
    positions = torch.arange(shape[0] * shape[1]).reshape(shape)
    while True:
        yield (positions % _DIGIT_BASE + 1).double()
        positions = positions // _DIGIT_BASE
        if not positions.any():
            return


def rank_marks(shape: tuple[int, int], dim: int, ranks: int) -> Tensor:
    """Rank r's block is all 2**r, so a sum over up to 8 ranks says exactly who took part."""
    marks = (2.0 ** torch.arange(ranks, dtype=torch.float64)).repeat_interleave(shape[dim] // ranks)
    return marks.unsqueeze(1 - dim).expand(shape).clone()


def sparse_integers(m: int, k: int, n: int, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
    """Passes of ``(x1, x2)`` whose every partial sum is exact, and which together use every step of k."""
    per_column = _EXACT_LIMIT // 4
    order = torch.randperm(k, generator=generator)
    for start in range(0, k, per_column * n):
        steps = order[start : start + per_column * n]
        places = torch.arange(per_column * n)
        used = torch.zeros(k, n, dtype=torch.bool)
        used[steps[places % len(steps)], places // per_column] = True
        yield _small((m, k), generator), _small((k, n), generator) * used


def signed_random(shape: tuple[int, int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).double()


def _small(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.tensor([-2.0, -1.0, 1.0, 2.0], dtype=torch.float64)[torch.randint(4, shape, generator=generator)]

"""Kernel inputs, as fp64 tensors whose values the kernel's dtype holds exactly.

No one input can answer every question. Random values cannot show a wrong element beneath the rounding, and
exact ones cannot show poor rounding. bf16 holds integers only to 256, so every exact result here stays within it.
"""

from collections.abc import Iterator, Sequence
from math import ceil, prod, sqrt

import torch
from torch import Generator, Tensor

EXACT_LIMIT = 256
_FP32_EXACT_LIMIT = 1 << 24
_STEP = 128
_SMALLEST = 2.0**-12  # normal in fp16, so a card that flushes subnormals sees the same values


def identifying(shape: Sequence[int], summed: int, generator: Generator) -> Iterator[Tensor]:
    """Passes of non-zero integers that together give each element a number of its own. ``summed`` add up exactly."""
    half = EXACT_LIMIT // summed
    numbers = torch.randperm(prod(shape), generator=generator).reshape(tuple(shape))
    # Every pass must look random by itself, so the higher digits are mixed with the lowest.
    lowest = (numbers + int(torch.randint(2 * half, (), generator=generator))) % (2 * half)
    digits = lowest
    while True:
        yield (digits - half + (digits >= half)).double()
        numbers = numbers // (2 * half)
        if not numbers.any():
            return
        digits = (numbers + lowest) % (2 * half)


def selection(k: int, n: int, start: int) -> Tensor:
    """A weight that copies n columns of x1 from ``start`` on. With n equal to k it is the identity."""
    weight = torch.zeros(k, n, dtype=torch.float64)
    weight[(start + torch.arange(n)) % k, torch.arange(n)] = 1
    return weight


def small_integers(
    ranks: int, m: int, k: int, n: int, summed: bool, generator: Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """Passes of every rank's ``(x1, x2)``, which together use every step of k. Their sums are exact."""
    added = ranks if summed else 1
    # How many terms of size 1 keep the ranks' absolute products within the limit, five deviations out.
    terms = int((EXACT_LIMIT / (0.8 * added + 4.2 * sqrt(added))) ** 2)
    largest = 2 if 6.25 * k <= terms else 1
    place, start = torch.randperm(k, generator=generator)[:, None], 0
    while start < k:
        x1 = signed_integers((ranks, m, k), largest, generator)
        x2 = signed_integers((ranks, k, n), largest, generator)
        if terms < k:
            x2 *= (place - start - terms * torch.arange(n)) % k < terms
        products = (x1[:, None] @ x2 if not summed else x1 @ x2).abs()
        if (products.sum(0) if summed else products).max() > EXACT_LIMIT:
            terms, largest = ceil(0.8 * min(terms, k)), 1
            continue
        yield x1, x2
        start += terms * n


def cancelling_integers(ranks: int, m: int, k: int, n: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """The sum along k climbs far past what a half type holds, and comes back. Only an fp32 sum stays exact."""
    inner = k - 2 if k >= 4 else k
    largest = max(min(63, _FP32_EXACT_LIMIT // (8 * k)), 1)
    up1 = torch.randint(1, 8, (ranks, m, inner // 2), generator=generator).double()
    up2 = torch.randint(1, largest + 1, (ranks, inner // 2, n), generator=generator).double()
    x1, x2 = _and_back(up1, up2, inner, generator)
    for _ in range(min(4, 32 // ranks)):  # each adds at most 7 on each rank
        places = torch.randint(inner, (ranks, 1, n), generator=generator)
        x2.scatter_add_(1, places, signed_integers((ranks, 1, n), 1, generator))
    if inner == k:
        return x1, x2
    # A large first term, which only the last takes back, so that the sum is large wherever a tile may end.
    column, row = x1.new_full((ranks, m, 1), _STEP), x2.new_full((ranks, 1, n), _STEP)
    return torch.cat([column, x1, column], 2), torch.cat([row, x2, -row], 1)


def cancelling_random(
    ranks: int, m: int, k: int, n: int, dtype: torch.dtype, generator: Generator
) -> tuple[Tensor, Tensor]:
    """The exact product is zero, so the result is the rounding alone, and shows any change in the order of the sum."""
    up1, up2 = (signed_random(shape, dtype, generator) * 16 for shape in ((ranks, m, k // 2), (ranks, k // 2, n)))
    return _and_back(up1, up2, k, generator)


def signed_integers(shape: Sequence[int], largest: int, generator: Generator) -> Tensor:
    """None is zero."""
    drawn = torch.randint(-largest, largest, tuple(shape), generator=generator, dtype=torch.int16)
    return (drawn + (drawn >= 0)).double()


def signed_random(shape: Sequence[int], dtype: torch.dtype, generator: Generator) -> Tensor:
    drawn = torch.randn(tuple(shape), generator=generator)
    return drawn.abs().clamp(min=_SMALLEST).copysign(drawn).to(dtype).double()


def well_conditioned(shape: Sequence[int], k: int, dtype: torch.dtype, generator: Generator) -> Tensor:
    """Positive, so that nothing cancels, and scaled so that a sum of k products is near 1."""
    return ((torch.rand(tuple(shape), generator=generator) + 0.5) / sqrt(k)).to(dtype).double()


def _and_back(up1: Tensor, up2: Tensor, k: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """The same terms again, negated and in another order. Every rank has the same order, as each may meet each."""
    order, odd = torch.randperm(k // 2, generator=generator), k % 2
    x1 = torch.cat([up1, up1[:, :, order], up1.new_ones(*up1.shape[:2], odd)], 2)
    return x1, torch.cat([up2, -up2[:, order], up2.new_zeros(len(up2), odd, up2.shape[2])], 1)

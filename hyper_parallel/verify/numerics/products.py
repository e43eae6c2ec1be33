"""Operands for a matmul on several ranks, as fp64 pairs ``(x1, x2)`` of shapes (ranks, m, k) and (ranks, k, n)."""

from collections.abc import Iterator
from math import ceil, sqrt

import torch
from torch import Tensor

from .values import EXACT_LIMIT, Values

Pair = tuple[Tensor, Tensor]

_FP32_EXACT_LIMIT = 1 << 24
_LARGE_TERM = 128
_LONG = 1024


def selection(k: int, n: int, start: int) -> Tensor:
    """A weight that copies n columns of x1 from ``start`` on. With n equal to k it is the identity."""
    weight = torch.zeros(k, n, dtype=torch.float64)
    weight[(start + torch.arange(n)) % k, torch.arange(n)] = 1
    return weight


def small_integers(values: Values, ranks: int, m: int, k: int, n: int, summed: bool) -> Iterator[Pair]:
    """Passes that together use every step of k, with exact results.

    If ``summed``, the ranks' products are added. Otherwise any rank's x1 may meet any rank's x2.
    """
    added = ranks if summed else 1
    # How many terms of size 1 keep the ranks' absolute products within the limit, five deviations out.
    terms = int((EXACT_LIMIT / (0.8 * added + 4.2 * sqrt(added))) ** 2)
    largest = 2 if 6.25 * k <= terms else 1
    place, start = values.permutation(k)[:, None], 0
    while start < k:
        x1, x2 = (values.nonzero_integers(shape, largest) for shape in ((ranks, m, k), (ranks, k, n)))
        # Where the columns cannot share a long k among them, the rows share it too.
        shares = max(min(ceil(k / (terms * max(n, 1))), m), 1) if k > _LONG else 1
        if shares > 1:
            x1[:, :, 1:-1] *= (place.T % shares == torch.arange(m)[:, None] % shares)[:, 1:-1]
        if terms < k:  # the ends of k are the likeliest to be lost, and are in every sum
            x2[:, 1:-1] *= ((place - start - terms * shares * torch.arange(n)) % k < terms * shares)[1:-1]
        sizes = (x1 @ x2).abs().sum(0) if summed else (x1[:, None] @ x2).abs()
        if sizes.numel() and sizes.max() > EXACT_LIMIT:
            terms, largest = ceil(0.8 * min(terms, k)), 1
            continue
        yield x1, x2
        start += terms * shares * max(n, 1)


def cancelling_integers(values: Values, ranks: int, m: int, k: int, n: int) -> Pair:
    """The sum along k climbs far past what a half type holds, and comes back. Only an fp32 sum stays exact."""
    inner = k - 2 if k >= 4 else k
    largest = max(min(63, _FP32_EXACT_LIMIT // (8 * k)), 1)
    halves = values.integers((ranks, m, inner // 2), 1, 7), values.integers((ranks, inner // 2, n), 1, largest)
    x1, x2 = _mirrored(values, *halves, inner)
    for _ in range(min(4, 32 // ranks)):  # each adds at most 7 on each rank
        places = values.integers((ranks, 1, n), 0, inner - 1).long()
        x2.scatter_add_(1, places, values.nonzero_integers((ranks, 1, n), 1))
    if inner == k:
        return x1, x2
    # A large first term, which only the last takes back, so that the sum is large wherever a tile may end.
    column, row = x1.new_full((ranks, m, 1), _LARGE_TERM), x2.new_full((ranks, 1, n), _LARGE_TERM)
    return torch.cat([column, x1, column], 2), torch.cat([row, x2, -row], 1)


def cancelling_random(values: Values, ranks: int, m: int, k: int, n: int, dtype: torch.dtype) -> Pair:
    """The exact product is zero, so the result is the rounding alone, and shows any change in the order of the sum."""
    half1, half2 = (values.signed(shape, dtype) * 16 for shape in ((ranks, m, k // 2), (ranks, k // 2, n)))
    return _mirrored(values, half1, half2, k)


def _mirrored(values: Values, half1: Tensor, half2: Tensor, k: int) -> Pair:
    """The same terms again, negated and in another order. Every rank has the same order, as each may meet each."""
    order, odd = values.permutation(k // 2), k % 2
    x1 = torch.cat([half1, half1[:, :, order], half1.new_ones(*half1.shape[:2], odd)], 2)
    return x1, torch.cat([half2, -half2[:, order], half2.new_zeros(len(half2), odd, half2.shape[2])], 1)

"""How far rounding alone can take a correct fused matmul from the exact result.

A correct kernel accumulates each rank's product in fp32, in any order, and rounds it to the dtype. It may
round again at each hop between ranks, in any order. Nothing here was tuned to make a kernel pass.
"""

import torch
from torch import Tensor


def rounding_bound(x1: Tensor, x2: Tensor, dtype: torch.dtype, summed_ranks: int) -> Tensor:
    """The largest possible error of each element of ``x1 @ x2``, with k split among ``summed_ranks``."""
    unit, fp32_unit = torch.finfo(dtype).eps / 2, torch.finfo(torch.float32).eps / 2
    steps = x1.shape[1] // summed_ranks
    accumulation = ((1 + fp32_unit) ** steps - 1) * (x1.abs() @ x2.abs())
    partials = sum((left @ right).abs() for left, right in zip(x1.split(steps, 1), x2.split(steps, 0)))
    # Each partial product is rounded once, and then passes through at most ranks - 1 rounded additions.
    hops = ((1 + unit) ** summed_ranks - 1) * (partials + accumulation)
    return accumulation + hops + 2 * summed_ranks * torch.finfo(dtype).smallest_normal  # subnormals may be flushed

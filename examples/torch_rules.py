"""A custom operator, and a rule for PyTorch's DTensor with one strategy too many."""

import torch
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding


@torch.library.custom_op("example::centre", mutates_args=())
def centre(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x - x.mean(dim, keepdim=True)


@centre.register_fake
def _(x, dim):
    return torch.empty_like(x)


@register_sharding(torch.ops.example.centre.default)
def centre_strategies(x, dim):
    free = [each for each in range(x.ndim) if each != dim]  # the fault: dim may be negative
    return [([placement], [placement, None]) for placement in (Replicate(), *map(Shard, free))]

"""Calls that need only a little from the other ranks, where moving an operand would send all of it."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyper_parallel.core.dtensor.base import DTensorBase


def cross_entropy(
    settled: Callable[[Any], Any],
    input: Any,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Over sharded classes: two numbers for each row travel. ``settled`` carries out a tensor's pending reductions."""
    dim, is_index = int(input.ndim > 1), not target.is_floating_point()
    rows = (*input.shape[:dim], *input.shape[dim + 1 :])
    if not (isinstance(input, DTensorBase) and input._shape and input._layout.sharding.dims[dim]):
        return None
    if (
        (size_average, reduce) != (None, None)
        or reduction not in ("none", "sum", "mean")
        or not 0 <= label_smoothing <= 1
    ):
        return None
    classes, device = input._shape[dim], input._local.device
    if tuple(target.shape) != (rows if is_index else input._shape) or (
        weight is not None and weight.shape != (classes,)
    ):
        return None
    wide = torch.promote_types(input._local.dtype, torch.float32)
    dtype = wide if torch.is_autocast_enabled(device.type) else input._local.dtype
    x = settled(input).to(wide)
    x = x - settled(x.detach().amax(dim, keepdim=True))
    log_p = x - settled(x.exp().sum(dim, keepdim=True)).log()
    along = (classes, *[1] * (len(rows) - dim))
    weights = torch.ones(classes, dtype=wide, device=device) if weight is None else weight.to(wide)
    if is_index:
        target = settled(target)
        counted = target != ignore_index
        # The lookup also stops a class that does not exist.
        own = F.embedding(target.masked_fill(~counted, 0), weights.unsqueeze(1)).squeeze(-1) * counted
        hit = (torch.arange(classes, device=device).view(along) == target.unsqueeze(dim)) & counted.unsqueeze(dim)
        loss = torch.where(hit, log_p, 0).sum(dim) * (own * (label_smoothing - 1))
        if label_smoothing:
            loss = loss - (log_p * weights.view(along)).sum(dim).masked_fill(~counted, 0) * (label_smoothing / classes)
    else:
        dtype = torch.promote_types(dtype, target.dtype)
        loss = -(log_p * ((target * (1 - label_smoothing) + label_smoothing / classes) * weights.view(along))).sum(dim)
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        loss = loss / (settled(own.sum()) if is_index else prod(rows))
    return loss if loss.dtype == dtype else settled(loss).to(dtype)


BY_PARTS = {"cross_entropy": cross_entropy}

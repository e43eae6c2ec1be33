"""Gradient clipping. torch's own cannot take the norm of shards, since no operator communicates unless it says so."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.dtensor import DTensor


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """As torch's, by the norm of the whole gradients, which it returns as a plain tensor. Every rank must call it."""
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    trained: list[Any] = [each for each in given if each.grad is not None]
    if not trained:
        return torch.tensor(0.0)
    alike: dict[Any, list[Tensor]] = defaultdict(list)  # norms that one collective can finish together
    for each in trained:
        if isinstance(each.grad, DTensor):
            each.grad = each.grad.reduce_partial()
        norm = torch.linalg.vector_norm(each.grad, float(norm_type))
        alike[(norm.device_mesh, norm.placements) if isinstance(norm, DTensor) else norm.device].append(norm)
    norms = [each.full_tensor() if isinstance(each, DTensor) else each for each in map(torch.stack, alike.values())]
    total = torch.linalg.vector_norm(torch.cat([each.to(norms[0].device) for each in norms]), float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"the gradients' total norm of order {norm_type} is {total.item()}, and cannot be clipped")
    torch.nn.utils.clip_grads_with_norm_(trained, max_norm, total)
    return total

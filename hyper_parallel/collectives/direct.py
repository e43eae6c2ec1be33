"""Large gathers and scatters on gloo, as messages straight to where they belong.

gloo's own all-gather passes through a staging buffer, and its reduce-scatter is an all-reduce of a copy.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

_LEAST_BYTES = 1 << 18
_TAG = 0x4850  # apart from a program's own messages


def pays(like: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int]) -> bool:
    """All ranks answer alike: this reads nothing that may differ between them."""
    others = [size for at, size in enumerate(like.shape) if at != dim % like.ndim]
    return (
        like.is_cpu
        and like.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        and prod(others) * sum(sizes) * like.itemsize >= _LEAST_BYTES
        and len(sizes) > 1
        and dist.get_backend(group) == "gloo"
    )


def _is_scattered(like: Tensor, dim: int, sizes: Sequence[int]) -> bool:
    """Whether a block lies in short stretches, so that copying them together costs less than a message for each."""
    return prod(like.shape[:dim]) > 1 and prod(like.shape[dim:][1:]) * max(sizes) * like.itemsize < _LEAST_BYTES


def all_gather(piece: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int]) -> Tensor:
    if _is_scattered(piece, dim, sizes):
        return all_gather(piece.movedim(dim, 0), group, 0, sizes).movedim(0, dim).contiguous()
    shape, piece = list(piece.shape), piece.contiguous()
    shape[dim] = sum(sizes)
    whole = piece.new_empty(shape)
    blocks = whole.split_with_sizes(list(sizes), dim)
    requests = _post(dist.irecv, blocks, group, dim) + _post(dist.isend, [piece] * len(sizes), group, dim)
    blocks[group.rank()].copy_(piece)
    for request in requests:
        request.wait()
    return whole


def reduce_scatter(whole: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int]) -> Tensor:
    if _is_scattered(whole, dim, sizes):
        return reduce_scatter(whole.movedim(dim, 0), group, 0, sizes).movedim(0, dim).contiguous()
    blocks = whole.contiguous().split_with_sizes(list(sizes), dim)
    own = blocks[group.rank()]
    shares = [own if peer == group.rank() else own.new_empty(own.shape) for peer in range(len(sizes))]
    for request in _post(dist.irecv, shares, group, dim) + _post(dist.isend, blocks, group, dim):
        request.wait()
    total, *rest = [share for share in shares if share is not own]
    if rest:  # one rounding, however many ranks
        total = total.to(torch.promote_types(total.dtype, torch.float32))
    for share in (*rest, own):
        total += share
    return total.to(whole.dtype)


def _post(move: Callable[..., Any], by_peer: Sequence[Tensor], group: ProcessGroup, dim: int) -> list[Any]:
    """A block of a later dimension lies in several stretches of memory, and each is a message."""
    return [
        move(stretch, dist.get_global_rank(group, peer), group, _TAG + index)
        for peer, block in enumerate(by_peer)
        if peer != group.rank() and block.numel()
        for index, stretch in enumerate(block.detach().view(prod(block.shape[:dim]), -1).unbind())
    ]

"""The public collectives: argument checks, and each one paired with its adjoint."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.collectives import wire

_LinearMap = Callable[[Tensor], Tensor]
_LOCAL_REDUCTIONS: dict[str, _LinearMap] = {
    "max": lambda pieces: pieces.amax(0),
    "min": lambda pieces: pieces.amin(0),
    "all": lambda pieces: pieces.amin(0),
    "prod": lambda pieces: pieces.prod(0).to(pieces.dtype),
}


def all_gather(piece: Tensor, group: ProcessGroup, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Concatenate the ranks' pieces along ``dim``: ``a | b  ->  ab | ab``.

    ``sizes`` lists each rank's length along ``dim``. Left out, they must all be equal.
    """
    sizes = _own_sizes(piece, group, dim, sizes)
    return _apply(
        piece,
        partial(wire.all_gather, group=group, dim=dim, sizes=sizes),
        partial(wire.reduce_scatter, group=group, dim=dim, sizes=sizes),
    )


def reduce_scatter(whole: Tensor, group: ProcessGroup, dim: int = 0, sizes: Sequence[int] | None = None) -> Tensor:
    """Sum over the ranks and keep this rank's part of ``dim``: ``ab | cd  ->  a+c | b+d``."""
    sizes = _split_sizes(whole, group, dim, sizes)
    return _apply(
        whole,
        partial(wire.reduce_scatter, group=group, dim=dim, sizes=sizes),
        partial(wire.all_gather, group=group, dim=dim, sizes=sizes),
    )


def all_reduce(piece: Tensor, group: ProcessGroup, op: str = "sum") -> Tensor:
    """Combine the ranks' pieces with sum, avg, max, min, prod, all or normP: ``a | b  ->  a+b | a+b``."""
    if op == "sum":
        total = partial(wire.all_reduce, group=group)
        return _apply(piece, total, total)
    if op == "avg":
        count = dist.get_world_size(group)
        if piece.is_floating_point() or piece.is_complex():
            wide = piece.float() if piece.element_size() < 4 else piece  # the sum may overflow where the mean does not
            return (all_reduce(wide, group) / count).to(piece.dtype)
        return all_reduce(piece.long(), group).div(count, rounding_mode="trunc").to(piece.dtype)
    if op.startswith("norm"):
        return torch.linalg.vector_norm(all_gather(piece.unsqueeze(0), group), float(op.removeprefix("norm")), dim=0)
    if op not in _LOCAL_REDUCTIONS:
        raise ValueError(f"unknown reduction {op!r}; use sum, avg, {', '.join(_LOCAL_REDUCTIONS)}")
    # Back ends disagree on NaN in max and min, and some lack prod. Reducing locally also gives the gradient.
    return _LOCAL_REDUCTIONS[op](all_gather(piece.unsqueeze(0), group))


def all_to_all(
    piece: Tensor,
    group: ProcessGroup,
    split_dim: int,
    concat_dim: int,
    split_sizes: Sequence[int] | None = None,
    concat_sizes: Sequence[int] | None = None,
) -> Tensor:
    """Send part p of ``split_dim`` to rank p and join what arrives along ``concat_dim``: ``ab | cd  ->  ac | bd``."""
    split_dim, concat_dim = range(piece.ndim)[split_dim], range(piece.ndim)[concat_dim]
    split_sizes = _split_sizes(piece, group, split_dim, split_sizes)
    if split_dim == concat_dim:
        if concat_sizes is None:
            concat_sizes = [split_sizes[dist.get_rank(group)]] * len(split_sizes)
    else:
        concat_sizes = _own_sizes(piece, group, concat_dim, concat_sizes)
    there, back = (split_dim, split_sizes), (concat_dim, concat_sizes)
    return _apply(
        piece,
        lambda sent: wire.all_to_all(sent, group, *there, *back),
        lambda sent: wire.all_to_all(sent, group, *back, *there),
    )


def _own_sizes(piece: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int] | None) -> Sequence[int]:
    count = dist.get_world_size(group)
    if sizes is None:
        return [piece.shape[dim]] * count
    if len(sizes) != count or sizes[dist.get_rank(group)] != piece.shape[dim]:
        raise ValueError(f"sizes {list(sizes)} must list {count} ranks, with {piece.shape[dim]} for this one")
    return sizes


def _split_sizes(whole: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int] | None) -> Sequence[int]:
    count, length = dist.get_world_size(group), whole.shape[dim]
    if sizes is None:
        if length % count:
            raise ValueError(f"dimension {dim} of length {length} does not divide among {count} ranks")
        return [length // count] * count
    if len(sizes) != count or sum(sizes) != length:
        raise ValueError(f"sizes {list(sizes)} must list {count} ranks and add up to {length}")
    return sizes


def _apply(tensor: Tensor, forward: _LinearMap, adjoint: _LinearMap) -> Tensor:
    if tensor.requires_grad and torch.is_grad_enabled():
        return _Collective.apply(tensor, forward, adjoint)
    return forward(tensor)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: _LinearMap, adjoint: _LinearMap) -> Tensor:
        ctx.maps = adjoint, forward
        return forward(tensor).detach()  # a view made in here could not be written to later

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _apply(gradient, *ctx.maps), None, None

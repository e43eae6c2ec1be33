"""Collectives on plain MindSpore tensors, without gradients. Arguments are as in ``hyper_parallel.collectives``."""

from collections.abc import Callable, Sequence
from functools import wraps
from itertools import accumulate
from math import prod
from typing import Any

import mindspore as ms
from mindspore import Tensor, mint
from mindspore.mint import distributed

from hyper_parallel.platform.mindspore.groups import as_group
from hyper_parallel.platform.mindspore.tensors import among_zeros, copied, from_torch, linear_map, to_torch

_Collective = Callable[..., Tensor]


def _or_over_gloo(over_hccl: _Collective) -> _Collective:
    """For a group of torch's, the collective of the same name in ``hyper_parallel.collectives`` does the work."""

    @wraps(over_hccl)
    def collective(x: Tensor, given: Any, *args: Any) -> Tensor:
        group = as_group(given)
        if group.gloo is None:
            carried = x.astype(ms.int32) if x.dtype == ms.bool_ else x  # HCCL has no bool
            return over_hccl(carried, group, *args).astype(x.dtype)
        if x.device != "CPU":
            raise RuntimeError(
                f"a tensor on {x.device} needs MindSpore's own groups: "
                "set HYPER_PARALLEL_PLATFORM=mindspore, and start the program with msrun"
            )
        from hyper_parallel import collectives

        return from_torch(getattr(collectives, over_hccl.__name__)(to_torch(x), group.gloo, *args))

    return collective


@_or_over_gloo
def all_gather(piece: Tensor, group: Any, dim: int, sizes: Sequence[int]) -> Tensor:
    longest = max(sizes)
    sent = among_zeros(piece, dim, 0, longest).swapaxes(0, dim).contiguous()
    received = mint.empty((len(sizes) * longest, *sent.shape[1:]), dtype=sent.dtype)
    distributed.all_gather_into_tensor(received, sent, group)
    if min(sizes) != longest:
        received = mint.cat([received.narrow(0, peer * longest, size) for peer, size in enumerate(sizes)])
    return received.swapaxes(0, dim).contiguous()


@_or_over_gloo
def reduce_scatter(whole: Tensor, group: Any, dim: int, sizes: Sequence[int]) -> Tensor:
    longest, sent = max(sizes), whole.swapaxes(0, dim)
    if min(sizes) != longest:
        sent = mint.cat([among_zeros(part, 0, 0, longest) for part in _parts(sent, 0, sizes)])
    received = mint.empty((longest, *sent.shape[1:]), dtype=sent.dtype)
    distributed.reduce_scatter_tensor(received, sent.contiguous(), "sum", group)
    return received.narrow(0, 0, sizes[group.position]).swapaxes(0, dim).contiguous()


@_or_over_gloo
def all_reduce(piece: Tensor, group: Any, op: str) -> Tensor:
    if op == "avg":  # the sum may overflow where the mean does not
        wide = piece.astype(ms.float32) if piece.dtype in (ms.float16, ms.bfloat16) else piece
        return all_reduce(wide, group, "sum") / len(group.ranks)
    if op.startswith("norm"):
        power = float(op.removeprefix("norm"))
        return all_reduce(piece.astype(ms.float32).abs() ** power, group, "sum") ** (1 / power)
    total = copied(piece)
    distributed.all_reduce(total, "min" if op == "all" else op, group)
    return total


@_or_over_gloo
def all_to_all(
    piece: Tensor, group: Any, split_dim: int, concat_dim: int, split_sizes: Sequence[int], concat_sizes: Sequence[int]
) -> Tensor:
    sent = [part.reshape((-1,)) for part in _parts(piece, split_dim, split_sizes)]
    shape = list(piece.shape)
    shape[split_dim] = split_sizes[group.position]
    shapes = [(*shape[:concat_dim], size, *shape[concat_dim + 1 :]) for size in concat_sizes]
    counts = [prod(shape) for shape in shapes]
    received = mint.empty((sum(counts),), dtype=piece.dtype)
    distributed.all_to_all_single(received, mint.cat(sent), counts, [part.size for part in sent], group)
    return mint.cat([part.reshape(shape) for part, shape in zip(_parts(received, 0, counts), shapes)], concat_dim)


def differentiable_all_reduce(piece: Tensor, group: Any, op: str) -> Tensor:
    """Its gradient is that of the sum of all ranks' losses."""

    def adjoint(gradient: Tensor) -> Tensor:
        if op not in ("sum", "avg"):
            raise NotImplementedError(f"on MindSpore, all_reduce has a gradient for sum and avg, not for {op}")
        return all_reduce(gradient, group, op)

    return linear_map(piece, lambda x: all_reduce(x, group, op), adjoint)


def _parts(x: Tensor, dim: int, sizes: Sequence[int]) -> list[Tensor]:
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes))]

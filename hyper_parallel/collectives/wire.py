"""The collectives themselves, without gradients: padding, and the dtypes that a back end can carry."""

from collections.abc import Sequence
from math import prod

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel import torch_versions
from hyper_parallel.collectives import direct

# gloo, NCCL and HCCL all carry these. Anything else travels as bytes, or is summed in a wider type.
# float64 is the exception: only Ascend 950's HCCL takes it.
_NATIVE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int8, torch.int32, torch.int64}


def all_gather(piece: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int]) -> Tensor:
    if direct.pays(piece, group, dim, sizes):
        return direct.all_gather(piece, group, dim, sizes)
    longest = max(sizes)
    sent = _pad(piece.movedim(dim, 0), longest).contiguous()
    received = sent.new_empty((len(sizes) * longest, *sent.shape[1:]))
    if sent.numel():
        torch_versions.all_gather_single(_movable(received), _movable(sent), group=group)
    if min(sizes) != longest:
        received = torch.cat([received.narrow(0, peer * longest, size) for peer, size in enumerate(sizes)])
    return received.movedim(0, dim).contiguous()


def reduce_scatter(whole: Tensor, group: ProcessGroup, dim: int, sizes: Sequence[int]) -> Tensor:
    if direct.pays(whole, group, dim, sizes):
        return direct.reduce_scatter(whole, group, dim, sizes)
    if _is_too_wide(whole):
        return all_reduce(whole, group).split_with_sizes(list(sizes), dim)[dist.get_rank(group)].contiguous()
    longest = max(sizes)
    sent = _summable(whole).movedim(dim, 0)
    if min(sizes) != longest:
        sent = torch.cat([_pad(part, longest) for part in sent.split_with_sizes(list(sizes))])
    received = sent.new_empty((longest, *sent.shape[1:]))
    if received.numel():
        torch_versions.reduce_scatter_single(_real(received), _real(sent.contiguous()), group=group)
    return received[: sizes[dist.get_rank(group)]].movedim(0, dim).to(whole.dtype).contiguous()


def all_reduce(piece: Tensor, group: ProcessGroup) -> Tensor:
    if _is_too_wide(piece):
        return all_gather(piece[None], group, 0, [1] * group.size()).sum(0)
    total = _summable(piece).clone(memory_format=torch.contiguous_format)
    if total.numel():
        dist.all_reduce(_real(total), group=group)
    return total.to(piece.dtype)


def all_to_all(
    piece: Tensor,
    group: ProcessGroup,
    split_dim: int,
    split_sizes: Sequence[int],
    concat_dim: int,
    concat_sizes: Sequence[int],
) -> Tensor:
    parts = [_movable(part.contiguous()) for part in piece.split_with_sizes(list(split_sizes), split_dim)]
    shape = list(piece.shape)
    shape[split_dim] = split_sizes[dist.get_rank(group)]
    shapes = [(*shape[:concat_dim], size, *shape[concat_dim + 1 :]) for size in concat_sizes]
    counts = [prod(shape) for shape in shapes]
    received = piece.new_empty(sum(counts))
    scale = piece.element_size() // parts[0].element_size()
    dist.all_to_all_single(
        _movable(received),
        torch.cat(parts),
        [count * scale for count in counts],
        [part.numel() for part in parts],
        group=group,
    )
    return torch.cat([part.view(shape) for part, shape in zip(received.split_with_sizes(counts), shapes)], concat_dim)


def _pad(rows: Tensor, length: int) -> Tensor:
    if rows.shape[0] == length:
        return rows
    return torch.cat([rows, rows.new_zeros((length - rows.shape[0], *rows.shape[1:]))])


def _movable(contiguous: Tensor) -> Tensor:
    """A flat view that any back end can move."""
    flat = contiguous.as_strided((contiguous.numel(),), (1,))
    return flat if flat.dtype in _NATIVE and not _is_too_wide(flat) else flat.view(torch.uint8)


def _is_too_wide(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128) and getattr(tensor, "is_npu", False)


def _summable(tensor: Tensor) -> Tensor:
    if tensor.dtype in _NATIVE or tensor.is_complex():
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor

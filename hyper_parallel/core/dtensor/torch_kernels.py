"""The local computations in torch that rules ask for, where an operator cannot simply run on a shard."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hyper_parallel import collectives, torch_versions
from hyper_parallel.core.dtensor.assignment import LocalMask as LocalMask
from hyper_parallel.core.dtensor.assignment import assign as assign
from hyper_parallel.core.dtensor.redistribution import redistribute_local as redistribute_local

Groups = Callable[[], Sequence[Any]]
stack = torch.stack


def padded(x: Tensor, dims: Sequence[int], identity: float) -> Tensor:
    """``x``, with one ``identity`` in each of ``dims`` that is empty."""
    if x.dtype == torch.bool:
        identity = identity > 0
    elif not (x.is_floating_point() or x.is_complex()):
        identity = torch.iinfo(x.dtype).max if identity > 0 else torch.iinfo(x.dtype).min
    for dim in dims:
        if x.shape[dim] == 0:
            shape = list(x.shape)
            shape[dim] = 1
            x = torch.cat([x, x.new_full(shape, identity)], dim)
    return x


def sharing_gradient(
    piece: Tensor, candidates: Callable[[], Tensor], dims: Sequence[int], kind: str, groups: Groups, nan_wins: bool
) -> Tensor:
    """Make a piece of a pending max, min, product or norm take its share of the whole's gradient.

    The share depends on the other ranks' pieces, so this is where that reduction's backward communicates.
    ``candidates`` gives the values among which a max or min chose. With ``nan_wins``, NaNs share the
    gradient of a NaN result, as for torch's ``max``; its ``amax`` gives NaN everywhere.
    """
    if not piece.requires_grad:
        return piece
    own = piece.detach().clone()

    def share_of_smooth(gradient: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = own.detach().requires_grad_()
            total = _combined(leaf, kind, groups()).mul(gradient).sum()
        total.backward()
        assert leaf.grad is not None
        return leaf.grad / prod([group.size() for group in groups()])  # every rank has counted the same total

    if kind not in ("max", "min"):
        piece.register_hook(share_of_smooth)
        return piece

    def equal(first: Tensor, second: Tensor) -> Tensor:
        return (first == second) | (first.isnan() & second.isnan() & nan_wins)

    values = candidates().detach()
    kept = [1 if label in dims else size for label, size in enumerate(values.shape, -values.ndim)]
    hits = equal(values, own.reshape(kept)).sum(tuple(dims)).reshape(own.shape)

    def share_of_ties(gradient: Tensor) -> Tensor:
        ties = hits * equal(own, _combined(own, kind, groups()))
        wide = torch.promote_types(gradient.dtype, torch.float32)
        return (gradient * (ties.to(wide) / _combined(ties, "sum", groups()))).to(gradient.dtype)

    piece.register_hook(share_of_ties)
    return piece


def target_weight(target: Tensor, ignore_index: int, like: Tensor, class_weight: Tensor | None = None) -> Tensor:
    """What a mean over these class indices divides by."""
    counted, wide = target != ignore_index, torch.promote_types(like.dtype, torch.float32)
    return (
        counted.sum(dtype=wide) if class_weight is None else (class_weight[target * counted] * counted).sum(dtype=wide)
    )


def own_mean(total: Tensor, weight: Tensor, groups: Groups) -> Tensor:
    """This rank's piece of a weighted mean. Its backward sums the weights, one number from each rank."""
    mean = (total / weight.masked_fill(weight == 0, 1)).to(total.dtype)
    if mean.requires_grad:
        mean.register_hook(lambda whole: (whole * (weight / _combined(weight, "sum", groups()))).to(whole.dtype))
    return mean


def _combined(piece: Tensor, kind: str, groups: Sequence[Any]) -> Tensor:
    for group in groups:
        piece = collectives.all_reduce(piece, group, kind)
    return piece


def embedding_of_some_rows(indices: Tensor, rows: Tensor, start: int, vocabulary: int, padding: int | None) -> Tensor:
    """Zeros for the indices that other ranks hold. One that no rank holds is still an error."""
    count = rows.shape[0]
    elsewhere = (indices < start) | (indices >= start + count)
    invalid = (indices < 0) | (indices >= vocabulary)
    local = (indices - start).masked_fill(elsewhere, 0).masked_fill(invalid, vocabulary + 1)
    own_padding = padding - start if padding is not None and start <= padding < start + count else None
    return F.embedding(local, padded(rows, [0], 0), own_padding).masked_fill(elsewhere.unsqueeze(-1), 0)


def causal_mask(query: Tensor, key: Tensor, first_query: int) -> Tensor:
    return torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool, device=query.device).tril(first_query)


def heads_for(shared: Tensor, first: int, count: int, all_heads: int) -> Tensor:
    """Of whole keys or values, the heads that ``count`` heads of queries use, from ``first`` on."""
    group = all_heads // shared.shape[-3]
    start, end = first // group, -(-(first + count) // group)
    if count and (end - start == 1 or not (first % group or count % group)):
        return shared.narrow(-3, start, end - start)
    return shared.index_select(-3, torch.arange(first, first + count, device=shared.device) // group)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    shape: Sequence[int],
) -> Tensor:
    if 0 in shape:
        # Fused kernels divide by the number of heads. The empty result must still depend on every input.
        terms = [tensor.sum() for tensor in (query, key, value, mask) if tensor is not None]
        return sum(terms, query.new_zeros(shape)).to(query.dtype)
    return F.scaled_dot_product_attention(query, key, value, mask, dropout_p, causal, scale=scale, enable_gqa=grouped)


def with_zero_gradient(x: Tensor) -> Tensor:
    """Not ``detach``: every rank's graph must reach the same inputs."""
    return torch.where(torch.zeros((), dtype=torch.bool, device=x.device), x, x.detach()) if x.requires_grad else x


def is_packed(x: Tensor, whole_shape: Sequence[int], run: slice, unit_stride: bool = False) -> bool:
    """Whether the whole tensor's dimensions in ``run`` follow each other in memory.

    torch ignores the stride of a dimension of length 1. A shard's may be that short where the whole's is not, so
    asking torch would give different ranks different answers.
    """
    dims = [
        (max(size, 1), stride)
        for size, stride, whole in zip(x.shape[run], x.stride()[run], whole_shape[run])
        if whole > 1
    ]
    if unit_stride and dims and dims[-1][1] != 1:
        return False
    return all(outer == size * inner for (_, outer), (size, inner) in pairwise(dims))


def as_whole_would(x: Tensor, whole_shape: Sequence[int], runs: Sequence[slice], unit_stride: bool = False) -> Tensor:
    """``x``, or a copy if one device would have to copy in order to merge these runs of dimensions."""
    packed = all(is_packed(x, whole_shape, run, unit_stride) for run in runs)
    return x if packed else x.clone(memory_format=torch.contiguous_format)


def name_random_call() -> tuple[int, bool]:
    """One draw from the program's generator, and whether this is a recomputation inside backward."""
    return int(torch.randint(1 << 62, (), device="cpu")), torch_versions.is_in_backward()


def default_generator(like: Tensor) -> torch.Generator:
    if like.is_cpu or like.is_meta:
        return torch.default_generator
    return getattr(torch, like.device.type).default_generators[like.device.index]


@contextmanager
def seeded(seed: int, like: Tensor) -> Iterator[None]:
    """Draw from this seed on the tensor's device, and leave the program's generator as it was."""
    generator = default_generator(like)
    state = generator.get_state()
    generator.manual_seed(seed)
    try:
        yield
    finally:
        generator.set_state(state)

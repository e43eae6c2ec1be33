"""What a back end implements: forward kernels on one rank's plain tensors."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from hyper_parallel.core.shard.ops.fused_shapes import packing

#: None is a mesh axis of one rank, which needs no process group.
Group = ProcessGroup | None
Counts = Sequence[int]
Pair = tuple[Tensor, Tensor]

#: While a kernel runs: all ranks' operands have one shape, by their layouts or on the word of who named the back end.
RANKS_ALIKE: ContextVar[bool] = ContextVar("ranks_alike", default=False)


class Declined(Exception):
    """Raised by a kernel, before it communicates, for a call outside its limits. All ranks must decide alike."""


class Quantised(NamedTuple):
    """``values * scale``. Along each dimension the scale has one entry, one an element, or one a block.

    FP4 values are packed in pairs along k, low half first. With no scale, the values stand for themselves.
    """

    values: Tensor
    scale: Tensor | None
    block_size: int | None


class Kernels(Protocol):
    """A back end has any of these. Matrices are 2-D, with any strides; arguments are checked; results are new tensors.

    Bias, batches, autocast and gradients are added around them. W is the group's size, r this rank, and p any rank.
    """

    def all_gather_matmul(self, x1: Tensor, x2: Tensor, group: Group) -> Pair:
        """(m, k) and (k, n) to the product (W*m, n) and the gathered x1."""

    def matmul_reduce_scatter(self, x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
        """(W*m, k) and (k, n) to (m, n). Backward may give ``addend`` (W*m, n), which joins the product."""

    def matmul_all_reduce(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor: ...

    def all_to_all_matmul(self, x1: Tensor, x2: Tensor, group: Group) -> Pair:
        """(W*m, k) and (W*k, n) to the product (m, n) and the exchanged x1 (m, W*k)."""

    def matmul_all_to_all(self, x1: Tensor, x2: Tensor, group: Group) -> Tensor:
        """(m, k) and (k, W*n) to (W*m, n)."""

    def all_to_all(self, tensors: tuple[Tensor, ...], group: Group, split_dim: int) -> tuple[Tensor, ...]:
        """Split 3-D tensors among the ranks along dimension 0 or 1, and join what arrives along the other."""

    def all_gather_quant_matmul(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
        """Here and below, x1's scale has one row or m rows, and is this rank's own."""

    def quant_matmul_reduce_scatter(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor: ...

    def quant_matmul_all_reduce(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor: ...

    def all_to_all_quant_matmul(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair: ...

    def quant_matmul_all_to_all(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor: ...

    def all_to_all_v_grouped_matmul(self, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Pair:
        """(sum(send), k) and (e, k, n) to the product and the received rows, by expert and then by source."""

    def grouped_matmul_all_to_all_v(
        self, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group
    ) -> Tensor: ...

    def all_to_all_v_quant_grouped_matmul(
        self, x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
    ) -> Pair: ...

    def quant_grouped_matmul_all_to_all_v(
        self, x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
    ) -> Tensor: ...

    def moe_dispatch(
        self, x: Tensor, expert_ids: Tensor, num_experts: int, group: Group, quantise: bool
    ) -> tuple[Tensor, Tensor, Tensor | None, Any]:
        """The rows, each local expert's count, the rows' scales, and whatever this back end's combine needs."""

    def moe_combine(
        self, rows: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, group: Group, state: Any
    ) -> Tensor: ...


def unpacked_shape(tensor: Tensor, k_dim: int) -> tuple[int, ...]:
    """With one entry along k for each value, where an element holds two."""
    shape = list(tensor.shape)
    if len(shape) > 1:
        shape[k_dim] *= packing(tensor)
    return tuple(shape)

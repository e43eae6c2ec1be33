"""What the fused matmuls add around a 2-D kernel: batches, bias and a transposed weight."""

from typing import NamedTuple

from torch import Tensor

from hyper_parallel.core.shard.ops.fused_shapes import linear_sizes, sequence_index
from hyper_parallel.mc2.calling import CallContext, check_factors


class Batch(NamedTuple):
    """Rows in sequence-major order, so that a rank's block of rows is its stretch of the sequence."""

    dim: int
    length: int
    others: tuple[int, ...]

    @staticmethod
    def of(x: Tensor, sequence_dim: int) -> "Batch":
        dim = sequence_index(x.ndim, sequence_dim)
        return Batch(dim, x.shape[dim], (*x.shape[:dim], *x.shape[dim + 1 : -1]))

    def rows(self, x: Tensor) -> Tensor:
        return x.movedim(self.dim, 0).flatten(0, -2) if self.others else x

    def restore(self, rows: Tensor, length: int) -> Tensor:
        if not self.others:
            return rows
        return rows.reshape(length, *self.others, rows.shape[1]).movedim(0, self.dim).contiguous()

    def unflattened(self, rows: Tensor, length: int) -> Tensor:
        """Of rows that were left in their own order."""
        return rows.unflatten(0, (*self.others[: self.dim], length, *self.others[self.dim :]))


def biased(product: Tensor, bias: Tensor | None) -> Tensor:
    """After the collective, so that it counts once."""
    return product if bias is None else (product + bias).to(product.dtype)


def own_columns(bias: Tensor | None, context: CallContext) -> Tensor | None:
    return bias if bias is None or context.group is None else bias.tensor_split(context.size)[context.group.rank()]


def checked_weight(x1: Tensor, x2: Tensor, bias: Tensor | None, trans_x2: bool, sources: int = 1) -> Tensor:
    check_factors(x1=x1, x2=x2)
    linear_sizes(x1.shape, x2.shape, None if bias is None else bias.shape, trans_x2, sources)
    return x2.t() if trans_x2 else x2

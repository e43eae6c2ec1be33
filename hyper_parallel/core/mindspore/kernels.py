"""The local computations in MindSpore that rules ask for, where an operator cannot simply run on a shard."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from hyper_parallel.core.dtensor.redistribute_steps import Moves, carry_out
from hyper_parallel.platform.mindspore import collectives, tensors
from hyper_parallel.platform.mindspore.tensors import Tensor, linear_map, mint, ops


def _narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    padded = partial(tensors.among_zeros, dim=dim, start=start, length=x.shape[dim])
    return linear_map(x, lambda whole: tensors.copied(whole.narrow(dim, start, length)), padded)


def _filled(x: Tensor, value: int) -> Tensor:
    return linear_map(x, partial(_like, value=value), _like)


def _like(x: Tensor, value: int = 0) -> Tensor:
    return tensors.full(x.shape, value, x.dtype)


# A rule only ever slices or spreads an operand, so only those two moves need a gradient.
_MOVES = Moves(
    collectives.all_gather,
    collectives.all_reduce,
    collectives.all_to_all,
    collectives.reduce_scatter,
    _narrow,
    tensors.among_zeros,
    _filled,
)

redistribute_local = partial(carry_out, _MOVES)


def with_zero_gradient(x: Tensor) -> Tensor:
    return linear_map(x, lambda same: same, _like)


def padded(x: Tensor, dims: Sequence[int], identity: float) -> Tensor:
    """No shard of a MindSpore DTensor is empty."""
    return x


def as_whole_would(x: Tensor, whole_shape: Sequence[int], runs: Sequence[slice], unit_stride: bool = False) -> Tensor:
    """MindSpore's reshape copies where it must."""
    return x


def sharing_gradient(
    piece: Tensor,
    candidates: Callable[[], Tensor],
    dims: Sequence[int],
    kind: str,
    groups: Callable[[], Sequence[Any]],
    nan_wins: bool,
) -> Tensor:
    """Make a piece of a pending max, min or product take its share of the whole's gradient."""

    def combined(value: Tensor, op: str) -> Tensor:
        for group in groups():
            value = collectives.all_reduce(value, group, op)
        return value

    def share(gradient: Tensor) -> Tensor:
        if kind == "prod":
            is_zero = (piece == 0).astype(piece.dtype)
            safe = piece + is_zero
            others_are_nonzero = (combined(is_zero, "sum") == is_zero).astype(piece.dtype)
            return gradient * others_are_nonzero * combined(safe, "prod") / safe
        values = candidates()
        kept = tuple(1 if label in dims else size for label, size in enumerate(values.shape, -values.ndim))
        hits = mint.sum((values == ops.reshape(piece, kept)).float(), tuple(dims)).reshape(piece.shape)
        ties = hits * (piece == combined(piece, kind)).float()
        return (gradient * ties / combined(ties, "sum")).astype(gradient.dtype)

    return linear_map(piece, lambda same: same, share)

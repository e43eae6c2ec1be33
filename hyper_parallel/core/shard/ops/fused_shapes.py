"""The shapes that the fused operators take. Rules check whole tensors with these, and kernels their own parts."""

from collections.abc import Sequence
from typing import Any

Sizes = Sequence[int]


def packing(tensor: Any) -> int:
    """How many values an element holds: FP4 comes in pairs."""
    return 2 if str(tensor.dtype).endswith("_x2") else 1


def sequence_index(ndim: int, sequence_dim: int) -> int:
    if not isinstance(sequence_dim, int) or not -ndim <= sequence_dim < ndim or sequence_dim % ndim == ndim - 1:
        raise ValueError(f"sequence_dim must be a dimension of the {ndim}-D x1 other than k, not {sequence_dim!r}")
    return sequence_dim % ndim


def linear_sizes(x1: Sizes, x2: Sizes, bias: Sizes | None, trans_x2: bool, sources: int = 1) -> tuple[int, int]:
    """k and n. With ``sources``, that many ranks' x1 are joined along k."""
    if len(x1) < 2 or len(x2) != 2:
        raise ValueError(f"x1 must be at least 2-D and x2 2-D, not {tuple(x1)} and {tuple(x2)}")
    k, n = (x2[1], x2[0]) if trans_x2 else x2
    if x1[-1] * sources != k:
        joined = f", once {sources} ranks' x1 are joined" if sources > 1 else ""
        raise ValueError(f"x1 {tuple(x1)} and x2 {tuple(x2)} differ in k (trans_x2={trans_x2}){joined}")
    if bias is not None and tuple(bias) != (n,):
        raise ValueError(f"bias must have shape ({n},), not {tuple(bias)}")
    return k, n


def check_norm(product: Sizes, residual: Sizes, gamma: Sizes) -> None:
    if tuple(residual) != tuple(product) or tuple(gamma) != (product[-1],):
        raise ValueError(
            f"residual and gamma must have shapes {tuple(product)} and ({product[-1]},), "
            f"not {tuple(residual)} and {tuple(gamma)}"
        )


def scale_units(
    name: str, shape: Sizes, scale: Sizes, block_size: int | None, shards: Sizes | None = None
) -> list[int | None]:
    """Along each dimension, the elements that share an entry of the scale: 0 for all, and None for a whole shard."""
    if tuple(scale) in ((), (1,)):
        return [0] * len(shape)
    units = []
    for length, count, entries in zip(shape, shards or [1] * len(shape), scale):
        blocks = {-(-length // block_size): block_size} if block_size else {}
        meanings: dict[int, int | None] = {count: None, **blocks, length: 1, 1: 0}
        if entries in meanings:
            units.append(meanings[entries])
    if not len(shape) == len(scale) == len(units):
        raise ValueError(
            f"{name}_scale {tuple(scale)} does not fit {name} {tuple(shape)}: along each dimension it needs one entry, "
            f"one an element, or one a block (block_size={block_size})"
        )
    return units


def grouped_sizes(x: Sizes, weight: Sizes, trans_weight: bool) -> tuple[int, int]:
    """The number of experts, and n."""
    if len(x) != 2 or len(weight) != 3 or not weight[0] or x[1] != weight[2 if trans_weight else 1]:
        form = "(experts, n, k)" if trans_weight else "(experts, k, n)"
        raise ValueError(f"x must be (rows, k) and weight {form}, not {tuple(x)} and {tuple(weight)}")
    return weight[0], weight[1 if trans_weight else 2]


def check_dispatch(x: Sizes, expert_ids: Sizes, num_experts: int) -> None:
    if len(x) != 2 or len(expert_ids) != 2 or x[0] != expert_ids[0] or not 0 < expert_ids[1] <= num_experts:
        raise ValueError(
            f"x must be (tokens, H) and expert_ids (tokens, K), with K from 1 to {num_experts}, "
            f"not {tuple(x)} and {tuple(expert_ids)}"
        )


def check_combine(rows: Sizes, expert_ids: Sizes, weights: Sizes) -> None:
    if len(rows) != 2 or len(expert_ids) != 2 or tuple(weights) != tuple(expert_ids):
        raise ValueError(
            "rows must be 2-D, and expert_ids and weights both (tokens, K), "
            f"not {tuple(rows)}, {tuple(expert_ids)} and {tuple(weights)}"
        )

"""Operators that make a dimension longer: repeats and padding."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.dtensor.sharding import Axes, Shape, split_count
from hyper_parallel.core.shard.ops.factors import Factors, New, Operand, Site, factor_rule, linear, moves
from hyper_parallel.core.shard.ops.parallel_copy import sizes_in


@factor_rule("repeat")
def _repeat(input: Operand, *times: Any, repeats: Any = None) -> Factors:
    counts = sizes_in(times if repeats is None else (repeats,))
    sizes = dict(zip(input.labels, input.shape))
    labels = range(-len(counts), 0)
    output = [
        label if count == 1 and label in sizes else New(count * sizes.get(label, 1))
        for label, count in zip(labels, counts)
    ]
    return Factors({input: input.labels}, [output], flows=[moves(input)])


@factor_rule("repeat_interleave")
def _repeat_interleave(input: Operand, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Factors:
    if not isinstance(repeats, int) or dim is None:
        raise ValueError("repeats must be an integer, and dim must be given")
    label = input.label(dim)
    shape = [size * repeats if own == label else size for own, size in zip(input.labels, input.shape)]

    def regroup(dims: tuple[Axes, ...], mesh_shape: Shape) -> tuple[Axes, ...]:
        if repeats > 1 and input.shape[label] % split_count(dims[label], mesh_shape):
            raise ValueError(f"dimension {dim} is sharded unevenly, so its repeated shards are not blocks")
        return dims

    def kernel(site: Site, x: Any) -> Any:
        return x.repeat_interleave(repeats, dim)  # output_size is the whole tensor's

    return Factors({input: input.labels}, [list(map(New, shape))], flows=[moves(input)], regroup=regroup, kernel=kernel)


@factor_rule("pad")
def _pad(input: Operand, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Factors:
    margins = {-1 - dim: pad[2 * dim : 2 * dim + 2] for dim in range(len(pad) // 2)}
    if mode != "constant":
        raise ValueError("only constant padding is supported")
    grown = {
        label: New(input.shape[label] + sum(sides))
        for label, sides in margins.items()
        if any(sides) and label in input.labels
    }
    return Factors(
        {input: input.labels},
        [[grown.get(label, label) for label in input.labels]],
        flows=[] if value else [linear(input)],
    )

"""Slicing, splitting and joining. The dimension that is cut or joined must be whole."""

from collections.abc import Sequence
from typing import Any

from hyper_parallel.core.dtensor.sharding import chunk_sizes
from hyper_parallel.core.shard.ops.factors import Factors, Labels, New, Operand, factor_rule, moves
from hyper_parallel.core.shard.ops.parallel_dims import inserted, view
from hyper_parallel.core.shard.ops.parallel_rowwise import resized


@factor_rule("select")
def _select(input: Operand, dim: int, index: int) -> Factors:
    return view(input, [label for label in input.labels if label != input.label(dim)])


@factor_rule("unbind")
def _unbind(input: Operand, dim: int = 0) -> Factors:
    factors = _select(input, dim, 0)
    factors.outputs = [*factors.outputs] * input.shape[input.label(dim)]
    return factors


@factor_rule("narrow")
def _narrow(input: Operand, dim: int, start: int, length: int) -> Factors:
    if isinstance(start, int) and start in (0, -length) and length == input.shape[input.label(dim)]:
        return view(input, input.labels, kernel=lambda site, x: x[...])
    return view(input, resized(input, [input.label(dim)], length))


@factor_rule("split split_with_sizes")
def _split(input: Operand, split_size_or_sections: Any, dim: int = 0) -> Factors:
    label, sizes = input.label(dim), split_size_or_sections
    if isinstance(sizes, int):
        length = input.shape[label]
        sizes = [min(sizes, length - start) for start in range(0, length, sizes)] if length and sizes > 0 else [0]
    if list(sizes) == [input.shape[label]]:
        return view(input, input.labels, kernel=lambda site, x: (x[...],))
    return view(input, *[resized(input, [label], size) for size in sizes])


@factor_rule("chunk")
def _chunk(input: Operand, chunks: int, dim: int = 0) -> Factors:
    if chunks < 1:
        raise ValueError(f"chunks must be at least 1, not {chunks}")
    sizes = chunk_sizes(input.shape[input.label(dim)], chunks)
    return _split(input, [size for size in sizes if size] or sizes, dim)


def _joined(tensors: Sequence[Operand], joined: int | None) -> dict[Operand, Labels]:
    """Unlike elementwise operands, these do not broadcast."""
    rest = {tuple(size for label, size in zip(tensor.labels, tensor.shape) if label != joined) for tensor in tensors}
    if len(rest) > 1 or len({tensor.ndim for tensor in tensors}) > 1:
        raise ValueError(f"shapes {[tensor.shape for tensor in tensors]} do not match")
    return {
        tensor: [(label, id(tensor)) if label == joined else label for label in tensor.labels] for tensor in tensors
    }


@factor_rule("cat concat concatenate")
def _cat(tensors: Sequence[Operand], dim: int = 0) -> Factors:
    # torch passes over a 1-D empty tensor, which is how a growing cache starts.
    real = [tensor for tensor in tensors if tensor.shape != (0,)] or list(tensors)
    if not real[0].ndim:
        raise ValueError("scalars cannot be concatenated; use stack")
    label = real[0].label(dim)
    inputs = _joined(real, label)
    output = resized(real[0], [label], sum(tensor.shape[label] for tensor in real))
    if len(real) == 1:
        inputs, output = {real[0]: real[0].labels}, real[0].labels
    return Factors(inputs, [output], flows=[moves(*real)], ignored=[tensor for tensor in tensors if tensor not in real])


@factor_rule("stack")
def _stack(tensors: Sequence[Operand], dim: int = 0) -> Factors:
    return Factors(_joined(tensors, None), [inserted(tensors[0].labels, dim, len(tensors))], flows=[moves(*tensors)])


@factor_rule("index_select")
def _index_select(input: Operand, dim: int, index: Operand) -> Factors:
    picked = "index" if index.ndim else New(1)
    output = [picked if label == input.label(dim) else label for label in input.labels]
    return Factors({input: input.labels, index: ["index"][: index.ndim]}, [output], flows=[moves(input)])


@factor_rule("gather")
def _gather(input: Operand, dim: int, index: Operand, *, sparse_grad: bool = False) -> Factors:
    if input.ndim != index.ndim or sparse_grad:
        raise ValueError("the input and the index must have as many dimensions, and sparse_grad must be False")
    shared = [label != input.label(dim) and input.shape[label] == index.shape[label] for label in input.labels]
    source = [label if alike else ("source", label) for label, alike in zip(input.labels, shared)]
    # Along dim an index is a value, and may be sharded. Elsewhere it is a position, and must line up.
    free = [alike or label == input.label(dim) for label, alike in zip(input.labels, shared)]
    output = [label if own else New(index.shape[label]) for label, own in zip(index.labels, free)]
    return Factors({input: source, index: index.labels}, [output], flows=[moves(input)])

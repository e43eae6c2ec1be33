"""Slicing, splitting and joining. The dimension that is cut or joined must be whole."""

from collections.abc import Hashable, Sequence
from typing import Any

from hyper_parallel.core.dtensor.sharding import chunk_sizes
from hyper_parallel.core.shard.ops.factors import Factors, Labels, New, Operand, factor_rule, moves
from hyper_parallel.core.shard.ops.parallel_dims import inserted, view
from hyper_parallel.core.shard.ops.parallel_rowwise import resized


@factor_rule("__getitem__")
def _getitem(input: Operand, index: Any) -> Factors:
    entries = list(index) if isinstance(index, tuple) else [index]
    consumed = sum(entry is not None and entry is not ... for entry in entries)
    dots = [position for position, entry in enumerate(entries) if entry is ...] or [len(entries)]
    if consumed > input.ndim or len(dots) > 1:
        raise ValueError(f"the index does not fit a tensor of {input.ndim} dimensions")
    entries[dots[0] : dots[0] + 1] = [slice(None)] * (input.ndim - consumed)

    labels = iter(input.labels)
    output: list[Hashable] = []
    indexers: dict[Operand, Labels] = {}
    shapes, places = [], set()
    for entry in entries:
        if entry is None:
            output.append(New(1))
            continue
        label = next(labels)
        if isinstance(entry, slice):
            length = len(range(*entry.indices(input.shape[label])))
            output.append(label if length == input.shape[label] and (entry.step or 1) > 0 else New(length))
        elif type(entry) is not int:
            shapes.append(_index_shape(entry))
            if entry is index and len(shapes[-1]) > 1 and not isinstance(entry, Operand):
                raise ValueError("torch reads a bare nested list as a tuple of indices; write x[rows, ...]")
            if isinstance(entry, Operand):
                indexers[entry] = [("index", own) for own in entry.labels]
            if shapes[-1]:
                places.add(len(output))
    # Index tensors broadcast together. Their dimensions go where they stood, or first if they stood apart.
    picked = _picked(shapes, bool(len(indexers) == len(shapes)))
    position = places.pop() if len(places) == 1 else 0
    output[position:position] = picked
    return Factors({input: input.labels, **indexers}, [output], flows=[moves(input)])


def _index_shape(entry: Any) -> tuple[int, ...]:
    if isinstance(entry, list | tuple | range):
        nested = {() if type(item) is int else _index_shape(item) for item in entry}
        if len(nested) <= 1:
            return (len(entry), *next(iter(nested), ()))
    if isinstance(entry, Operand) and str(entry.dtype).lower().endswith(("int64", "int32")):
        return entry.shape
    raise ValueError(
        "an index must be an integer, a slice, None, or integer indices; for a mask use where or masked_fill"
    )


def _picked(shapes: Sequence[tuple[int, ...]], all_tensors: bool) -> Labels:
    """A Python list cannot be sliced to match a sharded index tensor, so with one the dimensions are whole."""
    picked: list[Hashable] = []
    for label in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[label] for shape in shapes if len(shape) >= -label]
        picked.append(("index", label) if all_tensors else New(next((size for size in sizes if size != 1), 1)))
    return picked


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

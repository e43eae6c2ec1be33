"""Views that reorder, add, remove or broadcast dimensions. Each shard follows its dimension."""

from collections.abc import Callable
from typing import Any

from hyper_parallel.core.shard.ops.factors import Factors, Labels, New, Operand, Site, factor_rule, moves
from hyper_parallel.core.shard.ops.parallel_copy import sizes_in


def view(input: Operand, *outputs: Labels, kernel: Callable[..., Any] | None = None) -> Factors:
    return Factors({input: input.labels}, outputs, flows=[moves(input)], kernel=kernel)


@factor_rule("transpose")
def _transpose(input: Operand, dim0: int, dim1: int) -> Factors:
    swap = {input.label(dim0): input.label(dim1), input.label(dim1): input.label(dim0)}
    return view(input, [swap.get(label, label) for label in input.labels])


@factor_rule("swapaxes")
def _swapaxes(input: Operand, axis0: int, axis1: int) -> Factors:
    return _transpose(input, axis0, axis1)


@factor_rule("movedim")
def _movedim(input: Operand, source: Any, destination: Any) -> Factors:
    sources, places = ([input.label(dim) for dim in sizes_in((dims,))] for dims in (source, destination))
    moved, others = dict(zip(places, sources)), iter([label for label in input.labels if label not in sources])
    if not len(moved) == len(set(sources)) == len(sources) == len(places):
        raise ValueError("source and destination must name as many dimensions, each once")
    return view(input, [moved[label] if label in moved else next(others) for label in input.labels])


@factor_rule("t")
def _t(input: Operand) -> Factors:
    return view(input, input.labels[::-1])


@factor_rule("permute")
def _permute(input: Operand, *order: Any, dims: Any = None) -> Factors:
    labels = [input.label(dim) for dim in (sizes_in(order) if dims is None else dims)]
    if tuple(sorted(labels)) != input.labels:
        raise ValueError(f"dims must name each of the {input.ndim} dimensions once")
    return view(input, labels)


@factor_rule("squeeze")
def _squeeze(input: Operand, *dims: Any, dim: Any = None) -> Factors:
    named = sizes_in(dims if dim is None else (dim,))
    candidates = input.labels_of(named) if named or (not dims and dim is None) else ()
    # Decided from the global shape: a shard may have length 1 where its dimension does not.
    gone = tuple(label for label in candidates if input.shape[label] == 1)
    return view(input, [label for label in input.labels if label not in gone], kernel=lambda site, x: x.squeeze(gone))


def inserted(labels: Labels, dim: int, size: int) -> Labels:
    if not -len(labels) - 1 <= dim <= len(labels):
        raise ValueError(f"dim {dim} is out of range for a result of {len(labels) + 1} dimensions")
    position = dim % (len(labels) + 1)
    return [*labels[:position], New(size), *labels[position:]]


@factor_rule("unsqueeze")
def _unsqueeze(input: Operand, dim: int) -> Factors:
    return view(input, inserted(input.labels, dim, 1))


@factor_rule("expand broadcast_to")
def _expand(input: Operand, *sizes: Any, size: Any = None) -> Factors:
    shape = sizes_in(sizes if size is None else (size,))
    own = dict(zip(input.labels, input.shape))
    if len(shape) < input.ndim:
        raise ValueError(f"shape {input.shape} cannot be expanded to {shape}, which has fewer dimensions")
    output = []
    for label, length in zip(range(-len(shape), 0), shape):
        kept = label in own and length in (-1, own[label])
        if not (kept or (own.get(label, 1) == 1 and length >= 0)):
            raise ValueError(f"shape {input.shape} cannot be expanded to {shape}")
        output.append(label if kept else New(length))

    def kernel(site: Site, x: Any) -> Any:
        return x.expand(site.local_shape())

    return view(input, output, kernel=kernel)


@factor_rule("expand_as")
def _expand_as(input: Operand, other: Operand) -> Factors:
    factors = _expand(input, other.shape)
    factors.ignored = [other]
    return factors

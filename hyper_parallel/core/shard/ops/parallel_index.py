"""``x[index]``, for which an indexed dimension must be whole, and ``x[index] = value``, for which it need not be."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from hyper_parallel.core.shard.ops.factors import Factors, Labels, New, Operand, Site, factor_rule, moves
from hyper_parallel.core.shard.ops.parallel_copy import cast_flows


class _Selection(NamedTuple):
    entries: list[Any]  # with the ellipsis written out
    labels: list[Hashable]  # of what is selected
    indexers: dict[Operand, Labels]
    masks: dict[Operand, Labels]  # with the input's labels that each covers


@factor_rule("__getitem__")
def _getitem(input: Operand, index: Any) -> Factors:
    selection = _selected(input, index)
    if selection.masks:
        raise ValueError(
            "the result's shape depends on every rank's part of the mask; for a mask use where or masked_fill, "
            "or index with its full_tensor(). To update what it picks, say x.copy_(torch.where(mask, new, x))"
        )
    return Factors({input: input.labels, **selection.indexers}, [selection.labels], flows=[moves(input)])


@factor_rule("__setitem__")
def _setitem(input: Operand, index: Any, value: Operand) -> Factors:
    """Each rank writes the elements that it holds. So it needs the indices whole, and the value along them."""
    entries, labels, indexers, masks = _selected(input, index)
    if isinstance(index, list):
        raise ValueError("torch reads a bare list of tensors as a tuple of indices; write x[rows, columns]")
    if any(isinstance(each, slice) and (each.step or 1) < 0 for each in entries):
        raise ValueError("the step of a slice must be positive")
    sizes: dict[Hashable, int] = dict(zip(input.labels, input.shape))
    # As in torch, the value may have extra leading dimensions of length 1.
    aligned = ([New(1)] * value.ndim + labels)[len(labels) :]
    for label, size in zip(aligned, value.shape):
        if size not in (1, label.size if isinstance(label, New) else sizes.get(label, size)):
            raise ValueError(f"a value of shape {value.shape} does not fit what the index selects")
    # Which element of the value a sharded mask picks depends on the other ranks' parts, unless all are the same.
    local = [mask for mask in masks if mask.ndim and len(masks) == 1 and not any(each.ndim for each in indexers)]
    if any(size != 1 for label, size in zip(aligned, value.shape) if label == ("index", -1)):
        local = []
    inputs = {input: input.labels, value: [label if label in sizes else (dim,) for dim, label in enumerate(aligned)]}
    for each in (*indexers, *masks):
        inputs[each] = masks[each] if each in local else [(id(each), label) for label in each.labels]

    def kernel(site: Site, *tensors: Any) -> Any:
        given = dict(zip(inputs, tensors))
        given |= {each: site.kernels.LocalMask(given[each]) for each in local}
        given |= {each: int(given[each]) for each in indexers if not each.ndim}
        own = [given[each] if isinstance(each, Operand) else each for each in entries]
        starts = [site.start(label) for label in input.labels]
        return site.kernels.assign(given[input], own, given[value], input.shape, starts)

    pending = value.sharding is not None and any(value.sharding.partial)
    flows = cast_flows(value, input.dtype) if pending else [moves(value)]
    return Factors(
        inputs, [input.labels], flows=[each._replace(members=(input, value)) for each in flows], kernel=kernel
    )


def _selected(input: Operand, index: Any) -> _Selection:
    entries = list(index) if isinstance(index, tuple) else [index]
    consumed = sum(each.ndim if _is_mask(each) else each is not None and each is not ... for each in entries)
    dots = [position for position, entry in enumerate(entries) if entry is ...] or [len(entries)]
    if consumed > input.ndim or len(dots) > 1:
        raise ValueError(f"the index does not fit a tensor of {input.ndim} dimensions")
    entries[dots[0] : dots[0] + 1] = [slice(None)] * (input.ndim - consumed)

    labels = iter(input.labels)
    output: list[Hashable] = []
    indexers: dict[Operand, Labels] = {}
    masks: dict[Operand, Labels] = {}
    shapes: list[tuple[int, ...]] = []
    places = set()
    for entry in entries:
        if entry is None:
            output.append(New(1))
            continue
        if _is_mask(entry):
            masks[entry] = covered = [next(labels) for _ in entry.shape]
            if entry.shape != tuple(input.shape[label] for label in covered):
                raise IndexError(f"a mask of shape {entry.shape} does not fit its place in shape {input.shape}")
            shapes.append((1,))  # it stands for one dimension, of a length that only its values tell
            places.add(len(output))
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
    picked = _picked(shapes, len(indexers) + len(masks) == len(shapes))
    position = places.pop() if len(places) == 1 else 0
    output[position:position] = picked
    return _Selection(entries, output, indexers, masks)


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Operand) and (entry.is_bool or str(entry.dtype).lower().endswith("uint8"))


def _index_shape(entry: Any) -> tuple[int, ...]:
    if isinstance(entry, list | tuple | range):
        nested = {() if type(item) is int else _index_shape(item) for item in entry}
        if len(nested) <= 1:
            return (len(entry), *next(iter(nested), ()))
    if isinstance(entry, Operand) and str(entry.dtype).lower().endswith(("int64", "int32")):
        return entry.shape
    raise ValueError("an index must be an integer, a slice, None, integer indices or a mask")


def _picked(shapes: Sequence[tuple[int, ...]], all_tensors: bool) -> Labels:
    """A Python list cannot be sliced to match a sharded index tensor, so with one the dimensions are whole."""
    picked: list[Hashable] = []
    for label in range(-max(map(len, shapes), default=0), 0):
        sizes = [shape[label] for shape in shapes if len(shape) >= -label]
        picked.append(("index", label) if all_tensors else New(next((size for size in sizes if size != 1), 1)))
    return picked

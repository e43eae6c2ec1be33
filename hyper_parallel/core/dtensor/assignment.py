"""One rank's share of ``x[index] = value`` in torch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyper_parallel import torch_versions

MASKS = (torch.bool, torch.uint8)


def assign(x: Tensor, entries: Sequence[Any], value: Tensor, shape: Sequence[int], starts: Sequence[int]) -> Tensor:
    """Write what falls to ``x``, which begins at ``starts`` in a tensor of ``shape``.

    ``entries`` cover every dimension. A ``LocalMask``, and the value along a slice that takes a whole dimension,
    are cut as ``x`` is; all else is whole. A rank with nothing to write writes to an empty view, so that every rank's
    graph is the same.
    """
    value = value.to(x.device, x.dtype, copy=torch_versions.is_alias_of(value, x))
    view, dim = x, 0  # the view keeps a dimension for each of x's, and gains one for each None
    fixed: list[int] = []  # the view's dimensions that integers index
    picked: list[int] = []  # those that tensors index
    sliced: list[tuple[int, int | None, int]] = []  # the others, their whole lengths, and the first element held
    indices: list[tuple[Tensor, int]] = []  # whole, each with the start of this rank's part
    places, mask = set(), None
    for entry in entries:
        at = len(fixed) + len(picked) + len(sliced)
        if entry is None:
            view = view.unsqueeze(at)
            sliced.append((at, 1, 0))
        elif isinstance(entry, slice | int):
            chosen = _chosen(entry, shape[dim])
            before, own = _within(chosen, starts[dim], x.shape[dim])
            view = view[(*[slice(None)] * at, own)]
            if isinstance(entry, int):
                fixed.append(at)
            else:
                sliced.append((at, None if len(chosen) == shape[dim] else len(chosen), before))
            dim += 1
        else:
            places.add(len(sliced))
            if isinstance(entry, LocalMask):
                mask, count = entry.mask.to(x.device, torch.bool), entry.mask.ndim
            elif entry.dtype in MASKS and not entry.ndim:
                view, count = view.unsqueeze(at), 0
                indices.append((entry.reshape(1).nonzero()[:, 0].to(x.device), 0))
            else:
                own_indices = entry.nonzero(as_tuple=True) if entry.dtype in MASKS else [_positive(entry, shape[dim])]
                count = len(own_indices)
                indices += zip([each.to(x.device) for each in own_indices], starts[dim:])
            picked += range(at, at + max(count, 1))
            dim += count
    view = view.permute([*picked, *fixed, *[at for at, _, _ in sliced]])

    # The value's dimensions are put in the view's order. The tensors' are where they stood, or first if apart.
    picks = (1,) if mask is not None else torch.broadcast_shapes(*[each.shape for each, _ in indices])
    position, rank = places.pop() if len(places) == 1 else 0, len(picks) + len(sliced)
    value = value.reshape(((1,) * rank + value.shape)[value.ndim :])
    value = value.movedim(tuple(range(position, position + len(picks))), tuple(range(len(picks))))
    for back, (_, length, before) in enumerate(sliced, -len(sliced)):
        if length is not None and value.shape[back] != 1:
            value = value.narrow(back, before, view.shape[back])
    value = value[(*[slice(None)] * len(picks), *[None] * len(fixed))]
    if mask is not None:
        view[mask] = value
    elif indices:
        local = [each.expand(picks) - start for each, start in indices]
        held = torch.stack([(each >= 0) & (each < size) for each, size in zip(local, view.shape)]).all(0)
        if value.shape[: len(picks)].numel() == 1:
            value = value.flatten(0, len(picks) - 1)
        else:
            value = value.expand(*picks, *value.shape[len(picks) :])[held]
        view[tuple(each[held] for each in local)] = value
    else:
        view.copy_(value)
    return x


class LocalMask:
    """This rank's part of a mask that is an index's only tensor, when all that it picks get the same value."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask


def _chosen(entry: slice | int, size: int) -> range:
    if isinstance(entry, slice):
        return range(size)[entry]
    if not -size <= entry < size:
        raise IndexError(f"index {entry} does not fit a dimension of size {size}")
    return range(entry % size, entry % size + 1)


def _within(chosen: range, start: int, length: int) -> tuple[int, slice]:
    """How many of the chosen positions come before a block, and the slice of the block that has its own."""
    before, through = (len(range(chosen.start, min(chosen.stop, end), chosen.step)) for end in (start, start + length))
    own = chosen[before:through]
    return before, slice(own[0] - start, own[-1] - start + 1, own.step) if own else slice(0, 0)


def _positive(index: Tensor, size: int) -> Tensor:
    """Checked whole: an index that no rank holds would otherwise be dropped by all."""
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"indices from {index.min()} to {index.max()} do not fit a dimension of size {size}")
    return index.long() % max(size, 1)

"""``x[index]`` and ``x[index] = value`` in torch, brought to the forms that the rules take."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyper_parallel.core.dtensor.assignment import MASKS
from hyper_parallel.core.dtensor.base import SKIP_DISPATCH, Args, DTensorBase, Epoch, Kwargs, find_dtensors
from hyper_parallel.core.dtensor.gradients import Writes, requires_grad


def get_item(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """A mask that every rank holds whole becomes the indices that it picks, so that the result's shape is known."""
    tensor, index = args
    entries = index if type(index) is tuple else (index,)
    for entry in entries:
        if type(entry) is not slice and type(entry) is not int and _is_mask(entry) and not SKIP_DISPATCH.get():
            args = tensor, _without_masks(entries, tensor.shape)
            if not find_dtensors(args):  # the mask was the only one
                return func(*args)
            break
    return DTensorBase._dispatch(func, args, kwargs)


def _is_mask(entry: Any) -> bool:
    if isinstance(entry, Tensor):
        return entry.dtype in MASKS and entry.ndim > 0
    if isinstance(entry, np.ndarray):
        return entry.dtype == bool and entry.ndim > 0
    return isinstance(entry, list) and set(map(type, entry)) == {bool}


def _without_masks(entries: Sequence[Any], shape: Sequence[int]) -> tuple[Any, ...]:
    widths = [0 if each is None or each is ... else np.ndim(each) if _is_mask(each) else 1 for each in entries]
    changed: list[Any] = []
    dim = 0
    for entry, width in zip(entries, widths):
        if _is_mask(entry) and not (isinstance(entry, DTensorBase) and entry._is_split()):
            mask = entry._local if isinstance(entry, DTensorBase) else torch.as_tensor(entry)
            if tuple(mask.shape) != tuple(shape[dim : dim + width]):
                raise IndexError(f"a mask of shape {tuple(mask.shape)} does not fit shape {tuple(shape)} at {dim}")
            changed += mask.nonzero(as_tuple=True)
        else:
            changed.append(entry)
        dim += len(shape) - sum(widths) if entry is ... else width
    return tuple(changed)


def __setitem__(target: Any, index: Any, value: Any) -> Any:
    """As an operator, it returns its target like any other that works in place."""
    target[index] = value
    return target


def set_item(func: Any, args: Args, kwargs: Kwargs) -> None:
    target, index, value = args
    if not isinstance(value, Tensor):
        number, value = value, torch.empty((), dtype=target.dtype)
        value[...] = number  # torch's own conversion, and its errors
    index = tuple(map(_entry, index)) if isinstance(index, tuple) else _entry(index, bare=True)
    epoch = getattr(target, "_epoch", None)
    if _is_changed_view(value, target, index):
        target._epoch = Epoch.now
    try:
        DTensorBase._dispatch(__setitem__, (target, index, value), kwargs)
    except BaseException:
        if epoch is not None:
            target._epoch = epoch
        raise


def _entry(entry: Any, bare: bool = False) -> Any:
    """An integer, a slice of integers, None, an ellipsis or a tensor."""
    if isinstance(entry, slice):
        return slice(
            *[each if each is None else operator.index(each) for each in (entry.start, entry.stop, entry.step)]
        )
    if isinstance(entry, list | tuple | range):
        if bare and not all(isinstance(item, int | np.generic) for item in entry):
            return entry  # torch may read it as a tuple, and the rule says so
        return torch.tensor(entry, dtype=None if len(entry) else torch.int64)
    if isinstance(entry, bool | np.bool_ | np.ndarray):
        return torch.tensor(entry)
    return int(entry) if isinstance(entry, np.integer) else entry


def _is_changed_view(value: Any, target: Any, index: Any) -> bool:
    """Whether this ends ``x[index] += y``, and so gives x the history of the one write that it has missed."""
    if not (isinstance(target, DTensorBase) and requires_grad(value) and Writes.is_only_change(value, target)):
        return False
    entries = index if isinstance(index, tuple) else (index,)
    if any(isinstance(entry, Tensor) and (entry.ndim or entry.dtype in MASKS) for entry in entries):
        return False
    try:
        place, local = target._local[tuple(int(x) if isinstance(x, Tensor) else x for x in entries)], value._local
    except IndexError:  # it is of a sharded dimension, which has no views
        return False
    return (place.shape, place.stride(), place.storage_offset()) == (
        local.shape,
        local.stride(),
        local.storage_offset(),
    )

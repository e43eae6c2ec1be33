"""A case's input tensors, and the memory that they may take. This happens on a rank."""

import copy
import math
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from .rows import Shape
from .tables import dtype_name
from .words import CannotRun

Range = tuple[float, float]

#: Where no range is stated: the first of these on which the reference is finite. The widest comes first.
_FLOAT_RANGES = ((-8.0, 8.0), (0.01, 10.0), (1.0, 11.0), (-0.99, 0.99), (0.01, 0.99), (0.99, 1.01))
_INTEGER_RANGES = ((-100.0, 100.0), (1.0, 100.0), (1.0, 4.0))
#: The input and its copy, two outputs, and a reference's work in float32 or float64.
_COPIES, _WORKING_BYTES = 4, 16


def usual_ranges(dtype: torch.dtype) -> list[Range]:
    if dtype.is_floating_point or dtype.is_complex:
        return list(_FLOAT_RANGES)
    low, high = _span(dtype)
    return list(dict.fromkeys((max(start, low), min(end, high)) for start, end in _INTEGER_RANGES))


def calm_part(bounds: Range) -> Range:
    """A narrow part of one sign, in which sums do not cancel."""
    low, high = bounds
    return round(low + 0.53 * (high - low), 4), round(low + 0.58 * (high - low), 4)


def random_input(shape: Shape, dtype: torch.dtype, bounds: Range) -> torch.Tensor:
    (low, high), (least, most) = bounds, _span(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        if least <= low and high <= most:
            wide = dtype if dtype.itemsize >= 8 or dtype.is_complex else torch.float32
            return torch.empty(shape, dtype=wide).uniform_(low, high).to(dtype)
    elif (first := int(max(math.ceil(low), least))) <= (last := int(min(math.floor(high), most, 2**63 - 2))):
        return torch.randint(first, last + 1, shape).to(dtype)
    raise CannotRun("range-outside", low=low, high=high, dtype=dtype_name(dtype))


def constant_input(shape: Shape, dtype: torch.dtype, value: float) -> torch.Tensor:
    least, most = _span(dtype)
    is_float = dtype.is_floating_point or dtype.is_complex
    if is_float and (value != value or abs(value) == math.inf or abs(value) <= most * (1 + 2**-12)):
        return torch.full(shape, float(value), dtype=torch.float64).to(dtype)
    if least <= value <= most and value == int(value):
        return torch.full(shape, int(value), dtype=dtype)
    raise CannotRun("value-outside", value=value, dtype=dtype_name(dtype))


def with_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor], other: Callable[[Any], Any]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(with_tensors(each, change, other) for each in value)
    if type(value) is dict:
        return {key: with_tensors(each, change, other) for key, each in value.items()}
    return other(value)


def copied(inputs: tuple[Any, ...], widen: bool = False) -> tuple[Any, ...]:
    """On the CPU, and sharing nothing with ``inputs``."""

    def change(tensor: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to("cpu", dtype, copy=True).requires_grad_(tensor.requires_grad)

    def other(value: Any) -> Any:
        with suppress(TypeError, RuntimeError):  # a handle of some kind
            return copy.deepcopy(value)
        return value

    return with_tensors(inputs, change, other)


def require_room(shape: Shape, dtype: torch.dtype) -> None:
    needed, free = math.prod(shape) * (_COPIES * dtype.itemsize + _WORKING_BYTES), free_memory()
    if needed > free or max(shape, default=0) >= 2**63:
        raise CannotRun("too-large", shape=shape, needed=min(needed, 10**300) / 2**30, free=free / 2**30)


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's own limit
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", name).read_text()))
    return free


@contextmanager
def memory_limit(share: float, device: str) -> Iterator[None]:
    """Users' code decides what it allocates. Past this share of free memory it is refused, not granted and killed.

    A card's runtime reserves far more address space than it uses, so there the limit is left alone.
    """
    if sys.platform != "linux" or device != "cpu":
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = psutil.Process().memory_info().data + int(free_memory() * share)
    if before[0] == resource.RLIM_INFINITY or limit < before[0]:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _span(dtype: torch.dtype) -> Range:
    if dtype == torch.bool:
        return 0, 1
    limits = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return limits.min, limits.max

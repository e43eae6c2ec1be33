"""A call with the data taken out: hashable for the cache, and rebuilt into ``Operand``s when a rule must think."""

from cmath import isfinite
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hyper_parallel.core.dtensor.base import Args, DTensorBase, Kwargs
from hyper_parallel.core.dtensor.sharding import Shape, Sharding
from hyper_parallel.core.shard.cache import Frozen

#: Where an argument is: its position or keyword, and then its place in a list.
Path = tuple[Any, ...]

_DISTRIBUTED, _PLAIN, _NUMBER = "distributed", "plain", "number"
#: Keywords that torch spells in more than one way, as the rules spell them.
_SPELLINGS = {"axis": "dim", "keepdims": "keepdim", "vec": "other", "tensor": "other", "src": "other"}
_SPELLINGS |= dict.fromkeys(("split_size", "split_sizes"), "split_size_or_sections")


@dataclass(eq=False, repr=False)
class Operand:
    """A tensor argument, or a number that stands where a tensor could."""

    path: Path
    shape: Shape
    dtype: Any = None  # None for a number
    sharding: Sharding | None = None  # None for a plain tensor or a number, which every rank holds whole
    #: For a number: 1, -1, or 0 if it is zero, complex or not finite.
    sign: int = 0
    is_finite: bool = True
    #: Whether more than one rank shares its elements.
    is_split: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype is not None and (self.dtype.is_floating_point or self.dtype.is_complex)

    @property
    def is_bool(self) -> bool:
        return str(self.dtype).lower().endswith("bool")

    @property
    def wraps(self) -> bool:
        """Whether an everyday sum overflows its dtype."""
        return str(self.dtype).lower().endswith(("bool", "int8", "int16"))

    @property
    def labels(self) -> tuple[int, ...]:
        """Its dimensions counted from the end, so that operands line up as they broadcast."""
        return tuple(range(-self.ndim, 0))

    def label(self, dim: int) -> int:
        """The label of a dimension. A scalar takes 0 and -1, as in torch."""
        count = max(self.ndim, 1)
        if not isinstance(dim, int) or not -count <= dim < count:
            raise ValueError(f"dim {dim!r} is out of range for a tensor of {self.ndim} dimensions")
        return dim % count - count

    def labels_of(self, dims: int | Sequence[int] | None) -> tuple[int, ...]:
        """The labels of the dimensions to reduce: all of them, if none is named."""
        listed = dims if isinstance(dims, list | tuple) else () if dims is None else (dims,)
        chosen = {self.label(dim) for dim in listed}
        return tuple(label for label in self.labels if label in chosen or not listed)

    def __repr__(self) -> str:
        first, *rest = self.path
        return (f"args[{first}]" if isinstance(first, int) else first) + "".join(f"[{index}]" for index in rest)


def strip(values: Iterable[Any], layouts: list[Any], numbers: bool) -> tuple[list[Any], list[Any]]:
    """The local values, and what a rule may know of each. The layouts are appended to ``layouts``.

    With ``numbers``, a number is known by its sign alone, so a learning rate that changes costs no cache miss.
    """
    local, known = [], []
    for value in values:
        kind = type(value)
        entry: Any
        if isinstance(value, DTensorBase):
            layouts.append(value._layout)
            entry = _DISTRIBUTED, value._shape, value._local.dtype
            value = value._local
        elif numbers and isinstance(value, (float, int, complex)):
            finite = kind is int or isfinite(value)
            entry = (
                _NUMBER,
                (1 if value.real > 0 else -1 if value.real < 0 else 0) if finite and not value.imag else 0,
                finite,
            )
        elif kind is int or value is None:
            entry = value
        elif isinstance(value, (tuple, list)):
            items, described = strip(value, layouts, numbers)
            kind = list if kind is list else tuple
            entry, value = (kind, *described), kind(items)
        elif kind is slice:
            entry = slice, *strip((value.start, value.stop, value.step), layouts, False)[1]
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            if hasattr(value, "device") and not type(value).__module__.startswith("numpy"):
                entry = _PLAIN, tuple(value.shape), value.dtype
            else:  # numpy's scalars and arrays count as Python's
                (value,), (entry,) = strip([value.tolist()], layouts, numbers)
        else:
            entry = None, kind, value  # the type too, since 1.0 == True
        local.append(value)
        known.append(entry)
    return local, known


def restore(
    call: Frozen, shardings: Iterable[Sharding | None], mesh_shape: Shape, parameters: Container[str]
) -> tuple[Args, Kwargs, list[Operand]]:
    """The arguments for a rule's function, which has these parameters, and the operands among them."""
    names, *entries = call
    count = len(entries) - len(names)
    operands: list[Operand] = []
    supply = iter(shardings)
    values = [
        _restored(entry, (key,), supply, operands, mesh_shape) for key, entry in zip((*range(count), *names), entries)
    ]
    kwargs = dict(zip([name if name in parameters else _SPELLINGS.get(name, name) for name in names], values[count:]))
    if kwargs.pop("out", None) is not None:
        raise ValueError("out= is not supported")
    return tuple(values[:count]), kwargs, operands


def _restored(entry: Any, path: Path, supply: Iterator[Sharding | None], found: list[Operand], sizes: Shape) -> Any:
    if not isinstance(entry, tuple):
        return entry
    kind, *rest = entry
    if kind is None:
        return rest[1]
    if kind is _NUMBER:
        found.append(Operand(path, (), sign=rest[0], is_finite=rest[1]))
    elif kind is _PLAIN or kind is _DISTRIBUTED:
        sharding = next(supply) if kind is _DISTRIBUTED else None
        split = sharding is not None and any(sizes[axis] > 1 for axes in sharding.dims for axis in axes)
        found.append(Operand(path, rest[0], rest[1], sharding, is_split=split))
    else:
        items = [_restored(item, (*path, index), supply, found, sizes) for index, item in enumerate(rest)]
        if kind is slice and any(isinstance(item, Operand) for item in items):
            raise ValueError("the bounds of a slice must be integers, not tensors")
        return slice(*items) if kind is slice else kind(items)
    return found[-1]

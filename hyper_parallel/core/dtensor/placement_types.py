"""What one mesh axis does to a tensor: splits it, repeats it, or holds pieces yet to be combined."""

import re
from operator import index

__all__ = ["Partial", "Placement", "Replicate", "Shard", "StridedShard"]

REDUCE_OPS = ("sum", "avg", "max", "min", "prod", "all")
#: Two more that only operators leave pending: a p-norm of the pieces, such as "norm2", and a loss's weighted mean.
_FROM_OPERATORS = re.compile(r"weighted|norm-?[0-9][0-9.e+-]*")


class Placement:
    """Base of the placements. They are immutable, and compare by type and value."""

    __slots__ = ()

    def is_shard(self, dim: int | None = None) -> bool:
        return False

    def is_replicate(self) -> bool:
        return False

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return False

    def _arguments(self) -> tuple[object, ...]:
        return ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and type(other) is type(self) and other._arguments() == self._arguments()

    def __hash__(self) -> int:
        return hash((type(self), self._arguments()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arguments()))})"


class Shard(Placement):
    """Tensor dimension ``dim`` is split as ``torch.chunk`` splits it, with empty shards at the tail."""

    __slots__ = ("_dim",)

    def __init__(self, dim: int) -> None:
        self._dim = index(dim)

    @property
    def dim(self) -> int:
        return self._dim

    def is_shard(self, dim: int | None = None) -> bool:
        return dim is None or dim == self._dim

    def _arguments(self) -> tuple[object, ...]:
        return (self._dim,)

    def __str__(self) -> str:
        return f"S({self._dim})"


class StridedShard(Shard):
    """A shard taken after later mesh axes have already split ``dim`` into ``split_factor`` parts.

    On a (dp=2, tp=4) mesh, ``[StridedShard(0, 4), Shard(0)]`` splits rows by tp first, then by dp.
    """

    __slots__ = ("_split_factor",)

    def __init__(self, dim: int, split_factor: int) -> None:
        super().__init__(dim)
        self._split_factor = index(split_factor)
        if split_factor < 1:
            raise ValueError(f"split_factor must be at least 1, not {split_factor}")

    @property
    def split_factor(self) -> int:
        return self._split_factor

    def _arguments(self) -> tuple[object, ...]:
        return (self._dim, self._split_factor)

    def __str__(self) -> str:
        return f"SS({self._dim}, {self._split_factor})"


class Replicate(Placement):
    """Every rank of the axis holds the same values."""

    __slots__ = ()

    def is_replicate(self) -> bool:
        return True

    def __str__(self) -> str:
        return "R"


class Partial(Placement):
    """The tensor is the ``reduce_op`` of the ranks' pieces. Several such axes are combined in mesh order."""

    __slots__ = ("_reduce_op",)

    def __init__(self, reduce_op: str = "sum") -> None:
        self._reduce_op = checked_reduce_op(reduce_op)

    @property
    def reduce_op(self) -> str:
        return self._reduce_op

    def is_partial(self, reduce_op: str | None = None) -> bool:
        return reduce_op is None or reduce_op == self._reduce_op

    def _arguments(self) -> tuple[object, ...]:
        return (self._reduce_op,)

    def __str__(self) -> str:
        return "P" if self._reduce_op == "sum" else f"P({self._reduce_op})"


def checked_reduce_op(reduce_op: str) -> str:
    name = str(reduce_op).lower()
    if name not in REDUCE_OPS and not _FROM_OPERATORS.fullmatch(name):
        raise ValueError(f"unknown Partial reduction {reduce_op!r}; use one of {', '.join(REDUCE_OPS)}")
    return name

"""What one mesh axis can do to the inputs of a call. A *column* has a role for each input.

Columns come in order of use: those that a program would write, their near misses, and then all the others.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, product
from math import comb, prod
from typing import Any

from ...numerics.geometry import Layout, Mesh, Role
from ...specs import OpSpec, Sample, TensorArg
from ...specs.fusion import Fusion
from .case import Combination, allows_plain, reductions
from .streams import unique

#: In place of a role: the input is a plain tensor.
PLAIN = "plain"
Column = tuple[Role, ...]


def column_of(combination: Combination, axis: int) -> Column:
    return tuple([PLAIN if layout is None else layout.role(axis) for layout in combination.layouts])


def plain_inputs(column: Column) -> tuple[bool, ...]:
    return tuple([role == PLAIN for role in column])


def kinds_in(column: Column) -> set[str]:
    return {role for role in column if isinstance(role, str) and role != PLAIN}


@lru_cache(maxsize=1 << 14)
def layout_with(ndim: int, roles: tuple[Role, ...], order: tuple[int, ...]) -> Layout | None:
    return None if roles[0] == PLAIN else Layout.from_roles(ndim, roles, order)


def combination_of(
    number: int, call: Sample, columns: Sequence[Column], group: int | None = 0, order: tuple[int, ...] = ()
) -> Combination:
    """``order`` says which axis is major where several split one dimension. By default the earlier is."""
    order = order or tuple(range(len(columns)))
    layouts = [layout_with(len(arg.dims), roles, order) for arg, roles in zip(call.tensors, zip(*columns))]
    return Combination(number, group if call.has_group else None, tuple(layouts))


def role_of(arg: TensorArg, names: str) -> Role:
    """The first of these dimensions that it has, unless that one is marked with a minus."""
    for name in names.split():
        if name.lstrip("-") in arg.dims:
            return None if name.startswith("-") else arg.dims.index(name)
    return None


def group_splits(fusion: Fusion) -> Sequence[str]:
    """What the group of a fused operator shards."""
    return fusion.splits or (("k",) if fusion.reduces else ("m", "m n"))


def usual_columns(spec: OpSpec, call: Sample) -> list[Column]:
    """Each size split wherever it occurs; nothing split; and pieces of a sum, in all inputs or in one."""
    tensors, whole = call.tensors, (None,) * len(call.tensors)
    found = (
        [tuple(role_of(arg, split) for arg in tensors) for split in group_splits(spec.fusion)] if spec.fusion else []
    )
    for size in dict.fromkeys(dim for arg in tensors for dim in arg.dims):
        found.append(tuple(arg.dims.index(size) if size in arg.dims else None for arg in tensors))
    found.append(whole)
    for turn in range(1 + any(arg.values == "pending" for arg in tensors)):
        pieces = tuple(next(iter(reductions(arg)[turn:]), None) for arg in tensors)
        found += [pieces, *(_with(whole, place, kind) for place, kind in enumerate(pieces))]
    return list(dict.fromkeys(found))


def near_columns(call: Sample, columns: Iterable[Column]) -> list[Column]:
    """Those that differ from one of these in a single input."""
    kinds = {kind for arg in call.tensors for kind in reductions(arg)}
    found = (
        _with(column, place, role)
        for column in columns
        for place, arg in enumerate(call.tensors)
        for role in _roles(call, arg, kinds | {PLAIN})
    )
    return sorted(filter(_has_dtensor, dict.fromkeys(found)), key=lambda column: len(kinds_in(column) - {"sum"}))


def all_columns(spec: OpSpec, call: Sample) -> Iterator[Column]:
    usual, kinds = usual_columns(spec, call), dict.fromkeys(kind for arg in call.tensors for kind in reductions(arg))
    allowed = [set(), *({kind} for kind in kinds), {PLAIN, "sum"}, {PLAIN, *kinds}]
    rest = (product(*[_roles(call, arg, own) for arg in call.tensors]) for own in allowed)
    near = near_columns(call, [(None,) * len(call.tensors), *usual])
    return filter(_has_dtensor, unique(chain(usual, near, *rest)))


def fits(call: Sample, column: Column) -> bool:
    """Whether a column of another call is one of this call too."""
    return len(column) == len(call.tensors) and all(
        role in _roles(call, arg, [role]) for arg, role in zip(call.tensors, column)
    )


def count_combinations(call: Sample, mesh: Mesh) -> int:
    plain = allows_plain(call)
    each = [_count_layouts(len(arg.dims), mesh.ndim, 1 + len(reductions(arg))) + plain for arg in call.tensors]
    return (prod(each) - plain) * (mesh.ndim if call.has_group else 1)


def _count_layouts(ndim: int, axes: int, unsharded_roles: int) -> int:
    """Choose the axes that shard; each in turn has one more place to go among the dimensions' ordered lists."""
    return sum(
        comb(axes, used) * unsharded_roles ** (axes - used) * prod(range(ndim, ndim + used)) for used in range(axes + 1)
    )


def _roles(call: Sample, arg: TensorArg, allowed: Any) -> list[Role]:
    others = (*reductions(arg), *[PLAIN] * allows_plain(call))
    return [None, *range(len(arg.dims)), *(role for role in others if role in allowed)]


def _with(column: Column, place: int, role: Role) -> Column:
    return (*column[:place], role, *column[place + 1 :])


def _has_dtensor(column: Column) -> bool:
    return column.count(PLAIN) < len(column)

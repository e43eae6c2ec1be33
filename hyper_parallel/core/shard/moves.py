"""Redistributions that the layer makes by itself, where the user has asked for that. Each is put on a list."""

import sys
from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.device_mesh import DeviceMesh
from hyper_parallel.core.dtensor.placement_types import Placement
from hyper_parallel.core.dtensor.redistribute_plan import Action, plan
from hyper_parallel.core.dtensor.sharding import LINEAR, Shape, Sharding, to_placements

_LIBRARIES = ("hyper_parallel", "torch", "mindspore", "contextlib")


class Move(NamedTuple):
    """One tensor's redistribution. ``bytes`` is what the rank with the largest part sends."""

    op: str
    shape: Shape
    source: tuple[Placement, ...]
    target: tuple[Placement, ...]
    bytes: int
    file: str
    line: int

    def __str__(self) -> str:
        change = f"{list(self.source)} -> {list(self.target)}"
        return f"{self.file}:{self.line}: {self.op} moved {self.shape} {change}, {self.bytes:,} bytes"


class Asker(NamedTuple):
    """A model that has asked for moves, and is running."""

    moves: MutableSequence[Move]
    #: Its optimizer is. That goes on to work in place on what it has just computed.
    is_optimizer: bool = False


_BLOCKS: ContextVar[tuple[list[Move], ...]] = ContextVar("auto_redistribute", default=())


@contextmanager
def auto_redistribute() -> Iterator[list[Move]]:
    """Inside the block, a call that would be refused first gets the redistribution that sends the fewest bytes.

    It gives the list of the moves made, each with ``op``, ``shape``, ``source``, ``target``, ``bytes``, ``file`` and
    ``line``. Every rank must make the same calls. A tensor that a call writes to is never moved.
    """
    made: list[Move] = []
    token = _BLOCKS.set((*_BLOCKS.get(), made))
    try:
        yield made
    finally:
        _BLOCKS.reset(token)


def lists_for(mesh: DeviceMesh) -> list[MutableSequence[Move]]:
    """Of those who have asked for moves here. It is empty if nobody has."""
    asker = mesh.find_asker and mesh.find_asker()
    return [*_BLOCKS.get(), *([asker.moves] if asker else ())]


def moved(op: str, tensor: Any, target: Sharding, lists: Sequence[MutableSequence[Move]] | None = None) -> Any:
    mesh, source = tensor.device_mesh, tensor._layout.sharding
    if source == target:
        return tensor
    before, after = (to_placements(each, mesh.mesh_shape) for each in (source, target))
    move = Move(op, tuple(tensor._shape), before, after, bytes_sent(tensor, target), *users_line())
    for each in lists_for(mesh) if lists is None else lists:
        each.append(move)
    return tensor._redistribute(mesh, target)


def moved_if_asked(op: str, tensor: DTensorBase, target: Sharding) -> Any:
    """None if nobody has."""
    lists = lists_for(tensor.device_mesh)
    return moved(op, tensor, target, lists) if lists else None


def bytes_sent(tensor: DTensorBase, target: Sharding) -> int:
    elements = _elements_sent(tuple(tensor._shape), tensor._layout.sharding, target, tensor.device_mesh.mesh_shape)
    return elements * tensor._local.itemsize


@lru_cache(maxsize=1 << 14)
def _elements_sent(shape: Shape, source: Sharding, target: Sharding, mesh_shape: Shape) -> int:
    total = 0
    for action, axis, before, _ in plan(source, target):
        held, ranks = prod(before.local_shape(shape, mesh_shape, (0,) * len(mesh_shape))), mesh_shape[axis]
        others_share = -(-held * (ranks - 1) // ranks)
        if action is Action.ALL_GATHER or (
            action is Action.ALL_REDUCE and before.partial[axis] not in (*LINEAR, "weighted")
        ):
            total += held * (ranks - 1)
        elif action is Action.ALL_REDUCE or before.partial[axis] == "avg":
            total += 2 * others_share
        elif action in (Action.ALL_TO_ALL, Action.REDUCE_SCATTER):
            total += others_share
    return total


def users_line() -> tuple[str, int]:
    """The innermost that is not the layer's or a framework's."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else ("?", 0)

"""Brings every rank's part of a tensor to one rank, and puts the whole together there."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ...hosts.live import LiveCall, LocalCall, observe
from ...numerics.geometry import Layout, Mesh, Shape, local_shapes, peers
from ..layouts.judge import LocalPart, ShardedResult, weighted_pieces

T = TypeVar("T")


class Piece(NamedTuple):
    """A copy of what one rank holds. As bytes, since not every dtype can travel as itself."""

    data: bytes
    local_shape: Shape
    dtype: torch.dtype
    layout: Layout | None
    shape: Shape
    weight: float | None

    @staticmethod
    def of(tensor: Tensor) -> "Piece":
        held = observe(tensor)
        local = held.local.view(torch.uint8) if held.local.itemsize == 1 else held.local.resolve_conj().resolve_neg()
        flat = local.cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        data = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return Piece(data, tuple(local.shape), held.local.dtype, held.layout, held.shape, held.weight)

    def tensor(self) -> Tensor:
        if not self.data:
            return torch.empty(self.local_shape, dtype=self.dtype)
        return torch.frombuffer(bytearray(self.data), dtype=self.dtype).reshape(self.local_shape)


def gather_to_judge(call: LiveCall | LocalCall, own: T) -> list[T] | None:
    """On one rank of the mesh, every rank's value in mesh order. On the others, None."""
    known = {call.place: own}
    for group in call.groups():
        arrived: list[Any] = [None] * group.size() if group.rank() == 0 else []
        dist.gather_object(known, arrived or None, group=group, group_dst=0)
        known = {place: value for each in arrived for place, value in each.items()}
    return [known[place] for place in range(call.mesh.size)] if len(known) == call.mesh.size else None


def broadcast_from_judge(call: LiveCall | LocalCall, verdict: T) -> T:
    """The verdict of the rank that ``gather_to_judge`` chose, on every rank."""
    box = [verdict]
    for group in reversed(call.groups()):
        dist.broadcast_object_list(box, group=group, group_src=0)
    return box[0]


def is_number(dtype: torch.dtype) -> bool:
    """Whether arithmetic rounds to this dtype. Formats of one byte are storage: they only move, exactly."""
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize > 1)


def widened(tensor: Tensor) -> Tensor:
    if is_number(tensor.dtype):
        return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)
    return tensor.view(torch.uint8) if tensor.is_floating_point() else tensor


class Gathered:
    """One tensor, as the ranks of a mesh hold it."""

    def __init__(self, mesh: Mesh, pieces: Sequence[Piece]) -> None:
        self.mesh, self.pieces = mesh, pieces
        self.dtype, self.shape = pieces[0].dtype, pieces[0].shape
        self.layout = pieces[0].layout or Layout.whole(len(self.shape), mesh)

    def inconsistency(self) -> str | None:
        """Why the pieces make no tensor under the claim, if they do not."""
        for place, piece in enumerate(self.pieces):
            if (piece.dtype, piece.shape, piece.layout) != (self.dtype, self.shape, self.pieces[0].layout):
                return f"ranks 0 and {place} of the mesh disagree on its dtype, shape or placements"
        if len(self.layout.dims) != len(self.shape):
            return f"it is {len(self.shape)}-D, and its layout is for {len(self.layout.dims)}-D"
        for place, wanted in enumerate(local_shapes(self.mesh, self.layout.dims, self.shape)):
            if self.pieces[place].local_shape != wanted:
                return f"rank {place} holds {self.pieces[place].local_shape}, where the claim gives it {wanted}"
        return None

    def unequal_replicas(self) -> Iterator[tuple[int, int]]:
        """The pairs of ranks that should hold the same, and do not hold the same bytes."""
        axes = tuple(axis for axis in range(self.mesh.ndim) if self.layout.role(axis) is None)
        for first, *others in peers(self.mesh, axes):
            yield from ((first, other) for other in others if self.pieces[other].data != self.pieces[first].data)

    @cached_property
    def arrays(self) -> list[np.ndarray]:
        once = {(each.data, each.local_shape): each for each in self.pieces}
        made = {key: widened(piece.tensor()).numpy() for key, piece in once.items()}
        parts = [
            LocalPart(made[each.data, each.local_shape], each.layout, each.shape, each.dtype, each.weight)
            for each in self.pieces
        ]
        return weighted_pieces(self.mesh, parts)

    def whole(self) -> Tensor:
        """In fp64, where a pending sum loses nothing."""
        return self._assembled(self.arrays)

    def magnitude(self) -> Tensor:
        """What its rounding is relative to: the pieces of a pending sum may be far larger than the sum."""
        if not set(self.layout.partial) & {"sum", "avg", "weighted"}:
            return self.whole().abs()
        return self._assembled([np.abs(array) for array in self.arrays])

    def _assembled(self, arrays: list[np.ndarray]) -> Tensor:
        like = np.empty(self.shape, arrays[0].dtype)
        return torch.from_numpy(ShardedResult(self.mesh, arrays, like, self.dtype, False).assembled(self.layout))

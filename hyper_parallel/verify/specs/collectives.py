"""The collectives that an operator may fuse: what each gives every rank, and torch.distributed's own call for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

Tensors = tuple[Tensor, ...]

#: The dimension of a matrix's rows. A call's ``sequence_dim`` takes its place.
ROWS = -2


@dataclass(frozen=True)
class Collective:
    """Each rank cuts its tensors along ``splits`` and sends block r to rank r; with None it sends all to everyone.

    The receiver lays the blocks along ``joins`` in rank order; with None it adds them.
    """

    name: str
    splits: int | None = None
    joins: int | None = None

    @property
    def sums(self) -> bool:
        return self.joins is None

    def along(self, sequence_dim: int) -> "Collective":
        splits, joins = (sequence_dim if dim == ROWS else dim for dim in (self.splits, self.joins))
        return replace(self, splits=splits, joins=joins)

    def block(self, tensor: Tensor, receiver: int, size: int) -> Tensor:
        return tensor if self.splits is None else tensor.tensor_split(size, self.splits)[receiver]

    def golden(self, sent: Sequence[Tensors]) -> list[Tensors]:
        """What every rank receives, from what every rank sends."""
        return list(zip(*map(self._delivered, zip(*sent))))

    def run(self, sent: Tensors, group: dist.ProcessGroup) -> Tensors:
        return tuple(_like(self._exchanged(as_bytes(tensor), group), tensor) for tensor in sent)

    def _delivered(self, sent: Sequence[Tensor]) -> list[Tensor]:
        size = len(sent)
        if self.joins is None:
            total = sum(sent[1:], sent[0])
            return [self.block(total, rank, size) for rank in range(size)]
        if self.splits is None:
            return [joined(sent, self.joins)] * size
        return [joined([self.block(own, rank, size) for own in sent], self.joins) for rank in range(size)]

    def _exchanged(self, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        size = group.size()
        sent = tensor if self.splits is None else torch.cat(tensor.chunk(size, self.splits))
        sent = sent.clone(memory_format=torch.contiguous_format)
        if self.name == "all_reduce":
            dist.all_reduce(sent, group=group)
            return sent
        rows = {"all_gather": len(sent) * size, "reduce_scatter": len(sent) // size, "all_to_all": len(sent)}
        received = sent.new_empty((rows[self.name], *sent.shape[1:]))
        getattr(dist, f"{self.name}_single")(received, sent, group=group)
        joins = (self.joins or 0) % tensor.ndim
        return torch.cat(received.chunk(size), joins) if joins else received


@dataclass(frozen=True)
class Routed(Collective):
    """Each row has a destination of its own. A rank sends ``(destinations, keys, *tensors)``, with one entry a row.

    It receives ``(keys, *tensors)``, sorted by key and then by source.
    """

    name: str = "all_to_all_v"

    @property
    def sums(self) -> bool:
        return False

    def golden(self, sent: Sequence[Tensors]) -> list[Tensors]:
        destinations, keys, *tensors = (joined(each, 0) for each in zip(*sent))
        order = keys.argsort(stable=True)
        return [_rows((keys, *tensors), order[destinations[order] == rank]) for rank in range(len(sent))]

    def run(self, sent: Tensors, group: dist.ProcessGroup) -> Tensors:
        leaving = sent[0].bincount(minlength=group.size())
        arriving, received = torch.empty_like(leaving), []
        dist.all_to_all_single(arriving, leaving, group=group)
        for tensor in _rows(sent[1:], sent[0].argsort(stable=True)):
            room = as_bytes(tensor).new_empty((int(arriving.sum()), *tensor.shape[1:]))
            dist.all_to_all_single(room, as_bytes(tensor).contiguous(), arriving.tolist(), leaving.tolist(), group)
            received.append(_like(room, tensor))
        return _rows(received, received[0].argsort(stable=True))


def as_bytes(tensor: Tensor) -> Tensor:
    """torch has few kernels for the one-byte floating types."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return _like(torch.cat([as_bytes(each) for each in tensors], dim), tensors[0])


def padded(rows: Tensor, length: int | None) -> Tensor:
    zeros = as_bytes(rows).new_zeros(((length or len(rows)) - len(rows), *rows.shape[1:]))
    return joined([rows, zeros], 0)


def _rows(tensors: Sequence[Tensor], index: Tensor) -> Tensors:
    return tuple(_like(as_bytes(each)[index], each) for each in tensors)


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return tensor if tensor.dtype == other.dtype else tensor.view(other.dtype)

"""The portable matmuls in chunks, one a rank: each chunk is multiplied while the next is on its way."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel.mc2.kernels import Group, Pair
from hyper_parallel.mc2.steps import for_matmul, matmul


def all_gather_matmul(x1: Tensor, x2: Tensor, group: Group) -> Pair:
    ring, weight = _Ring(group), for_matmul(x2)
    gathered, product = (x1.new_empty(ring.size * len(x1), width) for width in x2.shape)
    rows, results = gathered.tensor_split(ring.size), product.tensor_split(ring.size)
    rows[ring.rank].copy_(x1)
    for step in range(ring.size):
        held = ring.at(-step)
        with ring.passing(rows[held], rows[ring.at(-step - 1)], 1 if step + 1 < ring.size else 0):
            results[held].copy_(matmul(for_matmul(rows[held]), weight))
    return product, gathered


def matmul_reduce_scatter(x1: Tensor, x2: Tensor, group: Group, addend: Tensor | None) -> Tensor:
    """The sum for each rank starts at the rank after it, and goes once around."""
    ring, weight = _Ring(group), for_matmul(x2)
    rows = x1.tensor_split(ring.size)

    def share(owner: int) -> Tensor:
        product = matmul(for_matmul(rows[owner]), weight)
        return product if addend is None else product.add_(addend.tensor_split(ring.size)[owner])

    total = share(ring.at(-1)).to(x1.dtype)
    for step in range(2, ring.size + 1):
        arriving = x1.new_empty(len(rows[ring.at(-step)]), x2.shape[1])
        with ring.passing(total, arriving):
            own = share(ring.at(-step))
        total = own.add_(arriving).to(x1.dtype)
    return total


def matmul_all_reduce(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    ring, product = _Ring(group), x1.new_empty(len(x1), x2.shape[1])
    results = product.tensor_split(ring.size)
    results[ring.rank].copy_(matmul_reduce_scatter(x1, x2, group, None))
    for step in range(ring.size - 1):
        with ring.passing(results[ring.at(-step)], results[ring.at(-step - 1)]):
            pass
    return product


def all_to_all_matmul(x1: Tensor, x2: Tensor, group: Group) -> Pair:
    ring, wide = _Ring(group), torch.promote_types(x1.dtype, torch.float32) if x1.is_floating_point() else x1.dtype
    sent, weights = x1.contiguous().tensor_split(ring.size), x2.tensor_split(ring.size)
    arrived = [sent[source] if source == ring.rank else torch.empty_like(sent[0]) for source in range(ring.size)]
    total = x1.new_zeros(len(sent[0]), x2.shape[1], dtype=wide)
    for step in range(ring.size):
        source, shift = ring.at(-step), (step + 1) % ring.size
        with ring.passing(sent[ring.at(shift)], arrived[ring.at(-shift)], shift):
            total += matmul(for_matmul(arrived[source]), for_matmul(weights[source]))
    return total.to(x1.dtype), torch.cat(arrived, 1)


def matmul_all_to_all(x1: Tensor, x2: Tensor, group: Group) -> Tensor:
    ring, rows = _Ring(group), for_matmul(x1)
    weights = x2.tensor_split(ring.size, 1)
    product = x1.new_empty(ring.size * len(x1), weights[0].shape[1])
    results = product.tensor_split(ring.size)

    def share(owner: int) -> Tensor:
        return matmul(rows, for_matmul(weights[owner])).to(x1.dtype)

    ready = share(ring.at(1))
    for shift in range(1, ring.size):
        with ring.passing(ready, results[ring.at(-shift)], shift):
            ready = share(ring.at(shift + 1))
    results[ring.rank].copy_(ready)
    return product


class _Ring:
    def __init__(self, group: Group) -> None:
        self._group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def at(self, offset: int) -> int:
        return (self.rank + offset) % self.size

    @contextmanager
    def passing(self, sent: Tensor, received: Tensor, shift: int = 1) -> Iterator[None]:
        """While the block runs, send to the rank ``shift`` ahead and receive from the one as far behind."""
        moves = [(dist.isend, sent, self.at(shift)), (dist.irecv, received, self.at(-shift))]
        operations = [
            dist.P2POp(move, tensor, group=self._group, group_peer=peer)
            for move, tensor, peer in moves
            if shift and tensor.numel()
        ]
        requests = dist.batch_isend_irecv(operations) if operations else []
        yield
        for request in requests:
            request.wait()

"""Rows on their way to the experts and back, and the grouped matmul between."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.mc2.kernels import Counts, Group
from hyper_parallel.mc2.steps import matmul, size_of


class RowExchange(NamedTuple):
    """Counts of rows, indexed ``peer * experts + expert``. Both ways are differentiable: each is the other's adjoint.

    At their source, rows are sorted by (peer, its expert). At the experts, they are sorted by (my expert, peer).
    """

    source_counts: Counts
    expert_counts: Counts
    group: Group

    def to_experts(self, rows: Tensor) -> Tensor:
        return self._send(rows, self.source_counts, self.expert_counts)[self._order(rows.device)]

    def from_experts(self, rows: Tensor) -> Tensor:
        return self._send(rows[self._order(rows.device).argsort()], self.expert_counts, self.source_counts)

    def _send(self, rows: Tensor, sent: Counts, received: Counts) -> Tensor:
        if self.group is None:
            return rows
        return collectives.all_to_all(rows, self.group, 0, 0, self._by_peer(sent), self._by_peer(received))

    def _by_peer(self, counts: Counts) -> list[int]:
        experts = len(counts) // size_of(self.group)
        return [sum(counts[start : start + experts]) for start in range(0, len(counts), experts)]

    def _order(self, device: torch.device) -> Tensor:
        size = size_of(self.group)
        experts = torch.arange(len(self.expert_counts) // size).repeat(size)
        return experts.repeat_interleave(torch.tensor(self.expert_counts)).argsort(stable=True).to(device)


def by_expert(rows: Tensor, counts: Counts, experts: int) -> tuple[Tensor, ...]:
    return rows.split_with_sizes([sum(counts[expert::experts]) for expert in range(experts)])


def grouped_matmul(rows: Tensor, weight: Tensor, counts: Counts) -> Tensor:
    return torch.cat([matmul(*pair) for pair in zip(by_expert(rows, counts, len(weight)), weight)])


def counts_to_receive(send: Tensor, group: Group) -> Tensor:
    return send if group is None else collectives.all_to_all(send, group, 0, 0)


class DispatchPlan(NamedTuple):
    exchange: RowExchange
    #: For each row at its source, its place in the flattened expert ids.
    choices: Tensor
    capacity: int


def plan_dispatch(expert_ids: Tensor, num_experts: int, group: Group) -> DispatchPlan:
    """Bad ids travel with the counts, so that all ranks raise and none is left waiting."""
    size, (tokens, top_k), ids = size_of(group), expert_ids.shape, expert_ids.flatten().long()
    ordered = expert_ids.sort(dim=1).values
    bad = ((ids < 0) | (ids >= num_experts)).any() | (ordered[:, 1:] == ordered[:, :-1]).any()
    send = torch.bincount(ids.clamp(0, num_experts - 1), minlength=num_experts)
    header = torch.stack([send.new_tensor(tokens), bad.long()]).expand(size, 2)
    table = counts_to_receive(torch.cat([send.view(size, -1), header], 1), group).cpu()
    if table[:, -1].any():
        raise ValueError(
            f"expert_ids must lie in [0, {num_experts}) and differ within a row, "
            f"and do not on ranks {table[:, -1].nonzero().flatten().tolist()} of the group"
        )
    exchange = RowExchange(send.tolist(), table[:, :-2].flatten().tolist(), group)
    return DispatchPlan(exchange, ids.argsort(stable=True), int(table[:, -2].sum()) * min(num_experts // size, top_k))


def padded(rows: Tensor, length: int) -> Tensor:
    if len(rows) == length:
        return rows
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])

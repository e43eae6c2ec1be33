"""Rows on their way to the experts and back, and the grouped matmul between."""

from typing import NamedTuple

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.mc2.kernels import Counts, Group, Pair
from hyper_parallel.mc2.portable.dense import matmul, size_of


class Journey(NamedTuple):
    """Counts of rows, indexed ``peer * experts + expert``. Both ways are differentiable: each is the other's adjoint.

    At home, rows are sorted by (peer, its expert). At the experts, they are sorted by (my expert, peer).
    """

    at_home: Counts
    at_experts: Counts
    group: Group

    def there(self, rows: Tensor) -> Tensor:
        return self._send(rows, self.at_home, self.at_experts)[self._order(rows.device)]

    def back(self, rows: Tensor) -> Tensor:
        return self._send(rows[self._order(rows.device).argsort()], self.at_experts, self.at_home)

    def _send(self, rows: Tensor, sent: Counts, received: Counts) -> Tensor:
        if self.group is None:
            return rows
        return collectives.all_to_all(rows, self.group, 0, 0, self._by_peer(sent), self._by_peer(received))

    def _by_peer(self, counts: Counts) -> list[int]:
        experts = len(counts) // size_of(self.group)
        return [sum(counts[start : start + experts]) for start in range(0, len(counts), experts)]

    def _order(self, device: torch.device) -> Tensor:
        size = size_of(self.group)
        experts = torch.arange(len(self.at_experts) // size).repeat(size)
        return experts.repeat_interleave(torch.tensor(self.at_experts)).argsort(stable=True).to(device)


def by_expert(rows: Tensor, counts: Counts, experts: int) -> tuple[Tensor, ...]:
    return rows.split_with_sizes([sum(counts[expert::experts]) for expert in range(experts)])


def grouped_matmul(rows: Tensor, weight: Tensor, counts: Counts) -> Tensor:
    return torch.cat([matmul(*pair) for pair in zip(by_expert(rows, counts, len(weight)), weight)])


def all_to_all_v_grouped_matmul(x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Pair:
    arrived = Journey(send, recv, group).there(x)
    return grouped_matmul(arrived, weight, recv), arrived


def grouped_matmul_all_to_all_v(x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Tensor:
    return Journey(recv, send, group).back(grouped_matmul(x, weight, send))


def counts_to_receive(send: Tensor, group: Group) -> Tensor:
    return send if group is None else collectives.all_to_all(send, group, 0, 0)


class Itinerary(NamedTuple):
    journey: Journey
    #: For each row at home, its place in the flattened expert ids.
    choices: Tensor
    capacity: int


def plan_routes(expert_ids: Tensor, num_experts: int, group: Group) -> Itinerary:
    """Bad ids travel with the counts, so that all ranks raise and none is left waiting."""
    size, (tokens, top_k), ids = size_of(group), expert_ids.shape, expert_ids.flatten().long()
    ordered = expert_ids.sort(dim=1).values
    bad = ((ids < 0) | (ids >= num_experts)).any() | (ordered[:, 1:] == ordered[:, :-1]).any()
    send = torch.bincount(ids.clamp(0, num_experts - 1), minlength=num_experts)
    remarks = torch.stack([send.new_tensor(tokens), bad.long()]).expand(size, 2)
    table = counts_to_receive(torch.cat([send.view(size, -1), remarks], 1), group).cpu()
    if table[:, -1].any():
        raise ValueError(
            f"expert_ids must lie in [0, {num_experts}) and differ within a row, "
            f"and do not on ranks {table[:, -1].nonzero().flatten().tolist()} of the group"
        )
    journey = Journey(send.tolist(), table[:, :-2].flatten().tolist(), group)
    return Itinerary(journey, ids.argsort(stable=True), int(table[:, -2].sum()) * min(num_experts // size, top_k))


def padded(rows: Tensor, length: int) -> Tensor:
    if len(rows) == length:
        return rows
    return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])


def moe_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, group: Group, quantise: bool
) -> tuple[Tensor, Tensor, Tensor | None, Itinerary]:
    plan = plan_routes(expert_ids, num_experts, group)
    tokens = plan.choices // expert_ids.shape[1]

    def deliver(rows: Tensor) -> Tensor:
        return padded(plan.journey.there(rows[tokens]), plan.capacity)

    counts = torch.tensor(plan.journey.at_experts, device=x.device).view(size_of(group), -1).sum(0)
    if not quantise:
        return deliver(x), counts, None, plan
    wide = x.detach().float()
    scales = wide.abs().amax(1) / 127
    values = (wide / scales.masked_fill(scales == 0, 1).unsqueeze(1)).round().clamp(-127, 127).to(torch.int8)
    return deliver(values), counts, deliver(scales), plan


def moe_combine(
    rows: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, group: Group, state: Itinerary | None
) -> Tensor:
    plan = state or plan_routes(expert_ids, num_experts, group)
    arrived = sum(plan.journey.at_experts)
    if len(rows) < arrived or len(plan.choices) != expert_ids.numel():
        raise ValueError(
            f"the dispatch sent {len(plan.choices)} rows from this rank and brought it {arrived}, "
            f"but combine got {expert_ids.numel()} expert ids and {len(rows)} rows"
        )
    answers = plan.journey.back(rows[:arrived])[plan.choices.argsort()].view(*expert_ids.shape, rows.shape[1])
    wide = torch.promote_types(rows.dtype, torch.float32)
    return (answers.to(wide) * weights.to(wide).unsqueeze(2)).sum(1).to(rows.dtype)

"""The MoE operators on whole tensors, a row at a time. The experts' side is the ranks' buffers, end to end."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .mc2_linear import scaled
from .spec import GROUP, Blocks, Fusion, OpSpec, Sample, TensorArg, tensor

#: On each rank, for dispatch and combine.
EXPERTS = 3


def counts_of(block: int, rows: int, experts: int) -> list[int]:
    """The ``send_counts`` of the rank that holds this block of rows: skewed, and sometimes short of the rows."""
    rng = random.Random(f"{block} {rows} {experts}")
    picks = rng.choices(range(experts), [rng.random() ** 2 + 0.05 for _ in range(experts)], k=rows - (block % 3 == 1))
    return [picks.count(expert) for expert in range(experts)]


def capacity_of(rows: int, ranks: int) -> int:
    return rows * ranks + 1


def _journeys(rows: int, experts: int, blocks: Blocks, outbound: bool) -> Iterator[list[tuple[int, int]]]:
    """For each buffer: the row of x and the expert of each row that arrives."""
    each, local = rows // blocks.shards, experts // blocks.ranks
    if rows % blocks.shards:
        raise ValueError("the rows must divide evenly")
    pairs = [(peer, expert) for peer in range(blocks.ranks) for expert in range(local)]
    by_peer, by_expert = pairs, sorted(pairs, key=lambda pair: pair[1])
    leaving, arriving = (by_peer, by_expert) if outbound else (by_expert, by_peer)
    sent: dict[tuple[int, int, int], range] = {}
    for block in range(blocks.shards):
        start, counts = block * each, counts_of(block, each, experts)
        for peer, expert in leaving:
            sent[block, peer, expert] = range(start, start := start + counts[peer * local + expert])
    for block in range(blocks.shards):
        me = block % blocks.ranks
        yield [
            (row, (me if outbound else peer) * local + expert)
            for peer, expert in arriving
            for row in sent[block - me + peer, me, expert]
        ]


def _buffers(contents: list[list[Tensor]], capacity: int, blank: Tensor) -> Tensor:
    rows = [row for own in contents for row in (*own, *[blank] * (capacity - len(own)))]
    return torch.stack(rows)


def _grouped(outbound: bool) -> Callable[..., Any]:
    def golden(
        x: Tensor,
        weight: Tensor,
        group: Blocks,
        *,
        trans_weight: bool = False,
        x_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        block_size: int | None = None,
    ) -> Any:
        rows, weight = scaled(x, x_scale, block_size), scaled(weight, weight_scale, block_size)
        weight = weight.mT if trans_weight else weight
        journeys = list(_journeys(len(x), len(weight), group, outbound))
        capacity = capacity_of(len(x) // group.shards, group.ranks)
        products = [[rows[row] @ weight[expert] for row, expert in own] for own in journeys]
        product = _buffers(products, capacity, x.new_zeros(weight.shape[2]))
        if not outbound:
            return product
        return product, _buffers([[x[row] for row, _ in own] for own in journeys], capacity, x.new_zeros(x.shape[1]))

    return golden


def _visits(expert_ids: Tensor, blocks: Blocks) -> tuple[list[list[list[tuple[int, int]]]], int]:
    """By buffer and its expert, the (token, choice) that come to it; and a buffer's rows."""
    tokens, left_over = divmod(len(expert_ids), blocks.shards // blocks.ranks)
    if left_over:
        raise ValueError("each group must have as many tokens as any other")
    visits: list[list[list[tuple[int, int]]]] = [[[] for _ in range(EXPERTS)] for _ in range(blocks.shards)]
    for token, row in enumerate(expert_ids.tolist()):
        for choice, expert in enumerate(row):
            visits[token // tokens * blocks.ranks + expert // EXPERTS][expert % EXPERTS].append((token, choice))
    return visits, tokens * min(EXPERTS, expert_ids.shape[1])


def _dispatch(x: Tensor, expert_ids: Tensor, group: Blocks, *, quantise: bool = False) -> tuple[Tensor, ...]:
    visits, capacity = _visits(expert_ids, group)

    def deliver(rows: Tensor) -> Tensor:
        contents = [[rows[token] for expert in own for token, _ in expert] for own in visits]
        return _buffers(contents, capacity, rows.new_zeros(rows.shape[1:]))

    counts = torch.tensor([len(expert) for own in visits for expert in own])
    if not quantise:
        return deliver(x), counts
    scales = torch.linalg.vector_norm(x.detach().float(), torch.inf, dim=1) / 127
    return deliver((x.detach().float() / scales[:, None]).round().to(torch.int8)), counts, deliver(scales)


def _combine(rows: Tensor, expert_ids: Tensor, weights: Tensor, group: Blocks) -> Tensor:
    visits, capacity = _visits(expert_ids, group)
    totals = [rows.new_zeros(rows.shape[1])] * len(expert_ids)
    for buffer, own in enumerate(visits):
        for slot, (token, choice) in enumerate(visit for expert in own for visit in expert):
            totals[token] = totals[token] + weights[token, choice] * rows[buffer * capacity + slot]
    return torch.stack(totals)


_X, _WEIGHT, _IDS = tensor("t k"), tensor("e k n"), TensorArg(("t", 2), "choices", EXPERTS)
_PLAIN = [Sample(_X, _WEIGHT, GROUP), Sample(_X, tensor("e n k"), GROUP, trans_weight=True)]
_QUANTISED = [
    Sample(_X, _WEIGHT, GROUP, x_scale=tensor("t 1"), weight_scale=tensor("e 1 n")),
    Sample(
        tensor("t 2*k"), tensor("e 2*k n"), GROUP, x_scale=tensor("t k"), weight_scale=tensor("e k n"), block_size=2
    ),
    Sample(_X, tensor("e n k"), GROUP, x_scale=tensor("t 1"), weight_scale=tensor("e n 1"), trans_weight=True),
]
_TOKENS = Fusion("all_to_all_v", splits=("t",), blocks="t")

GROUPED = [
    OpSpec(
        name,
        _grouped(outbound=name.startswith("AllToAllV")),
        _QUANTISED if "Quant" in name else _PLAIN,
        exact=True,
        differentiable="Quant" not in name,
        operands=("x", "weight", "x_scale", "weight_scale"),
        family="mc2",
        fusion=Fusion("all_to_all_v", splits=("t e",), even=("t", "e"), blocks="t"),
    )
    for name in (
        "AllToAllVGroupedMatmul",
        "GroupedMatmulAllToAllV",
        "AllToAllVQuantGroupedMatmul",
        "QuantGroupedMatmulAllToAllV",
    )
]
SPECS = [
    *GROUPED,
    OpSpec(
        "MoeDispatch",
        _dispatch,
        [Sample(tensor("t h"), _IDS, GROUP), Sample(tensor("t h"), _IDS, GROUP, quantise=True)],
        exact=True,
        operands=("x", "expert_ids"),
        family="mc2",
        fusion=_TOKENS,
    ),
    OpSpec(
        "MoeCombine",
        _combine,
        [Sample(TensorArg(("t", "h"), times=((2, "ranks"), ())), _IDS, tensor("t 2"), GROUP)],
        exact=True,
        operands=("rows", "expert_ids", "weights"),
        family="mc2",
        fusion=_TOKENS,
    ),
]

"""The MoE operators. On whole tensors, the experts' side is the ranks' buffers, end to end."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .collectives import Routed, padded
from .fusion import Arguments, Blocks, Fusion, Operand, Result, Role, Steps, matmul
from .quantised import STORED
from .spec import GROUP, Sample, TensorArg, fused, tensor

#: On each rank, for dispatch and combine.
EXPERTS = 3


def _by_expert(rows: Tensor, counts: Tensor, own: Arguments) -> Tensor:
    weight = own["weight"].mT if own.get("trans_weight") else own["weight"]
    products = [matmul(part, expert) for part, expert in zip(rows.split(counts.tolist()), weight)]
    return torch.cat([rows.new_zeros(0, weight.shape[2]), *products])


def _to_experts(own: Arguments) -> Steps:
    x, local = own["x"], len(own["weight"])
    experts = torch.repeat_interleave(torch.as_tensor(own["send_counts"], device=x.device).long())
    travellers = (x, own[STORED]) if STORED in own else (x,)
    mine, *arrived = yield experts // local, experts % local, *(each[: len(experts)] for each in travellers)
    product = _by_expert(arrived[0], mine.bincount(minlength=local), own)
    return padded(product, own.get("capacity")), padded(arrived[-1], own.get("capacity"))


def _from_experts(own: Arguments) -> Steps:
    x, size = own["x"], own["ranks"]
    counts = torch.as_tensor(own["send_counts"], device=x.device).long().view(size, -1).t()
    peers = torch.repeat_interleave(counts.flatten()) % size
    _, returned = yield peers, torch.zeros_like(peers), _by_expert(x[: len(peers)], counts.sum(1), own)
    return (padded(returned, own.get("capacity")),)


def _dispatch(own: Arguments) -> Steps:
    x, local = own["x"], own["num_experts"] // own["ranks"]
    experts, choices = own["expert_ids"].flatten().long(), own["expert_ids"].shape[1]
    everyone = torch.arange(own["ranks"], device=x.device)
    _, tokens = yield everyone, everyone, torch.full_like(everyone, len(x))
    travellers = [x]
    if own.get("quantise"):
        scales = torch.linalg.vector_norm(x.detach().float(), torch.inf, dim=1) / 127
        travellers = [(x.detach().float() / scales[:, None]).nan_to_num(0).round().to(torch.int8), scales]
    copies = [each[:, None].expand(-1, choices, *each.shape[1:]).flatten(0, 1) for each in travellers]
    mine, *arrived = yield experts // local, experts % local, *copies
    rows, *row_scales = (padded(each, int(tokens.sum()) * min(local, choices)) for each in arrived)
    return rows, mine.bincount(minlength=local), *row_scales


def _combine(own: Arguments) -> Steps:
    """A kernel is checked as a round trip, so that no opaque output is looked at: it gets tokens in place of rows."""
    ids, local, rows = own["expert_ids"], own["num_experts"] // own["ranks"], own.get("rows")
    if rows is None:
        arrived, counts = yield from _dispatch(own)
        rows = arrived[: int(counts.sum())] * own["experts"].repeat_interleave(counts, 0)
    experts = ids.flatten().long()
    places = torch.arange(len(experts), device=experts.device)
    _, origins, places = yield experts // local, experts % local, torch.full_like(experts, own["rank"]), places
    _, answers = yield origins, places, rows[: len(places)]
    return ((answers.unflatten(0, ids.shape) * own["weights"].unsqueeze(2)).sum(1),)


def _combine_and_norm(own: Arguments) -> Steps:
    total = (yield from _combine(own))[0] + own["residual"]
    return total, torch.rms_norm(total, own["gamma"].shape, own["gamma"], own.get("epsilon", 1e-6))


def _counts(outbound: bool, choices: Sequence[Tensor], local: int) -> list[Arguments]:
    size = len(choices)
    table = torch.stack([own[:, 0].bincount(minlength=size * local) for own in choices]).view(size, size, local)
    tables = (table, table.transpose(0, 1))[:: 1 if outbound else -1]
    return [
        {"send_counts": send.flatten().tolist(), "recv_counts": recv.flatten().tolist(), "t": int(send.sum())}
        for send, recv in zip(*tables)
    ]


def _ids(choices: Sequence[Tensor], local: int) -> list[Arguments]:
    return [{"expert_ids": own.int(), "num_experts": len(choices) * local, "t": len(own)} for own in choices]


def counts_of(block: int, rows: int, experts: int) -> list[int]:
    """The ``send_counts`` of the rank that holds this block of rows: skewed, and sometimes short of the rows."""
    rng = random.Random(f"{block} {rows} {experts}")
    picks = rng.choices(range(experts), [rng.random() ** 2 + 0.05 for _ in range(experts)], k=rows - (block % 3 == 1))
    return [picks.count(expert) for expert in range(experts)]


def capacity_of(rows: int, ranks: int) -> int:
    return rows * ranks + 1


def _block_of_rows(whole: Arguments, block: int, blocks: Blocks) -> Arguments:
    rows, left_over = divmod(len(whole["x"]), blocks.shards)
    if left_over:
        raise ValueError("the rows must divide evenly")
    local, rank = len(whole["weight"]) // blocks.ranks, block % blocks.ranks
    return whole | {
        **{name: whole[name][block * rows :][:rows] for name in ("x", STORED) if name in whole},
        "weight": whole["weight"][rank * local :][:local],
        "send_counts": counts_of(block, rows, len(whole["weight"]))[: local * blocks.ranks],
        "capacity": capacity_of(rows, blocks.ranks),
    }


def _block_of_tokens(whole: Arguments, block: int, blocks: Blocks) -> Arguments:
    groups, (group, rank) = blocks.shards // blocks.ranks, divmod(block, blocks.ranks)
    if len(whole["expert_ids"]) % groups:
        raise ValueError("each group must have as many tokens as any other")
    tensors = {name: each for name, each in whole.items() if isinstance(each, Tensor) and each.ndim > 1}
    own = {name: each.tensor_split(groups)[group].tensor_split(blocks.ranks)[rank] for name, each in tensors.items()}
    return whole | own | {"num_experts": EXPERTS * blocks.ranks}


_TOKENS = Operand("x", "t k")
_IDS, _NUMBER = (Operand(name, role=Role.ROUTING) for name in ("expert_ids", "num_experts"))
_THERE = Fusion(
    Routed(),
    _to_experts,
    (
        _TOKENS,
        Operand("weight", "e k n", Role.WEIGHT),
        *(Operand(name, role=Role.ROUTING) for name in ("send_counts", "recv_counts")),
    ),
    (Result.COMPUTED, Result.MOVED_IF_WANTED),
    forms=("trans_weight", "capacity"),
    routing=partial(_counts, True),
    splits=("t e",),
    even=("t", "e"),
    blocks="t",
    block_arguments=_block_of_rows,
)
_BACK = replace(_THERE, program=_from_experts, results=(Result.COMPUTED,), routing=partial(_counts, False))
_DISPATCH = Fusion(
    Routed(),
    _dispatch,
    (_TOKENS, _IDS, _NUMBER),
    (Result.EXPERT_ROWS, Result.COUNTS, Result.ROW_SCALES),
    options={"quantise": True},
    routing=_ids,
    splits=("t",),
    blocks="t",
    block_arguments=_block_of_tokens,
)
_COMBINE = replace(
    _DISPATCH,
    program=_combine,
    operands=(
        _TOKENS,
        _IDS,
        Operand("weights", "t choices", Role.GAIN, wide=True),
        _NUMBER,
        Operand("experts", "e k", Role.EXPERTS),
    ),
    results=(Result.COMPUTED,),
    options={},
    sums_on_arrival=True,
)
_COMBINE_NORM = replace(
    _COMBINE,
    program=_combine_and_norm,
    operands=(
        *_COMBINE.operands,
        Operand("residual", "t k", Role.TERM, wide=True),
        Operand("gamma", "k", Role.GAIN, shared=True, wide=True),
    ),
    results=(Result.COMPUTED, Result.NORM),
    options={"epsilon": 64.0},
)

_X, _WEIGHT, _CHOICES = tensor("t k"), tensor("e k n"), TensorArg(("t", 2), "choices", EXPERTS)
_ANSWERS = TensorArg(("t", "h"), times=((2, "ranks"), ())), _CHOICES, tensor("t 2")
_PLAIN = [Sample(_X, _WEIGHT, GROUP), Sample(_X, tensor("e n k"), GROUP, trans_weight=True)]
_SCALED = [
    Sample(_X, _WEIGHT, GROUP, x_scale=tensor("t 1"), weight_scale=tensor("e 1 n")),
    Sample(
        tensor("t 2*k"), tensor("e 2*k n"), GROUP, x_scale=tensor("t k"), weight_scale=tensor("e k n"), block_size=2
    ),
    Sample(_X, tensor("e n k"), GROUP, x_scale=tensor("t 1"), weight_scale=tensor("e n 1"), trans_weight=True),
]

GROUPED = [
    fused("AllToAllVGroupedMatmul", _THERE, _PLAIN),
    fused("GroupedMatmulAllToAllV", _BACK, _PLAIN),
    fused("AllToAllVQuantGroupedMatmul", replace(_THERE, quantised=True), _SCALED),
    fused("QuantGroupedMatmulAllToAllV", replace(_BACK, quantised=True), _SCALED),
]
SPECS = [
    *GROUPED,
    fused(
        "MoeDispatch",
        _DISPATCH,
        [Sample(tensor("t h"), _CHOICES, GROUP), Sample(tensor("t h"), _CHOICES, GROUP, quantise=True)],
    ),
    fused("MoeCombine", _COMBINE, [Sample(*_ANSWERS, GROUP)], names=("rows", "expert_ids", "weights")),
    fused(
        "MoeCombineAddRmsNorm",
        _COMBINE_NORM,
        [Sample(*_ANSWERS, tensor("t h"), tensor("h"), GROUP, **options) for options in ({}, {"epsilon": 0.5})],
        names=("rows", "expert_ids", "weights", "residual", "gamma"),
    ),
]

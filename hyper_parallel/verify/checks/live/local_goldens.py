"""What the fused operators give each rank, from every rank's plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...specs.mc2_linear import scaled
from .meaning import decoded


class Arguments(NamedTuple):
    """One rank's."""

    tensors: Sequence[Tensor]
    options: dict[str, Any]

    def factors(self) -> tuple[Tensor, Tensor]:
        get = self.options.get
        transposed = get("trans_x2") or get("trans_weight")
        x, weight = self.tensors[:2]
        if "output_dtype" in self.options:
            scales = [
                get(first, get(second)) for first, second in (("x1_scale", "x_scale"), ("x2_scale", "weight_scale"))
            ]
            x = scaled(decoded(x), decoded(scales[0]), get("block_size"))
            weight = scaled(decoded(weight, -1 if transposed else -2), decoded(scales[1]), get("block_size"))
        return x, weight.mT if transposed else weight

    def biased(self, product: Tensor) -> Tensor:
        bias = self.options.get("bias")
        return product if bias is None else product + bias


Ranks = Sequence[Arguments]
Outputs = list[list[Tensor]]
_NORM = "MatmulAllReduceAddRmsNorm"


def _sequence(ranks: Ranks) -> int:
    return ranks[0].options.get("sequence_dim", -2)


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dtype = tensors[0].dtype
    return torch.cat([each.view(torch.uint8) if dtype.itemsize == 1 else each for each in tensors], dim).view(dtype)


def _turned(tensors: Sequence[Tensor], split: int, join: int) -> list[Tensor]:
    size = len(tensors)
    return [_joined([each.tensor_split(size, split)[rank] for each in tensors], join) for rank in range(size)]


def _gather(ranks: Ranks) -> Outputs:
    rows = torch.cat([each.factors()[0] for each in ranks], _sequence(ranks))
    moved = _joined([each.tensors[0] for each in ranks], _sequence(ranks))
    if not ranks[0].options.get("gather_output", True):
        moved = moved.new_empty(0)
    return [[each.biased(rows @ each.factors()[1]), moved] for each in ranks]


def _total(ranks: Ranks) -> Tensor:
    return torch.stack([torch.matmul(*each.factors()) for each in ranks]).sum(0)


def _scatter(ranks: Ranks) -> Outputs:
    return [[each.biased(own)] for each, own in zip(ranks, _total(ranks).tensor_split(len(ranks), _sequence(ranks)))]


def _reduce(ranks: Ranks) -> Outputs:
    total = _total(ranks)
    return [[each.biased(total)] for each in ranks]


def _reduce_and_norm(ranks: Ranks) -> Outputs:
    totals = [own + each.tensors[2] for each, (own,) in zip(ranks, _reduce(ranks))]
    return [
        [own, torch.rms_norm(own, own.shape[-1:], each.tensors[3], each.options["epsilon"])]
        for each, own in zip(ranks, totals)
    ]


def _exchange_first(ranks: Ranks) -> Outputs:
    rows = _turned([each.factors()[0] for each in ranks], _sequence(ranks), -1)
    moved = _turned([each.tensors[0] for each in ranks], _sequence(ranks), -1)
    return [[each.biased(own @ each.factors()[1]), raw] for each, own, raw in zip(ranks, rows, moved)]


def _exchange_last(ranks: Ranks) -> Outputs:
    products = [each.biased(torch.matmul(*each.factors())) for each in ranks]
    return [[own] for own in _turned(products, -1, _sequence(ranks))]


def _heads(split: int) -> Callable[[Ranks], Outputs]:
    return lambda ranks: [
        list(own) for own in zip(*[_turned(sent, split, 1 - split) for sent in zip(*[each.tensors for each in ranks])])
    ]


def _padded(blocks: Sequence[Tensor], length: int | None) -> Tensor:
    rows = _joined(blocks, 0)
    blank = torch.zeros((length or len(rows)) - len(rows), *rows.shape[1:], rows.itemsize, dtype=torch.uint8)
    return _joined([rows, blank.view(rows.dtype).squeeze(-1)], 0)


def _blocks(rows: Tensor, counts: Tensor) -> tuple[Tensor, ...]:
    return rows[: int(counts.sum())].split(counts.flatten().tolist())


def _to_experts(ranks: Ranks) -> Outputs:
    sent = [_blocks(each.factors()[0], each.options["send_counts"]) for each in ranks]
    raw = [_blocks(each.tensors[0], each.options["send_counts"]) for each in ranks]
    outputs = []
    for rank, each in enumerate(ranks):
        weights, capacity = each.factors()[1], each.options["capacity"]
        places = list(enumerate(range(rank * len(weights), (rank + 1) * len(weights))))
        products = [blocks[place] @ weights[expert] for expert, place in places for blocks in sent]
        outputs.append([_padded(products, capacity), _padded([b[place] for _, place in places for b in raw], capacity)])
    return outputs


def _from_experts(ranks: Ranks) -> Outputs:
    size, factors = len(ranks), [each.factors() for each in ranks]
    sent = [_blocks(x, each.options["send_counts"].view(size, -1).t()) for each, (x, _) in zip(ranks, factors)]
    products = [
        [
            blocks[expert * size + rank] @ weight
            for blocks, (_, weights) in zip(sent, factors)
            for expert, weight in enumerate(weights)
        ]
        for rank in range(size)
    ]
    return [[_padded(own, each.options["capacity"])] for each, own in zip(ranks, products)]


def _visits(ranks: Ranks) -> tuple[Tensor, list[Tensor], int]:
    """All ranks' expert ids; for each rank, the places in them of its rows; and the experts on a rank."""
    ids, experts = torch.cat([each.tensors[1] for each in ranks]), ranks[0].options["num_experts"] // len(ranks)
    order = ids.flatten().argsort(stable=True)
    return ids, [order[ids.flatten()[order] // experts == rank] for rank in range(len(ranks))], experts


def _dispatch(ranks: Ranks) -> Outputs:
    (ids, places, experts), tokens = _visits(ranks), torch.cat([each.tensors[0] for each in ranks])
    counts = ids.flatten().bincount(minlength=experts * len(ranks)).split(experts)
    travellers, capacity = [tokens], len(ids) * min(experts, ids.shape[1])
    if ranks[0].options["quantise"]:
        scales = tokens.float().abs().amax(1) / 127
        travellers = [(tokens.float() / scales[:, None]).nan_to_num(0).round().to(torch.int8), scales]
    arrived = [[_padded([each[own // ids.shape[1]]], capacity) for each in travellers] for own in places]
    return [[rows, own, *scales] for (rows, *scales), own in zip(arrived, counts)]


def _combine(ranks: Ranks) -> Outputs:
    ids, places, _ = _visits(ranks)
    answers = torch.cat([each.tensors[0][: len(own)] for each, own in zip(ranks, places)])[torch.cat(places).argsort()]
    weights = torch.cat([each.tensors[2] for each in ranks])
    totals = (answers.unflatten(0, ids.shape) * weights.unsqueeze(2)).sum(1)
    return [[own] for own in totals.split([len(each.tensors[1]) for each in ranks])]


def output_dtypes(name: str, given: Sequence[torch.dtype], options: dict[str, Any]) -> list[torch.dtype]:
    """From the operands' dtypes, which autocast has already chosen. It may list more than the call returns."""
    if name == _NORM:
        return [torch.promote_types(given[0], given[2])] * 2
    if name == "MoeDispatch":
        return [torch.int8 if options["quantise"] else given[0], torch.int64, torch.float32]
    return [options.get("output_dtype", given[0]), given[0], given[0]]


def narrow_operands(name: str) -> slice:
    """The factors of a product that is rounded to their dtype, and then joins a residual that may be wider."""
    return slice(2 if name == _NORM else 0)


def _named(golden: Callable[[Ranks], Outputs], names: str) -> dict[str, Callable[[Ranks], Outputs]]:
    return dict.fromkeys(names.split(), golden)


#: Their results depend on how rows are routed, so they are judged rank by rank on DTensors too.
ROUTED = {
    **_named(_to_experts, "AllToAllVGroupedMatmul AllToAllVQuantGroupedMatmul"),
    **_named(_from_experts, "GroupedMatmulAllToAllV QuantGroupedMatmulAllToAllV"),
    "MoeDispatch": _dispatch,
    "MoeCombine": _combine,
}
GOLDENS = {
    **_named(_gather, "AllGatherMatmul AllGatherLinear AllGatherQuantMatmul"),
    **_named(_scatter, "MatmulReduceScatter LinearReduceScatter QuantMatmulReduceScatter"),
    **_named(_reduce, "MatmulAllReduce QuantMatmulAllReduce"),
    _NORM: _reduce_and_norm,
    **_named(_exchange_first, "AllToAllMatmul AllToAllQuantMatmul"),
    **_named(_exchange_last, "MatmulAllToAll QuantMatmulAllToAll"),
    "ReverseAllToAll": _heads(0),
    "QkvAllToAll": _heads(1),
    **ROUTED,
}

"""What the kernels with more than two operands mean on plain tensors: bias, norm, scales and experts.

A golden takes every rank's operands by name, in fp64 and with any scales applied, and gives one rank's outputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Operands = dict[str, Any]
Outputs = tuple[Tensor, ...]

#: The first operand as it is stored, which is what an operator that moves it returns.
STORED = "stored"


@dataclass(frozen=True)
class FamilySpec:
    name: str
    collective: str
    #: The positional arguments of ``custom_op``.
    operands: tuple[str, ...]
    golden: Callable[[Sequence[Operands], int], Outputs]
    #: The local lengths that are one block for each rank: "m" and "n", and "k" for the weight's.
    blocks: str = ""
    #: Whether a result is a sum over ranks, which a kernel may round at each hop.
    sums: bool = False
    batched: bool = False
    quantised: bool = False

    @property
    def replicated(self) -> bool:
        return self.collective == "all_reduce"

    @property
    def has_counts(self) -> bool:
        return "send_counts" in self.operands

    @property
    def has_ids(self) -> bool:
        return "expert_ids" in self.operands

    @property
    def has_norm(self) -> bool:
        return "gamma" in self.operands

    @property
    def keywords(self) -> tuple[str, ...]:
        """Those that ``custom_op`` must take beside ``group``."""
        return (*(f"{name}_scale" for name in self.operands[:2]), "output_dtype") if self.quantised else ()


def _gather(ranks: Sequence[Operands], rank: int) -> Outputs:
    rows, stored = (torch.cat([own[name] for own in ranks], -2) for name in ("x1", STORED))
    return rows @ ranks[rank]["x2"] + ranks[rank].get("bias", 0), stored


def _reduce(ranks: Sequence[Operands], rank: int) -> Outputs:
    return (sum(own["x1"] @ own["x2"] for own in ranks) + ranks[rank].get("bias", 0),)


def _scatter(ranks: Sequence[Operands], rank: int) -> Outputs:
    return (_reduce(ranks, rank)[0].tensor_split(len(ranks), -2)[rank],)


def _norm(ranks: Sequence[Operands], rank: int) -> Outputs:
    own = ranks[rank]
    total = _reduce(ranks, rank)[0] + own["residual"]
    return total, torch.rms_norm(total, own["gamma"].shape, own["gamma"], own.get("epsilon", 1e-6))


def _exchange_first(ranks: Sequence[Operands], rank: int) -> Outputs:
    rows, stored = (
        torch.cat([own[name].tensor_split(len(ranks), -2)[rank] for own in ranks], -1) for name in ("x1", STORED)
    )
    return rows @ ranks[rank]["x2"] + ranks[rank].get("bias", 0), stored


def _exchange_last(ranks: Sequence[Operands], rank: int) -> Outputs:
    products = [own["x1"] @ own["x2"] + own.get("bias", 0) for own in ranks]
    return (torch.cat([each.tensor_split(len(ranks), -1)[rank] for each in products], -2),)


def _to_experts(ranks: Sequence[Operands], rank: int) -> Outputs:
    weight = ranks[rank]["weight"]

    def arriving(name: str, expert: int) -> Tensor:
        return torch.cat([own[name].split(own["send_counts"])[rank * len(weight) + expert] for own in ranks])

    experts = range(len(weight))
    products = [arriving("x", expert) @ weight[expert] for expert in experts]
    return torch.cat(products), torch.cat([arriving(STORED, expert) for expert in experts])


def _from_experts(ranks: Sequence[Operands], rank: int) -> Outputs:
    size, experts, returning = len(ranks), len(ranks[0]["weight"]), []
    for own in ranks:
        held = own["x"].split([own["send_counts"][peer * experts + j] for j in range(experts) for peer in range(size)])
        returning += [held[j * size + rank] @ own["weight"][j] for j in range(experts)]
    return (torch.cat(returning),)


def _dispatch(ranks: Sequence[Operands], rank: int) -> Outputs:
    """Only the real rows. Their order within an expert is the kernel's own affair."""
    local = ranks[0]["num_experts"] // len(ranks)
    rows = [
        torch.cat([own["x"][(own["expert_ids"] == expert).any(1)] for own in ranks])
        for expert in range(rank * local, (rank + 1) * local)
    ]
    return torch.cat(rows), torch.tensor([len(each) for each in rows])


def _round_trip(ranks: Sequence[Operands], rank: int) -> Outputs:
    """Each expert multiplies its rows by a vector of its own, so that no opaque output is ever looked at."""
    own, gains = ranks[rank], torch.cat([each["experts"] for each in ranks])
    return (own["x"] * (gains[own["expert_ids"]] * own["weights"].unsqueeze(2)).sum(1),)


_MATMUL, _GROUPED = ("x1", "x2"), ("x", "weight", "send_counts", "recv_counts")

_GATHER = FamilySpec("AllGatherLinear", "all_gather", _MATMUL, _gather, batched=True)
_SCATTER = FamilySpec("LinearReduceScatter", "reduce_scatter", _MATMUL, _scatter, "m", sums=True, batched=True)
_FIRST = FamilySpec("AllToAllMatmul", "all_to_all", _MATMUL, _exchange_first, "mk", sums=True)
_LAST = FamilySpec("MatmulAllToAll", "all_to_all", _MATMUL, _exchange_last, "n")
_THERE = FamilySpec("AllToAllVGroupedMatmul", "all_to_all_v", _GROUPED, _to_experts)
_BACK = FamilySpec("GroupedMatmulAllToAllV", "all_to_all_v", _GROUPED, _from_experts)
_QUANTISED = {
    "AllGatherQuantMatmul": _GATHER,
    "QuantMatmulReduceScatter": _SCATTER,
    "QuantMatmulAllReduce": FamilySpec("MatmulAllReduce", "all_reduce", _MATMUL, _reduce, sums=True),
    "AllToAllQuantMatmul": _FIRST,
    "QuantMatmulAllToAll": _LAST,
    "AllToAllVQuantGroupedMatmul": _THERE,
    "QuantGroupedMatmulAllToAllV": _BACK,
}

FAMILY_SPECS = [
    _GATHER,
    _SCATTER,
    FamilySpec("MatmulAllReduceAddRmsNorm", "all_reduce", (*_MATMUL, "residual", "gamma"), _norm, sums=True),
    _FIRST,
    _LAST,
    _THERE,
    _BACK,
    FamilySpec("MoeDispatch", "all_to_all_v", ("x", "expert_ids", "num_experts"), _dispatch),
    FamilySpec("MoeCombine", "all_to_all_v", ("x", "expert_ids", "weights", "num_experts", "experts"), _round_trip),
    *[replace(plain, name=name, batched=False, quantised=True) for name, plain in _QUANTISED.items()],
]

"""The grouped matmuls, and dispatch and combine. Routing differs by rank, so the ranks confer before each call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.mc2.kernels import Counts, Declined, Group, Pair, Quantised
from hyper_parallel.mc2.npu_backend.admission import Admitted, admit, name_of, ranks_of
from hyper_parallel.mc2.npu_backend.limits import Case, judge
from hyper_parallel.mc2.npu_backend.operands import MX, case_of, mx_operands
from hyper_parallel.mc2.portable.experts import padded
from hyper_parallel.platform import npu

_PER_TOKEN_INT8 = 2


def all_to_all_v_grouped_matmul(x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Pair:
    product, _, arrived = _grouped("all_to_all_v_grouped_matmul", x, weight, send, recv, group, permute_out_flag=True)
    return product, arrived


def grouped_matmul_all_to_all_v(x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Tensor:
    return _grouped("grouped_matmul_all_to_all_v", x, weight, send, recv, group)[0]


def all_to_all_v_quant_grouped_matmul(
    x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
) -> Pair:
    case = case_of("all_to_all_v_quant_grouped_matmul", x, weight, group, dtype)
    product, _, arrived = _grouped_mx(case, x, weight, send, recv, group, dtype, permute_out_flag=True)
    return product, arrived.view(x.values.dtype)


def quant_grouped_matmul_all_to_all_v(
    x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
) -> Tensor:
    case = case_of("quant_grouped_matmul_all_to_all_v", x, weight, group, dtype)
    return _grouped_mx(case, x, weight, send, recv, group, dtype)[0]


def _grouped(kernel: str, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group, **options: Any) -> Any:
    dtype, (m, k) = name_of(x.dtype), x.shape
    case = Case(kernel, ranks_of(group), (dtype, dtype), dtype, m, k, weight.shape[2])
    call = admit(case._replace(experts=len(send), received=sum(recv)), x, group, routed=True)
    transposed = weight.mT.is_contiguous()
    weight = weight.mT if transposed else weight.contiguous()
    return call(x.contiguous(), weight, *call.address, list(send), list(recv), trans_gmm_weight=transposed, **options)


def _grouped_mx(
    case: Case,
    x: Quantised,
    weight: Quantised,
    send: Counts,
    recv: Counts,
    group: Group,
    dtype: torch.dtype,
    **options: Any,
) -> Any:
    call = admit(case._replace(experts=len(send), received=sum(recv)), x.values, group, routed=True)
    operands, formats = mx_operands(x, weight, ("gmm_x", "gmm_weight"))
    modes = {"gmm_x_quant_mode": MX, "gmm_weight_quant_mode": MX}
    return call(*operands, *call.address, list(send), list(recv), npu.DTYPE_CODES[dtype], **modes, **formats, **options)


class _Handover(NamedTuple):
    """What a dispatch tells its combine. The vendor's tensors are opaque, and only passed on."""

    case: Case
    call: Admitted
    capacity: int
    assist_info: Tensor
    recv_counts: Tensor
    expand_scales: Tensor | None


def moe_dispatch(
    x: Tensor, expert_ids: Tensor, num_experts: int, group: Group, quantise: bool
) -> tuple[Tensor, Tensor, Tensor | None, _Handover]:
    dtype, (m, k), top_k = name_of(x.dtype), x.shape, expert_ids.shape[1]
    case = Case("moe_dispatch", ranks_of(group), (dtype, dtype), dtype, m, k, experts=num_experts, top_k=top_k)
    ordered = expert_ids.sort(dim=1).values
    bad = ((ordered < 0) | (ordered >= num_experts)).any() | (ordered[:, 1:] == ordered[:, :-1]).any()
    obstacle = f"expert_ids must lie in [0, {num_experts}) and differ within a row" if bad else None
    call = admit(case, x, group, obstacle, routed=True)
    call = call._replace(group=npu.twin(call.group))
    rows, scales, assist_info, counts, recv_counts, _, expand_scales = call(
        x, expert_ids.int(), *_place(call, num_experts), quant_mode=_PER_TOKEN_INT8 * quantise,
        global_bs=max(call.rows) * case.ranks, expert_token_nums_type=1,
    )  # fmt: skip
    # The vendor leaves room as if every rank had the most tokens, and does not clear the rows that are unused.
    capacity = sum(call.rows) * min(num_experts // case.ranks, top_k)
    unused = torch.arange(capacity, device=x.device) >= counts.sum()
    if expand_scales is not None and not expand_scales.numel():
        expand_scales = None
    handover = _Handover(case, call, len(rows), assist_info, recv_counts, expand_scales)
    scales = scales[:capacity].masked_fill(unused, 0) if quantise else None
    return rows[:capacity].masked_fill(unused.unsqueeze(1), 0), counts, scales, handover


def moe_combine(
    rows: Tensor, expert_ids: Tensor, weights: Tensor, num_experts: int, group: Group, state: _Handover
) -> Tensor:
    dtype, (m, top_k) = name_of(rows.dtype), expert_ids.shape
    if (m, top_k) != (state.case.m, state.case.top_k) or len(rows) > state.capacity:
        raise ValueError("combine must get the expert ids of its dispatch, and no more rows than that returned")
    case = state.case._replace(kernel="moe_combine", dtypes=(dtype, dtype), output=dtype, k=rows.shape[1])
    form, breaches = judge(case._replace(m=max(state.call.rows)), state.call.chip)
    if breaches or form is None:
        raise Declined(f"on {state.call.chip}, {'; '.join(breaches)}")
    call = state.call._replace(form=form)
    return call(
        padded(rows, state.capacity), expert_ids.int(), state.assist_info, state.recv_counts, weights.float(),
        *_place(call, num_experts), expand_scales=state.expand_scales, global_bs=max(call.rows) * case.ranks,
    )  # fmt: skip


def _place(call: Admitted, num_experts: int) -> tuple[str, int, int, int]:
    return *call.address, call.group.rank(), num_experts

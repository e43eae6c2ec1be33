"""All-to-all-v fused with the experts' grouped matmul.

Each rank has e experts, whose ``weight`` is (e, k, n), or (e, n, k) with ``trans_weight``. Counts are this rank's
own, also beside DTensors: W*e numbers of rows, at index ``peer * e + expert``. Without ``recv_counts``, the ranks first
exchange their ``send_counts``. Rows of x past ``sum(send_counts)`` are padding. With ``capacity``, which DTensors
need, results are padded with zeros to that many rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.core.shard.ops.fused_shapes import grouped_sizes
from hyper_parallel.mc2 import scales
from hyper_parallel.mc2.backends import Route
from hyper_parallel.mc2.calling import CallContext, GroupArgument, Operator, autocast, check_factors, declare
from hyper_parallel.mc2.gradients import Gradients, fresh, inference_only, keep_factors, keep_moved, total_of
from hyper_parallel.mc2.kernels import Counts, Group, Kernel, Pair, Quantised, unpacked_shape
from hyper_parallel.mc2.limits import HALVES, Case, Form, Forms, mx_form, powers
from hyper_parallel.mc2.linear import Batch
from hyper_parallel.mc2.npu_backend import MX, case_of, mx_operands, name_of, vendor_call
from hyper_parallel.mc2.routing import RowExchange, by_expert, counts_to_receive, grouped_matmul, padded
from hyper_parallel.mc2.steps import as_bytes, dequantised, matmul, size_of, values_and_scales
from hyper_parallel.platform import npu

__all__ = [
    "all_to_all_v_grouped_matmul",
    "all_to_all_v_quant_grouped_matmul",
    "grouped_matmul_all_to_all_v",
    "quant_grouped_matmul_all_to_all_v",
]

CountsArgument = Sequence[int] | Tensor

_SIZES = {
    **dict.fromkeys(("m", "rows received"), range(1, 52428800)),
    **dict.fromkeys("kn", range(1, 65536)),
    "experts": range(1, 257),
    "experts on a rank": range(1, 33),
}


class AllToAllVGroupedMatmul(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x: Tensor, weight: Tensor, send: Counts, recv: Counts) -> Pair:
        ctx.counts, ctx.experts = (send, recv), len(weight)
        outputs = route.run("all_to_all_v_grouped_matmul", x, weight, send, recv, group)
        return keep_moved(ctx, route, group, weight, *outputs)

    @staticmethod
    def backward(ctx: Any, of_product: Tensor | None, of_arrived: Tensor | None) -> Gradients:
        (arrived, weight), (send, recv) = ctx.saved_tensors, ctx.counts
        terms = []
        if weight is not None and of_product is not None:
            terms.append(GroupedMatmulAllToAllV.apply(*ctx.call, of_product, weight.mT, recv, send))
        if weight is not None and of_arrived is not None:
            terms.append(RowExchange(send, recv, ctx.call[1]).from_experts(of_arrived))
        return None, None, total_of(terms), _weight_gradients(arrived, of_product, recv, ctx.experts), None, None


class GroupedMatmulAllToAllV(Function):
    @staticmethod
    def forward(ctx: Any, route: Route, group: Group, x: Tensor, weight: Tensor, send: Counts, recv: Counts) -> Tensor:
        keep_factors(ctx, route, group, x, weight)
        ctx.counts, ctx.experts = (send, recv), len(weight)
        return fresh(route.run("grouped_matmul_all_to_all_v", x, weight, send, recv, group))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Gradients:
        (x, weight), (send, recv) = ctx.saved_tensors, ctx.counts
        right = gradient.new_empty(ctx.experts, gradient.shape[1], 0) if weight is None else weight.mT
        of_x, returned = AllToAllVGroupedMatmul.apply(*ctx.call, gradient, right, recv, send)
        return (
            None,
            None,
            None if weight is None else of_x,
            _weight_gradients(x, returned, send, ctx.experts),
            None,
            None,
        )


def _weight_gradients(rows: Tensor | None, gradient: Tensor | None, counts: Counts, experts: int) -> Tensor | None:
    if rows is None or gradient is None:
        return None
    pairs = zip(by_expert(rows, counts, experts), by_expert(gradient, counts, experts))
    return torch.stack([matmul(own.t(), of_own) for own, of_own in pairs])


def _forms(operator: str) -> Forms:
    """Later releases of CANN drop the limits for each peer, but nothing says which. Past one, only some ranks raise."""
    for_a_peer = {"least MB for a peer": range(2, 2**31), "most MB for a peer": range(101)}
    return {"A3": [Form(operator, powers(8, 128), {**_SIZES, **for_a_peer})]}


def _quantised_forms(operator: str) -> Forms:
    """Its per-tensor form takes hifloat8 only, which torch has no dtype for."""
    return {"950": [replace(mx_form(operator, powers(2, 256), _SIZES), outputs=HALVES)]}


class GroupedKernel(Kernel):
    sizes, divided = ("m", "k", "n", "experts"), ("experts",)


class ToExpertsKernel(GroupedKernel):
    """(sum(send), k) and (e, k, n) to the product and the received rows, by expert and then by source."""

    name = "all_to_all_v_grouped_matmul"
    forms = _forms("npu_alltoallv_gmm")

    def portable(self, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Pair:
        arrived = RowExchange(send, recv, group).to_experts(x)
        return grouped_matmul(arrived, weight, recv), arrived

    def torch_npu(self, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Pair:
        product, _, arrived = _on_npu(self.name, x, weight, send, recv, group, permute_out_flag=True)
        return product, arrived

    def backward_cases(self, case: Case) -> list[Case]:
        return [case._replace(kernel="grouped_matmul_all_to_all_v", k=case.n, n=case.k)]


class FromExpertsKernel(GroupedKernel):
    """(sum(send), k) and (e, k, n) to the products that come back, (sum(recv), n)."""

    name = "grouped_matmul_all_to_all_v"
    forms = _forms("npu_gmm_alltoallv")

    def portable(self, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Tensor:
        return RowExchange(recv, send, group).from_experts(grouped_matmul(x, weight, send))

    def torch_npu(self, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group) -> Tensor:
        return _on_npu(self.name, x, weight, send, recv, group)[0]

    def backward_cases(self, case: Case) -> list[Case]:
        return [case._replace(kernel="all_to_all_v_grouped_matmul", k=case.n, n=case.k)]


class QuantToExpertsKernel(GroupedKernel):
    """Returns the product, and the values that arrived."""

    name = "all_to_all_v_quant_grouped_matmul"
    quantised = True
    forms = _quantised_forms("npu_alltoallv_quant_gmm")

    def portable(
        self, x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
    ) -> Pair:
        values, scale = map(RowExchange(send, recv, group).to_experts, values_and_scales(x))
        arrived = Quantised(values.view(x.values.dtype), scale, x.block_size)
        return grouped_matmul(dequantised(arrived, -1, dtype), dequantised(weight, -2, dtype), recv).to(
            dtype
        ), arrived.values

    def torch_npu(
        self, x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
    ) -> Pair:
        case = case_of(self.name, x, weight, group, dtype)
        product, _, arrived = _mx_on_npu(case, x, weight, send, recv, group, dtype, permute_out_flag=True)
        return product, arrived.view(x.values.dtype)


class QuantFromExpertsKernel(GroupedKernel):
    """Returns the products that came back."""

    name = "quant_grouped_matmul_all_to_all_v"
    quantised = True
    forms = _quantised_forms("npu_quant_gmm_alltoallv")

    def portable(
        self, x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
    ) -> Tensor:
        product = grouped_matmul(dequantised(x, -1, dtype), dequantised(weight, -2, dtype), send)
        return RowExchange(recv, send, group).from_experts(product.to(dtype))

    def torch_npu(
        self, x: Quantised, weight: Quantised, send: Counts, recv: Counts, group: Group, dtype: torch.dtype
    ) -> Tensor:
        case = case_of(self.name, x, weight, group, dtype)
        return _mx_on_npu(case, x, weight, send, recv, group, dtype)[0]


def _on_npu(kernel: str, x: Tensor, weight: Tensor, send: Counts, recv: Counts, group: Group, **options: Any) -> Any:
    dtype, (m, k) = name_of(x.dtype), x.shape
    case = Case(kernel, size_of(group), (dtype, dtype), dtype, m, k, weight.shape[2])
    rows = torch.tensor([send, recv]).view(2 * case.ranks, -1).sum(1).tolist()
    case = case._replace(experts=len(send), received=sum(recv), for_a_peer=(min(rows), max(rows)))
    call = vendor_call(case, x, group, routed=True)
    transposed = weight.mT.is_contiguous()
    weight = weight.mT if transposed else weight.contiguous()
    return call(x.contiguous(), weight, *call.address, list(send), list(recv), trans_gmm_weight=transposed, **options)


def _mx_on_npu(
    case: Case,
    x: Quantised,
    weight: Quantised,
    send: Counts,
    recv: Counts,
    group: Group,
    dtype: torch.dtype,
    **options: Any,
) -> Any:
    call = vendor_call(case._replace(experts=len(send), received=sum(recv)), x.values, group, routed=True)
    operands, formats = mx_operands(x, weight, ("gmm_x", "gmm_weight"))
    modes = {"gmm_x_quant_mode": MX, "gmm_weight_quant_mode": MX}
    return call(*operands, *call.address, list(send), list(recv), npu.DTYPE_CODES[dtype], **modes, **formats, **options)


@declare(ToExpertsKernel, "AllToAllVGroupedMatmul")
@untraced
def all_to_all_v_grouped_matmul(
    x: Tensor,
    weight: Tensor,
    send_counts: CountsArgument,
    recv_counts: CountsArgument | None = None,
    group: GroupArgument = None,
    *,
    trans_weight: bool = False,
    capacity: int | None = None,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Send rows, sorted by expert, to their experts and multiply. Returns the product and the rows that arrived.

    Both are sorted by this rank's expert, then by source rank.
    """
    operator = Operator("AllToAllVGroupedMatmul", _to_experts, 2, backend)
    options = _options(send_counts, recv_counts, trans_weight, capacity)
    return operator.call(*autocast(x, weight), group, **options)


@declare(FromExpertsKernel, "GroupedMatmulAllToAllV")
@untraced
def grouped_matmul_all_to_all_v(
    x: Tensor,
    weight: Tensor,
    send_counts: CountsArgument,
    recv_counts: CountsArgument | None = None,
    group: GroupArgument = None,
    *,
    trans_weight: bool = False,
    capacity: int | None = None,
    backend: str | None = None,
) -> Any:
    """The way back: multiply rows sorted by expert and then by peer, and return them. Swap the two counts for it."""
    operator = Operator("GroupedMatmulAllToAllV", _from_experts, 2, backend)
    options = _options(send_counts, recv_counts, trans_weight, capacity)
    return operator.call(*autocast(x, weight), group, **options)


def _options(
    send: CountsArgument, recv: CountsArgument | None, trans_weight: bool, capacity: int | None
) -> dict[str, Any]:
    if capacity is not None and (type(capacity) is not int or capacity < 0):
        raise ValueError(f"capacity must be a number of rows, not {capacity!r}")
    counts = {"send_counts": _as_tensor(send), "recv_counts": None if recv is None else _as_tensor(recv)}
    return {**counts, "trans_weight": trans_weight, "capacity": capacity}


def _as_tensor(counts: Any) -> Tensor:
    """As a list, each new routing would be a new entry in the dispatcher's cache."""
    return counts.to_local() if isinstance(counts, DTensorBase) else torch.as_tensor(counts)  # type: ignore[attr-defined]


def _counts(
    context: CallContext, x: Tensor, weight: Tensor, trans_weight: bool, send_counts: Tensor, recv_counts: Tensor | None
) -> tuple[list[int], list[int]]:
    experts, _ = grouped_sizes(unpacked_shape(x, -1), unpacked_shape(weight, -1 if trans_weight else -2), trans_weight)
    for name, counts in (("send_counts", send_counts), ("recv_counts", recv_counts)):
        if counts is not None and (
            counts.shape != (context.size * experts,) or counts.is_floating_point() or bool((counts < 0).any())
        ):
            raise ValueError(
                f"{name} must be {context.size * experts} numbers of rows, one for each of {experts} experts on each "
                f"of {context.size} ranks, not {counts.tolist()}"
            )
    if recv_counts is None:
        recv_counts = counts_to_receive(send_counts.to(x.device, torch.int64), context.group)
    send, recv = send_counts.tolist(), recv_counts.tolist()
    if sum(send) > len(x):
        raise ValueError(f"send_counts add up to {sum(send)}, but x has {len(x)} rows; give counts, not prefix sums")
    own = slice(*((context.group.rank() if context.group else 0) * experts + end for end in (0, experts)))
    if send[own] != recv[own]:
        raise ValueError(f"this rank sends itself {send[own]} rows, but recv_counts expects {recv[own]}")
    return send, recv


def _fitted(result: Any, capacity: int | None) -> Any:
    """After the exchange, so that an overflow on one rank leaves no other waiting in it."""
    if not isinstance(result, Tensor):
        return tuple(_fitted(each, capacity) for each in result)
    if capacity is None:
        return result
    if len(result) > capacity:
        raise ValueError(f"{len(result)} rows arrived on this rank, and the capacity is {capacity}")
    return padded(as_bytes(result), capacity).view(result.dtype) if result.itemsize == 1 else padded(result, capacity)


def _locally(
    function: Any,
    context: CallContext,
    x: Tensor,
    weight: Tensor,
    *,
    trans_weight: bool,
    capacity: int | None,
    **counts: Any,
) -> Any:
    check_factors(x=x, weight=weight)
    send, recv = _counts(context, x, weight, trans_weight, **counts)
    weight = weight.mT if trans_weight else weight
    return _fitted(function.apply(context.route(x), context.group, x[: sum(send)], weight, send, recv), capacity)


_to_experts, _from_experts = partial(_locally, AllToAllVGroupedMatmul), partial(_locally, GroupedMatmulAllToAllV)


def _quantised_locally(
    kernel: str,
    context: CallContext,
    x: Tensor,
    weight: Tensor,
    *,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    block_size: int | None,
    output_dtype: torch.dtype,
    trans_weight: bool,
    capacity: int | None,
    **counts: Any,
) -> Any:
    def compute() -> Any:
        send, recv = _counts(context, x, weight, trans_weight, **counts)
        rows = scales.rows_of("x", x, x_scale, block_size, Batch.of(x, 0))
        scale = rows.scale if rows.scale is None or len(rows.scale) == 1 else rows.scale[: sum(send)]
        rows = rows._replace(values=rows.values[: sum(send)], scale=scale)
        experts = scales.weight_of("weight", weight, weight_scale, block_size, trans_weight)
        return _fitted(context.route(x).run(kernel, rows, experts, send, recv, context.group, output_dtype), capacity)

    return inference_only(kernel, compute, x, weight, x_scale, weight_scale)


def _quantised_function(kernel: type[Kernel], rule: str) -> Any:
    local = partial(_quantised_locally, kernel.name)

    def operator(
        x: Tensor,
        weight: Tensor,
        send_counts: CountsArgument,
        recv_counts: CountsArgument | None = None,
        group: GroupArgument = None,
        *,
        x_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        block_size: int | None = None,
        output_dtype: torch.dtype | None = None,
        trans_weight: bool = False,
        capacity: int | None = None,
        backend: str | None = None,
    ) -> Any:
        optional = {"x_scale": x_scale, "weight_scale": weight_scale}
        dtype = scales.checked_dtype({"x": x, "weight": weight}, optional, block_size, output_dtype)
        options = {**optional, **_options(send_counts, recv_counts, trans_weight, capacity), "block_size": block_size}
        return Operator(rule, local, 2, backend).call(x, weight, group, output_dtype=dtype, **options)

    operator.__name__ = operator.__qualname__ = kernel.name
    operator.__doc__ = f"{kernel.__doc__} For inference, with scales as in the other quantised forms."
    return declare(kernel, rule)(untraced(operator))


all_to_all_v_quant_grouped_matmul = _quantised_function(QuantToExpertsKernel, "AllToAllVQuantGroupedMatmul")
quant_grouped_matmul_all_to_all_v = _quantised_function(QuantFromExpertsKernel, "QuantGroupedMatmulAllToAllV")

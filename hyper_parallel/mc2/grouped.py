"""All-to-all-v fused with the experts' grouped matmul.

Each rank has e experts, whose ``weight`` is (e, k, n), or (e, n, k) with ``trans_weight``. Counts are this rank's
own, also beside DTensors: W*e numbers of rows, at index ``peer * e + expert``. Without ``recv_counts``, the ranks first
exchange their ``send_counts``. Rows of x past ``sum(send_counts)`` are padding. With ``capacity``, which DTensors
need, results are padded with zeros to that many rows.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.base import DTensorBase
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.core.shard.ops.fused_shapes import grouped_sizes
from hyper_parallel.mc2 import scales
from hyper_parallel.mc2.calling import Group, Operator, Place, autocast, check_factors
from hyper_parallel.mc2.gradients import AllToAllVGroupedMatmul, GroupedMatmulAllToAllV, inference_only
from hyper_parallel.mc2.kernels import unpacked_shape
from hyper_parallel.mc2.linear import Batch
from hyper_parallel.mc2.portable.experts import counts_to_receive, padded
from hyper_parallel.mc2.portable.quantised import as_bytes

Counts = Sequence[int] | Tensor


@untraced
def all_to_all_v_grouped_matmul(
    x: Tensor,
    weight: Tensor,
    send_counts: Counts,
    recv_counts: Counts | None = None,
    group: Group = None,
    *,
    trans_weight: bool = False,
    capacity: int | None = None,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Send rows, sorted by expert, to their experts and multiply. Returns the product and the rows that arrived.

    Both are sorted by this rank's expert, then by source rank.
    """
    operator = Operator("AllToAllVGroupedMatmul", _there, 2, backend)
    options = _options(send_counts, recv_counts, trans_weight, capacity)
    return operator.call(*autocast(x, weight), group, **options)


@untraced
def grouped_matmul_all_to_all_v(
    x: Tensor,
    weight: Tensor,
    send_counts: Counts,
    recv_counts: Counts | None = None,
    group: Group = None,
    *,
    trans_weight: bool = False,
    capacity: int | None = None,
    backend: str | None = None,
) -> Any:
    """The way back: multiply rows sorted by expert and then by peer, and return them. Swap the two counts for it."""
    operator = Operator("GroupedMatmulAllToAllV", _back, 2, backend)
    options = _options(send_counts, recv_counts, trans_weight, capacity)
    return operator.call(*autocast(x, weight), group, **options)


def _options(send: Counts, recv: Counts | None, trans_weight: bool, capacity: int | None) -> dict[str, Any]:
    if capacity is not None and (type(capacity) is not int or capacity < 0):
        raise ValueError(f"capacity must be a number of rows, not {capacity!r}")
    counts = {"send_counts": _as_tensor(send), "recv_counts": None if recv is None else _as_tensor(recv)}
    return {**counts, "trans_weight": trans_weight, "capacity": capacity}


def _as_tensor(counts: Any) -> Tensor:
    """As a list, each new routing would be a new entry in the dispatcher's cache."""
    return counts.to_local() if isinstance(counts, DTensorBase) else torch.as_tensor(counts)  # type: ignore[attr-defined]


def _counts(
    place: Place, x: Tensor, weight: Tensor, trans_weight: bool, send_counts: Tensor, recv_counts: Tensor | None
) -> tuple[list[int], list[int]]:
    experts, _ = grouped_sizes(unpacked_shape(x, -1), unpacked_shape(weight, -1 if trans_weight else -2), trans_weight)
    for name, counts in (("send_counts", send_counts), ("recv_counts", recv_counts)):
        if counts is not None and (
            counts.shape != (place.size * experts,) or counts.is_floating_point() or bool((counts < 0).any())
        ):
            raise ValueError(
                f"{name} must be {place.size * experts} numbers of rows, one for each of {experts} experts on each "
                f"of {place.size} ranks, not {counts.tolist()}"
            )
    if recv_counts is None:
        recv_counts = counts_to_receive(send_counts.to(x.device, torch.int64), place.group)
    send, recv = send_counts.tolist(), recv_counts.tolist()
    if sum(send) > len(x):
        raise ValueError(f"send_counts add up to {sum(send)}, but x has {len(x)} rows; give counts, not prefix sums")
    own = slice(*((place.group.rank() if place.group else 0) * experts + end for end in (0, experts)))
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
    function: Any, place: Place, x: Tensor, weight: Tensor, *, trans_weight: bool, capacity: int | None, **counts: Any
) -> Any:
    check_factors(x=x, weight=weight)
    send, recv = _counts(place, x, weight, trans_weight, **counts)
    weight = weight.mT if trans_weight else weight
    return _fitted(function.apply(place.route(x), place.group, x[: sum(send)], weight, send, recv), capacity)


_there, _back = partial(_locally, AllToAllVGroupedMatmul), partial(_locally, GroupedMatmulAllToAllV)


def _quantised_locally(
    kernel: str,
    place: Place,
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
        send, recv = _counts(place, x, weight, trans_weight, **counts)
        rows = scales.rows_of("x", x, x_scale, block_size, Batch.of(x, 0))
        scale = rows.scale if rows.scale is None or len(rows.scale) == 1 else rows.scale[: sum(send)]
        rows = rows._replace(values=rows.values[: sum(send)], scale=scale)
        experts = scales.weight_of("weight", weight, weight_scale, block_size, trans_weight)
        return _fitted(place.route(x).run(kernel, rows, experts, send, recv, place.group, output_dtype), capacity)

    return inference_only(kernel, compute, x, weight, x_scale, weight_scale)


def _quantised_form(kernel: str, summary: str) -> Any:
    rule, local = kernel.title().replace("_", ""), partial(_quantised_locally, kernel)

    def operator(
        x: Tensor,
        weight: Tensor,
        send_counts: Counts,
        recv_counts: Counts | None = None,
        group: Group = None,
        *,
        x_scale: Tensor | None = None,
        weight_scale: Tensor | None = None,
        block_size: int | None = None,
        output_dtype: torch.dtype | None = None,
        trans_weight: bool = False,
        capacity: int | None = None,
        backend: str | None = None,
    ) -> Any:
        given = {"x_scale": x_scale, "weight_scale": weight_scale}
        dtype = scales.checked_dtype({"x": x, "weight": weight}, given, block_size, output_dtype)
        options = {**given, **_options(send_counts, recv_counts, trans_weight, capacity), "block_size": block_size}
        return Operator(rule, local, 2, backend).call(x, weight, group, output_dtype=dtype, **options)

    operator.__name__ = operator.__qualname__ = kernel
    operator.__doc__ = f"{summary} For inference, with scales as in the other quantised forms."
    return untraced(operator)


all_to_all_v_quant_grouped_matmul = _quantised_form(
    "all_to_all_v_quant_grouped_matmul", "Returns the product, and the values that arrived."
)
quant_grouped_matmul_all_to_all_v = _quantised_form(
    "quant_grouped_matmul_all_to_all_v", "Returns the products that came back."
)

"""The quantised matmuls: int8 on A2 and A3, and FP8 and FP4 on 950."""

from typing import Any

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.mc2.kernels import Group, Pair, Quantised
from hyper_parallel.mc2.npu_backend.admission import admit
from hyper_parallel.mc2.npu_backend.dense import for_exchange, packed
from hyper_parallel.mc2.npu_backend.limits import Case
from hyper_parallel.mc2.npu_backend.operands import MX, PER_CHANNEL, PER_TOKEN, case_of, mx_operands, scales_along
from hyper_parallel.platform.npu import DTYPE_CODES

Arguments = tuple[list[Tensor], dict[str, Any]]


def all_gather_quant_matmul(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
    case = case_of("all_gather_quant_matmul", x1, x2, group, dtype)
    call = admit(case, x1.values, group)
    operands, options = _base_arguments(case, call.chip, x1, x2)
    if case.scales == "mx" or call.chip != "950":
        product, gathered, _ = call(*operands, *call.address, y_dtype=DTYPE_CODES[dtype], **options)
        return product, gathered.view(x1.values.dtype)
    # The kernel would apply this rank's per-tensor scale to every rank's rows, so the scales are applied after it.
    scales, options["x1_scale"] = options["x1_scale"], torch.ones_like(options["x1_scale"])
    scales = collectives.all_gather(scales, call.group).repeat_interleave(case.m)
    product, gathered, _ = call(*operands, *call.address, y_dtype=DTYPE_CODES[torch.float32], **options)
    return (product * scales.unsqueeze(1)).to(dtype), gathered


def quant_matmul_reduce_scatter(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
    case = case_of("quant_matmul_reduce_scatter", x1, x2, group, dtype)
    call = admit(case, x1.values, group)
    operands, options = _base_arguments(case, call.chip, x1, x2)
    return call(*operands, *call.address, reduce_op="sum", y_dtype=DTYPE_CODES[dtype], **options)[0]


def quant_matmul_all_reduce(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
    case, weight_only = case_of("quant_matmul_all_reduce", x1, x2, group, dtype), x1.values.is_floating_point()
    obstacle = "x1 is not quantised, and so can have no scale" if weight_only and x1.scale is not None else None
    call = admit(case, x1.values, group, obstacle)
    channels = scales_along(x2, case.n)
    if weight_only:
        scales = {"antiquant_scale": channels.to(dtype)}
    else:  # the dtype of this scale chooses the output's
        dequant = channels.bfloat16() if dtype == torch.bfloat16 else channels
        scales = {"dequant_scale": dequant, "pertoken_scale": scales_along(x1, case.m)}
    return call(x1.values.contiguous(), packed(x2.values), call.address[0], reduce_op="sum", **scales)


def all_to_all_quant_matmul(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
    call = admit(case_of("all_to_all_quant_matmul", x1, x2, group, dtype), x1.values, group)
    operands, options = _mx_arguments(x1, x2)
    modes = {"x1_quant_mode": MX, "x2_quant_mode": MX, "y_dtype": DTYPE_CODES[dtype]}
    product, exchanged = call(*operands, *call.address, all2all_out_flag=True, **modes, **options)
    return product, exchanged.view(x1.values.dtype)


def quant_matmul_all_to_all(x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
    case = case_of("quant_matmul_all_to_all", x1, x2, group, dtype)
    call = admit(case, x1.values, group)
    if case.scales == "mx":
        operands, options = _mx_arguments(x1, x2)
        options |= {"x1_quant_mode": MX, "x2_quant_mode": MX}
    else:
        operands = [x1.values.contiguous(), for_exchange(x2.values, call)]
        options = {"x1_scale": scales_along(x1, case.m), "x2_scale": scales_along(x2, case.n)}
        options |= {"x1_quant_mode": PER_TOKEN, "x2_quant_mode": PER_CHANNEL}
    if call.chip == "A2":  # it must be given a bias
        options["bias"] = torch.zeros(case.n, dtype=dtype, device=x1.values.device)
    return call(*operands, *call.address, y_dtype=DTYPE_CODES[dtype], **options)


def _base_arguments(case: Case, chip: str, x1: Quantised, x2: Quantised) -> Arguments:
    """These two operators tell the kind of scale by its shape."""
    if case.scales == "mx":
        return _mx_arguments(x1, x2)
    if chip == "950":
        scales = scales_along(x1, 1), scales_along(x2, 1)
    else:
        scales = scales_along(x1, case.m).unsqueeze(1), scales_along(x2, case.n).unsqueeze(0)
    return [x1.values.contiguous(), packed(x2.values)], {"x1_scale": scales[0], "x2_scale": scales[1]}


def _mx_arguments(x1: Quantised, x2: Quantised) -> Arguments:
    (*operands, x1_scale, x2_scale), formats = mx_operands(x1, x2, ("x1", "x2"))
    return operands, {"x1_scale": x1_scale, "x2_scale": x2_scale, "group_sizes": [1, 1, 32], **formats}

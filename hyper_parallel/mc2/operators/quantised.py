"""The quantised forms of the fused matmuls, for inference: ``(x1 * x1_scale) @ (x2 * x2_scale) + bias``.

Operands are int8, FP8, FP4 packed in pairs along k, or not quantised at all. A scale is a single number, or has its
operand's dimensions: along each, one entry, one an element, or one for each ``block_size`` elements. On plain tensors
each rank's scales are its own. The other arguments, and the layouts, are those of the form that is not quantised.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from hyper_parallel import collectives
from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.core.shard.ops.fused_shapes import linear_sizes
from hyper_parallel.mc2 import scales
from hyper_parallel.mc2.calling import CallContext, GroupArgument, Operator, declare
from hyper_parallel.mc2.gradients import inference_only
from hyper_parallel.mc2.kernels import Group, Kernel, Pair, Quantised, unpacked_shape
from hyper_parallel.mc2.limits import (
    ANY,
    HALVES,
    JOINED_K,
    LONG_K,
    LONG_K_SMALL_PRODUCT,
    SHORT_K,
    TO_8,
    TO_16,
    TO_64,
    Case,
    Forms,
    fp8_form,
    int8_form,
    mx_form,
)
from hyper_parallel.mc2.linear import Batch, biased, own_columns
from hyper_parallel.mc2.npu_backend import (
    MX,
    PER_CHANNEL,
    PER_TOKEN,
    case_of,
    for_exchange,
    mx_operands,
    packed,
    scales_along,
    vendor_call,
)
from hyper_parallel.mc2.operators.all_reduce import FORM
from hyper_parallel.mc2.steps import (
    all_reduce,
    as_bytes,
    dequantised,
    exchange,
    gather,
    matmul,
    reduce_scatter,
    size_of,
    values_and_scales,
    wide_product,
)
from hyper_parallel.platform.npu import DTYPE_CODES

__all__ = [
    "all_gather_quant_matmul",
    "all_to_all_quant_matmul",
    "quant_matmul_all_reduce",
    "quant_matmul_all_to_all",
    "quant_matmul_reduce_scatter",
]

Arguments = tuple[list[Tensor], dict[str, Any]]

_ALL_REDUCE = replace(FORM, sizes={**SHORT_K, "n": range(1, 65536)}, scales=("tensor", "token"))


def _forms(operator: str, sizes_950: Mapping[str, range]) -> Forms:
    int8 = [int8_form(operator, TO_8, LONG_K)]
    return {
        "A2": int8,
        "A3": int8,
        "950": [fp8_form(operator, TO_64, sizes_950, "tensor"), mx_form(operator, TO_64, sizes_950)],
    }


class QuantisedKernel(Kernel):
    """x1's scale has one row or m rows, and is this rank's own. Values travel as they are, beside their scales.

    The portable arithmetic is fp32, rounded once. torch_npu takes int8 on A2 and A3, and FP8 and FP4 on 950.
    """

    quantised = True
    #: Whether the result has the rows of all ranks; whether x2's k is that of all ranks' x1.
    joins_rows = joins_k = False


class QuantGatherKernel(QuantisedKernel):
    """Returns the product, and x1's gathered values."""

    name = "all_gather_quant_matmul"
    joins_rows = True
    forms = _forms("npu_all_gather_quant_mm", LONG_K)

    def portable(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
        values, scale = (gather(each, group) for each in values_and_scales(x1))
        gathered = Quantised(values.view(x1.values.dtype), scale, x1.block_size)
        return wide_product(gathered, x2, dtype).to(dtype), gathered.values

    def torch_npu(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
        case = case_of(self.name, x1, x2, group, dtype)
        call = vendor_call(case, x1.values, group)
        operands, options = _base_arguments(case, call.chip, x1, x2)
        if case.scales == "mx" or call.chip != "950":
            product, gathered, _ = call(*operands, *call.address, y_dtype=DTYPE_CODES[dtype], **options)
            return product, gathered.view(x1.values.dtype)
        # The kernel would apply this rank's per-tensor scale to every rank's rows, so the scales are applied after it.
        factors, options["x1_scale"] = options["x1_scale"], torch.ones_like(options["x1_scale"])
        factors = collectives.all_gather(factors, call.group).repeat_interleave(case.m)
        product, gathered, _ = call(*operands, *call.address, y_dtype=DTYPE_CODES[torch.float32], **options)
        return (product * factors.unsqueeze(1)).to(dtype), gathered


class QuantScatterKernel(QuantisedKernel):
    """Returns this rank's rows of the sum."""

    name = "quant_matmul_reduce_scatter"
    divided = ("m",)
    forms = _forms("npu_quant_mm_reduce_scatter", LONG_K_SMALL_PRODUCT)

    def portable(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
        return reduce_scatter(wide_product(x1, x2, dtype), group).to(dtype)

    def torch_npu(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
        case = case_of(self.name, x1, x2, group, dtype)
        call = vendor_call(case, x1.values, group)
        operands, options = _base_arguments(case, call.chip, x1, x2)
        return call(*operands, *call.address, reduce_op="sum", y_dtype=DTYPE_CODES[dtype], **options)[0]


class QuantAllReduceKernel(QuantisedKernel):
    """Returns the sum of the ranks' products."""

    name = "quant_matmul_all_reduce"
    forms: ClassVar[Forms] = {
        "A2": [
            replace(_ALL_REDUCE, dtypes=[("int8", "int8")]),
            *(replace(_ALL_REDUCE, dtypes=[(half, "int8")], outputs=[half]) for half in HALVES),
        ]
    }

    def portable(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
        return all_reduce(wide_product(x1, x2, dtype), group).to(dtype)

    def torch_npu(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
        case, weight_only = case_of(self.name, x1, x2, group, dtype), x1.values.is_floating_point()
        unsupported = "x1 is not quantised, and so can have no scale" if weight_only and x1.scale is not None else None
        call = vendor_call(case, x1.values, group, unsupported)
        channels = scales_along(x2, case.n)
        if weight_only:
            factors = {"antiquant_scale": channels.to(dtype)}
        else:  # the dtype of this scale chooses the output's
            dequant = channels.bfloat16() if dtype == torch.bfloat16 else channels
            factors = {"dequant_scale": dequant, "pertoken_scale": scales_along(x1, case.m)}
        return call(x1.values.contiguous(), packed(x2.values), call.address[0], reduce_op="sum", **factors)


class QuantExchangeFirstKernel(QuantisedKernel):
    """Returns the product, and x1's exchanged values."""

    name = "all_to_all_quant_matmul"
    divided, joins_k = ("m",), True
    forms: ClassVar[Forms] = {"950": [mx_form("npu_all_to_all_quant_matmul", TO_16, {**JOINED_K, "k": ANY})]}

    def portable(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
        values, scale = (exchange(each, group, split_dim=0) for each in values_and_scales(x1))
        values, size = values.view(x1.values.dtype), size_of(group)
        # Each source's columns have that source's scales.
        sources = zip(values.tensor_split(size, 1), scale.tensor_split(size, 1))
        left = torch.cat([dequantised(Quantised(*each, x1.block_size), -1, dtype) for each in sources], 1)
        return matmul(left, dequantised(x2, -2, dtype)).to(dtype), values

    def torch_npu(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Pair:
        call = vendor_call(case_of(self.name, x1, x2, group, dtype), x1.values, group)
        operands, options = _mx_arguments(x1, x2)
        modes = {"x1_quant_mode": MX, "x2_quant_mode": MX, "y_dtype": DTYPE_CODES[dtype]}
        product, exchanged = call(*operands, *call.address, all2all_out_flag=True, **modes, **options)
        return product, exchanged.view(x1.values.dtype)


class QuantExchangeLastKernel(QuantisedKernel):
    """Returns this rank's columns of all ranks' products."""

    name = "quant_matmul_all_to_all"
    divided, joins_rows = ("n",), True
    forms: ClassVar[Forms] = {
        "A2": [int8_form("npu_quant_matmul_all_to_all", TO_8, SHORT_K)],
        "950": [
            fp8_form("npu_quant_matmul_all_to_all", TO_16, SHORT_K, "tensor", "token"),
            mx_form("npu_quant_matmul_all_to_all", TO_16, SHORT_K),
        ],
    }

    def portable(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
        return exchange(wide_product(x1, x2, dtype).to(dtype), group, split_dim=1)

    def torch_npu(self, x1: Quantised, x2: Quantised, group: Group, dtype: torch.dtype) -> Tensor:
        case = case_of(self.name, x1, x2, group, dtype)
        call = vendor_call(case, x1.values, group)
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
        factors = scales_along(x1, 1), scales_along(x2, 1)
    else:
        factors = scales_along(x1, case.m).unsqueeze(1), scales_along(x2, case.n).unsqueeze(0)
    return [x1.values.contiguous(), packed(x2.values)], {"x1_scale": factors[0], "x2_scale": factors[1]}


def _mx_arguments(x1: Quantised, x2: Quantised) -> Arguments:
    (*operands, x1_scale, x2_scale), formats = mx_operands(x1, x2, ("x1", "x2"))
    return operands, {"x1_scale": x1_scale, "x2_scale": x2_scale, "group_sizes": [1, 1, 32], **formats}


def _locally(
    kernel: type[QuantisedKernel],
    context: CallContext,
    x1: Tensor,
    x2: Tensor,
    *,
    x1_scale: Tensor | None,
    x2_scale: Tensor | None,
    bias: Tensor | None,
    block_size: int | None,
    output_dtype: torch.dtype,
    trans_x2: bool,
    sequence_dim: int,
) -> Any:
    sources = context.size if kernel.joins_k else 1
    shapes = unpacked_shape(x1, -1), unpacked_shape(x2, -1 if trans_x2 else -2)
    _, n = linear_sizes(*shapes, None if bias is None else bias.shape, trans_x2, sources)
    batch = Batch.of(x1, sequence_dim)
    length, own_bias = batch.length, bias
    if "m" in kernel.divided:
        context.check_divides(length, "rows of x1")
        length //= context.size
    elif kernel.joins_rows:
        length *= context.size
    if "n" in kernel.divided:
        context.check_divides(n, "columns of x2")
        own_bias = own_columns(bias, context)

    def compute() -> Any:
        rows = scales.rows_of("x1", x1, x1_scale, block_size, batch)
        weight = scales.weight_of("x2", x2, x2_scale, block_size, trans_x2)
        result = context.route(x1).run(kernel.name, rows, weight, context.group, output_dtype)
        if isinstance(result, Tensor):
            return biased(batch.restore(result, length), own_bias)
        product, moved = result
        return biased(batch.restore(product, length), own_bias), batch.restore(as_bytes(moved), length).view(x1.dtype)

    return inference_only(kernel.name, compute, x1, x2, x1_scale, x2_scale, bias)


def _function(kernel: type[QuantisedKernel], rule: str) -> Any:
    """The public function, which is named and documented as the kernel is."""
    local = partial(_locally, kernel)

    def operator(
        x1: Tensor,
        x2: Tensor,
        group: GroupArgument = None,
        *,
        x1_scale: Tensor | None = None,
        x2_scale: Tensor | None = None,
        bias: Tensor | None = None,
        block_size: int | None = None,
        output_dtype: torch.dtype | None = None,
        trans_x2: bool = False,
        sequence_dim: int = -2,
        backend: str | None = None,
    ) -> Any:
        optional = {"x1_scale": x1_scale, "x2_scale": x2_scale, "bias": bias}
        dtype = scales.checked_dtype({"x1": x1, "x2": x2}, optional, block_size, output_dtype)
        options = {"block_size": block_size, "output_dtype": dtype, "trans_x2": trans_x2, "sequence_dim": sequence_dim}
        return Operator(rule, local, 2, backend).call(x1, x2, group, **optional, **options)

    operator.__name__ = operator.__qualname__ = kernel.name
    operator.__doc__ = f"{kernel.__doc__}\n\n{__doc__}"
    return declare(kernel, rule)(untraced(operator))


all_gather_quant_matmul = _function(QuantGatherKernel, "AllGatherQuantMatmul")
quant_matmul_reduce_scatter = _function(QuantScatterKernel, "QuantMatmulReduceScatter")
quant_matmul_all_reduce = _function(QuantAllReduceKernel, "QuantMatmulAllReduce")
all_to_all_quant_matmul = _function(QuantExchangeFirstKernel, "AllToAllQuantMatmul")
quant_matmul_all_to_all = _function(QuantExchangeLastKernel, "QuantMatmulAllToAll")

"""The quantised forms of the fused matmuls, for inference: ``(x1 * x1_scale) @ (x2 * x2_scale) + bias``.

Operands are int8, FP8, FP4 packed in pairs along k, or not quantised at all. A scale is a single number, or has its
operand's dimensions: along each, one entry, one an element, or one for each ``block_size`` elements. On plain tensors
each rank's scales are its own. The other arguments, and the layouts, are those of the form that is not quantised.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.core.dtensor.untraced import untraced
from hyper_parallel.core.shard.ops.fused_shapes import linear_sizes
from hyper_parallel.mc2 import scales
from hyper_parallel.mc2.calling import Group, Operator, Place
from hyper_parallel.mc2.gradients import inference_only
from hyper_parallel.mc2.kernels import unpacked_shape
from hyper_parallel.mc2.linear import Batch, biased, own_columns
from hyper_parallel.mc2.portable.quantised import as_bytes


def _locally(
    kernel: str,
    place: Place,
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
    sources = place.size if kernel == "all_to_all_quant_matmul" else 1
    shapes = unpacked_shape(x1, -1), unpacked_shape(x2, -1 if trans_x2 else -2)
    _, n = linear_sizes(*shapes, None if bias is None else bias.shape, trans_x2, sources)
    batch = Batch.of(x1, sequence_dim)
    length, own_bias = batch.length, bias
    if kernel in ("quant_matmul_reduce_scatter", "all_to_all_quant_matmul"):
        place.check_divides(length, "rows of x1")
        length //= place.size
    elif kernel != "quant_matmul_all_reduce":
        length *= place.size
    if kernel == "quant_matmul_all_to_all":
        place.check_divides(n, "columns of x2")
        own_bias = own_columns(bias, place)

    def compute() -> Any:
        rows = scales.rows_of("x1", x1, x1_scale, block_size, batch)
        weight = scales.weight_of("x2", x2, x2_scale, block_size, trans_x2)
        result = place.route(x1).run(kernel, rows, weight, place.group, output_dtype)
        if isinstance(result, Tensor):
            return biased(batch.restore(result, length), own_bias)
        product, moved = result
        return biased(batch.restore(product, length), own_bias), batch.restore(as_bytes(moved), length).view(x1.dtype)

    return inference_only(kernel, compute, x1, x2, x1_scale, x2_scale, bias)


def _form(kernel: str, summary: str) -> Any:
    """The five differ only in their kernel and rule."""
    rule, local = kernel.title().replace("_", ""), partial(_locally, kernel)

    def operator(
        x1: Tensor,
        x2: Tensor,
        group: Group = None,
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

    operator.__name__ = operator.__qualname__ = kernel
    operator.__doc__ = f"{summary}\n\n{__doc__}"
    return untraced(operator)


all_gather_quant_matmul = _form("all_gather_quant_matmul", "Returns the product, and x1's gathered values.")
quant_matmul_reduce_scatter = _form("quant_matmul_reduce_scatter", "Returns this rank's rows of the sum.")
quant_matmul_all_reduce = _form("quant_matmul_all_reduce", "Returns the sum of the ranks' products.")
all_to_all_quant_matmul = _form("all_to_all_quant_matmul", "Returns the product, and x1's exchanged values.")
quant_matmul_all_to_all = _form("quant_matmul_all_to_all", "Returns this rank's columns of all ranks' products.")

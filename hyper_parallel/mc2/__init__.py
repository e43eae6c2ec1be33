"""Operators that fuse a collective with the work beside it (MC2), on DTensors or on each rank's plain tensors."""

from hyper_parallel.mc2.backends import BackendFallbackWarning, record_backends
from hyper_parallel.mc2.clipping import clip_grad_norm_
from hyper_parallel.mc2.functions import (
    all_gather_matmul,
    all_to_all_matmul,
    matmul_all_reduce,
    matmul_all_reduce_add_rms_norm,
    matmul_all_to_all,
    matmul_reduce_scatter,
    qkv_all_to_all,
    reverse_all_to_all,
)
from hyper_parallel.mc2.grouped import (
    all_to_all_v_grouped_matmul,
    all_to_all_v_quant_grouped_matmul,
    grouped_matmul_all_to_all_v,
    quant_grouped_matmul_all_to_all_v,
)
from hyper_parallel.mc2.modules import ColumnParallelLinear, RowParallelLinear
from hyper_parallel.mc2.moe import moe_combine, moe_dispatch
from hyper_parallel.mc2.plans import parallelize
from hyper_parallel.mc2.quantised import (
    all_gather_quant_matmul,
    all_to_all_quant_matmul,
    quant_matmul_all_reduce,
    quant_matmul_all_to_all,
    quant_matmul_reduce_scatter,
)

__all__ = [
    "BackendFallbackWarning",
    "ColumnParallelLinear",
    "RowParallelLinear",
    "all_gather_matmul",
    "all_gather_quant_matmul",
    "all_to_all_matmul",
    "all_to_all_quant_matmul",
    "all_to_all_v_grouped_matmul",
    "all_to_all_v_quant_grouped_matmul",
    "clip_grad_norm_",
    "grouped_matmul_all_to_all_v",
    "matmul_all_reduce",
    "matmul_all_reduce_add_rms_norm",
    "matmul_all_to_all",
    "matmul_reduce_scatter",
    "moe_combine",
    "moe_dispatch",
    "parallelize",
    "qkv_all_to_all",
    "quant_grouped_matmul_all_to_all_v",
    "quant_matmul_all_reduce",
    "quant_matmul_all_to_all",
    "quant_matmul_reduce_scatter",
    "record_backends",
    "reverse_all_to_all",
]

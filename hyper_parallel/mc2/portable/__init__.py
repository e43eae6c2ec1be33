"""The portable back end: every kernel, as a collective and a computation one after the other, on any device."""

from hyper_parallel.mc2.portable.dense import (  # noqa: F401
    all_gather_matmul,
    all_to_all,
    all_to_all_matmul,
    matmul_all_reduce,
    matmul_all_to_all,
    matmul_reduce_scatter,
)
from hyper_parallel.mc2.portable.experts import (  # noqa: F401
    all_to_all_v_grouped_matmul,
    grouped_matmul_all_to_all_v,
    moe_combine,
    moe_dispatch,
)
from hyper_parallel.mc2.portable.quantised import (  # noqa: F401
    all_gather_quant_matmul,
    all_to_all_quant_matmul,
    all_to_all_v_quant_grouped_matmul,
    quant_grouped_matmul_all_to_all_v,
    quant_matmul_all_reduce,
    quant_matmul_all_to_all,
    quant_matmul_reduce_scatter,
)

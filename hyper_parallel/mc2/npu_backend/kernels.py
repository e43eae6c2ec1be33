"""Every kernel of this back end. Importing it needs no card."""

from hyper_parallel.mc2.npu_backend.dense import (  # noqa: F401
    all_gather_matmul,
    all_to_all_matmul,
    matmul_all_reduce,
    matmul_all_to_all,
    matmul_reduce_scatter,
)
from hyper_parallel.mc2.npu_backend.experts import (  # noqa: F401
    all_to_all_v_grouped_matmul,
    all_to_all_v_quant_grouped_matmul,
    grouped_matmul_all_to_all_v,
    moe_combine,
    moe_dispatch,
    quant_grouped_matmul_all_to_all_v,
)
from hyper_parallel.mc2.npu_backend.quantised import (  # noqa: F401
    all_gather_quant_matmul,
    all_to_all_quant_matmul,
    quant_matmul_all_reduce,
    quant_matmul_all_to_all,
    quant_matmul_reduce_scatter,
)

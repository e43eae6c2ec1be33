"""The layout rules, one family a file. Importing this package registers them."""

from hyper_parallel.core.shard.ops import (  # noqa: F401
    parallel_all_gather_matmul,
    parallel_attention,
    parallel_batched,
    parallel_copy,
    parallel_dims,
    parallel_elementwise,
    parallel_embedding,
    parallel_experts,
    parallel_fused_linear,
    parallel_index,
    parallel_loss,
    parallel_matmul,
    parallel_matmul_reduce_scatter,
    parallel_random,
    parallel_reduce,
    parallel_repeat,
    parallel_reshape,
    parallel_rowwise,
    parallel_slice,
    parallel_table,
)

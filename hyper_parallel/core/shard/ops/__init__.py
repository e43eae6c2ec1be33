"""The layout rules, one family a file. Importing this package registers them."""

from hyper_parallel.core.shard.ops import parallel_all_gather_matmul, parallel_matmul_reduce_scatter  # noqa: F401

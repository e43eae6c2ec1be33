"""Differentiable collectives over a ``torch.distributed`` group.

Each takes and returns plain tensors. Its backward is its adjoint, so the gradient is that of the sum of
all ranks' losses. Pieces may differ in size, and may be empty, where the caller lists the sizes.
"""

from hyper_parallel.collectives.functions import all_gather, all_reduce, all_to_all, reduce_scatter

__all__ = ["all_gather", "all_reduce", "all_to_all", "reduce_scatter"]

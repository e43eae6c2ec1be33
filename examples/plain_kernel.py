"""A correct kernel for MatmulReduceScatter. Start your own from it:

hp-verify precision examples/plain_kernel.py
"""

import torch.distributed as dist

IMPLEMENTS = "matmul_reduce_scatter"


def custom_op(x1, x2, *, group):
    product = (x1.float() @ x2.float()).to(x1.dtype)
    rows = product.new_empty(product.shape[0] // dist.get_world_size(group), product.shape[1])
    dist.reduce_scatter_tensor(rows, product, group=group)
    return rows

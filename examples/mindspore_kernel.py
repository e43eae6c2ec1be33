"""AllGatherMatmul as a ring, in MindSpore, with a backward of its own.

hp-verify precision examples/mindspore_kernel.py
"""

from mindspore import communication, mint, nn, ops
from mindspore.mint import distributed

IMPLEMENTS = "all_gather_matmul"


class Ring(nn.Cell):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def construct(self, x1, x2):
        peers, rank = communication.get_process_group_ranks(self.group), distributed.get_rank(self.group)
        size = len(peers)
        rows = mint.empty((size, *x1.shape), dtype=x1.dtype)
        product = mint.empty((size, x1.shape[0], x2.shape[1]), dtype=x1.dtype)
        rows[rank] = x1
        for step in range(size):
            held, handles = (rank - step) % size, []
            if step < size - 1:
                handles.append(distributed.isend(rows[held], peers[(rank + 1) % size], self.group))
                handles.append(distributed.irecv(rows[(held - 1) % size], peers[rank - 1], self.group))
            product[held] = mint.matmul(rows[held], x2)
            for handle in handles:
                handle.wait()
        return product.reshape(-1, x2.shape[1])

    def bprop(self, x1, x2, product, gradient):
        of_x1 = ops.matmul_reduce_scatter(
            gradient, x2, self.group, distributed.get_world_size(self.group), trans_x2=True
        )
        return of_x1, mint.matmul(ops.AllGather(self.group)(x1).T, gradient)


def custom_op(x1, x2, *, group):
    return Ring(group)(x1, x2)

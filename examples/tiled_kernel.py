"""A correct tiled AllGatherMatmul, with a backward. It multiplies its own rows while the others arrive.

hp-verify precision examples/tiled_kernel.py
"""

import torch
import torch.distributed as dist

IMPLEMENTS = "all_gather_matmul"

TILE_M, TILE_K, TILE_N = 128, 64, 128


def tiled_matmul(a, b):
    """A slice past the end is cut short, which is what a real kernel's masks do."""
    out = a.new_empty(len(a), b.shape[1])
    for m in range(0, len(a), TILE_M):
        for n in range(0, b.shape[1], TILE_N):
            rows, columns = slice(m, m + TILE_M), slice(n, n + TILE_N)
            steps = (slice(k, k + TILE_K) for k in range(0, len(b), TILE_K))
            out[rows, columns] = sum(a[rows, step].float() @ b[step, columns].float() for step in steps)
    return out


class AllGatherMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x1, x2, group):
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        gathered = x1.new_empty(size * len(x1), x1.shape[1])
        transfer = dist.all_gather_into_tensor(gathered, x1.contiguous(), group=group, async_op=True)
        own = tiled_matmul(x1, x2)
        transfer.wait()
        ctx.save_for_backward(gathered, x2)
        ctx.group = group
        return torch.cat(
            [own if peer == rank else tiled_matmul(rows, x2) for peer, rows in enumerate(gathered.chunk(size))]
        )

    @staticmethod
    def backward(ctx, gradient):
        gathered, x2 = ctx.saved_tensors
        partial = tiled_matmul(gradient, x2.t())
        own_rows = partial.new_empty(len(partial) // dist.get_world_size(ctx.group), partial.shape[1])
        dist.reduce_scatter_tensor(own_rows, partial, group=ctx.group)
        return own_rows, tiled_matmul(gathered.t(), gradient), None


def custom_op(x1, x2, *, group):
    return AllGatherMatmul.apply(x1, x2, group)

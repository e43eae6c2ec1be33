"""Two fused matmuls on a (dp, tp) mesh, forward and backward, against one device.

torchrun --nproc-per-node 4 examples/tensor_parallel_mlp.py
"""

import torch

from hyper_parallel import Replicate, Shard, distribute_tensor, init_device_mesh
from hyper_parallel.mc2 import all_gather_matmul, matmul_reduce_scatter


def main():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    tokens, up, down = (torch.randn(*shape, requires_grad=True) for shape in [(8, 6), (6, 10), (10, 6)])

    x = distribute_tensor(tokens, mesh, [Shard(0), Shard(0)])
    w1 = distribute_tensor(up, mesh, [Replicate(), Shard(1)])
    w2 = distribute_tensor(down, mesh, [Replicate(), Shard(0)])
    hidden, _ = all_gather_matmul(x, w1, "tp")
    y = matmul_reduce_scatter(hidden, w2, "tp")
    y.full_tensor().sum().backward()

    (tokens @ up @ down).sum().backward()
    torch.testing.assert_close(w1.grad.full_tensor(), up.grad)
    if mesh.rank == 0:
        print(f"y is {y.placements}; w1.grad is {w1.grad.placements}, and equals the single-device gradient")


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()

"""MindSpore's two fused matmuls, unmodified, on a (dp, tp) mesh: forward and backward, against one device.

HYPER_PARALLEL_PLATFORM=mindspore torchrun --nproc-per-node 4 examples/mindspore_mlp.py
HYPER_PARALLEL_PLATFORM=mindspore msrun --worker_num 4 --local_worker_num 4 examples/mindspore_mlp.py npu
"""

import sys

import mindspore
import numpy as np
from mindspore import Tensor, ops

from hyper_parallel import Replicate, Shard, distribute_tensor, init_device_mesh


def main(device="cpu"):
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("dp", "tp"))
    random = np.random.default_rng(0)
    shapes = [(16, 256), (256, 512), (512, 256)]
    tokens, up, down = (Tensor(random.normal(0, 0.1, shape), mindspore.float16) for shape in shapes)

    def distributed(x, w1, w2):
        hidden, _ = ops.all_gather_matmul(x, w1, mesh.get_group("tp"), 2)
        y = ops.matmul_reduce_scatter(ops.tanh(hidden), w2, mesh.get_group("tp"), 2)
        return y.float().square().sum()

    def one_device(x, w1, w2):
        return (ops.tanh(x @ w1) @ w2).square().sum()

    x = distribute_tensor(tokens, mesh, [Shard(0), Shard(0)])
    w1 = distribute_tensor(up, mesh, [Replicate(), Shard(1)])
    w2 = distribute_tensor(down, mesh, [Replicate(), Shard(0)])
    loss, local_gradient = mindspore.value_and_grad(distributed, 1)(x, w1, w2)
    gradient = w1.wrap_grad(local_gradient)

    expected = mindspore.grad(one_device, 1)(tokens.float(), up.float(), down.float())
    np.testing.assert_allclose(gradient.full_tensor().asnumpy(), expected.asnumpy(), atol=5e-3)
    if mesh.rank == 0:
        print(f"the loss is {loss.placements}; w1's gradient is {gradient.placements}, and equals one device's")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The five fused operators on one device, from their definitions, and a comparison of a back end with them."""

import numpy as np
import torch
import torch.distributed as dist

from hyper_parallel import mc2

MATMULS = ["all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce"]
OPERATORS = [*MATMULS, "reverse_all_to_all", "qkv_all_to_all"]


def golden(name, inputs, rank):
    """A rank's outputs, from every rank's inputs."""
    world = len(inputs)
    if name == "all_gather_matmul":
        gathered = torch.cat([x1 for x1, _ in inputs])
        return [gathered @ inputs[rank][1], gathered]
    if name in MATMULS:
        total = sum(x1 @ x2 for x1, x2 in inputs)
        return [total if name == "matmul_all_reduce" else total.tensor_split(world)[rank]]
    if name == "reverse_all_to_all":
        return [torch.cat([x.tensor_split(world, 0)[rank] for (x,) in inputs], 1)]
    return [torch.cat([each.tensor_split(world, 1)[rank] for each in part], 0) for part in zip(*inputs)]


def integers(shape, seed):
    """Their products and sums are exact in fp32."""
    return torch.randint(-9, 10, shape, generator=torch.Generator().manual_seed(seed)).double()


def inputs_of(name, world, sizes, seed=0):
    """Every rank's inputs. ``sizes`` are those of one rank's block: m, k and n, or S, H and D."""
    a, b, c = sizes
    shapes = {
        "all_gather_matmul": [(a, b), (b, c)],
        "matmul_reduce_scatter": [(world * a, b), (b, c)],
        "matmul_all_reduce": [(a, b), (b, c)],
        "reverse_all_to_all": [(world * a, b, c)],
        "qkv_all_to_all": [(a, world * b, c), *[(a, world * min(b, 1), c)] * 2],
    }[name]
    return [[integers(shape, 99 * seed + 3 * rank + n) for n, shape in enumerate(shapes)] for rank in range(world)]


def call(name, tensors, backend, group=None):
    outputs = getattr(mc2, name)(*tensors, group=group, backend=backend)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def same(actual, expected, dtype):
    """Equal to the exact results, rounded once."""
    assert [each.dtype for each in actual] == [dtype] * len(expected)
    for pair in zip(actual, expected):
        np.testing.assert_array_equal(*(each.to(dtype).cdouble().numpy(force=True) for each in pair), strict=True)


def check(name, backend, sizes, dtype=torch.float32, group=None, seed=0):
    rank = dist.get_rank(group)
    inputs = inputs_of(name, dist.get_world_size(group), sizes, seed)
    same(call(name, [each.to(dtype) for each in inputs[rank]], backend, group), golden(name, inputs, rank), dtype)


def check_gradients(name, backend, sizes, trainable=(0, 1, 2), used=lambda rank, index: True):
    """The loss is the sum of all ranks' own, but for a replicated result, which counts once."""
    rank, world = dist.get_rank(), dist.get_world_size()
    inputs = inputs_of(name, world, sizes)
    for tensors in inputs:
        for index, tensor in enumerate(tensors):
            tensor.requires_grad_(index in trainable)
    mine = [each.detach().float().requires_grad_(each.requires_grad) for each in inputs[rank]]
    replicated = name == "matmul_all_reduce"

    def loss(outputs, rank):
        weights = [integers(each.shape, 7 * rank + index).to(each.dtype) for index, each in enumerate(outputs)]
        return sum((each * weights[index]).sum() for index, each in enumerate(outputs) if used(rank, index))

    sum(loss(golden(name, inputs, each), each) for each in range(1 if replicated else world)).backward()
    loss(call(name, mine, backend), 0 if replicated else rank).backward()
    for actual, expected in zip(mine, inputs[rank]):
        if expected.grad is None:
            assert actual.grad is None or not actual.grad.any()
        else:
            same([actual.grad], [expected.grad], torch.float32)

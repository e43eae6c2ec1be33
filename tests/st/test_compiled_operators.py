"""The fused operators under torch.compile, on real ranks."""

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import Shard, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.verify import run_on_ranks

pytestmark = pytest.mark.usefixtures("warm_server")


def layer(x, up, down, bias, group):
    hidden, gathered = mc2.all_gather_matmul(x.relu(), up, group)
    return mc2.matmul_reduce_scatter(hidden * gathered.sum(-1, keepdim=True), down, group, bias=bias) + x


def exchanges(x, up, down, bias, group):
    heads = mc2.matmul_all_to_all(layer(x, up, down, bias, group), up, group)
    tokens = mc2.reverse_all_to_all(mc2.all_to_all_matmul(heads, down, group)[0], group)
    return mc2.matmul_all_reduce(tokens[..., :2], up[:2], group)


def compiled_as_eager():
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    generator = torch.Generator().manual_seed(0)
    wholes = [torch.randn(shape, generator=generator).double() for shape in [(2, 4, 3), (3, 8), (8, 3), (3,)]]

    def results(function, on_mesh):
        tensors = [distribute_tensor(each, mesh, [Shard(dim)]) for each, dim in zip(wholes, (1, 1, 0))]
        tensors.append(distribute_tensor(wholes[3], mesh, ["None"]))
        tensors = [(each if on_mesh else each.to_local()).requires_grad_() for each in tensors]
        result = function(*tensors, "tp" if on_mesh else dist.group.WORLD)
        result.square().sum().backward()
        return [each.to_local() if on_mesh else each for each in (result, *(each.grad for each in tensors))]

    for function, on_mesh in ((exchanges, False), (layer, True)):
        compiled = torch.compile(function, backend="aot_eager", fullgraph=not on_mesh)
        torch.testing.assert_close(results(compiled, on_mesh), results(function, on_mesh))


def test_compiled_operators_give_the_eager_results_and_gradients():
    run_on_ranks(compiled_as_eager, 2, real=True, timeout=240)

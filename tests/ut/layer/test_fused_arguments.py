"""What the fused rules refuse when they are called directly, as upstream's dispatcher calls them."""

import pytest
import torch

from hyper_parallel import distribute_tensor
from hyper_parallel.core.shard.ops.parallel_ops_register import SHAPE_FUNCTIONS, get_distributed_op
from hyper_parallel.mc2.kernels import unpacked_shape
from tests.helpers import S0, R, numbers, on_mesh


@pytest.mark.parametrize("name", ["AllGatherMatmul", "MatmulReduceScatter"])
def test_a_batch_a_bias_and_unlike_dtypes_are_refused(name):
    def body(mesh):
        rule, weight = get_distributed_op(name), distribute_tensor(numbers(4, 6), mesh, [R])
        rows, batch = (distribute_tensor(numbers(*shape), mesh, [S0]) for shape in ((2, 4), (2, 2, 4)))
        with pytest.raises(ValueError, match="must both be 2-D, not"):
            rule.preprocess((batch, weight, "tp"), {})
        with pytest.raises(ValueError, match="must both be 2-D"):
            rule.infer_layout([batch.layout, weight.layout, False, *[True] * (name == "AllGatherMatmul")])
        with pytest.raises(ValueError, match="bias must be None"):
            rule.preprocess((rows, weight, "tp"), {"bias": torch.ones(6)})
        with pytest.raises(ValueError, match="same dtype"):
            SHAPE_FUNCTIONS[name](rows, distribute_tensor(numbers(4, 6).float(), mesh, [R]), "tp", 2)

    on_mesh((2,), body)


def test_only_a_matrix_of_fp4_pairs_is_unpacked():
    pairs = torch.zeros(3, 4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert unpacked_shape(pairs, -1) == (3, 8) and unpacked_shape(pairs[0], -2) == (4,)

"""Whether a kernel left its input alone."""

from math import inf, nan

import pytest
import torch

from hyper_parallel.verify.checks.kernels.operands import Operand

pytestmark = [
    pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32]),
    pytest.mark.parametrize("layout", ["contiguous", "transposed", "padded", "spaced", "offset"]),
]


def operand_with_another_nan(dtype, layout):
    operand = Operand(torch.tensor([[nan, 0.0], [1.0, inf]], dtype=dtype), layout)
    operand.tensor.view(torch.int32 if dtype == torch.float32 else torch.int16)[0, 0] = -1
    return operand


def test_a_nan_with_other_bits_is_no_change(dtype, layout):
    assert not operand_with_another_nan(dtype, layout).changed()


@pytest.mark.parametrize(("place", "value"), [((0, 0), 0.0), ((0, 1), -0.0), ((0, 1), nan), ((1, 1), nan)])
def test_any_other_difference_is_one(dtype, layout, place, value):
    operand = operand_with_another_nan(dtype, layout)
    operand.tensor[place] = value
    assert operand.changed()

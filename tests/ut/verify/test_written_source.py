"""Values and functions as source, for a script that runs without the verifier."""

import runpy

import pytest
import torch

from hyper_parallel.verify.specs.source import SourceWriter, Unwritable


def read_back(value):
    writer, scope = SourceWriter(), {"torch": torch}
    expression = writer.expression(value)
    exec("\n".join([*writer.imports, *writer.definitions]), scope)
    return eval(expression, scope)


@pytest.mark.parametrize("tensor", [torch.tensor([torch.nan, -torch.inf, 0.1]), torch.ones(0, 3, dtype=torch.int32)])
def test_a_tensor_keeps_its_shape_dtype_and_every_value(tensor):
    torch.testing.assert_close(read_back(tensor), tensor, rtol=0, atol=0, equal_nan=True)


def test_a_device_can_be_passed_as_it_is_written():
    assert torch.ones(1, device=read_back(torch.device("meta"))).is_meta


@pytest.mark.parametrize(
    "line",
    [
        "pair = lambda x: x + x, lambda x: x * x",
        "pair = lambda x: x + 5, lambda x: x + 20",
        "pair = (lambda k: (lambda x: x + k, lambda x: x * k))(5)",
    ],
    ids=["operators", "constants", "closures"],
)
def test_lambdas_on_one_line_are_told_apart(write, line):
    assert [function(5) for function in read_back(runpy.run_path(write(line))["pair"])] == [10, 25]


def test_what_would_be_written_wrongly_is_refused():
    def times(factor):
        return lambda x: x * factor

    with pytest.raises(Unwritable, match="two values are both called factor"):
        read_back([times(2), times(3)])
    with pytest.raises(Unwritable, match="the source of <lambda> cannot be found"):
        read_back(eval("lambda x: x"))

"""``parallelize``, the parallel layers and gradient clipping, on the smallest models that show each case."""

import copy
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hyper_parallel import distribute_tensor, mc2
from hyper_parallel.mc2 import ColumnParallelLinear, RowParallelLinear, parallelize
from tests.helpers import S0, S1, R, mesh_of, numbers, on_mesh

PLAN = {"0": "column", "1": "row"}


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)).double()


class Returns(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(x)


def with_distributed_weight(mesh):
    layer = nn.Linear(4, 4)
    layer.weight = nn.Parameter(distribute_tensor(layer.weight, mesh, [S0]))
    return layer


@pytest.mark.parametrize(
    ("call", "kind", "cause"),
    [
        (lambda mesh: parallelize(mlp(), "tp", PLAN), TypeError, "expected a DeviceMesh"),
        (lambda mesh: parallelize(mlp(), mesh, PLAN, sequence_dim="0"), TypeError, "sequence_dim must be an integer"),
        (lambda mesh: parallelize(mlp(), mesh, list(PLAN.items())), TypeError, "not be a list"),
        (
            lambda mesh: parallelize(parallelize(mlp(), mesh, {"0": "column"}), mesh, {"1": "row"}),
            ValueError,
            "whole plan",
        ),
        (lambda mesh: ColumnParallelLinear(with_distributed_weight(mesh), mesh), TypeError, "a DTensor already"),
        (
            lambda mesh: parallelize(nn.Sequential(Returns(lambda x: {"x": x})), mesh, {"0": "scatter"})(numbers(2, 2)),
            TypeError,
            "cannot scatter the output of Returns, a dict",
        ),
    ],
)
def test_bad_arguments_name_their_cause(call, kind, cause):
    with pytest.raises(kind, match=cause):
        call(mesh_of(2))


@pytest.mark.parametrize("container", [tuple, list])
def test_of_several_outputs_only_the_first_is_scattered(container):
    def body(mesh):
        model = parallelize(nn.Sequential(Returns(lambda x: container([x, "cache"]))), mesh, {"0": "scatter"})
        result = model(numbers(4, 3))
        assert type(result) is container and result[1] == "cache"
        return result[0].to_local()

    assert_close(on_mesh((2,), body), list(numbers(4, 3).chunk(2)))


def test_a_single_vector_has_no_sequence_to_shard():
    single = mlp()

    def body(mesh):
        result = RowParallelLinear(single[1], mesh)(ColumnParallelLinear(single[0], mesh)(numbers(4)))
        scattered = parallelize(nn.Sequential(nn.Identity()), mesh, {"0": "scatter"})(result)
        assert result.placements == scattered.placements == (R,)
        return result.to_local()

    assert_close(on_mesh((2,), body), [single(numbers(4))] * 2)


def test_plain_parameters_are_clipped_together_with_sharded_ones():
    single, gain = mlp(), nn.Parameter(numbers(3))

    def clipped(model, gain, clip):
        (model(numbers(2, 4)).sum()).backward()
        gain.square().sum().backward()
        return clip([*model.parameters(), gain], 0.5), gain.grad, model[0].weight.grad

    def body(mesh):
        norm, plain, sharded = clipped(
            parallelize(copy.deepcopy(single), mesh, PLAN), copy.deepcopy(gain), mc2.clip_grad_norm_
        )
        return norm, plain, sharded.full_tensor()

    assert_close(on_mesh((2,), body), [clipped(single, gain, nn.utils.clip_grad_norm_)] * 2)


def test_clipping_with_no_gradient_gives_zero_and_an_infinite_one_stops_every_rank():
    def body(mesh):
        weight = nn.Parameter(distribute_tensor(torch.ones(2), mesh, [S0]))
        assert mc2.clip_grad_norm_(weight, 1) == 0
        weight.grad = distribute_tensor(torch.tensor([3, torch.inf]), mesh, [S0])
        with pytest.raises(RuntimeError, match="is inf, and cannot be clipped"):
            mc2.clip_grad_norm_(weight, 1, error_if_nonfinite=True)
        return weight.grad.to_local().item()

    assert on_mesh((2,), body) == [3, torch.inf]


def test_a_parameter_that_is_given_no_gradient_keeps_none():
    class Ignores(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: torch.zeros(()))
        backward = staticmethod(lambda ctx, gradient: None)

    weight = parallelize(mlp(), mesh_of(2), PLAN)[0].weight
    Ignores.apply(weight).backward()
    assert weight.grad is None


class Siblings(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.first, self.second, self.between = nn.Linear(4, 6), nn.Linear(4, 6), between

    def forward(self, x):
        x = x * 1
        with torch.set_grad_enabled(self.between != "no grad"):
            first = self.first(x).detach() if self.between == "write" else self.first(x)
        if self.between == "write":
            x.mul_(2)
        return first * self.second(x + 1 if self.between == "another" else x)


@pytest.mark.parametrize(("between", "gathers"), [("nothing", 1), ("write", 2), ("no grad", 2), ("another", 2)])
def test_sibling_columns_share_a_gather_only_of_the_same_values_with_the_same_history(between, gathers):
    single, whole = Siblings(between).double(), numbers(2, 4, 4).requires_grad_()
    expected = single(whole)
    (of_whole,) = torch.autograd.grad(expected.sum(), whole)

    def body(mesh):
        model = parallelize(copy.deepcopy(single), mesh, {"first": "column", "second": "column"})
        x = distribute_tensor(whole.detach(), mesh, [S1]).requires_grad_()
        for _ in range(3):
            with mc2.record_backends() as log:
                y = model(x)
            assert len(log) == gathers
            assert_close((y.full_tensor(), torch.autograd.grad(y.sum(), x)[0].full_tensor()), (expected, of_whole))

    on_mesh((2,), body)


def test_a_registered_back_end_runs_its_kernels_and_the_portable_one_does_the_rest():
    mc2.register_backend("mine", SimpleNamespace(all_gather_matmul=mc2.portable.all_gather_matmul))

    def body(mesh):
        x, weight = (distribute_tensor(numbers(4, 4), mesh, [own]).requires_grad_() for own in (S0, S1))
        with mc2.record_backends() as log, warnings.catch_warnings(record=True):
            mc2.all_gather_matmul(x, weight, backend="mine")[0].sum().backward()
        return [each.backend for each in log]

    try:
        assert on_mesh((2,), body)[0] == ["mine", "portable"]
    finally:
        del mc2.backends.LOADERS["mine"]
    with pytest.raises(ValueError, match="other than 'portable'"):
        mc2.register_backend("ring", None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cpu_with_instructions_for_a_half_type_multiplies_in_it_and_stays_accurate(dtype, monkeypatch):
    monkeypatch.setattr(mc2.steps, "_CPU_MULTIPLIES", {dtype})
    assert mc2.steps.for_matmul(torch.ones(1, dtype=dtype)).dtype == dtype
    x1, x2 = (numbers(*shape).div(2000).to(dtype) for shape in ((3, 2048), (2048, 3)))
    exact = x1.double() @ x2.double()
    assert_close(mc2.steps.matmul(x1, x2).double(), exact, rtol=torch.finfo(dtype).eps, atol=0)


def test_a_one_device_state_may_be_assigned():
    single, x = mlp(), numbers(2, 4)

    def body(mesh):
        model = parallelize(mlp(), mesh, PLAN)
        model.load_state_dict(single.state_dict(), assign=True)
        assert model[0].weight.placements == (S0,)
        assert_close(model(x).full_tensor(), single(x))

    on_mesh((2,), body)

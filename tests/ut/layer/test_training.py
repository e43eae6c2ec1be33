"""The steps of an ordinary training loop on parallel layers, against one device."""

import copy
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

from hyper_parallel import RefusalError, distribute_tensor
from hyper_parallel.mc2 import ColumnParallelLinear, RowParallelLinear, clip_grad_norm_, parallelize
from tests.helpers import S0, S1, R, numbers, on_mesh

PLAN = {"0": "column", "1": "row"}


def planned(single, mesh, **options):
    return parallelize(copy.deepcopy(single), mesh, PLAN, **options)


def copied(single, mesh):
    return copy.deepcopy(planned(single, mesh))


def direct(single, mesh):
    return nn.Sequential(ColumnParallelLinear(single[0], mesh), RowParallelLinear(single[1], mesh))


def with_model(body, shape=(2, 2)):
    torch.manual_seed(0)
    single, x = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 4)).double(), torch.randn(2, 4, 4).double()
    on_mesh(shape, lambda mesh: body(mesh, copy.deepcopy(single), x, distribute_tensor(x, mesh, [S0, S1])))


def trained(model, x, optimizer, clip=lambda parameters: None):
    optimizer, norms = optimizer(model.parameters(), lr=0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        norms.append(clip(model.parameters()))
        optimizer.step()
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()], norms


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [
        (direct, optim.SGD),
        (copied, optim.AdamW),
        (planned, partial(optim.AdamW, foreach=True, amsgrad=True, maximize=True)),
        (planned, partial(optim.SGD, foreach=True, momentum=0.9, weight_decay=0.1, nesterov=True)),
        (planned, partial(optim.RMSprop, foreach=True, centered=True)),
    ],
)
def test_steps_equal_one_devices(make, optimizer):
    def body(mesh, single, whole, x):
        torch.testing.assert_close(trained(make(single, mesh), x, optimizer)[0], trained(single, whole, optimizer)[0])

    with_model(body)


@pytest.mark.parametrize(("order", "reduced"), [(2, True), (1, False), ("inf", True)])
def test_clipping_equals_one_devices(order, reduced):
    def body(mesh, single, whole, x):
        model, limit = planned(single, mesh, reduce_gradients=reduced), {"max_norm": 0.01, "norm_type": order}
        expected = trained(single, whole, optim.SGD, partial(nn.utils.clip_grad_norm_, **limit))
        torch.testing.assert_close(trained(model, x, optim.SGD, partial(clip_grad_norm_, **limit)), expected)

    with_model(body)


def test_what_cannot_work_names_its_cause():
    def body(mesh, single, whole, x):
        with pytest.raises(RefusalError, match=r"mc2\.clip_grad_norm_"):  # layers alone ask for no moves
            trained(direct(single, mesh), x, optim.SGD, partial(nn.utils.clip_grad_norm_, max_norm=1))
        with pytest.raises(ValueError, match=r"under auto_redistribute"):
            scaler, model = torch.amp.GradScaler("cpu"), direct(single, mesh)
            scaler.scale(model(x).sum()).backward()
            scaler.unscale_(optim.SGD(model.parameters()))
        with pytest.raises(ValueError, match="sequence_dim is 5"):
            planned(single, mesh, sequence_dim=5)(x)
        for make in (partial(planned, single), partial(RowParallelLinear, single[1])):
            with pytest.raises(ValueError, match="not 'rnig'"):
                make(mesh, backend="rnig")

    with_model(body, (1, 2))


@pytest.mark.parametrize(("layers", "width", "collectives"), [(3, 4, 1), (33, 2, 2), (1, 400, 2)])
def test_small_gradients_share_a_collective(layers, width, collectives):
    torch.manual_seed(0)
    single, x = nn.Sequential(*[nn.Linear(width, width) for _ in range(layers)]).double(), numbers(4, width)
    (reference := copy.deepcopy(single))(x).sum().backward()

    def body(mesh):
        model = parallelize(copy.deepcopy(single), mesh, {"0": "replicate"})
        loss, get_group = model(distribute_tensor(x, mesh, [S0])).sum(), mesh.get_group
        with mock.patch.object(mesh, "get_group", side_effect=get_group) as asked:
            loss.backward()
        assert {each.grad.placements for each in model.parameters()} == {(R,)}
        assert_close([each.grad.to_local() for each in model.parameters()], [p.grad for p in reference.parameters()])
        return asked.call_count

    assert on_mesh((2,), body) == [collectives] * 2


@pytest.mark.parametrize("early", [True, False])
def test_hooks_on_parameters_see_one_devices_gradients_until_they_are_removed(early):
    def run(model, spread, x):
        def hooked(model):
            before = model[0].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
            return before, model[1].bias.register_post_accumulate_grad_hook(
                lambda bias: seen.append(bias.grad.tolist())
            )

        seen, found = [], []
        handles = early and hooked(model)
        model = spread(model)
        for handle in (*(handles or hooked(model)), None):
            model.zero_grad()
            model(x).sum().backward()
            found.append(model[0].weight.grad)
            handle and handle.remove()
        return found, seen

    def body(mesh):
        spread = partial(parallelize, mesh=mesh, plan={"0": "replicate"})
        found, seen = run(copy.deepcopy(single), spread, distribute_tensor(numbers(4, 2), mesh, [S0]))
        return [each.full_tensor() for each in found], seen

    torch.manual_seed(0)
    single = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).double()
    expected = run(copy.deepcopy(single), lambda model: model, numbers(4, 2) * 1)
    assert not torch.equal(*expected[0][:2]) and len(expected[1]) == 2
    assert_close(on_mesh((2,), body)[0], expected)


def test_a_backward_that_raises_keeps_no_parameter_alive():
    def body(mesh):
        model = parallelize(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), mesh, {"0": "replicate"})
        hidden = model[0](distribute_tensor(numbers(4, 2).float(), mesh, [S0]))
        hidden.register_hook(lambda gradient: {}[0])
        with pytest.raises(KeyError):
            model[1](hidden).sum().backward()
        assert model[1].bias.grad.full_tensor().tolist() == [4, 4]
        return weakref.ref(model[1].bias)

    biases = on_mesh((2,), body)
    gc.collect()
    assert [each() for each in biases] == [None] * 2

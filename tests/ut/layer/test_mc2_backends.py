"""The ring, and how a back end is chosen, declines a call, and is reported."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import distribute_tensor, mc2
from hyper_parallel.mc2 import backends, portable
from hyper_parallel.mc2.kernels import Declined
from hyper_parallel.verify import run_on_ranks
from tests import fused
from tests.helpers import S0, S1, mesh_of, numbers


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("name", fused.MATMULS)
def test_the_ring_and_its_gradients_match_one_device(name, world):
    def body():
        for sizes in [(5, 3, 2), (1, 3, 2), (0, 3, 2), (2, 0, 2)]:
            fused.check(name, "ring", sizes)
        fused.check_gradients(name, "ring", (2, 3, 4))
        fused.check_gradients(name, "ring", (2, 3, 4), trainable=(1,))

    run_on_ranks(body, world)


def narrow_gather(x1, x2, group):
    if x1.shape[1] > 4:
        raise Declined(f"k is {x1.shape[1]}, above 4")
    return portable.all_gather_matmul(x1, x2, group)


@pytest.fixture
def narrow(monkeypatch):
    """The CPU's back end, with one dense kernel that has a limit."""
    kernels = SimpleNamespace(
        all_gather_matmul=narrow_gather, moe_dispatch=portable.moe_dispatch, moe_combine=portable.moe_combine
    )
    monkeypatch.setitem(backends.LOADERS, "narrow", lambda: kernels)
    monkeypatch.setitem(backends.DEVICE_DEFAULTS, "cpu", "narrow")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", mc2.BackendFallbackWarning)
        yield caught


def test_outside_its_limits_a_devices_back_end_falls_back_with_one_warning(narrow):
    def body():
        with mc2.record_backends() as ran:
            for k in (4, 5, 6):
                fused.check("all_gather_matmul", None, (2, k, 3))
        fused.check("all_gather_matmul", None, (2, 4, 3))
        return ran

    for ran in run_on_ranks(body, 2):
        assert [each.backend for each in ran] == ["narrow", "portable", "portable"]
        assert ran[0].fallback is None and "k is 6, above 4" in ran[2].fallback
    assert len(narrow) == 2 and "k is 5, above 4. The portable back end runs instead" in str(narrow[0].message)


def test_a_named_back_end_refuses_but_its_backward_falls_back(narrow):
    def body():
        with pytest.raises(ValueError, match="backend='narrow' cannot run all_gather_matmul: k is 5"):
            fused.check("all_gather_matmul", "narrow", (2, 5, 3))
        with pytest.raises(ValueError, match="no such kernel"):
            fused.check("matmul_all_reduce", "narrow", (2, 3, 3))
        with mc2.record_backends() as ran:
            fused.check_gradients("all_gather_matmul", "narrow", (2, 3, 3))
        assert [each[:2] for each in ran] == [("all_gather_matmul", "narrow"), ("matmul_reduce_scatter", "portable")]

    run_on_ranks(body, 2)


def test_ranks_with_uneven_shards_all_fall_back(narrow):
    def body():
        mesh = mesh_of(2)
        x, w = distribute_tensor(numbers(4, 3), mesh, [S0]), distribute_tensor(numbers(3, 5), mesh, [S1])
        with mc2.record_backends() as ran:
            assert torch.equal(mc2.all_gather_matmul(x, w)[0].full_tensor(), numbers(4, 3) @ numbers(3, 5))
        assert ran[0].backend == "portable" and "uneven" in ran[0].fallback

    run_on_ranks(body, 2)


def test_a_devices_back_end_that_is_not_installed_falls_back(narrow, monkeypatch):
    monkeypatch.setitem(backends.LOADERS, "narrow", lambda: __import__("no_such_package"))
    run_on_ranks(lambda: fused.check("all_gather_matmul", None, (2, 3, 3)), 2)
    assert "no_such_package" in str(narrow[0].message)


def test_another_back_ends_dispatch_is_for_inference_and_training_falls_back(narrow):
    def round_trip(x, **options):
        ids = torch.tensor([[0], [1], [dist.get_rank()]])
        rows, _, _, routing = mc2.moe_dispatch(x, ids, 2, **options)
        return mc2.moe_combine(rows, ids, torch.ones(3, 1), routing), routing.backend

    def body():
        x = torch.ones(3, 2, requires_grad=True)
        assert round_trip(x.detach())[1] == "narrow"
        y, backend = round_trip(x)
        y.sum().backward()
        assert backend == "portable" and torch.equal(x.grad, torch.ones(3, 2))
        with pytest.raises(NotImplementedError, match="moe_combine with narrow is for inference only"):
            round_trip(x, backend="narrow")[0].sum().backward()

    run_on_ranks(body, 2)


def test_plain_tensors_need_a_process_group():
    with pytest.raises(ValueError, match="init_process_group first"):
        mc2.all_gather_matmul(numbers(2, 2), numbers(2, 2))


def test_experts_on_an_axis_of_one_rank_need_no_group():
    rows, experts = numbers(5, 3), numbers(2, 3, 4)
    operands = [distribute_tensor(each, mesh_of(1), [S0]) for each in (rows, experts)]
    result = mc2.grouped_matmul_all_to_all_v(*operands, [2, 3], capacity=5)
    assert torch.equal(result.full_tensor(), torch.cat([rows[:2] @ experts[0], rows[2:] @ experts[1]]))


def test_a_named_back_end_that_is_not_installed_is_an_error(monkeypatch):
    monkeypatch.setitem(backends.LOADERS, "absent", lambda: __import__("no_such_package"))
    route = backends.Route("absent", strict=True)
    with pytest.raises(ImportError, match="no_such_package"):
        route.run("all_gather_matmul", numbers(2, 2), numbers(2, 2), None)

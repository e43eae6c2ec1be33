import copy
import io

import pytest
import torch

from hyper_parallel import DTensor, Partial, StridedShard, collectives, distribute_tensor, init_device_mesh
from hyper_parallel.verify import run_on_ranks
from tests import properties
from tests.helpers import S0, S1, P, R, mesh_of, no_communication, numbers, on_mesh


@pytest.mark.parametrize(
    ("mesh_shape", "placements", "length", "parts"),
    [
        ((2,), [S0], 5, [[0, 1, 2], [3, 4]]),
        ((4,), [S0], 5, [[0, 1], [2, 3], [4], []]),
        ((2, 2), [S0, S0], 5, [[0, 1], [2], [3], [4]]),
        ((2, 2), [StridedShard(0, 2), S0], 5, [[0, 1], [3], [2], [4]]),
        ((3,), [P], 2, [[0, 1], [0, 0], [0, 0]]),
    ],
)
def test_who_holds_what(mesh_shape, placements, length, parts):
    with no_communication():
        held = on_mesh(mesh_shape, lambda mesh: distribute_tensor(torch.arange(length), mesh, placements))
    assert [x.to_local().tolist() for x in held] == parts
    assert {(x.shape, x.numel(), x.size(0), len(x), x.dim()) for x in held} == {((length,), length, length, length, 1)}


@pytest.mark.parametrize("mesh_shape", [(3,), (2, 2), (2, 3), (4, 1), (2, 2, 2), (3, 1, 2)])
def test_any_layout_redistributes_to_any_other(mesh_shape):
    on_mesh(mesh_shape, lambda mesh: properties.redistribution_keeps_the_tensor(mesh, sum(mesh_shape), 120))


def test_partial_all_is_a_logical_and():
    def body(mesh):
        x = DTensor.from_local(torch.tensor([True, mesh.rank != 1, False]), mesh, [Partial("all")])
        return x.redistribute(mesh, [S0]).redistribute(mesh, [Partial("all")]).reduce_partial().to_local().tolist()

    assert on_mesh((3,), body) == [[True, False, False]] * 3


def test_reductions_keep_nan_and_do_not_overflow_on_the_way():
    def body(mesh):
        nan_on_one = torch.tensor([float("nan") if mesh.rank == 1 else 1.0])
        assert DTensor.from_local(nan_on_one, mesh, [Partial("max")]).full_tensor().isnan().all()
        for large in (torch.tensor([60000.0], dtype=torch.float16), torch.tensor([100], dtype=torch.int8)):
            assert torch.equal(distribute_tensor(large, mesh, [Partial("avg")]).full_tensor(), large)

    on_mesh((3,), body)


def test_redistribution_to_another_arrangement_of_the_ranks():
    def body(mesh):
        whole = numbers(5, 3).requires_grad_()
        x = distribute_tensor(whole, mesh, [S0, S1])
        moved = x.redistribute(init_device_mesh("cpu", (4,)), [S0])
        (moved.full_tensor() * whole.detach()).sum().backward()
        assert torch.equal(x.grad.full_tensor(), whole)
        with pytest.raises(ValueError, match="cannot redistribute from ranks"):
            x.redistribute(mesh["tp"], [S0])
        return moved.local_shape[0]

    assert on_mesh((2, 2), body) == [2, 2, 1, 0]


def test_from_local_assumes_even_shards_unless_given_the_shape():
    def body(mesh):
        local = torch.ones(3 - mesh.rank, 2)
        assert DTensor.from_local(local, mesh, [S0], shape=(5, 2)).to_local() is local
        with pytest.raises(ValueError, match="a part of shape"):
            DTensor.from_local(local, mesh, [S0], shape=(9, 2))
        with pytest.raises(ValueError, match="disagree on the global shape"):
            DTensor.from_local(local, mesh, [S0], run_check=True)
        assert DTensor.from_local(torch.ones(3, 2), mesh, [S1], run_check=True).shape == (3, 4)
        return DTensor(torch.ones(3, 2), mesh, [S0]).shape

    assert on_mesh((2,), body) == [(6, 2)] * 2


@pytest.mark.parametrize("placement", [R, S0, P, Partial("max")])
def test_results_never_share_memory_with_their_source(placement):
    def body(mesh):
        whole = numbers(4)
        x = distribute_tensor(whole, mesh, [placement])
        x.full_tensor().zero_()
        x.redistribute(mesh, [Partial("min")]).to_local().zero_()
        assert torch.equal(x.full_tensor(), numbers(4))
        x.to_local().zero_()
        assert torch.equal(whole, numbers(4))

    on_mesh((2,), body)


def test_values_can_be_read_only_from_a_replicated_tensor():
    mesh = mesh_of(2)
    x = distribute_tensor(torch.tensor(2.5), mesh, [R])
    assert (x.item(), float(x), f"{x:.2f}", x.tolist()) == (2.5, 2.5, "2.50", 2.5)
    with pytest.raises(ValueError, match=r"item needs the whole tensor.*Partial.*full_tensor"):
        distribute_tensor(torch.tensor(2.5), mesh, [P]).item()


def test_copying_saving_and_parameters_keep_the_layout():
    x = torch.nn.Parameter(distribute_tensor(numbers(5, 2), mesh_of(2), [S0]))
    saved = io.BytesIO()
    torch.save(x, saved)
    for other in (copy.deepcopy(x), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert isinstance(other, torch.nn.Parameter) and other.requires_grad
        assert (other.shape, other.placements) == ((5, 2), (S0,))
        assert torch.equal(other.to_local(), x.to_local()) and other.data_ptr() != x.data_ptr()
    x.data = distribute_tensor(numbers(5, 2), mesh_of(2), [S1])
    assert x.placements == x.data.placements == (S1,) and "Shard(1)" in f"{x}"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: distribute_tensor(x, x.device_mesh, [R]), "call redistribute"),
        (lambda x: distribute_tensor([1, 2], x.device_mesh, [R]), "takes a torch.Tensor"),
        (lambda x: x.redistribute(x.device_mesh, R), "must be a list"),
        (lambda x: x.redistribute(x.device_mesh, [0]), "not a placement"),
        (lambda x: x.redistribute([R]), "needs the placements"),
        (lambda x: x.redistribute("tp", [R]), "expected a DeviceMesh"),
        (lambda x: setattr(x, "data", numbers(4)), "must be a DTensor"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(TypeError, match=cause):
        call(distribute_tensor(numbers(4), mesh_of(2), [S0]))


@pytest.mark.parametrize("check", [properties.collectives_move_every_dtype, properties.collectives_have_their_adjoints])
def test_collectives(check):
    run_on_ranks(check, 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x, group: collectives.all_reduce(x, group, "median"), "unknown reduction 'median'"),
        (lambda x, group: collectives.all_gather(x, group, 0, [3, 5]), "with 4 for this one"),
        (lambda x, group: collectives.reduce_scatter(x, group, 0, sizes=[1, 2]), "add up to 4"),
    ],
)
def test_a_collective_checks_its_arguments_before_it_sends(call, cause):
    def body(mesh):
        with pytest.raises(ValueError, match=cause):
            call(numbers(4), mesh.get_group())

    with no_communication():
        on_mesh((2,), body)


def test_lists_of_two_lengths_are_not_cut_to_the_shorter():
    x = distribute_tensor(numbers(4), mesh_of(2), [R])
    with pytest.raises(ValueError, match="lists of one length, not 1, 2"):
        torch._foreach_add_([x], [x, x])
    assert torch.equal(x.to_local(), numbers(4))


def test_nothing_runs_on_a_shard_behind_the_dispatchers_back():
    x = distribute_tensor(numbers(4), mesh_of(2), [S0])
    with torch._C.DisableTorchFunctionSubclass(), pytest.raises(NotImplementedError, match="no layout rule applies"):
        x.cumsum(0)

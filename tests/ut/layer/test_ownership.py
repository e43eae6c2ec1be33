"""A pickled DTensor holds one rank's part, and no other rank may take it for its own."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn

from hyper_parallel import DTensor, Partial, RefusalError, distribute_tensor, distributed_operator, mc2
from tests.helpers import ROOT, S0, S1, P, R, mesh_of, numbers, on_mesh

FOREIGN = "holds only rank 0's part, and this is rank 1. Let each rank save and load a file of its own"


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def trained(mesh, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4))
    model = mc2.parallelize(model, mesh, {"0": "column", "1": "row"})
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 4)).full_tensor().square().sum().backward()
    optimizer.step()
    return model, optimizer


def wholes(model, optimizer):
    moments = [state["exp_avg"] for state in optimizer.state.values()]
    return [each.full_tensor() for each in (*model.parameters(), *moments)]


def states(mesh):
    model, optimizer = trained(mesh, 0)
    state = {"model": model.state_dict(), "kept": model.state_dict(keep_vars=True), "optimizer": optimizer.state_dict()}
    return saved(state), wholes(model, optimizer)


LOADS = {
    "copied": lambda model, optimizer, state: model.load_state_dict(state["model"]),
    "assigned": lambda model, optimizer, state: model.load_state_dict(state["model"], assign=True),
    "parameters assigned": lambda model, optimizer, state: model.load_state_dict(state["kept"], assign=True),
    "optimizer": lambda model, optimizer, state: optimizer.load_state_dict(state["optimizer"]),
}


@pytest.mark.parametrize("how", LOADS)
def test_rank_0s_state_is_refused_on_rank_1(how):
    data = on_mesh((2,), states)[0][0]

    def body(mesh):
        model, optimizer = trained(mesh, 1)
        before = model[0].weight.to_local().clone()
        if mesh.rank == 1:
            with pytest.raises(RuntimeError, match=r"holds only rank 0.*s part, and this is rank 1"):
                LOADS[how](model, optimizer, loaded(data))
            assert torch.equal(model[0].weight.to_local(), before)

    on_mesh((2,), body)


@pytest.mark.parametrize("how", ["copied", "assigned", "parameters assigned"])
@pytest.mark.parametrize("files", [(0, 1, 2, 3), (0, 1, 0, 1)], ids=["own", "a replica's"])
def test_a_rank_loads_any_file_that_holds_its_part(how, files):
    written = on_mesh((2, 2), states)

    def body(mesh):
        model, optimizer = trained(mesh, 1)
        for step in ("optimizer", how):
            LOADS[step](model, optimizer, loaded(written[files[mesh.rank]][0]))
        return wholes(model, optimizer)

    torch.testing.assert_close(on_mesh((2, 2), body), [each for _, each in written], rtol=0, atol=0)


USES = [
    lambda x, own: x.full_tensor(),
    lambda x, own: x.reduce_partial(),
    lambda x, own: x.redistribute(own.device_mesh, [R]),
    lambda x, own: own.copy_(x),
    lambda x, own: own + x,
    lambda x, own: x.t(),
    lambda x, own: x.tolist(),
    lambda x, own: x.data,
    lambda x, own: nn.Parameter(x),
    lambda x, own: setattr(own, "data", x),
    lambda x, own: own.__setitem__(..., x),
    lambda x, own: torch.cat([own, x], 1),
    lambda x, own: torch.trace(x),
    lambda x, own: torch._foreach_add_([own], [x]),
    lambda x, own: distributed_operator("neg")(torch.neg)(x),
    lambda x, own: mc2.all_gather_matmul(x, own.T),
    lambda x, own: copy.deepcopy(x) * 2,
    lambda x, own: pickle.loads(pickle.dumps(x)) * 2,
]


@pytest.mark.parametrize("placement", [S0, P, Partial("max")])
def test_every_use_of_another_ranks_part_is_refused(placement):
    data = pickle.dumps(distribute_tensor(numbers(4, 4), mesh_of(2), [placement]))

    def body(mesh):
        x, own = pickle.loads(data), distribute_tensor(numbers(4, 4), mesh, [placement])
        for use in USES if mesh.rank else ():
            for _ in range(3):  # so that dispatch has its shortcuts
                own.clone(), own.t()
            with pytest.raises(RuntimeError, match=FOREIGN):
                use(x, own)
        return own.full_tensor()

    assert torch.equal(on_mesh((2,), body)[1], numbers(4, 4))


def test_another_ranks_part_can_be_looked_at_and_sent_back():
    def body(mesh):
        x = nn.Parameter(distribute_tensor(numbers(5, 2), mesh, [S0]))
        everyones = [None] * 2
        dist.all_gather_object(everyones, x)
        assert torch.equal(torch.cat([each.to_local() for each in everyones]), numbers(5, 2))
        assert all((each.shape, each.placements) == ((5, 2), (S0,)) and "Shard(0)" in repr(each) for each in everyones)
        dist.broadcast_object_list(everyones, src=0)
        if mesh.rank:
            with pytest.raises(RuntimeError, match=FOREIGN):
                everyones[0].full_tensor()
        return everyones[mesh.rank].full_tensor().detach()

    assert all(torch.equal(each, numbers(5, 2)) for each in on_mesh((2,), body, real=True))


def test_a_replicated_tensor_belongs_to_all():
    data = on_mesh((2, 1), lambda mesh: saved(distribute_tensor(numbers(4, 2), mesh, [R, S1])))[1]
    for each in (loaded(data).full_tensor(), *on_mesh((2, 1), lambda mesh: (loaded(data) + 0).full_tensor())):
        assert torch.equal(each, numbers(4, 2))


def test_a_part_from_a_job_of_another_size_is_refused():
    of_two, of_four = (
        on_mesh((size,), lambda mesh: saved(distribute_tensor(numbers(8), mesh, [S0]))) for size in (2, 4)
    )
    with pytest.raises(RuntimeError, match="from a job of 2 ranks, and this job has 1"):
        loaded(of_two[0]).sum()

    def body(mesh, files, error, cause):
        with pytest.raises(error, match=cause):
            distribute_tensor(numbers(8), mesh, [S0]).copy_(loaded(files[mesh.rank % len(files)]))

    on_mesh((2,), lambda mesh: body(mesh, of_four, RuntimeError, "from a job of 4 ranks, and this job has 2"))
    on_mesh((4,), lambda mesh: body(mesh, of_two, (RuntimeError, RefusalError), "torch.distributed.checkpoint"))


def test_files_that_name_no_owner_open_whole():
    def stored(rank):
        return torch.load(ROOT / f"tests/stored/shards-1-rank{rank}.pt", weights_only=False)

    def body(mesh):
        state = stored(mesh.rank)
        model = mc2.parallelize(nn.Sequential(nn.Linear(2, 12)), mesh, {"0": ("column", {"parts": 3})})
        model.load_state_dict(state.pop("model"))
        assert isinstance(state["parameter"], nn.Parameter) and isinstance(state["parameter"], DTensor)
        with pytest.raises(RuntimeError, match="another rank's part"):  # only its size can tell
            stored(1 - mesh.rank)["uneven"].full_tensor()
        return [each.full_tensor().flatten().tolist() for each in (*model.parameters(), *state.values())]

    bias = [-each for each in range(12)]
    assert on_mesh((2,), body) == [[list(range(24)), bias, bias, list(range(5)), [3]]] * 2

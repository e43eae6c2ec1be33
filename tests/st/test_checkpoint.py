"""``torch.distributed.checkpoint`` on real ranks: what one arrangement saves, any other loads."""

import random
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save, torch_save_to_dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

from hyper_parallel import DTensor, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks
from tests.helpers import ROOT, S0, S1, P, R, from_pieces, mesh_of, numbers, random_layout

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module")
def on_four():
    with ForkServer() as server:
        server.preload(__name__)
        jobs = []

        def run(function, *args):
            if not jobs or not jobs[-1].alive:
                jobs.append(ProcessRanks(server, 4))
            return jobs[-1].run(function, *args, timeout=120)

        yield run
        for job in jobs:
            job.close()


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def meshes():
    backwards = init_device_mesh("cpu", (4,), rank_list=[3, 2, 1, 0])
    return [
        mesh_of(4),
        mesh_of(2, 2),
        mesh_of(2, 2),
        mesh_of(2, 2)["tp"],
        mesh_of(2, 2)["dp"],
        mesh_of(4, 1),
        backwards,
    ]


def random_state(layout_seed, value_seed):
    """Tensors whose shapes are always the same, and their whole values."""
    rng, state, wholes = random.Random(layout_seed), {}, {}
    shapes = [(), (1,), (5,), (8,), (0, 3), (3, 0), (1, 1), (5, 3), (2, 7), (3, 2, 5)] * 8
    for number, shape in enumerate(shapes):
        mesh = rng.choice(meshes())
        layout = random_layout(rng, len(shape), mesh.ndim)
        state[f"t{number}"], wholes[f"t{number}"] = from_pieces(shape, *layout, mesh, value_seed + number)
    return state, wholes


def change_layouts(folder):
    state, wholes = random_state(0, 0)
    dcp.save(dict(reversed(state.items())) if dist.get_rank() % 2 else state, checkpoint_id=folder)
    assert_same({name: each.full_tensor() for name, each in state.items()}, wholes)
    for seed in (0, 1, 2):
        other, _ = random_state(seed, 1000)
        placements = [each.placements for each in other.values()]
        dcp.load(other, checkpoint_id=folder)
        assert [each.placements for each in other.values()] == placements
        assert_same({name: each.full_tensor() for name, each in other.items()}, wholes)
    return wholes


def test_any_layout_loads_into_any_other_and_onto_one_device(on_four, tmp_path):
    wholes = on_four(change_layouts, tmp_path / "saved")[0]
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), wholes)


class Conv1D(nn.Module):
    """As transformers' layer of this name, it keeps its weight as (in, out)."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf, self.weight, self.bias = (
            outputs,
            nn.Parameter(torch.randn(inputs, outputs)),
            nn.Parameter(torch.randn(outputs)),
        )

    def forward(self, x):
        return x @ self.weight + self.bias


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(7, 4), nn.LayerNorm(4)
        self.qkv, self.out = nn.Linear(4, 24), nn.Linear(8, 4)
        self.gated, self.down = Conv1D(4, 16), Conv1D(8, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.rand(()))

    def forward(self, tokens):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        gate, up = self.gated(self.norm(self.out(q * k + v))).chunk(2, -1)
        return self.head(self.down(gate.tanh() * up) * self.scale)


PLAN = {"qkv": ("column", {"parts": 3}), "gated": ("column", {"parts": 2}), "out": "row", "down": "row"}
PLAN["head"] = ("column", {"gather_output": True})
OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 0.01),
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=0.1, foreach=True),
}


class Run:
    """A model and its optimizer, in the form that torch's recipe gives them."""

    def __init__(self, mesh_shape, seed, optimizer="AdamW"):
        torch.manual_seed(seed)
        self.model = Model().double()
        if mesh_shape:
            mc2.parallelize(self.model, mesh_of(*mesh_shape), PLAN, sequence_parallel=False)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def train(self, steps):
        for _ in range(steps):
            output = self.model(torch.arange(7))
            output = output.full_tensor() if isinstance(output, DTensor) else output
            output.tanh().square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return output.detach()

    def state_dict(self, **options):
        model, optimizer = states.get_state_dict(self.model, self.optimizer, options=states.StateDictOptions(**options))
        return {"model": model, "optimizer": optimizer}

    def load_state_dict(self, state, **options):
        """Not ``set_state_dict``, which does not wait for rank 0 on a rank whose state is empty."""
        chosen = states.StateDictOptions(**options)
        states.set_model_state_dict(self.model, state["model"], options=chosen)
        states.set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=chosen)


def start(mesh_shape, optimizer, folder):
    run = Run(mesh_shape, 0, optimizer)
    run.train(2)
    dcp.save({"run": run}, checkpoint_id=folder)


def resume(mesh_shape, optimizer, folder):
    run = Run(mesh_shape, 1, optimizer)
    dcp.load({"run": run}, checkpoint_id=folder)
    assert run.model.head.weight is run.model.embed.weight
    return run.train(3)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("first", [(4,), (2, 2), None], ids=str)
def test_training_goes_on_under_any_mesh_or_on_one_device(on_four, tmp_path, first, optimizer):
    on_four(start, first, optimizer, tmp_path) if first else start(first, optimizer, tmp_path)
    outputs = [resume(None, optimizer, tmp_path)]
    for mesh_shape in ((4,), (2, 2)):
        outputs += on_four(resume, mesh_shape, optimizer, tmp_path)
    torch.testing.assert_close(outputs, [Run(None, 0, optimizer).train(5)] * 9)


def save_in_the_background(how, folder):
    options = {
        "default": lambda: {"checkpoint_id": folder},
        "a writer's staging": lambda: {"storage_writer": dcp.FileSystemWriter(folder)},
        "shared memory": lambda: {
            "checkpoint_id": folder,
            "async_stager": DefaultStager(StagingOptions(False, True, False, False)),
        },
        "a process": lambda: {"checkpoint_id": folder, "async_checkpointer_type": AsyncCheckpointerType.PROCESS},
    }[how]()
    mesh, run = mesh_of(2, 2), Run((2, 2), 0)
    state = {"model": run.model.state_dict(), "few": distribute_tensor(numbers(1, 3), mesh, [S0, S1])}
    state |= {
        "pending": distribute_tensor(numbers(3), mesh, [P, S0]),
        "0-d": distribute_tensor(numbers(), mesh, [R, R]),
    }
    saving = dcp.async_save(state, **options)
    for each in (*state.pop("model").values(), *state.values()):
        each.zero_()
    saving.result()


@pytest.mark.parametrize("how", ["default", "a writer's staging", "shared memory", "a process"])
def test_an_asynchronous_save_keeps_the_values_that_it_was_given(on_four, tmp_path, how):
    on_four(save_in_the_background, how, tmp_path / "saved")
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    expected = {"few": numbers(1, 3), "pending": numbers(3), "0-d": numbers()}
    assert_same(torch.load(tmp_path / "whole.pt"), {"model": Run(None, 0).model.state_dict(), **expected})


def through_whole_tensors(from_rank_0):
    run = Run((4,), 0)
    run.train(2)
    state = run.state_dict(full_state_dict=True, cpu_offload=from_rank_0)
    assert bool(state["model"]) == (dist.get_rank() == 0 or not from_rank_0)
    kept = {name: each.clone() for name, each in state["model"].items()}
    other = Run((2, 2), 1)
    other.load_state_dict(state, full_state_dict=True, broadcast_from_rank0=from_rank_0)
    return kept, other.train(3)


@pytest.mark.parametrize("from_rank_0", [False, True])
def test_a_full_state_dict_is_the_one_device_models(on_four, from_rank_0):
    results, single = on_four(through_whole_tensors, from_rank_0), Run(None, 0)
    single.train(2)
    assert {type(each) for each in results[0][0].values()} == {torch.Tensor}
    torch.testing.assert_close(results[0][0], single.model.state_dict())
    torch.testing.assert_close([output for _, output in results], [single.train(3)] * 4)


def load_a_one_device_model(folder):
    outputs = []
    for source in ("torch.load", "checkpoint", "checkpoint into a model without memory"):
        run = Run((2, 2), 1)
        state = torch.load(folder / "whole.pt") if source == "torch.load" else run.model.state_dict()
        if source.endswith("memory"):
            state = {name: each.to("meta") for name, each in state.items()}
        if source != "torch.load":
            dcp.load(state, checkpoint_id=folder / "saved")
        run.model.load_state_dict(state, assign=source.endswith("memory"))
        outputs.append(run.model(torch.arange(7)).full_tensor().detach())
    return outputs


def test_a_one_device_models_weights_load_into_packed_layers(on_four, tmp_path):
    torch.save(Run(None, 0).model.state_dict(), tmp_path / "whole.pt")
    torch_save_to_dcp(tmp_path / "whole.pt", tmp_path / "saved")
    torch.testing.assert_close(on_four(load_a_one_device_model, tmp_path), [[Run(None, 0).train(1)] * 3] * 4)


def refusals(folder):
    warnings.simplefilter("ignore")
    mesh = mesh_of(4)
    x, by_columns = (distribute_tensor(numbers(4, 4), mesh, [placement]) for placement in (S0, S1))
    with pytest.raises(ValueError, match="one rank alone would save only its part"):
        dcp.save({"x": x}, checkpoint_id=folder / "alone", no_dist=True)

    writer = dcp.FileSystemWriter(folder / "packed", serialization_format=SerializationFormat.SAFETENSORS)
    with pytest.raises(ValueError, match="a layer with parts has several"):
        dcp.save(Run((4,), 0).model.state_dict(), storage_writer=writer)

    dcp.save({"x": x}, checkpoint_id=folder / "apart", use_collectives=False)
    dist.barrier()
    again = torch.zeros_like(x)
    dcp.load({"x": again}, checkpoint_id=folder / "apart")
    assert_same(again.full_tensor(), numbers(4, 4))
    with pytest.raises(dcp.CheckpointException, match="lacks some of this rank's part of x"):
        dcp.load({"x": by_columns}, checkpoint_id=folder / "apart")

    dcp.save({"x": x, "norm": x.norm()}, checkpoint_id=folder / "saved")
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load({"x": x.unflatten(1, (2, 2))}, checkpoint_id=folder / "saved")
    with pytest.raises(dcp.CheckpointException, match="load into its reduce_partial"):
        dcp.load({"norm": x.norm()}, checkpoint_id=folder / "saved")
    dcp.load(state := {"norm": (x * 0).norm().reduce_partial()}, checkpoint_id=folder / "saved")
    torch.testing.assert_close(state["norm"].full_tensor(), numbers(4, 4).norm())

    dist.broadcast_object_list(first := [x], src=0)
    with pytest.raises(dcp.CheckpointException, match="holds only rank 0's part"):
        dcp.save({"x": first[0]}, checkpoint_id=folder / "foreign")


def test_what_would_lose_data_is_refused(on_four, tmp_path):
    on_four(refusals, tmp_path)


def test_the_layer_does_not_import_the_library_and_fits_it_once_it_is_imported():
    script = """
import sys, torch
from hyper_parallel import Replicate, distribute_tensor, init_device_mesh
layer = torch.nn.Linear(2, 2)
layer.bias = torch.nn.Parameter(distribute_tensor(torch.ones(2), init_device_mesh("cpu", (2,)), [Replicate()]))
assert "torch.distributed.checkpoint" not in sys.modules
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
print(get_model_state_dict(layer, options=StateDictOptions(full_state_dict=True))["bias"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "tensor([1., 1.])\n", done.stderr

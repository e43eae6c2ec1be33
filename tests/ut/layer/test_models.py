"""The parallel layers, ``parallelize``, and transformers' own models through them, against one device."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
from transformers.pytorch_utils import Conv1D

from examples import train_gpt2
from hyper_parallel import Shard, distribute_tensor
from hyper_parallel.mc2 import ColumnParallelLinear, RowParallelLinear, backends, parallelize, record_backends
from hyper_parallel.verify import checking, run_on_ranks
from tests.helpers import S0, S1, R, mesh_of, on_mesh

TOKENS = torch.randint(19, (2, 6), generator=torch.Generator().manual_seed(0))


def seeded(make, *args, **kwargs):
    """With no bias at zero, where one that counted twice would not show."""
    torch.manual_seed(0)
    model = make(*args, **kwargs).double().eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 4
    return model


def gpt2():
    config = GPT2Config(vocab_size=19, n_positions=8, n_embd=8, n_layer=1, n_head=4, bos_token_id=0, eos_token_id=0)
    return seeded(GPT2LMHeadModel, config)


def assert_same_gradients(model, single, **tolerance):
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in single.named_parameters()]
    for ours, expected in zip(model.parameters(), single.parameters()):
        torch.testing.assert_close(ours.grad.full_tensor().reshape(expected.shape), expected.grad, **tolerance)


def test_gpt2_matches_one_device_in_logits_gradients_and_twenty_steps():
    single = gpt2()
    worst, losses, kernels = run_on_ranks(lambda: train_gpt2.train(copy.deepcopy(single), TOKENS), 4, timeout=240)[0]
    assert set(worst) == {"loss", "logits", "gradients", "weights"}
    assert all(value < 1e-6 for value in worst.values()), worst  # transformers takes the loss in fp32
    assert len(losses) == 20 and losses[-1] < losses[0] and kernels == 4 * 2


def test_the_checking_mode_names_the_seeded_fault_in_gpt2():
    single = gpt2()
    with mock.patch.dict(backends.LOADERS):
        failures = run_on_ranks(train_gpt2.find_fault, 4, single, TOKENS)
    assert len({str(failure) for failure in failures}) == 1
    assert failures[0].module == "transformer.h.0.mlp.c_proj (RowParallelLinear)"
    assert failures[0].file.endswith("modeling_gpt2.py") and "self.c_proj(" in failures[0].finding.details["line"]


def test_the_checking_mode_passes_gpt2_in_training():
    single = gpt2().bfloat16().train()

    def step():
        torch.manual_seed(0)
        model, batch = train_gpt2.distributed(single, TOKENS)
        with checking() as checked:
            model(batch, labels=batch, use_cache=False).loss.backward()
        return checked

    with mock.patch("warnings.warn"):
        checked = run_on_ranks(step, 4, timeout=240)[0]
    assert checked.calls["AllGatherLinear"] == checked.gradients["LinearReduceScatter"] == 2
    assert all("random" in reason for reason in checked.skipped), checked.skipped


@pytest.mark.parametrize("length", [6, 5])
def test_llama_takes_its_own_plan_with_a_tied_and_sharded_vocabulary(length):
    sizes = {"hidden_size": 16, "intermediate_size": 13, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=19, num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    plan = {f"model.{name}": style for name, style in config.base_model_tp_plan.items() if "layers" in name}
    plan |= {"model.embed_tokens": "scatter", "lm_head": ("column", {"gather_output": True})}
    single, tokens = seeded(LlamaForCausalLM, config), TOKENS[:, :length]
    expected = single(tokens, labels=tokens)
    expected.loss.backward()

    def step(mesh):
        model, batch = parallelize(copy.deepcopy(single), mesh, plan), distribute_tensor(tokens, mesh, [S0, R])
        output = model(batch, labels=batch, use_cache=False)
        output.loss.backward()
        assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.placements == (R, S0)
        torch.testing.assert_close(output.logits.full_tensor(), expected.logits)
        assert_same_gradients(model, single, rtol=1e-4, atol=1e-6)

    on_mesh((2, 2), step)


@pytest.mark.parametrize(
    ("shape", "given", "options", "kernels", "placements"),
    [
        ((3, 4, 6), [S0, S1], {}, "all_gather_matmul matmul_reduce_scatter", (S0, S1)),
        ((8, 6), [S0, S0], {}, "all_gather_matmul matmul_reduce_scatter", (S0, S0)),
        ((4, 3, 6), [S1, S0], {"sequence_dim": 0}, "all_gather_matmul matmul_reduce_scatter", (S1, S0)),
        ((3, 4, 6), [S0, Shard(2)], {}, "all_gather_matmul matmul_reduce_scatter", (S0, S1)),
        ((3, 5, 6), [S0, S1], {}, "matmul_all_reduce", (S0, R)),
        ((3, 4, 6), [S0, R], {"sequence_parallel": False}, "matmul_all_reduce", (S0, R)),
        ((3, 4, 6), None, {}, "matmul_reduce_scatter", (R, S1)),
        ((6,), None, {}, "matmul_all_reduce", (R, R)),
    ],
)
def test_an_mlp_equals_one_device_and_accumulates_gradients(shape, given, options, kernels, placements):
    single = seeded(lambda: nn.Sequential(nn.Linear(6, 7), nn.GELU(), Conv1D(5, 7), nn.LayerNorm(5)))
    x = torch.randn(shape, dtype=torch.float64)
    copies = [copy.deepcopy(single) for _ in range(4)]
    (2 * single(x).sin().sum()).backward()

    def steps(mesh):
        model = parallelize(copies[mesh.rank], mesh, {"0": "column", "2": "row"}, **options)
        for _ in range(2):
            with record_backends() as ran:
                y = model(distribute_tensor(x, mesh, given) if given else x)
            assert (" ".join(run.kernel for run in ran), y.placements) == (kernels, placements)
            y.sin().sum().backward()
        torch.testing.assert_close(y.full_tensor(), single(x))
        assert all(each.grad.placements == each.placements for each in model.parameters())
        assert_same_gradients(model, single)

    on_mesh((2, 2), steps)


def test_layers_are_made_from_a_linear_and_leave_it_alone():
    up, down = seeded(nn.Linear, 4, 12), seeded(nn.Linear, 4, 3, bias=False).requires_grad_(False)
    x = torch.randn(2, 4, dtype=torch.float64)

    def use(mesh):
        column, row = ColumnParallelLinear(up, mesh, parts=3), RowParallelLinear(down, mesh, "tp")
        q, k, v = column(distribute_tensor(x, mesh, [S0])).chunk(3, -1)
        torch.testing.assert_close(row(q * k + v).full_tensor(), down(torch.addcmul(*up(x).chunk(3, -1)[::-1])))
        whole = ColumnParallelLinear(up, mesh, parts=3, gather_output=True)(x)
        torch.testing.assert_close(whole.to_local(), up(x))
        assert not row.weight.requires_grad and "4, 3, bias=False" in repr(row)
        with pytest.raises(ValueError, match="3 parts of width 4"):
            column(x).split(6, -1)

    on_mesh((2,), use)


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"upp": "column"}, "names no module of the model; one is 'up'"),
        ({"up": "columns"}, "must be 'column' or 'row'"),
        ({"up": "column", "u*": "row"}, "gives up two styles"),
        ({"up": "column", "norm": "row"}, "norm cannot be row-parallel: expected an nn.Linear"),
        ({"scaled": "row"}, "not Scaled"),
        ({"normed": "row"}, "computes its weight"),
        ({"up": ("column", {"parts": 3})}, "4 output features do not make 3 parts"),
        ({"up": ("row", {"parts": 2})}, "unexpected keyword argument 'parts'"),
        ({"up": "column", "tied": "row"}, "tied.weight is tied to a parameter that the plan shards another way"),
        ({"up": ("column", {"parts": 2})}, "tied.weight is tied to a parameter that the plan cuts into parts"),
    ],
)
def test_a_bad_plan_is_refused_and_changes_nothing(plan, message):
    linear = partial(nn.Linear, 4, 4)
    model = nn.ModuleDict({"up": linear(), "tied": linear(), "norm": nn.LayerNorm(4), "scaled": Scaled(4, 4)})
    model["normed"], model.tied.weight = nn.utils.parametrizations.weight_norm(linear()), model.up.weight
    before = [*model.modules(), *model.parameters()]
    with pytest.raises(ValueError, match=message):
        parallelize(model, mesh_of(2), plan)
    assert list(map(id, before)) == list(map(id, [*model.modules(), *model.parameters()]))

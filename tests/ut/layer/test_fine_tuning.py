"""transformers' models with their own plans, through all that surrounds a training step, against one device."""

import copy
import os
import time
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close

import hyper_parallel
from hyper_parallel import DTensor, RefusalError, auto_redistribute, distribute_tensor, mc2
from hyper_parallel.mc2 import full_state_dict, moves_of, parallelize
from hyper_parallel.verify import run_on_ranks
from tests.helpers import S0, R, mesh_of, on_mesh

MODELS = ["Llama", "Qwen2", "Phi3", "Mixtral"]
IDS = torch.randint(3, 37, (4, 8), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(8) < torch.tensor([[5], [8], [8], [2]])).long()
POSITIONS = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4], list(range(8)), list(range(8)), [0, 1, 0, 1, 2, 3, 0, 1]])
BATCHES = {
    "plain": {"input_ids": IDS, "labels": IDS},
    "padded": {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)},
    "packed": {"input_ids": IDS, "position_ids": POSITIONS, "labels": IDS.masked_fill(POSITIONS == 0, -100)},
}
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


@cache
def single(name, **options):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 37, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    more = {"num_local_experts": 4} if name == "Mixtral" else {}
    config = getattr(transformers, f"{name}Config")(
        **{"num_hidden_layers": 1, "initializer_range": 0.3, "use_cache": False} | sizes | tokens | more | options
    )
    torch.manual_seed(0)
    return getattr(transformers, f"{name}ForCausalLM")(config)


def spread(model, mesh, head=None, **options):
    plan = head and {**model.tp_plan, **model.ep_plan, "lm_head": head}
    return parallelize(copy.deepcopy(model), mesh, plan, **options)


def over_dp(batch, mesh):
    return {name: distribute_tensor(each, mesh, [S0, R]) for name, each in batch.items()}


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def loss_and_gradients(model, batch):
    loss = model(**batch).loss
    loss.backward()
    return loss.item(), {name: whole(each.grad) for name, each in model.named_parameters()}


def assert_one_step(model, batch, shape, make=spread, check=lambda model: None):
    expected = loss_and_gradients(copy.deepcopy(model), batch)

    def step(mesh):
        parallel = make(model, mesh)
        for _ in range(3):  # the third takes every shortcut
            parallel.zero_grad()
            assert_close(loss_and_gradients(parallel, over_dp(batch, mesh)), expected, **CLOSE)
        return check(parallel)

    return on_mesh(shape, step)[0]


def listed(model):
    return [(each.op, each.shape, each.target) for each in moves_of(model)]


@pytest.mark.parametrize("batch", ["padded", "packed"])
@pytest.mark.parametrize("name", MODELS)
def test_each_model_takes_its_own_plans_and_real_batches(name, batch):
    assert_one_step(single(name), BATCHES[batch], (2, 2))


@pytest.mark.parametrize(
    ("name", "config", "shape", "options"),
    [
        ("Llama", {"attn_implementation": "eager", "tie_word_embeddings": True}, (2, 2), {"head": "colwise"}),
        ("Qwen2", {}, (1, 4), {}),
        ("Qwen2", {}, (2, 2), {"sequence_parallel": False}),
        ("Phi3", {"num_key_value_heads": 1}, (1, 3), {"head": "colwise"}),
        ("Mixtral", {"output_router_logits": True}, (2, 2), {"head": "colwise"}),
        ("Mixtral", {"output_router_logits": True}, (1, 4), {"sequence_parallel": False}),
    ],
)
@pytest.mark.parametrize("batch", ["plain", "padded"])
def test_other_heads_meshes_and_options(name, config, shape, options, batch):
    assert_one_step(single(name, **config), BATCHES[batch], shape, partial(spread, **options))


def test_mixtral_runs_on_its_tp_plan_alone_and_with_its_experts_through_the_fused_operators():
    model = single("Mixtral")
    assert_one_step(
        model, BATCHES["plain"], (2, 2), lambda _, mesh: parallelize(copy.deepcopy(model), mesh, model.tp_plan)
    )

    def kernels(mesh):
        parallel = spread(model, mesh)
        with mc2.record_backends() as ran:
            parallel(**BATCHES["plain"])
        return parallel.model.layers[0].mlp.experts.down_proj.local_shape[0], {each.kernel for each in ran}

    experts, ran = on_mesh((1, 2), kernels)[0]
    assert experts == 2 and {"all_to_all_v_grouped_matmul", "grouped_matmul_all_to_all_v"} <= ran


def test_activation_checkpointing_makes_the_same_moves_again():
    def checkpointed(model, mesh):
        parallel = spread(model, mesh)
        parallel.gradient_checkpointing_enable()
        return parallel

    assert_one_step(single("Mixtral"), BATCHES["padded"], (1, 2), checkpointed)


LOSS = ("output", (), (R, R))
MASKING = [("__eq__", (), (R, R)), ("__eq__", (), (R, R)), ("__getitem__", (4, 8), (R, R))]
SOFTMAX = [("cross_entropy", (32, 1), (S0, R))] * 2 + [("cross_entropy", (), (R, R))]
TOKENS = [("view", (4, 8, 16), (S0, S0)), ("add", (4, 8, 16), (S0, S0))]


@pytest.mark.parametrize(
    ("name", "batch", "shape", "head", "moves"),
    [
        ("Llama", "plain", (2, 2), None, [LOSS]),
        ("Phi3", "plain", (2, 2), None, [LOSS]),
        ("Qwen2", "padded", (2, 2), None, [*MASKING, LOSS]),
        ("Llama", "plain", (2, 2), "colwise", [*SOFTMAX, LOSS]),
        ("Llama", "plain", (1, 4), None, [*[("heads", (4, 8, 8), (S0, R))] * 2, LOSS]),
        ("Mixtral", "plain", (2, 2), None, [*TOKENS, LOSS]),
    ],
)
def test_the_standard_plans_make_exactly_these_moves(name, batch, shape, head, moves):
    assert assert_one_step(single(name), BATCHES[batch], shape, partial(spread, head=head), listed) == moves


def test_a_move_has_its_line_and_size_and_none_is_made_outside_the_model():
    def body(mesh):
        model = spread(single("Llama"), mesh, "colwise")
        with auto_redistribute() as moves:
            logits = model(**over_dp(BATCHES["plain"], mesh)).logits
        with pytest.raises(RefusalError, match="needs it whole"):
            logits.softmax(-1)
        assert moves == moves_of(model)
        return moves[0]

    move = on_mesh((1, 2), body)[0]
    assert move.bytes == 32 * 4 and "cross_entropy(" in Path(move.file).read_text().splitlines()[move.line - 1]


@pytest.mark.parametrize(
    ("name", "options"),
    [("Llama", {}), ("Qwen2", {"num_beams": 2}), ("Phi3", {"do_sample": True}), ("Mixtral", {"do_sample": True})],
)
def test_generate_chooses_one_devices_tokens_however_the_ranks_were_seeded(name, options):
    model, options = copy.deepcopy(single(name)).eval(), {"max_new_tokens": 3, "use_cache": True, **options}
    prompt = {"input_ids": IDS, "attention_mask": MASK.flip(1)}
    torch.manual_seed(0)
    expected = model.generate(**prompt, **options)

    def body(mesh):
        parallel = spread(model, mesh, "colwise")
        torch.manual_seed(mesh.rank)
        return parallel.generate(**over_dp(prompt, mesh), **options)

    assert_close(on_mesh((2, 2), body), [expected] * 4)


def trained(model, batch, make, steps=2, scaler=None, autocast=False, spoil=lambda: None):
    optimizer, scaler, figures = make(model.parameters()), scaler or torch.amp.GradScaler("cpu", enabled=False), []
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        spoil()
        scaler.unscale_(optimizer)
        figures += [loss.item(), float(nn.utils.clip_grad_norm_(model.parameters(), 0.5))]
        scaler.step(optimizer)
        scaler.update()
    return figures, {name: whole(each.detach()) for name, each in model.named_parameters()}


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.AdamW, eps=1e-3, fused=True),
        partial(optim.SGD, lr=0.1, momentum=0.9, fused=True),
        partial(optim.AdamW, eps=1e-3, foreach=True),
        optim.Adafactor,
        partial(optim.Adafactor, foreach=True),
        partial(transformers.Adafactor, lr=0.01, relative_step=False),
    ],
)
def test_optimizers_and_torchs_own_clipping(make):
    model, batch = single("Llama"), BATCHES["padded"]
    expected = trained(copy.deepcopy(model), batch, make)

    def body(mesh):
        parallel = spread(model, mesh)
        assert_close(trained(parallel, over_dp(batch, mesh), make), expected, rtol=1e-3, atol=1e-4)
        return listed(parallel)

    moves = on_mesh((2, 2), body)[0]
    assert [op for op, *_ in moves].count("stack") == 1  # all the norms travel together
    matrices = [op for op, shape, _ in moves if sum(size > 1 for size in shape) > 1 and op != "__getitem__"]
    assert not matrices or make.func is transformers.Adafactor  # its state is plain, and so whole


@pytest.mark.parametrize("name", MODELS[1:])
def test_adafactor_on_each_models_own_plan(name):
    model, batch = single(name), BATCHES["plain"]
    expected = trained(copy.deepcopy(model), batch, optim.Adafactor)
    for found in on_mesh((2,), lambda mesh: trained(spread(model, mesh), batch, optim.Adafactor)):
        assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("make", [optim.Adafactor, transformers.Adafactor])
def test_an_optimizer_that_factors_a_weight_refuses_one_in_parts(make):
    def body(mesh):
        model = parallelize(nn.Sequential(nn.Linear(4, 8)), mesh, {"0": ("column", {"parts": 2})})
        sum(model(torch.ones(2, 4))).sum().backward()
        with pytest.raises(NotImplementedError, match="a layer with parts"):
            make(model.parameters()).step()

    on_mesh((2,), body)


@pytest.mark.parametrize("make", [partial(optim.SGD, lr=0.1), partial(optim.SGD, lr=0.1, fused=True)])
def test_under_autocast_an_overflow_on_one_rank_makes_all_skip_the_step(make):
    model, batch, scaler = single("Qwen2"), BATCHES["plain"], partial(torch.amp.GradScaler, "cpu", init_scale=256)
    expected = trained(copy.deepcopy(model), batch, make, scaler=scaler(), autocast=True)

    def body(mesh):
        parallel, own = spread(model, mesh, "colwise"), scaler()
        before = trained(parallel, batch, make, scaler=own, autocast=True)
        assert_close(before, expected, rtol=0.05, atol=0.01)

        def spoil():
            parallel.lm_head.weight.grad.to_local()[0, 0] = torch.inf if mesh.rank else 0

        assert_close(trained(parallel, batch, make, 1, own, True, spoil)[1], before[1], rtol=0, atol=0)
        return own.get_scale()

    assert on_mesh((1, 2), body) == [128, 128]


def resumed_losses(model, folder):
    mesh = mesh_of(1, 2)

    def start():
        parallel = spread(model, mesh).train()
        return parallel, optim.AdamW(parallel.parameters(), lr=0.01)

    def losses(parallel, optimizer):
        found = []
        for _ in range(2):
            found.append(parallel(**BATCHES["padded"]).loss)
            found[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return [each.item() for each in found]

    def state(parallel, optimizer):
        return dict(
            zip(("model", "optimizer"), get_state_dict(parallel, optimizer)), rng=hyper_parallel.get_rng_state()
        )

    first = start()
    losses(*first)
    dcp.save(state(*first), checkpoint_id=f"{folder}/resume")
    expected, second = losses(*first), start()
    hyper_parallel.manual_seed(0)
    dcp.load(stored := state(*second), checkpoint_id=f"{folder}/resume")
    set_state_dict(*second, model_state_dict=stored["model"], optim_state_dict=stored["optimizer"])
    hyper_parallel.set_rng_state(stored["rng"])
    assert losses(*second) == expected

    os.environ["HYPER_PARALLEL_CALL_TIMEOUT"] = "0.5"
    if dist.get_rank() == 0:
        began = time.monotonic()
        with pytest.raises(RuntimeError, match=r"every rank of mesh .* must call model.save_pretrained.*1 of 2"):
            second[0].save_pretrained(folder)
        assert time.monotonic() - began < 30
    del os.environ["HYPER_PARALLEL_CALL_TIMEOUT"]
    dist.barrier()
    second[0].save_pretrained(folder)
    return full_state_dict(second[0])


def test_on_real_ranks_a_run_resumes_with_its_dropout_and_one_rank_cannot_save_alone(tmp_path):
    model = single("Phi3", attention_dropout=0.2, resid_pdrop=0.2)
    state = run_on_ranks(resumed_losses, 2, model, str(tmp_path), real=True, timeout=240)[1]
    assert_close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "config"), [("Qwen2", {"tie_word_embeddings": True}), ("Phi3", {}), ("Mixtral", {})])
def test_what_is_saved_is_the_one_device_model(name, config, tmp_path):
    model = single(name, **config)
    packed = {"model.layers.*.mlp.gate_up_proj": "packed_colwise"} if name == "Phi3" else {}

    def body(mesh):
        parallel = parallelize(copy.deepcopy(model), mesh, {**model.tp_plan, **model.ep_plan, **packed})
        parallel.save_pretrained(tmp_path)
        return full_state_dict(parallel)

    assert_close(on_mesh((1, 2), body), [model.state_dict()] * 2, rtol=0, atol=0)
    assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


def test_saving_says_what_went_wrong_on_every_rank(tmp_path):
    from safetensors.torch import load, save

    (tmp_path / "file").touch()

    def body(mesh):
        model = spread(single("Llama"), mesh)
        with pytest.raises((OSError, RuntimeError), match=r"Not a directory|failed on rank 0"):
            model.save_pretrained(tmp_path / "file" / "model")
        with pytest.raises(ValueError, match="only a part of head"):
            save({"head": model.lm_head.weight})
        assert_close(load(save({"norm": model.model.norm.weight}))["norm"], torch.ones(16))
        if mesh.rank == 0:
            with pytest.raises(RuntimeError, match=r"must call full_state_dict"):
                full_state_dict(model)

    on_mesh((1, 2), body)
    with pytest.raises(TypeError, match="a model from parallelize"):
        moves_of(single("Llama"))
    with pytest.raises(ValueError, match="get_rng_state"):
        hyper_parallel.set_rng_state(torch.get_rng_state())

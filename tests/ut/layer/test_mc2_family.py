"""The fused family as a program uses it. Layout replay and the three layers have the exhaustive cases."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hyper_parallel import RefusalError, Shard, StridedShard, distribute_tensor, mc2
from hyper_parallel.core.shard.ops.fused_rule import FusedRule
from hyper_parallel.verify import run_on_ranks
from tests.helpers import S0, S1, P, R, mesh_of, no_communication, numbers, on_mesh

S2 = Shard(2)
FP4 = getattr(torch, "float4_e2m1fn_x2", None)


def leaves(wholes, mesh, placements):
    return [distribute_tensor(each, mesh, own).requires_grad_() for each, own in zip(wholes, placements)]


def assert_same_training(result, tensors, golden, wholes, **tolerance):
    wholes = [each.clone().requires_grad_() for each in wholes]
    result, expected = result.full_tensor(), golden(*wholes)
    for each in (result, expected):
        (each * (numbers(*each.shape) / each.numel()).to(each.dtype)).sum().backward()
    assert_close(result, expected, **tolerance)
    for tensor, whole in zip(tensors, wholes):
        assert_close(tensor.grad.full_tensor(), whole.grad, **tolerance)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def block(x, up, up_bias, down, down_bias, backend=None):
    hidden = mc2.all_gather_matmul(x, up, "tp", bias=up_bias, gather_output=False, backend=backend)[0]
    return mc2.matmul_reduce_scatter(Square.apply(hidden), down, "tp", bias=down_bias, trans_x2=True, backend=backend)


def whole_block(x, up, up_bias, down, down_bias):
    return F.linear((x @ up + up_bias).square(), down, down_bias)


BLOCK = [numbers(*shape, seed=1).float() / 64 for shape in [(2, 4, 3), (3, 5), (5,), (3, 5), (3,)]]
BLOCK_PLACEMENTS = [[S0, S1], [R, S1], [R, S0], [R, S1], [R, R]]


@pytest.mark.parametrize(
    "function",
    [
        block,
        partial(block, backend="ring"),
        partial(checkpoint, block, use_reentrant=False),
        partial(checkpoint, block, use_reentrant=True),
    ],
    ids=["plain", "ring", "checkpointed", "reentrant"],
)
def test_a_sequence_parallel_block_trains_as_on_one_device(function):
    def body(mesh):
        tensors = leaves(BLOCK, mesh, BLOCK_PLACEMENTS)
        assert_same_training(function(*tensors), tensors, whole_block, BLOCK)

    on_mesh((2, 2), body)


def test_autocast_and_no_grad():
    def body(mesh):
        tensors = leaves(BLOCK, mesh, BLOCK_PLACEMENTS)
        with torch.autocast("cpu", torch.bfloat16):
            result = block(*tensors)
            plain = mc2.matmul_all_reduce(torch.full((1, 600), 1 + 2**-9), torch.ones(600, 1, dtype=torch.float16))
            assert mc2.matmul_all_reduce(numbers(1, 2), numbers(2, 1)).dtype == torch.float64
        assert result.dtype == plain.dtype == torch.bfloat16 and plain.item() == 2400
        assert_same_training(result.float(), tensors, whole_block, BLOCK, rtol=0.03, atol=0.01)
        with torch.no_grad():
            assert not block(*tensors).requires_grad

    on_mesh((2, 2), body)


def test_backward_of_an_all_reduce_does_not_communicate():
    def body(mesh):
        x, w, bias = leaves([numbers(3, 4), numbers(4, 2), numbers(2)], mesh, [[S1], [S0], [R]])
        loss = mc2.matmul_all_reduce(x, w, bias=bias).sum()
        with no_communication() if mesh.rank == 0 else nullcontext():
            loss.backward()
        assert bias.grad.placements == (R,) and bias.grad.tolist() == [3, 3]

    on_mesh((2,), body)


@pytest.mark.parametrize("backend", ["portable", "ring"])
@pytest.mark.parametrize("trainable", [(0, 1, 2), (0,), (1,), (2,)])
def test_the_all_to_alls_around_attention_with_frozen_operands(trainable, backend):
    wholes = [numbers(2, 6, 4), numbers(4, 6, seed=1), numbers(6, 5, seed=2)]

    def body(mesh):
        tensors = [distribute_tensor(each, mesh, [own]) for each, own in zip(wholes, (S1, R, R))]
        copies = [each.clone() for each in wholes]
        for position in trainable:
            tensors[position].requires_grad_(), copies[position].requires_grad_()
        heads = mc2.matmul_all_to_all(tensors[0], tensors[1], backend=backend)
        product, exchanged = mc2.all_to_all_matmul(heads, tensors[2], backend=backend)
        assert (heads.placements, product.placements) == ((S2,), (S1,))
        (product.square().sum() + exchanged.square().sum()).full_tensor().backward()
        hidden = copies[0] @ copies[1]
        ((hidden @ copies[2]).square().sum() + hidden.square().sum()).backward()
        for position in trainable:
            assert torch.equal(tensors[position].grad.full_tensor(), copies[position].grad)

    on_mesh((3,), body)


@pytest.mark.parametrize("tokens", [2, 6, 8], ids=["ranks with no tokens", "uneven", "even"])
def test_a_mixture_of_experts_trains_as_on_one_device(tokens):
    ids = torch.tensor([[0, 3], [3, 2], [0, 3], [2, 0], [3, 0], [0, 2], [3, 2], [0, 3]])[:tokens]  # none for expert 1
    wholes = [numbers(tokens, 3), numbers(tokens, 2, seed=1), numbers(4, 3, 5, seed=2)]

    def golden(x, weights, experts):
        return torch.einsum("th,tk,tkhn->tn", x, weights, experts[ids])

    def body(mesh):
        x, weights, experts = tensors = leaves(wholes, mesh, [[S0, S0], [S0, S0], [R, S0]])
        own_ids = distribute_tensor(ids, mesh, [S0, S0])
        rows, counts, scales, routing = mc2.moe_dispatch(x, own_ids, 4)
        assert scales is None and counts.full_tensor().view(2, 4).sum(0).tolist() == ids.flatten().bincount().tolist()
        local, weight, counts = rows.to_local(), experts.to_local(grad_placements=[P, S0]), counts.to_local().tolist()
        parts = local.split([*counts, len(local) - sum(counts)])
        answers = torch.cat([part @ weight[expert % 2] for expert, part in enumerate(parts)])
        result = mc2.moe_combine(type(x).from_local(answers, mesh, [S0, S0]), own_ids, weights, routing)
        assert_same_training(result, tensors, golden, wholes)

    on_mesh((2, 2), body)


@pytest.mark.parametrize("trainable", [0, 1, 2])
def test_the_grouped_matmuls_there_and_back_with_frozen_operands(trainable):
    sent = [[2, 0, 1, 3], [0, 0, 0, 0]]

    def body():
        rank = dist.get_rank()
        wholes = [numbers(6, 3), numbers(4, 3, 5, seed=1), numbers(4, 5, 2, seed=2)]
        wholes[trainable].requires_grad_()
        own = [wholes[0][: sum(sent[rank])], wholes[1].chunk(2)[rank], wholes[2].chunk(2)[rank]]
        own = [each.detach().requires_grad_(each.requires_grad) for each in own]
        arriving = [count for peer in sent for count in peer[2 * rank : 2 * rank + 2]]
        hidden, arrived = mc2.all_to_all_v_grouped_matmul(own[0], own[1], sent[rank])
        result = mc2.grouped_matmul_all_to_all_v(hidden, own[2], arriving, sent[rank])
        (result.square().sum() + arrived.square().sum()).backward()

        experts = torch.tensor([0, 0, 2, 3, 3, 3])
        expected = torch.einsum("th,thk,tkn->tn", wholes[0], wholes[1][experts], wholes[2][experts])
        (expected.square().sum() + wholes[0].square().sum()).backward()
        assert torch.equal(result, expected[: len(own[0])])
        gradient = wholes[trainable].grad
        assert torch.equal(own[trainable].grad, gradient.chunk(2)[rank] if trainable else gradient[: len(own[0])])

    run_on_ranks(body, 2)


def test_fp4_with_block_scales_on_dtensors():
    """0x21 is (0.5, 1) and 0x7A is (-1, 6)."""
    x = torch.tensor([[0x21, 0x7A, 0x21, 0x21], [0x7A, 0x7A, 0x21, 0x00]], dtype=torch.uint8)
    real = torch.tensor([[0.5, 1, -1, 6, 0.5, 1, 0.5, 1], [-1, 6, -1, 6, 0.5, 1, 0, 0]])
    scale = torch.tensor([[1.0, 2], [4, 0.5]])
    real = real * scale.repeat_interleave(4, 1)

    def body(mesh):
        values = distribute_tensor(x.view(FP4), mesh, [S1])
        scales = distribute_tensor(scale.to(torch.float8_e8m0fnu), mesh, [S1])
        options = {"x1_scale": scales, "x2_scale": scales, "trans_x2": True, "output_dtype": torch.float32}
        for block_size in (4, None):  # without one, each shard has a scale of its own
            result = mc2.quant_matmul_reduce_scatter(values, values, block_size=block_size, **options)
            assert torch.equal(result.full_tensor(), real @ real.T)

    on_mesh((2,), body)


def test_inference_only_forms_raise_on_backward():
    def body():
        x, w, scale = torch.ones(2, 2, dtype=torch.int8), torch.ones(2, 2), torch.ones(1, requires_grad=True)
        sharded = distribute_tensor(w, mesh_of(2), [S0]).requires_grad_()
        for result in [
            mc2.all_gather_quant_matmul(x, x, x1_scale=scale)[0],
            mc2.quant_matmul_all_to_all(x, x, bias=scale.expand(2)),
            mc2.all_gather_quant_matmul(sharded, x)[0],
            mc2.quant_grouped_matmul_all_to_all_v(x, x[None], [1, 1], weight_scale=scale),
            mc2.moe_dispatch(w * scale, torch.tensor([[0], [1]]), 2, quantise=True).scales,
        ]:
            with pytest.raises(NotImplementedError, match="is for inference only"):
                result.sum().backward()
        assert mc2.quant_matmul_all_reduce(x, x).dtype == torch.bfloat16

    run_on_ranks(body, 2)


def test_bad_calls_are_named_on_every_rank():
    def body():
        x, w, ids = torch.ones(4, 4), torch.ones(1, 4, 4), torch.zeros(4, 1, dtype=torch.int64)
        routing = mc2.moe_dispatch(x, ids, 2).routing
        for call, cause in [
            (lambda: mc2.all_gather_matmul(w, x, sequence_dim=2), "sequence_dim must be a dimension"),
            (lambda: mc2.all_gather_matmul(x[0], x), "at least 2-D"),
            (lambda: mc2.matmul_all_reduce(x, x, bias=x), r"bias must have shape \(4,\)"),
            (lambda: mc2.matmul_all_reduce(x, x, bias=1.0), "bias must be a tensor"),
            (lambda: mc2.all_to_all_matmul(x, x), "once 2 ranks' x1 are joined"),
            (lambda: mc2.matmul_all_to_all(x, x[:, :3]), "columns of x2, 3, does not divide"),
            (lambda: mc2.matmul_all_reduce_add_rms_norm(x, x, x[:1], x[0]), "residual and gamma must have"),
            (lambda: mc2.quant_matmul_all_reduce(x, x, x1_scale=x[0]), r"x1_scale \(4,\) does not fit"),
            (lambda: mc2.quant_matmul_all_reduce(x, x, x2_scale=x[:2]), "block_size=None"),
            (lambda: mc2.quant_matmul_all_reduce(x, x, x2_scale=ids), "must be floating point"),
            (lambda: mc2.quant_matmul_all_reduce(x.byte(), x), "view packed FP4"),
            (lambda: mc2.quant_matmul_all_reduce(x, x, block_size=0), "block_size must be"),
            (lambda: mc2.quant_matmul_all_reduce(x, x, output_dtype=torch.int8), "output_dtype must be"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x, x, [2, 2]), r"weight \(experts, k, n\)"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x, w, [4]), "send_counts must be 2 numbers"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x, w, [2, 4]), "not prefix sums"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x, w, [2, 2], [1, 1]), "sends itself"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x, w, [2, 2], capacity=3), "4 rows arrived"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x, w, [2, 2], capacity=-1), "capacity must be"),
            (lambda: mc2.moe_dispatch(x, ids + 2 * dist.get_rank(), 2), r"do not on ranks \[1\]"),
            (lambda: mc2.moe_dispatch(x, ids.expand(4, 2), 2), "differ within a row"),
            (lambda: mc2.moe_dispatch(x, ids, 3), "experts, 3, does not divide"),
            (lambda: mc2.moe_dispatch(x, ids, 0), "num_experts must be"),
            (lambda: mc2.moe_dispatch(x, ids[:2], 2), r"expert_ids \(tokens, K\)"),
            (lambda: mc2.moe_dispatch(x, x, 2), "int32 or int64"),
            (lambda: mc2.moe_combine(x, ids, x, routing), "weights both"),
            (lambda: mc2.moe_combine(x, ids[:2], x[:2, :1], routing), "combine got 2 expert ids"),
            (
                lambda: mc2.moe_combine(x.repeat(2, 1), 1 - ids, x[:, :1], routing),
                "differ from those of the moe_dispatch",
            ),
            (lambda: mc2.matmul_all_reduce(x.char(), x.char()), "cannot hold their product"),
            (lambda: mc2.all_gather_matmul(x.char(), x.char()), "cannot hold their product"),
            (lambda: mc2.matmul_reduce_scatter(x.char(), x.char()), "cannot hold their product"),
            (lambda: mc2.all_to_all_v_grouped_matmul(x.char(), w.char(), [2, 2]), "cannot hold their product"),
            (lambda: mc2.moe_combine(ids, ids, x[:, :1], routing), "apply their scales"),
            (lambda: mc2.moe_combine(x, ids, x[:, :1], None), "that moe_dispatch returned"),
        ]:
            with pytest.raises((ValueError, TypeError), match=cause):
                call()

    run_on_ranks(body, 2)


def test_refusals_name_their_cause_before_any_communication():
    def body(mesh):
        def on(*placements, shape=(8, 8), dtype=torch.float32):
            return distribute_tensor(torch.zeros(shape, dtype=dtype), mesh, placements)

        rows, depth, whole, vector = on(R, S0), on(R, S1), on(R, R), on(R, R, shape=(8,))
        ids, experts = on(R, S0, shape=(8, 2), dtype=torch.int64), on(R, S0, shape=(2, 8, 8))
        pairs, norm = on(R, S1, shape=(8, 3), dtype=FP4), mc2.matmul_all_reduce_add_rms_norm
        for call, cause in [
            (lambda: mc2.matmul_all_reduce(on(P, S1), rows), "x1 has Partial status"),
            (lambda: mc2.matmul_all_reduce(depth, rows, "dp"), "must shard k"),
            (lambda: mc2.matmul_all_reduce(on(S0, S1), on(S1, S0)), r"\(dp\) would shard two dimensions"),
            (lambda: mc2.all_gather_matmul(rows, depth, bias=vector), "bias must be sharded.*It is valid after"),
            (lambda: mc2.all_gather_matmul(rows, whole, "tp", 4, bias=vector), "world_size is 4"),
            (lambda: mc2.matmul_all_to_all(on(StridedShard(0, 2), S0), whole, "tp"), "innermost axis"),
            (lambda: mc2.all_to_all_matmul(on(R, S1, shape=(3, 8)), whole), "3 rows of x1 do not divide"),
            (lambda: mc2.all_to_all_matmul(rows, whole, "tp"), "must shard columns of x1"),
            (lambda: norm(on(S1, S1), on(S0, S0), whole, vector), "only the group may shard k"),
            (lambda: mc2.quant_matmul_all_reduce(pairs, on(R, S0, shape=(6, 8))), "3 pairs along x1's k"),
            (lambda: mc2.quant_matmul_all_to_all(rows, whole, x1_scale=on(R, R, shape=(8, 1))), "sharded as x1's"),
            (
                lambda: mc2.quant_matmul_all_reduce(depth, rows, x1_scale=on(R, S1, shape=(8, 3)), block_size=3),
                "blocks",
            ),
            (lambda: mc2.all_to_all_v_grouped_matmul(rows, experts, [2, 2]), "give capacity"),
            (lambda: mc2.moe_dispatch(on(S1, S0), ids, 2, quantise=True), "no axis may shard H"),
            (lambda: mc2.moe_dispatch(rows, on(S1, S0, shape=(8, 2), dtype=torch.int64), 2), "must be whole"),
        ]:
            with pytest.raises(RefusalError, match=cause):
                call()

    with no_communication():
        on_mesh((2, 2), body)


def test_a_fused_rule_must_say_what_its_outputs_are():
    with pytest.raises(NotImplementedError, match="FusedRule must say"):
        FusedRule("Mine").outputs(None)


def test_a_combine_with_a_norm_refuses_tokens_that_are_split():
    def program(mesh):
        x = distribute_tensor(numbers(4, 6), mesh, [S0, S1])
        ids = distribute_tensor(torch.tensor([[0], [3], [1], [2]]), mesh, [S0, R])
        weights, gamma = (
            distribute_tensor(numbers(4, 1), mesh, [S0, R]),
            distribute_tensor(numbers(6), mesh, [R, S0]),
        )
        rows, _, _, routing = mc2.moe_dispatch(x, ids, 4, "dp")
        with pytest.raises(RefusalError, match="the norm needs each token whole"):
            mc2.moe_combine_add_rms_norm(rows, ids, weights, x, gamma, routing, "dp")

    on_mesh((2, 2), program)

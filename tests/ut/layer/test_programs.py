"""What single calls cannot show: operators in sequence, in place, at random, and under an optimizer."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hyper_parallel
from examples.train_transformer import train
from hyper_parallel import DistributedOp, DTensor, Partial, RefusalError, distribute_tensor
from hyper_parallel.core.dtensor import random
from hyper_parallel.verify import run_on_ranks
from tests.helpers import S0, S1, P, R, mesh_of, no_communication, numbers, on_mesh


def test_a_transformer_trains_as_on_one_device():
    losses = run_on_ranks(train, 4)[3]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("program", "whole", "answer"),
    [
        (lambda x: x.sum() + 10, torch.arange(10), 55),
        (lambda x: x.mean(), torch.arange(12.0).reshape(3, 4), 5.5),
        (lambda x: 1 - x.sum() * 2, torch.arange(5), -19),
        (lambda x: (-x.max() + 1).exp(), torch.tensor([1.0]), 1),
        (lambda x: x.norm(), torch.tensor([3.0, 0.0, 4.0]), 5),
        (lambda x: x.sum(()), torch.arange(6).reshape(3, 2), 15),
        (lambda x: (x > 2).any(), torch.arange(4), True),
        (lambda x: x.T.mT[:, np.int64(1)].sum(axis=0) * np.float32(2), torch.arange(6).reshape(3, 2), 18),
    ],
)
def test_the_single_device_answer_needs_no_communication_until_it_is_read(program, whole, answer):
    def body(mesh):
        return program(distribute_tensor(whole, mesh, [S0]))

    with no_communication():
        on_mesh((2,), body)
    assert on_mesh((2,), lambda mesh: body(mesh).full_tensor().item()) == [answer] * 2


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (lambda x: x.argmax(), r"needs it whole. It is valid after args\[0\].redistribute\(mesh, \[Replicate\(\)\]\)"),
        (lambda x: x.sum(0).max(), r"Partial status \(sum\) on axis 'tp'"),
        (lambda x: x + x.T, "do not correspond"),
        (lambda x: x + torch.ones(2, 4), "shapes do not match"),
        (lambda x: x @ torch.ones(1, 4), "cannot be multiplied"),
        (lambda x: torch.cat([x, torch.ones(1, 2)], 1), "do not match"),
        (lambda x: x.T.reshape(-1), "are not blocks"),
        (lambda x: x.reshape(3, -1), "does not fit 16 elements"),
        (lambda x: x.sum(2), "out of range"),
        (lambda x: x[x > 0], "for a mask use where"),
        (lambda x: torch.where(x > 0), "depends on every rank's values"),
        (lambda x: torch.zeros(4, 4).add_(x), "cannot be written in place"),
        (lambda x: x.new_zeros(4).add_(x.sum(0)), "cannot be written in place"),
        (lambda x: torch.add(x, x, out=x), "out= is not supported"),
        (lambda x: x.view(torch.int64), "expected integers"),
        (lambda x: torch.mm(x, x, out_dtype=torch.float32), "not supported"),
        (lambda x: torch.zeros_like(x, requires_grad=True), "requires_grad_"),
        (lambda x: F.embedding(torch.tensor([0]), x, max_norm=1.0), "max_norm"),
    ],
)
def test_every_rank_gives_the_same_refusal(program, cause):
    def body(mesh):
        with pytest.raises(RefusalError, match=cause) as caught:
            program(distribute_tensor(numbers(4, 4), mesh, [S0]))
        return str(caught.value)

    with no_communication():
        assert len(set(on_mesh((3,), body))) == 1


def test_a_repeated_call_follows_every_change_to_its_inputs():
    mesh = mesh_of(2)
    x, y = (distribute_tensor(numbers(4, 4, seed=seed), mesh, [R]) for seed in (0, 1))
    for _ in range(4):
        result = (x @ y).transpose(0, 1).transpose(1, 1)
        assert torch.equal(result.to_local(), (numbers(4, 4) @ numbers(4, 4, seed=1)).T) and result.placements == (R,)
        result.layout.set_partial_by_dev_axis("tp", "max")
    x.layout.partial[0] = "sum"
    assert [(x @ y).placements for _ in range(3)] == [(P,)] * 3
    x.data = distribute_tensor(numbers(6, 4), mesh, [R])
    assert [(x @ y).shape for _ in range(3)] == [(6, 4)] * 3
    assert (x.requires_grad_() @ y).requires_grad

    class Refuses(DistributedOp):
        def infer_layout(self, layouts, extra_args):
            raise ValueError("replaced")

    Refuses("matmul")
    with pytest.raises(RefusalError, match="replaced"):
        x.detach() @ y


def test_in_place_operators_keep_their_tensor_and_their_gradient():
    def program(x):
        y = x * 2
        assert y.add_(x).mul_(3) is y and F.relu(y, inplace=True) is y
        z = torch.zeros_like(x)
        z += y.view(5, 2, 2).clone().view(5, 4).neg_()
        return z

    def body(mesh):
        whole = numbers(5, 4).requires_grad_()
        x = distribute_tensor(whole, mesh, [S0])
        (program(x).full_tensor().sum() + program(whole).sum()).backward()
        assert torch.equal(x.grad.full_tensor(), whole.grad)

    on_mesh((2,), body)


def test_a_write_through_a_view_never_gives_a_wrong_gradient():
    x = distribute_tensor(numbers(4, 2), mesh_of(2), [S0]).requires_grad_()
    y = x * 2
    y[:, 0].mul_(3)
    with pytest.raises(NotImplementedError, match="changed in place through another view"):
        y.sum()
    with pytest.raises(RuntimeError, match="leaf"):
        x.mul_(2)


def test_two_gradients_never_share_memory():
    x, y = (distribute_tensor(numbers(2), mesh_of(2), [R]).requires_grad_() for _ in range(2))
    (x + y).sum().backward()
    x.grad.mul_(5)
    assert (x.grad.tolist(), y.grad.tolist()) == ([5, 5], [1, 1])


def test_modules_convert_with_their_dtensor_parameters():
    layer = torch.nn.Linear(2, 4, bias=False)
    layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight, mesh_of(2), [S0]))
    result = layer.double()(torch.ones(3, 2, dtype=torch.float64))
    result.sum().backward()
    assert (result.dtype, result.placements, layer.weight.grad.dtype) == (torch.float64, (S1,), torch.float64)
    with torch.autocast("cpu"):
        assert layer.float()(torch.ones(3, 2)).dtype == torch.bfloat16


def test_dropout_agrees_on_replicas_and_differs_on_shards_calls_and_seeds():
    def body(mesh):
        torch.manual_seed(mesh.rank)
        x = distribute_tensor(torch.ones(2, 400), mesh, [S0, R])
        masks = [F.dropout(x, 0.25).to_local() for _ in range(2)]
        for seed in (1, 1, 2):
            hyper_parallel.manual_seed(seed)
            masks.append(F.dropout(x, 0.25).to_local())
        assert all(0.15 < (mask == 0).double().mean() < 0.35 for mask in masks)
        return [tuple(mask.flatten().tolist()) for mask in masks]

    with no_communication():
        masks = on_mesh((2, 2), body)
    assert masks[0] == masks[1] and masks[2] == masks[3] and not set(masks[0]) & set(masks[2])
    assert len(set(masks[0])) == 4 and masks[0][2] == masks[0][3]


def test_checkpointing_draws_the_same_mask_again():
    def body(mesh):
        x = distribute_tensor(torch.ones(64), mesh, [S0]).requires_grad_()
        y = checkpoint(lambda x: F.dropout(x * 1, 0.5).square(), x, use_reentrant=False)
        F.dropout(x)
        y.sum().backward()
        assert torch.equal(x.grad.to_local(), 2 * y.detach().to_local())

    on_mesh((2,), body)


def test_attention_dropout_agrees_on_replicas():
    def body(mesh):
        torch.manual_seed(mesh.rank)
        q = distribute_tensor(numbers(2, 8, 4) / 64, mesh, [S0, R])
        dropped, plain = (F.scaled_dot_product_attention(q, q, q, dropout_p=p).to_local() for p in (0.5, 0.0))
        assert not torch.equal(dropped, plain)
        return dropped.tolist()

    results = on_mesh((2, 2), body)
    assert results[0] == results[1] != results[2] == results[3]


def test_a_mean_loss_counts_the_targets_of_every_rank():
    scores, targets = numbers(5, 3) / 8, torch.tensor([-100, -100, -100, 2, 0])

    def body(mesh):
        x = distribute_tensor(scores, mesh, [S0]).requires_grad_()
        loss = F.cross_entropy(x, distribute_tensor(targets, mesh, [S0])) / 4
        assert loss.placements == (Partial("weighted"),)
        with pytest.raises(RefusalError, match="Partial status"):
            loss + loss
        with pytest.raises(ValueError, match="only an operator can leave"):
            x.redistribute(mesh, [Partial("weighted")])
        with pytest.raises(ValueError, match="needs a weight"):
            DTensor.from_local(torch.ones(()), mesh, loss.placements)
        loss.backward()
        return loss.detach().full_tensor(), x.grad.full_tensor()

    whole = scores.clone().requires_grad_()
    expected = F.cross_entropy(whole, targets) / 4
    expected.backward()
    assert_close(on_mesh((2,), body), [(expected.detach(), whole.grad)] * 2)


def test_an_index_outside_a_sharded_vocabulary_is_an_error_on_every_rank():
    def body(mesh):
        for index in (-1, 3):
            with pytest.raises(IndexError):
                F.embedding(torch.tensor([0, index]), distribute_tensor(numbers(3, 2), mesh, [S0]))

    on_mesh((4,), body)


def same_as_one_device(program, *wholes, placement=S0, ranks=2):
    """The program's result, its inputs afterwards, and their gradients."""

    def everything(tensors):
        result = program(*tensors)
        if result.requires_grad:
            (result.sum() if result.ndim else result).backward()
        return [result, *tensors, *(tensor.grad for tensor in tensors)]

    def body(mesh):
        found = everything([distribute_tensor(whole, mesh, [placement]) for whole in wholes])
        return [tensor if tensor is None else tensor.full_tensor() for tensor in found]

    expected = everything([whole.detach().clone().requires_grad_(whole.requires_grad) for whole in wholes])
    assert_close(on_mesh((ranks,), body), [expected] * ranks, equal_nan=True)


@pytest.mark.parametrize("rows", [2, 3, 4])
@pytest.mark.parametrize(
    "copy_or_view",
    [
        lambda x: x.contiguous(),
        lambda x: x[:, :2].contiguous(),
        lambda x: x.T.contiguous(),
        lambda x: x.unflatten(1, (2, 2)).transpose(1, 2).flatten(1),
        lambda x: x[:, :2].reshape(-1, 1, 2),
        lambda x: x.unflatten(1, (2, 2)).flatten(1),
    ],
)
def test_what_one_device_copies_every_rank_copies_however_short_its_shard(copy_or_view, rows):
    same_as_one_device(lambda x: copy_or_view(x).add_(100), numbers(rows, 4))
    flags = on_mesh((2,), lambda mesh: distribute_tensor(numbers(rows, 4), mesh, [S0])[:, :2].is_contiguous())
    assert flags == [False, False]


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x.max() - 1,
        lambda x: -x.max(),
        lambda x: x.min().int(),
        lambda x: x.float().min().long(),
        lambda x: F.dropout(x.float().max(), 1.0),
        lambda x: x.sum(0, dtype=torch.uint8).float(),
        lambda x: x.float().sum(0, keepdim=True).sum(dtype=torch.int64),
        lambda x: x.float().sum() / 0,
        lambda x: x.float().sum() * torch.inf,
    ],
)
def test_a_pending_reduction_stops_where_a_piece_could_overflow(program):
    with pytest.raises(RefusalError, match="Partial status"):
        program(distribute_tensor(torch.tensor([3, 7, 5]), mesh_of(4), [S0]))


@pytest.mark.parametrize(
    ("program", "wholes"),
    [
        (lambda x: x.max(), [torch.tensor([1, torch.nan, 2, 3])]),
        (lambda x: x.amax() * 2 + 1, [torch.tensor([3.0, 3, 1, 3])]),
        (lambda x: (x * 1j).abs().mH, [numbers(3, 2)]),
        (lambda x, w: x.type_as(w), [numbers(4), numbers(4)]),
        (lambda x: F.normalize(x, dim=1), [numbers(3, 2)]),
        (lambda x: F.cross_entropy(x / 8, x.detach().argmin(1)) + x.new_ones(()), [numbers(5, 3)]),
    ],
)
def test_gradients_at_the_edges(program, wholes):
    same_as_one_device(program, *[whole.requires_grad_() for whole in wholes])


def test_a_replicated_term_beside_a_pending_mean_gets_its_gradient_once():
    def body(mesh):
        term = distribute_tensor(torch.tensor(2.0), mesh, [R]).requires_grad_()
        scores, targets = (distribute_tensor(whole, mesh, [S0]) for whole in (torch.ones(4, 3), torch.arange(4) % 3))
        (F.cross_entropy(scores, targets) + term.square()).backward()
        return term.grad.full_tensor().item()

    assert on_mesh((3,), body) == [4] * 3


def test_a_write_through_a_view_of_a_constant_is_noticed_too():
    x = distribute_tensor(numbers(4, 2), mesh_of(2), [S0]).requires_grad_()
    for use in (torch.sum, DTensor.to_local):
        out = torch.zeros_like(x)
        out[:, 0].add_(x[:, 1])
        with pytest.raises(NotImplementedError, match="through another view"):
            use(out)
    with pytest.raises(RuntimeError, match="leaf"):
        x.add_(1)
    assert torch.equal(x.to_local(), numbers(4, 2)[:2])


def test_a_gradient_accumulates_into_the_memory_that_it_has():
    x, bucket = (
        distribute_tensor(numbers(4, 2), mesh_of(2), [S0]).requires_grad_(),
        distribute_tensor(numbers(8) * 0, mesh_of(2), [S0]),
    )
    x.grad = bucket.view(4, 2)
    (x * 2).sum().backward()
    assert bucket.to_local().tolist() == [2] * 4


def test_replicas_agree_when_only_one_rank_reseeds():
    def body(mesh):
        x = distribute_tensor(torch.ones(64), mesh, [R])
        for seed in (mesh.rank, 0):
            torch.manual_seed(seed)
            mask = F.dropout(x)
        return mask.tolist()

    first, second = on_mesh((2,), body)
    assert first == second


def test_torchs_own_layers_run_and_initialise():
    def body(mesh):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
        whole = torch.randn(3, 4, 8)
        expected = layer(whole)
        for module in layer.modules():
            for name, parameter in module.named_parameters(recurse=False):
                setattr(module, name, torch.nn.Parameter(distribute_tensor(parameter, mesh, [R])))
        assert_close(layer(distribute_tensor(whole, mesh, [R])).full_tensor(), expected)
        torch.manual_seed(mesh.rank)
        before = layer.linear1.weight.tolist()
        layer.linear1.reset_parameters()
        assert layer.linear1.weight.tolist() != before
        return layer.linear1.weight.tolist()

    first, second = on_mesh((2,), body)
    assert first == second


def test_dropout_agrees_on_replicas_whose_memory_is_in_another_order():
    def body(mesh):
        local = torch.ones(8, 8).T if mesh.rank else torch.ones(8, 8)
        x = DTensor.from_local(local, mesh, [R])
        return F.dropout(x).tolist(), F.dropout(x, inplace=True) is x, x.tolist()

    first, second = on_mesh((2,), body)
    assert first == second and first[1] and 0 in first[2][0] + first[2][1] + first[2][2]


def test_ranks_agree_on_contiguity_when_the_memory_format_is_named():
    def answers(x):
        formats = (torch.contiguous_format, torch.channels_last)
        return [each.is_contiguous(memory_format=format) for each in (x, x[:, :2]) for format in formats]

    whole = numbers(3, 4, 2, 2)  # the second rank has one row, which is contiguous however it is cut
    assert on_mesh((2,), lambda mesh: answers(distribute_tensor(whole, mesh, [S0]))) == [answers(whole)] * 2


def test_only_the_latest_draws_are_remembered_for_checkpointing(monkeypatch):
    monkeypatch.setattr(random, "_REMEMBERED", 2)

    def body(mesh):
        first = [random.next_seed(mesh, token, False, ()) for token in range(3)]
        return [random.next_seed(mesh, token, True, ()) == first[token] for token in (2, 1, 0)]

    assert on_mesh((1,), body) == [[True, True, False]]

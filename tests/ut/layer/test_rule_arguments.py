"""The built-in rules and odd arguments: an error where torch has one, a refusal where a shard would not do."""

import pytest
import torch
import torch.nn.functional as F

from hyper_parallel import RefusalError, distribute_tensor
from hyper_parallel.core.shard.ops.factors.rule import FactorRule
from tests.helpers import S0, R, from_pieces, mesh_of, numbers, on_mesh

WHOLE = numbers(4, 6)
INDICES = torch.tensor([0, 2, 1, 0])


def refusal(call):
    with pytest.raises(RefusalError) as caught:
        call(distribute_tensor(WHOLE, mesh_of(2), [S0]))
    return str(caught.value)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: torch.addmm(numbers(1, 4, 4), x, numbers(6, 4)), "expected a tensor of 2 dimensions"),
        (lambda x: torch.bmm(x[:, None], torch.ones(1, 6, 2).double()), "differ in their batch"),
        (lambda x: x.__rmatmul__(2) + 0, "both factors must be tensors"),
        (lambda x: torch.einsum("ij,jk", x), "names 2 operands, and 1 were given"),
        (lambda x: torch.einsum("ij->ik", x), "a subscript that no operand has"),
        (lambda x: x[:, 0].tril(), "at least 2 dimensions"),
        (lambda x: x.movedim((0, 1), (1, 1)), "each once"),
        (lambda x: x.permute(0, 0), "each of the 2 dimensions once"),
        (lambda x: x.unsqueeze(3), "out of range for a result of 3 dimensions"),
        (lambda x: x.expand(4, 12), "cannot be expanded to (4, 12)"),
        (lambda x: x.expand(6), "cannot be expanded to (6,)"),
        (lambda x: x.expand(()), "cannot be expanded to ()"),
        (lambda x: x.flatten(1, 0), "start_dim must not come after end_dim"),
        (lambda x: x[:, 0, 0], "does not fit a tensor of 2 dimensions"),
        (lambda x: x[:, [[0], [1, 2]]], "an index must be"),
        (lambda x: x.chunk(0, 1), "at least 1, not 0"),
        (lambda x: torch.cat([x.sum(), x.sum()]), "use stack"),
        (lambda x: x.gather(1, INDICES), "as many dimensions"),
        (lambda x: F.layer_norm(x, (4,)), "must be the end of the input's shape"),
        (lambda x: F.embedding(INDICES, x, padding_idx=4), "padding_idx 4 is outside"),
        (lambda x: F.cross_entropy(x, INDICES[:2]), "a target of shape (2,) does not fit"),
        (lambda x: F.cross_entropy(x, INDICES, reduction="max"), "say reduction="),
    ],
)
def test_what_one_device_rejects_is_refused_with_its_cause(call, cause):
    with pytest.raises((RuntimeError, ValueError, IndexError, TypeError, AssertionError)):
        call(WHOLE)
    assert cause in refusal(call)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: x[:, : torch.tensor(2)], "the bounds of a slice must be integers"),
        (lambda x: x.tril(torch.tensor(1)), "must not be a tensor"),
        (lambda x: x[[[0, 1], [2, 3]]], "write x[rows, ...]"),
        (lambda x: torch.embedding(x, INDICES), "the indices come first"),
        (lambda x: F.mse_loss(x, x[:, :1]), "differ in shape"),
        (lambda x: torch.rand_like(x, generator=torch.Generator()), "seed with hyper_parallel.manual_seed"),
        (lambda x: x.uniform_(generator=torch.Generator()), "seed with hyper_parallel.manual_seed"),
        (lambda x: x.repeat_interleave(2), "dim must be given"),
        (lambda x: F.pad(x, (1, 1), "reflect"), "only constant padding"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(4, 4) > 0, is_causal=True), "not both"),
    ],
)
def test_what_a_rule_does_not_support_is_refused_with_its_cause(call, cause):
    assert cause in refusal(call)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[:, torch.tensor(1)],
        lambda x: x[:, torch.tensor(1), :, INDICES],
        lambda x: x[:, INDICES, :, torch.tensor(2)],
        lambda x: x[:, INDICES, torch.tensor(0), INDICES],
    ],
)
def test_an_index_tensor_of_no_dimensions_acts_as_an_integer(call):
    whole = numbers(3, 3, 2, 5)
    for found in on_mesh((2,), lambda mesh: call(distribute_tensor(whole, mesh, [S0])).full_tensor()):
        assert torch.equal(found, call(whole))


def test_a_pending_mean_loss_is_not_multiplied_by_another_pending_reduction():
    def loss(*placements):
        return F.cross_entropy(*(distribute_tensor(whole, mesh, placements) for whole in (WHOLE, INDICES)))

    mesh = mesh_of(2, 2)
    for other in (loss(R, S0), from_pieces((), [], [None, "sum"], mesh)[0]):
        with pytest.raises(RefusalError, match="weighted"):
            loss(S0, R) * other


def test_a_mean_loss_over_an_axis_of_one_rank():
    def body(mesh):
        return F.cross_entropy(*(distribute_tensor(whole, mesh, [S0, S0]) for whole in (WHOLE, INDICES))).full_tensor()

    torch.testing.assert_close(on_mesh((2, 1), body), [F.cross_entropy(WHOLE, INDICES)] * 2)


def test_a_built_in_rules_class_takes_no_new_name():
    with pytest.raises(ValueError, match=r"no built-in rule is named 'mine'.*factor_rule or DistributedOp"):
        FactorRule("mine")

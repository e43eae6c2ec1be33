"""``auto_redistribute``, and operators that have no rule."""

import inspect
import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from hyper_parallel import (
    DTensor,
    NoRuleError,
    RefusalError,
    auto_redistribute,
    distribute_tensor,
    distributed_operator,
    factor_rule,
    mc2,
)
from hyper_parallel.core.shard import automatic, moves
from hyper_parallel.core.shard._op_dispatch import _NO_RESULT
from hyper_parallel.verify import check_layouts
from tests.helpers import S0, S1, P, R, all_shardings, mesh_of, no_communication, numbers, on_mesh, placements_of

unruled = distributed_operator("has_no_rule")(lambda x, y=1: x.trace() * y)


def test_a_move_is_made_only_in_the_block_and_is_listed_with_its_line_and_size():
    def body(mesh):
        x = distribute_tensor(numbers(4, 6), mesh, [S0])
        with auto_redistribute() as outer, auto_redistribute() as inner:
            y, line = x.softmax(0), inspect.currentframe().f_lineno
        with pytest.raises(RefusalError), no_communication():
            x.softmax(0)
        assert_close(y.full_tensor(), numbers(4, 6).softmax(0))
        assert outer == inner == [("softmax", (4, 6), (S0,), (S1,), 6 * 8, __file__, line)]
        assert str(inner[0]).endswith("softmax moved (4, 6) [Shard(0)] -> [Shard(1)], 48 bytes")

    on_mesh((2,), body)


@pytest.mark.parametrize("operator", [torch.add, torch.mm, lambda x, y: torch.cat([x, y], 1)])
def test_no_accepted_pair_of_layouts_is_cheaper(operator):
    layouts = [placements_of(dims, [None, None], (2, 2)) for dims in all_shardings(2)]

    def body(mesh):
        def spread(pair):
            return [distribute_tensor(numbers(8, 8).to(dtype), mesh, own) for dtype, own in zip(dtypes, pair)]

        def is_accepted(pair):
            try:
                return operator(*spread(pair)) is not None
            except RefusalError:
                return False

        dtypes = torch.float64, torch.float64 if operator is torch.mm else torch.float16
        pairs = list(itertools.product(layouts, repeat=2))
        accepted = [[each.layout.sharding for each in spread(pair)] for pair in pairs if is_accepted(pair)]
        for pair in random.Random(0).sample(pairs, 15):
            given = spread(pair)
            with auto_redistribute() as made:
                assert_close(operator(*given).full_tensor(), operator(*[each.full_tensor() for each in given]))
            assert sum(each.bytes for each in made) == min(sum(map(moves.bytes_sent, given, own)) for own in accepted)

    with mock.patch("hyper_parallel.core.shard.advice.redistribution", return_value=""):
        on_mesh((2, 2), body)


def test_the_choice_is_made_once():
    def body(mesh):
        x = distribute_tensor(numbers(4, 6), mesh, [S0])
        with auto_redistribute() as made:
            return [x.cumsum(0) for _ in range(3)] and len(made)

    with mock.patch.object(automatic, "cheapest_accepted", wraps=automatic.cheapest_accepted) as search:
        assert on_mesh((2,), body) == [3, 3] and search.call_count == 2


def test_no_write_goes_to_a_copy_and_no_view_goes_stale():
    def body(mesh):
        x, other = (distribute_tensor(numbers(4, 6), mesh, [own]) for own in (S0, S1))
        with auto_redistribute():
            assert x.add_(other) is x and x.placements == (S0,)
            for write in (x.redistribute(mesh, [P]).relu_, lambda: x.cumsum_(0), x[1].zero_, x[1][2:].detach().zero_):
                with pytest.raises((RefusalError, NoRuleError)):
                    write()
            row, picked = x[1], x[[1]]
            tail = row[None]
            picked.zero_()  # one device makes a copy there too
            x[1] = 7
            for use in (row.sum, tail.full_tensor, lambda: tail + 1):
                with pytest.raises(RuntimeError, match="has since been written to"):
                    use()
            assert x[1].tolist() == [7] * 6 and bool(x.sum() != 0)

    on_mesh((2,), body)


def test_plain_tensors_may_be_written_to_and_may_require_grad():
    def body(mesh):
        x, gain, total = distribute_tensor(numbers(4, 2), mesh, [S0]), numbers(2).requires_grad_(), numbers(4, 2)
        with auto_redistribute():
            total += x * gain
        total.sum().backward()
        assert type(total) is torch.Tensor
        assert_close((total, gain.grad), (numbers(4, 2) * (1 + numbers(2)), numbers(4, 2).sum(0)))

    on_mesh((2,), body)


def test_a_call_whose_meaning_depends_on_its_layouts_is_not_moved():
    def body(mesh):
        x, ids = distribute_tensor(numbers(4, 2), mesh, [S1]), torch.zeros(4, 1, dtype=torch.int64)
        with auto_redistribute(), pytest.raises(RefusalError):
            mc2.moe_dispatch(x, distribute_tensor(ids, mesh, [S0]), 2, "tp")

    on_mesh((2,), body)


def test_an_operator_with_no_rule_runs_on_replicas_with_its_gradient():
    def body(mesh):
        x, whole = distribute_tensor(numbers(3, 3), mesh, [R, R]).requires_grad_(), numbers(3, 3).requires_grad_()
        with no_communication():
            y, out = unruled(x, 2), torch.zeros_like(x)
            assert torch.renorm(x.detach(), 2, 0, 1, out=out) is out and out.cumsum_(0) is out
            assert_close(out.to_local(), torch.renorm(whole.detach(), 2, 0, 1).cumsum(0))
        (y * distribute_tensor(numbers(4), mesh, [S0, R])).sum().backward()
        (unruled(whole, 2) * numbers(4)).sum().backward()
        assert_close(x.grad.full_tensor(), whole.grad)
        split = x.redistribute(mesh, [S0, S1])
        with pytest.raises(NoRuleError):
            unruled(split)
        with auto_redistribute() as made:
            assert unruled(split).item() == whole.trace() and [each.target for each in made] == [(R, R)]

    on_mesh((2, 2), body)


@torch.library.custom_op("tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda x: x.bernoulli_(), "random"),
        (lambda x: torch.multinomial(x.abs(), 1, generator=torch.Generator()), "random"),
        (F.dropout1d, "random"),
        (noisy, "random"),
        (lambda x: x.t_(), "shape or memory"),
        (lambda x: x.to_sparse(), "sparse"),
        (dist.all_reduce, "communicates"),
    ],
)
def test_what_would_differ_between_replicas_is_refused_before_it_writes(call, why):
    def body(mesh):
        x = distribute_tensor(numbers(2, 3), mesh, [R])
        with auto_redistribute(), pytest.raises(NoRuleError, match=why):
            call(x)
        assert torch.equal(x.to_local(), numbers(2, 3))

    on_mesh((2,), body)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"ignore_index": 1, "weight": numbers(5).abs(), "label_smoothing": 0.25}])
def test_a_loss_over_sharded_classes_never_moves_them(options, dtype):
    options = {name: own.to(dtype) if name == "weight" else own for name, own in options.items()}
    scores, classes = (numbers(4, 5, 3) * 20).to(dtype), numbers(4, 3).long() % 5

    def body(mesh):
        for target, reduction in itertools.product((classes, numbers(4, 5, 3).softmax(1).to(dtype)), ("mean", "none")):
            own = {name: value for name, value in options.items() if name != "ignore_index" or target is classes}
            x, whole = distribute_tensor(scores, mesh, [S0, S1]).requires_grad_(), scores.clone().requires_grad_()
            with auto_redistribute() as made:
                loss = F.cross_entropy(x, distribute_tensor(target, mesh, [S0, R]), reduction=reduction, **own)
            expected = F.cross_entropy(whole, target, reduction=reduction, **own)
            torch.autograd.backward([loss.sum(), expected.sum()])
            assert_close((loss.full_tensor(), x.grad.full_tensor()), (expected, whole.grad), **tolerance)
            assert all(5 not in each.shape for each in made)
        with auto_redistribute(), pytest.raises(IndexError):
            F.cross_entropy(x, classes + 5)

    tolerance = {"rtol": 0.02, "atol": 0.1} if dtype == torch.bfloat16 else {}
    on_mesh((2, 2), body)


def test_replay_passes_the_mode_and_catches_a_move_that_loses_its_gradient(monkeypatch):
    def replay(*names):
        return check_layouts(names, host="auto", meshes=["2"], effort=0.1)

    report = replay("softmax", "add_", "cross_entropy", "dropout", "AllGatherMatmul")
    assert report.passed and all(check.total("gradients") for check in report.layouts)
    assert report.layouts[0].total("refused") == 0 and report.layouts[0].meshes[0].communication
    move = moves.moved
    monkeypatch.setattr(automatic, "moved", lambda op, x, *rest: move(op, x / 2 + x.detach() / 2, *rest))
    assert [each.title.partition(",")[0] for each in replay("cumsum").findings][:1] == ["a gradient is wrong"]


@pytest.mark.parametrize(
    ("name", "broken", "title"),
    [
        ("softmax", "_op_dispatch._Call._with_moves", "the call crashes"),
        ("prod", "plan.Plan.lacks_gradient", "it crashes when gradients are needed"),
    ],
)
def test_replay_owes_a_result_and_a_gradient_wherever_a_move_would_give_one(name, broken, title):
    assert check_layouts([name], host="auto", meshes=["2"], effort=0.1).passed
    with mock.patch(f"hyper_parallel.core.shard.{broken}", return_value=_NO_RESULT if name == "softmax" else False):
        report = check_layouts([name], host="auto", meshes=["2"], effort=0.1)
    assert report.findings[0].title.startswith(title)


def test_a_mesh_with_a_model_still_refuses_other_calls():
    mesh = mesh_of(2)
    model = mc2.parallelize(torch.nn.Sequential(torch.nn.Linear(4, 4)), mesh, {"0": "column"})
    assert isinstance(model[0].weight, DTensor)
    with pytest.raises(RefusalError):
        model[0].weight.softmax(0)


def test_the_weight_of_l1_loss_counts_though_torch_does_not_pass_it_on():
    x, y, weight = (numbers(4, 2, seed=seed).abs() for seed in range(3))

    def body(mesh):
        replicas, shards = ([distribute_tensor(each, mesh, [own]) for each in (x, y, weight)] for own in (R, S0))
        assert_close(F.l1_loss(*replicas[:2], weight=replicas[2]).to_local(), F.l1_loss(x, y, weight=weight))
        with pytest.raises(RefusalError):
            F.l1_loss(*shards[:2], weight=shards[2])

    on_mesh((2,), body)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_call_that_turns_out_to_write_to_a_moved_input_is_refused(mode):
    append = distributed_operator("append")(lambda x, cache: cache[1:].add_(x).sum())
    keep = distributed_operator("keep")(lambda x, cache: cache.add_(x).sum(0))
    factor_rule("keep", "m^ n, m^ n -> n")

    def body(mesh):
        table = distribute_tensor(numbers(4, 4), mesh, [S0])
        x = distribute_tensor(numbers(4, 4), mesh, [S1])
        embed = partial(F.embedding, torch.tensor([0, 3]), max_norm=1.0)
        for call in (embed, partial(append, 1), partial(keep, x)):
            with mode(), auto_redistribute(), pytest.raises((RefusalError, NoRuleError), match=r"writes|max_norm"):
                call(table)
        assert torch.equal(table.full_tensor(), numbers(4, 4))

    on_mesh((2,), body)

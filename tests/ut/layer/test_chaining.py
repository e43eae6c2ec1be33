"""Repeated calls, which torch records on the local tensors, in all the ways that a program asks for a gradient."""

import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hyper_parallel import DTensor, Shard, distribute_tensor, distributed_operator, factor_rule, mc2
from hyper_parallel.core.shard import _op_dispatch
from tests.helpers import S0, S1, R, mesh_of, numbers, on_mesh


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


class DoublesInPlace(Doubles):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)


def finish(y, z, w):
    return (y.sin() + z * w).sum()


def hooked(early, change):
    def use(y, w):
        seen = []
        hook = lambda gradient: seen.append(gradient.clone()) or change(gradient)  # noqa: E731
        early and y.register_hook(hook)
        loss = finish(y, Doubles.apply(y), w)
        early or y.register_hook(hook)
        loss.backward()
        return seen

    return use


def retained(y, w):
    loss = finish(y, y.cos(), w)
    y.retain_grad()
    y.retain_grad()
    loss.backward(retain_graph=True)
    loss.backward()
    assert y.retains_grad
    return y.grad


def of_inputs(y, w):
    finish(y, y.cos(), w).backward(inputs=[y])
    return y.grad


def written(write):
    def use(y, w):
        z = y * 3
        before = z + 1
        write(z)
        finish(before, z, w).backward()

    return use


def stored(y, w):
    finish(y, y, w).backward()
    return pickle.loads(pickle.dumps(y.detach()))


USES = {
    "backward": lambda y, w: finish(y, y, w).backward(),
    "custom function": lambda y, w: finish(y, Doubles.apply(y), w).backward(),
    "grad of an activation": lambda y, w: torch.autograd.grad(finish(y, Doubles.apply(y), w), [y, w]),
    "early hook": hooked(True, lambda gradient: None),
    "late hook": hooked(False, lambda gradient: None),
    "late hook that changes it": hooked(False, lambda gradient: -gradient),
    "retain_grad": retained,
    "inputs": of_inputs,
    "in place": written(lambda z: z.mul_(2)),
    "in place, unrecorded": written(torch.no_grad()(lambda z: z.mul_(2))),
    "in place in a custom function": written(DoublesInPlace.apply),
    "detach_": written(lambda z: z.detach_()),
    "checkpoint": lambda y, w: checkpoint(finish, y, y, w, use_reentrant=False).backward(),
    "reentrant checkpoint": lambda y, w: checkpoint(finish, y, y, w, use_reentrant=True).backward(),
    "pickle": stored,
    "one of several outputs": lambda y, w: finish(y.split([1, 2], 1)[0], y.sort(1).values, w).backward(),
    "a hook on one of several": lambda y, w: hooked(False, torch.neg)(y.max(1, True)[0], w),
}


def plain(tree):
    if isinstance(tree, list | tuple):
        return list(map(plain, tree))
    return tree.detach().full_tensor() if isinstance(tree, DTensor) else tree


@pytest.mark.parametrize("name", USES)
def test_gradients_are_one_devices(name):
    def run(spread):
        x, w = spread(numbers(4, 3) / 9, S0).requires_grad_(), spread(numbers(3) / 4, R).requires_grad_()
        y = x * w
        chained = getattr(y, "_live", None) is not None
        return chained, plain([USES[name](y, w), x.grad, w.grad])

    def body(mesh):
        return [run(lambda whole, own: distribute_tensor(whole, mesh, [own])) for _ in range(3)]

    runs = on_mesh((2,), body)[1]
    assert runs[-1][0]
    assert_close([found for _, found in runs], [run(lambda whole, own: whole)[1]] * 3)


def test_a_chain_holds_no_leaf_once_its_results_are_gone_and_has_no_second_derivative():
    x = distribute_tensor(numbers(4, 3), mesh_of(2), [S0]).requires_grad_()
    results = [x.sin().sin() for _ in range(3)]
    with pytest.raises(NotImplementedError, match="first derivatives only"):
        torch.autograd.grad(results[-1], [x], results[-1].detach(), create_graph=True)
    gc.collect()
    gc.disable()
    try:
        part = weakref.ref(x._local)
        del x, results
        gc.collect(0)
        assert part() is None
    finally:
        gc.enable()


def test_a_shortcut_tells_apart_what_the_rule_would():
    def body(mesh):
        x = distribute_tensor(numbers(4, 4), mesh, [S0])
        calls = [
            lambda x: x.sum(0), lambda x: x.sum(dim=1), lambda x: x.sum((0, 1)), lambda x: x.sum(1, True),
            lambda x: x[:, 1:], lambda x: x[:, :1], lambda x: x[:, None], lambda x: x.amax(0) * 2.0,
            lambda x: x.amax(0) * -2.0, lambda x: x + numbers(4), lambda x: x + numbers(4, 1),
            lambda x: x.clone().add_(x, alpha=0.5), lambda x: x.clone().add_(x, alpha=2.5),
            lambda x: x.to(torch.int32), lambda x: torch.cat([x, x], 1),
        ]  # fmt: skip
        for call in calls * 3:
            assert_close(call(x).full_tensor(), call(numbers(4, 4)))

    on_mesh((2,), body)


@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.parametrize("returned", [lambda x, residual: residual, lambda x, residual: 2 * x])
def test_an_input_that_an_operator_writes_to_gets_the_history_of_the_write(tracked, returned):
    """As a fused add and norm updates its residual."""
    update = distributed_operator("update")(lambda x, residual: returned(x, residual.mul_(x)))
    factor_rule("update", "m n, m n -> m n; writes(1)")

    def gradients(x, w):
        residual = w.requires_grad_(tracked).sin()
        loss = (update(x.requires_grad_(), residual).cos() * residual).sum()
        return plain(torch.autograd.grad(loss, (x, w)[: 1 + tracked]))

    def body(mesh):
        for _ in range(4):  # the later ones would take the shortcut
            found = gradients(*(distribute_tensor(numbers(4, 2, seed=n), mesh, [S0]) for n in (0, 1)))
            assert_close(found, gradients(numbers(4, 2, seed=0), numbers(4, 2, seed=1)))

    on_mesh((2,), body)


def test_a_declared_write_is_followed_though_the_first_calls_made_none():
    update = distributed_operator("update")(lambda x, total, now: (total.add_(x) if now else total).sin())
    factor_rule("update", "m n, m n, -> m n; writes(1)")

    def body(mesh):
        x = distribute_tensor(numbers(4, 2), mesh, [S0]).requires_grad_()
        for now in (0, 0, 0, 1):
            update(x, total := 2 * x, torch.tensor(now))
        return torch.autograd.grad(total.sum(), x)[0].full_tensor().unique().tolist()

    assert on_mesh((2,), body)[0] == [3]


def test_a_length_that_depends_on_values_is_read_on_every_call():
    first = distributed_operator("first")(lambda x, count: x[:, : int(count)])
    factor_rule("first", "m _, -> m _")
    x = distribute_tensor(numbers(4, 8), mesh_of(2), [S0])
    assert [first(x, torch.tensor(count)).shape[1] for count in (2, 2, 2, 5, 0)] == [2, 2, 2, 5, 0]


def test_a_result_under_autocast_is_not_taken_for_one_in_fp32():
    def body(mesh):
        x, w = (distribute_tensor(numbers(4, 4).float(), mesh, [own]) for own in (S1, S0))
        for _ in range(3):
            (x @ w).float()
        with torch.autocast("cpu"):
            product = x @ w
        return product._signature.dtype, product.dtype

    assert on_mesh((2,), body)[0] == (torch.bfloat16,) * 2


def test_a_layout_that_was_handed_out_is_read_again_on_every_call():
    x = distribute_tensor(numbers(4, 4), mesh_of(1), [S0])
    before = [x.neg().placements for _ in range(3)]
    held = x.layout
    assert [*before, x.neg().placements] == [(S0,)] * 4
    held.set_tensor_map((-1, 0))
    assert x.neg().placements == (S1,)


@pytest.mark.parametrize("group", ["tp", None])
@pytest.mark.parametrize("biased", [False, True])
def test_repeated_fused_calls_give_the_first_ones_gradients_and_layouts(group, biased):
    wholes = [numbers(*shape, seed=n) for n, shape in enumerate([(2, 4, 6), (6, 4), (4, 6), (6,)])]

    def body(mesh):
        placed = [[S0, S1], [R, S1], [R, S0], [R, R]]
        x, up, down, bias = leaves = [
            distribute_tensor(*each).requires_grad_() for each in zip(wholes, [mesh] * 4, placed)
        ]
        layouts = set()
        for _ in range(4):
            hidden, gathered = mc2.all_gather_matmul(x, up, group)
            y = mc2.matmul_reduce_scatter(hidden + gathered @ up, down, group, bias=bias if biased else None)
            found = torch.autograd.grad((y * x).sum(), leaves[: 3 + biased])
            assert_close([each.full_tensor() for each in found], expected)
            layouts.add(tuple(each.placements for each in found))
        assert len(layouts) == 1 and hidden.placements == (S0, Shard(2))
        return hidden._live is not None, y._live is not None

    x, up, down, bias = leaves = [each.clone().requires_grad_() for each in wholes]
    expected = torch.autograd.grad(((2 * x @ up @ down + bias * biased) * x).sum(), leaves[: 3 + biased])
    assert on_mesh((2, 2), body)[0] == (bool(group), bool(group) and not biased)


def test_a_tensor_keeps_its_shortcuts_after_the_cache_was_cleared():
    weight = distribute_tensor(numbers(4, 4), mesh := mesh_of(2), [S0]).requires_grad_()
    for _ in range(2):
        mesh.dispatch_cache.clear()
        weight.sin(), weight.sin()
        with mock.patch.object(_op_dispatch, "_Call", side_effect=AssertionError):
            assert weight.sin().requires_grad


@pytest.mark.parametrize("placements", [[R, R], [S0, R], [R, S1]])
def test_a_repeated_call_labels_its_gradients_as_the_first_did_whether_they_come_whole_or_in_pieces(placements):
    def gradients(x, w, weights):
        return torch.autograd.grad(((x.requires_grad_() * w.requires_grad_()).sin() * weights).sum(), (x, w))

    def body(mesh):
        for use in ([R, R], [S0, S1], [S0, R], [R, S1]):
            mesh.dispatch_cache.clear()
            runs = [gradients(*map(distribute_tensor, wholes, [mesh] * 3, [placements, [R, R], use])) for _ in range(4)]
            assert len({tuple(each.placements for each in run) for run in runs}) == 1
            assert_close(plain(runs), [list(expected)] * 4)

    wholes = [numbers(4, 4, seed=n) / 16 for n in range(3)]
    expected = gradients(*[each.clone() for each in wholes])
    on_mesh((2, 2), body)


@pytest.mark.parametrize("shape", [(4, 6), (4, 2, 6)])
def test_a_weight_whose_product_is_not_used_gets_no_gradient(shape):
    def body(mesh):
        x, w = (
            distribute_tensor(numbers(*own), mesh, [at]).requires_grad_() for own, at in [(shape, S0), ((6, 4), S1)]
        )
        for _ in range(3):
            mc2.all_gather_matmul(x, w, "tp", sequence_dim=0)[1].sum().backward()
            assert w.grad is None
        return x.grad.full_tensor()

    assert_close(on_mesh((2,), body)[0], torch.full(shape, 3.0).double())

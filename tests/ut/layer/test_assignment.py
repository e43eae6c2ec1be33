"""``x[index] = value`` against one device."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from hyper_parallel import DTensor, Partial, RefusalError, distribute_tensor
from hyper_parallel.verify import checking
from tests.helpers import S0, S1, P, R, from_pieces, mesh_of, no_communication, numbers, on_mesh, random_layout

ALL = slice(None)


def random_mask(rng, shape):
    return torch.tensor([rng.random() < 0.5 for _ in range(torch.Size(shape).numel())], dtype=torch.bool).reshape(shape)


def random_entry(rng, sizes, count):
    """An entry for the first of these dimensions, and how many it takes."""
    size, kind = sizes[0], rng.choice(["all", "all", "slice", "slice", "int", "int", "tensor", "list", "mask", "0-d"])
    if kind == "mask":
        width = rng.randint(1, len(sizes))
        return random_mask(rng, sizes[:width]), width
    if kind == "slice" or not size:
        bounds = [rng.choice([None, rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        return slice(*bounds, rng.choice([None, 1, 2, 3])), 1
    if kind == "all":
        return ALL, 1
    picks = [pick - size * rng.randint(0, 1) for pick in rng.sample(range(size), min(size, count))]
    if kind == "tensor":
        return torch.tensor(picks).reshape(rng.choice([(-1,), (-1,), (-1, 1)])), 1
    return {"int": picks[0], "0-d": torch.tensor(picks[0]), "list": picks}[kind], 1


def random_index(rng, shape):
    entries, dim, count, dots = [], 0, rng.randint(1, 3), False
    while dim < len(shape) and (dots or not entries or rng.random() < 0.8):
        if rng.random() < 0.12:
            entries.append(rng.choice([None, None, None, True]))
        elif not dots and rng.random() < 0.15:
            entries.append(...)
            dim, dots = rng.randint(dim, len(shape)), True
        else:
            entry, width = random_entry(rng, shape[dim:], count)
            entries.append(entry)
            dim += width
    return entries[0] if len(entries) == 1 and rng.random() < 0.5 else tuple(entries)


def one_assignment(mesh, seed):
    """How it ended. With a whole value and index, it is refused only if the target's reductions do not commute."""
    rng = random.Random(seed)
    shape = [rng.choice([0, 1, 2, 3, 4, 5, 5, 6, 7]) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4]))]
    index, train = random_index(rng, shape), rng.random() < 0.5
    try:
        selected = torch.arange(torch.Size(shape).numel()).reshape(shape)[index]
    except IndexError:  # the tensors do not broadcast
        return "invalid"
    if len(selected.unique()) < selected.numel():  # one device does not say which write wins
        return "invalid"
    kinds = ("sum", "avg") if train else ("sum", "avg", "max", "min", "prod")
    x, whole = from_pieces(shape, *random_layout(rng, len(shape), mesh.ndim, kinds), mesh, seed)
    sizes = [rng.choice([size, size, size, 1]) for size in selected.shape][rng.choice([0, 0, 0, 1, 4]) :]
    sizes = [1] * (len(sizes) == selected.ndim and rng.random() < 0.2) + sizes
    form = rng.choice(["number", "plain", "replicated", "replicated", "any", "any"])
    layout = (
        random_layout(rng, len(sizes), mesh.ndim, kinds) if form == "any" else ([[]] * len(sizes), [None] * mesh.ndim)
    )
    value, plain = from_pieces(sizes, *layout, mesh, seed + 1)
    value, plain = {"number": (36, 36), "plain": (plain, plain)}.get(form, (value, plain))

    def spread(entry):
        if not isinstance(entry, torch.Tensor) or rng.random() < 0.5:
            return entry
        choices = [R, S0] if entry.ndim and form == "any" else [R]
        return distribute_tensor(entry, mesh, [rng.choice(choices) for _ in range(mesh.ndim)])

    own_index = tuple(map(spread, index)) if isinstance(index, tuple) else spread(index)
    pairs = [(x, whole), *[(value, plain)] * isinstance(value, DTensor)]
    leaves = [pair for pair in pairs if train and rng.random() < 0.8]
    for pair in leaves:
        for each in pair:
            each.requires_grad_()
    target, expected = x.clone(), whole.clone()
    alias, placements, case = target.detach(), target.placements, f"seed {seed}: {shape} {x.placements} {index}"
    expected[index] = plain
    try:
        target[own_index] = value
    except RefusalError:
        mixed = {each.reduce_op for each in placements if each.is_partial()}
        assert form == "any" or (len(mixed) > 1 and mixed != {"sum", "avg"}), case
        assert torch.equal(target.full_tensor(), whole), case
        return "refused"
    assert target.placements == placements, case
    with torch.no_grad():
        assert torch.equal(target.full_tensor(), expected) and torch.equal(alias.full_tensor(), expected), case
    if leaves:
        weights = numbers(*shape, seed=seed) * 12
        (target.full_tensor() * weights).sum().backward()
        (expected * weights).sum().backward()
        for ours, theirs in leaves:
            assert torch.equal(ours.grad.full_tensor(), theirs.grad), case
    return "trained" if leaves else "written"


@pytest.mark.parametrize("mesh_shape", [(2,), (3,), (2, 2), (1, 3), (2, 3)])
def test_any_assignment_is_one_devices_or_is_refused(mesh_shape):
    first = 1000 * int("".join(map(str, mesh_shape)))
    ends = on_mesh(mesh_shape, lambda mesh: [one_assignment(mesh, seed) for seed in range(first, first + 300)])
    assert all(each == ends[0] for each in ends)
    counts = Counter(ends[0])
    assert min(counts["written"], counts["trained"]) > 60 and counts["refused"] > 10, counts


def run(statement, **names):
    exec(statement, {"torch": torch, "np": np, **names})


STATEMENTS = [
    "x[:, 1] += 1",
    "x[:, 1:4:2] *= w[:, :2]",
    "x[..., -1] -= w[:, 0]; x[:, 0] /= 2; x[:, -1] += x[:, 0]",
    "x[:, [0, 2]] += w[:, :2]",
    "x[:, torch.tensor([True, False, True, False])] *= 2",
    "x[:, [True, False, True, False]] += 1",
    "x[:, np.array([False, False, True, True])] += 1; x[np.int64(4), np.array([0, 3])] = np.float64(2)",
    "x[:, torch.tensor(2)] += w[:, 0]",
    "x[x < 0] = 0",
    "x[w[:, 0] > 0, 1:] = 7",
    "x[:, 1:] = x[:, :-1].clone(); x[:] += w; x[...] = x",
    "x[3] = 1.5; x[range(2), range(2)] = 0; x[[]] = 1; x[False] = 1",
]


@pytest.mark.parametrize("trained", ["", "x", "w", "xw"])
@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_has_one_devices_values_and_gradients(statement, trained):
    def outcome(place, whole):
        x, w = (place(numbers(5, 4, seed=seed).requires_grad_(name in trained)) for seed, name in enumerate("xw"))
        target = x.clone()
        run(statement, x=target, w=w)
        if trained:
            whole(target * (x + w)).sum().backward()
        return [whole(target), *[whole(each.grad) for each in (x, w) if each.requires_grad]]

    for got in on_mesh((4,), lambda mesh: outcome(lambda x: distribute_tensor(x, mesh, [S0]), DTensor.full_tensor)):
        torch.testing.assert_close(got, outcome(lambda x: x, lambda x: x), rtol=0, atol=0)


def test_an_assignment_does_not_communicate():
    def body(mesh):
        x = distribute_tensor(numbers(5, 4), mesh, [S0, P])
        x[3], x[::2, 1], x[[0, -1]] = 1, torch.arange(3), numbers(2, 4)
        x[:, 1] += 1
        return x

    with no_communication():
        held = on_mesh((2, 2), body)
    expected = numbers(5, 4)
    expected[3], expected[::2, 1], expected[[0, -1]] = 1, torch.arange(3), numbers(2, 4)
    expected[:, 1] += 1
    assert torch.equal(torch.cat([held[row].to_local() + held[row + 1].to_local() for row in (0, 2)]), expected)


def test_a_write_through_a_reshape_of_a_redistributed_tensor_arrives():
    def body(mesh):
        for seed in range(150):
            rng = random.Random(seed)
            x, whole = from_pieces((3, 4, 2, 5), *random_layout(rng, 4, mesh.ndim), mesh)
            y = x.redistribute(mesh, [rng.choice([R, S0, S1]) for _ in range(mesh.ndim)])
            assert y is x or y.is_contiguous(), seed
            y.view(3, 4, 10)[..., 7] = whole.view(3, 4, 10)[..., 7] = 1
            assert torch.equal(y.full_tensor(), whole), seed

    on_mesh((2, 2), body)


def test_a_plain_tensor_is_read_through_a_replicated_mask():
    whole = numbers(4, 3)
    assert torch.equal(whole[distribute_tensor(whole > 0, mesh_of(2), [R])], whole[whole > 0])


def test_a_value_that_overlaps_its_target_is_read_first():
    def body(mesh):
        x = distribute_tensor(numbers(5, 4), mesh, [S0])
        x[:, 1:] = x[:, :-1]
        return x.full_tensor()

    assert torch.equal(on_mesh((4,), body)[0], numbers(5, 4)[:, [0, 0, 1, 2]])


@pytest.mark.parametrize("placement", [S0, P, Partial("max")])
def test_a_value_is_cast_as_on_one_device(placement):
    def body(mesh):
        x = distribute_tensor(torch.arange(4), mesh, [placement])
        x[0], x[2:] = 2.7, torch.tensor([-1.5, 9.9])
        return x.full_tensor().tolist()

    assert on_mesh((2,), body) == [[2, 1, -1, 9]] * 2


@pytest.mark.parametrize(
    ("statement", "error", "cause"),
    [
        ("x[5] = 0", IndexError, "index 5 does not fit"),
        ("x[:, -5] = 0", IndexError, "index -5 does not fit"),
        ("x[[0, 5]] = 0", IndexError, "do not fit a dimension of size 5"),
        ("x[0, [-5]] = 0", IndexError, "do not fit a dimension of size 4"),
        ("x[torch.ones(4).bool()] = 0", IndexError, "mask of shape"),
        ("x[:, torch.ones(3).bool()]", IndexError, "mask of shape"),
        ("x[[0, 1, 2]] = torch.ones(2, 4)", RuntimeError, "must match"),
        ("x[torch.ones(5).bool()] = torch.ones(2, 4)", RuntimeError, "must match"),
        ("x[:2] = torch.ones(3, 4)", RefusalError, "does not fit what the index selects"),
        ("x[0] = torch.ones(2, 4)", RefusalError, "does not fit what the index selects"),
        ("x[0, 0, 0] = 0", RefusalError, "does not fit a tensor of 2"),
        ("x[::-1] = 0", RefusalError, "step"),
        ("x[torch.ones(2)] = 0", RefusalError, "an index must be"),
        ("x[[[0, 1], [1, 2]]] = 0", RefusalError, "as a tuple"),
        ("x[[torch.tensor([0]), torch.tensor([1])]] = 0", RefusalError, "as a tuple"),
        ("x[0] = [1, 2, 3, 4]", TypeError, "list"),
        ("x[0] *= 2", RefusalError, "a write to a view of it is lost"),
        ("x[x > 0] *= 2", RefusalError, "every rank's part of the mask"),
        ("x[x > 0] = torch.ones(10)", RefusalError, r"valid after args\[1\].redistribute"),
        ("torch.zeros(5, 4)[:] = x", RefusalError, "writes to a plain tensor"),
        ("x.requires_grad_()[0] = 0", RuntimeError, "leaf that requires grad"),
    ],
)
def test_every_rank_refuses_and_nothing_is_written(statement, error, cause):
    def body(mesh):
        x = distribute_tensor(numbers(5, 4), mesh, [S0])
        with pytest.raises(error, match=cause):
            run(statement, x=x)
        assert torch.equal(x.full_tensor(), numbers(5, 4))

    on_mesh((4,), body)


@pytest.mark.parametrize(
    "statement",
    [
        "x[:, 1:][:, 0] = w[:, 0]",
        "v = x[:, 1]; v += w[:, 0]; x[:, 2] = v",
        "v = x[:, 1:3]; v += w[:, :2]; x[:, 1] = v[:, 0]",
        "u, v = x[:, 1], x[:, 2]; u.detach()[:] = 0; v += w[:, 0]; x[:, 1] = u",
    ],
)
@pytest.mark.parametrize("source", ["w.clone()", "w.clone().detach()"])
def test_a_write_through_a_view_never_loses_its_gradient_silently(statement, source):
    w = distribute_tensor(numbers(4, 4), mesh_of(2), [S0]).requires_grad_()
    with pytest.raises(NotImplementedError, match="through another view"):
        run(f"x = {source}; {statement}; x * w", w=w)


def test_the_checking_mode_judges_an_assignment():
    def body(mesh):
        x = distribute_tensor(numbers(5, 4), mesh, [S1])
        with checking() as checked:
            x[1:, 3] = 0
            x[x < 0] = 1
            x[0] += 1
        return checked.calls["__setitem__"]

    assert on_mesh((2,), body) == [3, 3]

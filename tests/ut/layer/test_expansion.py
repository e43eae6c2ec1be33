"""The shared expansion of factors, on every layout of forms that have each kind of label and of flow.

A rule that is data is replayed on one axis. Here each answer on more axes is held to the product of those, under the
conditions that make such a product right. No kernel runs, so the layouts can be exhausted.
"""

import re
from functools import cache
from itertools import permutations, product
from math import prod
from pathlib import Path

import pytest
import torch

from hyper_parallel.core.dtensor.sharding import Sharding
from hyper_parallel.core.shard.ops.factors import Factors, New, Operand, expand, falling, keeps, linear, moves, rising
from hyper_parallel.verify.checks.mutants.changes import mutants_of

#: In an input, 1 is b, broadcast. In an output, + is a new dimension.
SIZES = {"b": 2, "m": 3, "k": 4, "w": 5, "r": 7, "1": 1, "+": 9}
EVERY = ("sum", "avg", "max", "min", "prod", "norm2", "weighted")


def form(*labels, out, kinds=("sum", "avg", "max"), flows=lambda *_: [], plain=(), dtypes=(), addend=False, **rest):
    shapes = [tuple(SIZES[each] for each in own) for own in labels]
    outputs = [[New(SIZES[each]) if each == "+" else each for each in own] for own in out.split(",")]

    def factors(held):
        operands = [
            Operand((place,), shape, dict(dtypes).get(place, torch.float32), None if place in plain else sharding)
            for place, (shape, sharding) in enumerate(zip(shapes, held))
        ]
        inputs = {operand: own.replace("1", "b") for operand, own in zip(operands, labels)}
        added = operands[-1] if addend else None
        return Factors({None: "", **inputs}, outputs, flows=flows(*operands), addend=added, **rest)

    roles = [[None] if place in plain else [None, *range(len(own)), *kinds] for place, own in enumerate(labels)]
    return factors, labels, list(product(*roles))


FORMS = {
    "product": form("bmk", "1k", out="bm", reduced="k", flows=lambda x, y: [linear(x), linear(y)]),
    "bias": form("k", "k", "", out="", reduced="k", addend=True, flows=lambda x, y, c: [linear(x, c), linear(y, c)]),
    "joint": form("1", "b", out="b", kinds=EVERY, flows=lambda x, y: [linear(x, y), rising(x, True), falling(y)]),
    "copies": form("b", "b", out="b+", kinds=("sum", "max", "prod", "norm2"), flows=lambda x, y: [moves(x, y, None)]),
    "maximum": form("brw", out="b", kinds=EVERY, reduced="r", reduction="max", flows=lambda x: [keeps("max", x)]),
    "sum": form("br", out="b", kinds=EVERY, reduced="r", flows=lambda x: [linear(x)]),
    "two outputs": form("bm", out="bm,b", kinds=EVERY, flows=lambda x: [moves(x)]),
    "summed and kept": form("br", out="b,br", reduced="r", flows=lambda x: [linear(x)]),
    "in place": form("bm", "m", out="bm", in_place=True, flows=lambda x, y: [linear(x, y), rising(x, True)]),
    "plain": form("b", "b", out="b", kinds=EVERY, plain=[1], flows=lambda x, y: [moves(x, y)]),
    "in place, plain": form("b", "b", out="b", in_place=True, plain=[0]),
    "integers": form("b", "b", out="b", dtypes={0: torch.int64, 1: torch.int8}, flows=lambda x, y: [linear(x, y)]),
    "scaled integers": form("b", out="b", dtypes={0: torch.int8}, flows=lambda x: [linear(x)]),
    "moved integers": form("b", out="b", dtypes={0: torch.int8}, flows=lambda x: [moves(x)]),
    "integer bias": form("k", "", out="", reduced="k", addend=True, dtypes={1: torch.int64}),
}


@cache
def role(sharding, axis):
    return sharding.partial[axis] or sharding.dim_of(axis)


@cache
def shardings(ndim, roles):
    """In every joint order."""
    orders = [permutations([axis for axis, own in enumerate(roles) if own == dim]) for dim in range(ndim)]
    partial = tuple(own if isinstance(own, str) else None for own in roles)
    return [Sharding(dims, partial) for dims in product(*orders)]


def answer(function, factors, held, shape):
    """For each operand its divisor and what it is made into; the outputs; whether a piece's gradient is the whole's."""
    try:
        solution = function(factors(held), expand.Grid(shape, tuple("xyz"[: len(shape)])))
    except ValueError:
        return None
    kept = held if 1 not in shape else [None] * len(held)
    steps = [solution.adjustments.get(each, (1, own, own)) for each, own in zip(solution.operands, kept)]
    return steps, solution.outputs, solution.hints.whole_gradient


def check_meaning(factors, held, found):
    """On one axis, the answer is one that the factors state."""
    steps, outputs, whole_gradient = found
    inputs = [(operand, labels) for operand, labels in factors.inputs.items() if operand]
    roles = {operand: role(step[2], 0) for (operand, _), step in zip(inputs, steps)}
    split = {labels[roles[operand]] for operand, labels in inputs if isinstance(roles[operand], int)}
    pending = {operand: own for operand, own in roles.items() if isinstance(own, str)}
    results = [role(sharding, 0) for sharding, _ in outputs]
    assert [shape for _, shape in outputs] == [tuple(SIZES.get(each, 9) for each in own) for own in factors.outputs]
    if split:
        (label,) = split
        for operand, labels in inputs:
            has_it = label in labels and operand.shape[labels.index(label)] > 1
            assert roles[operand] == (labels.index(label) if has_it else pending.get(operand))
        if label in factors.reduced:
            assert results == [own.index(label) if label in own else factors.reduction for own in factors.outputs]
            assert whole_gradient == (factors.reduction == "sum")
            assert pending == ({factors.addend: factors.reduction} if factors.addend else {})
        else:
            assert not pending and results == [own.index(label) for own in factors.outputs]
    elif pending:
        (kind,) = set(pending.values())
        flows = [flow for flow in factors.flows if set(filter(None, flow.members)) == set(pending)]
        flow = next(each for each in flows if kind.rstrip("2") in each.kinds)
        assert set(results) == {flow.kinds.get(kind, kind)}
        assert whole_gradient == (kind in ("sum", "avg") or (flow.affine and len(pending) == len(inputs)))
        given = [own.partial[0] for own in held if own.partial[0]]
        assert (kind != "weighted" or len(given) == 1) and (kind != "norm2" or len(given) == len(pending))
    else:
        assert set(results) == {None}
    if len(inputs) > 1 or "all" not in factors.flows[0].kinds:  # their pieces do not add up as the wholes do
        for (operand, _), own in zip(inputs, held):
            assert own.partial[0] not in ("avg" * (not operand.is_float), "sum" * operand.wraps)
    assert not factors.in_place or inputs[0][0].sharding == outputs[0][0]


def check_product(held, found, alone, shape):
    """``alone`` has the answer on one axis, for each axis of more than one rank."""
    steps, outputs, whole_gradient = found
    assert whole_gradient == all(own[2] for own in alone.values())
    for axis, (own_steps, own_outputs, _) in alone.items():
        assert [(role(each, axis), size) for each, size in outputs] == [(role(e, 0), size) for e, size in own_outputs]
        for own, step, own_step in zip(held, steps, own_steps):
            assert role(step[2] or own, axis) == role(own_step[2], 0)
    if 1 in shape:
        return
    for own, (divisor, source, target) in zip(held, steps):  # a rank needs nothing from another
        changes = [(role(own, axis), role(target, axis)) for axis in alone]
        assert all(old in (None, new) or (old, new) == ("avg", "sum") for old, new in changes)
        assert divisor == prod(size for size, change in zip(shape, changes) if change == ("avg", "sum"))
        assert source == (own.dims, tuple(old and new for old, new in zip(own.partial, target.partial)))
        assert all(new[: len(old)] == old for old, new in zip(own.dims, target.dims))
    targets, pending = [target for *_, target in steps], outputs[0][0].partial
    orders = {axes for each in (*targets, *dict(outputs)) for axes in each.dims}
    assert all(one == other or not set(one) & set(other) for one in orders for other in orders)
    kinds = set(pending) - {None}
    if "weighted" in kinds or (len(kinds) > 1 and kinds != {"sum", "avg"}):  # only one tensor's own keep their order
        (source,) = [own for own in held if any(own.partial)]
        assert list(map(bool, source.partial)) == list(map(bool, pending))
        assert "prod" not in kinds or sum(any(each.partial) for each in targets) == 1


def check_form(function, name, meshes, most_refused=1):
    """Returns how many layouts were accepted. Each has at most so many columns that are refused on one axis."""
    factors, labels, columns = FORMS[name]

    def layouts(chosen):
        return product(*(shardings(len(own), roles) for own, roles in zip(labels, zip(*chosen))))

    one_axis = {}
    for column in columns:
        (held,) = layouts([column])
        one_axis[column] = found = answer(function, factors, held, (2,))
        if found:
            check_meaning(factors(held), held, found)
            check_product(held, found, {0: found}, (2,))
    pools = [[column for column in columns if bool(one_axis[column]) == is_taken] for is_taken in (True, False)]
    count = len(pools[0])
    for shape in meshes:
        mixes = [mix for mix in product((0, 1), repeat=len(shape)) if sum(mix) <= most_refused]
        for chosen in (each for mix in mixes for each in product(*(pools[place] for place in mix))):
            alone = {axis: one_axis[column] for axis, column in enumerate(chosen) if shape[axis] > 1}
            for held in layouts(chosen):
                if found := answer(function, factors, held, shape):
                    assert all(alone.values()), held
                    check_product(held, found, alone, shape)
                    assert not name.startswith("in place") or found[1][0][0] == held[0]
                    count += 1
                else:  # an axis of one rank is no obstacle
                    assert 1 not in shape or not all(alone.values()), held
    return count


@pytest.mark.parametrize("name", FORMS)
def test_an_answer_on_several_axes_is_the_product_of_those_on_one(name):
    accepted = check_form(expand.expand, name, [(2, 3), (1, 2)], 2) + check_form(expand.expand, name, [(2, 3, 5)])
    assert bool(accepted) == (name != "in place, plain")


#: Parts of a mutant's name, and why no form here can show it.
SURVIVORS = {
    "grouped|size != 1|size % split|_label_axes: 1 -> 0 .2.|regroup|first is not None": "such a rule is not data",
    "nonempty|factors.kernel": "nor is one that has a kernel, or refuses empty shards",
    "label_sizes|first.ndim|ANY_LENGTH": "it checks shapes, whatever the mesh",
    "same_graph|GradientHints|_solve: True": "it is about autograd's graph",
    r"_label_axes: (sorted)?.?\(axes, found": "a prefix sorts first in any case",
    "if 1 not in grid.shape": "the second try fails as the first did",
}


def test_each_mutant_of_the_expansion_is_wrong_or_refuses_more():
    def counts(function):
        return (check_form(function, name, meshes) for meshes in ([], [(2, 3)], [(1, 2)]) for name in small_first)

    small_first = sorted(FORMS, key=lambda name: len(FORMS[name][2]))
    expected, survivors = list(counts(expand.expand)), set()
    for mutant in mutants_of(Path(expand.__file__), lambda line: True):
        namespace = {"__name__": expand.__name__}
        exec(compile(mutant.tree(), "mutant", "exec"), namespace)
        try:
            if all(count >= least for count, least in zip(counts(namespace["expand"]), expected)):
                survivors.add(mutant.id)
        except Exception:
            continue
    assert not [each for each in survivors if not re.search("|".join(SURVIVORS), each)] and len(survivors) < 24

"""On the ranks: operators as users write them, on DTensors against MindSpore's own result on one device."""

import inspect
import random
import zlib
from functools import cache
from itertools import product

import mindspore as ms
import mindspore.mint.nn.functional as F
import numpy as np
from mindspore import Tensor, mint, nn, ops
from mindspore.ops import auto_generate

from hyper_parallel import DTensor, RefusalError, distribute_tensor
from hyper_parallel.core.dtensor.base import DTensorBase, GradientRefusal
from hyper_parallel.core.mindspore.primitives import PRIMITIVES, SPELLINGS
from hyper_parallel.core.shard._op_dispatch import Overrides, overriding
from tests.helpers import S0, S1, P, R, all_shardings, placements_of

SHAPES = {"x": (5, 4), "y": (5, 4), "w": (4, 6), "u": (6, 4), "b": (6,), "t": (2, 5, 4), "s": (2, 4, 3), "c": (2, 1, 4)}
NAMESPACE = {"ms": ms, "ops": ops, "mint": mint, "nn": nn, "F": F}


def values(*shape, seed=0):
    """Small halves of odd numbers: never zero, with ties, and exact in sums and products."""
    return (np.random.default_rng(seed).integers(-4, 4, shape) + 0.5).astype(np.float32)


def distributed(array, mesh, placements):
    """Under Partial, the ranks hold unrelated pieces."""
    tensor = distribute_tensor(Tensor(array), mesh, placements)
    local = tensor.to_local().asnumpy()
    for axis, placement in enumerate(placements):
        if placement.is_partial():
            local = local + (2 * mesh.get_local_rank(axis) + 1 - mesh.size(axis)) * (axis + 3)
    return DTensor.from_local(Tensor(local, ms.float32), mesh, placements, shape=array.shape)


@cache
def _operand(name, mesh, placements):
    return distributed(values(*SHAPES[name], seed=ord(name)), mesh, placements)


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def loss_of(result):
    total = 0
    for output in listed(result):
        whole = output.full_tensor() if isinstance(output, DTensorBase) else output
        if whole.dtype.is_floating_point:
            total = total + (whole.astype(ms.float32) * Tensor(values(*whole.shape, seed=9))).sum()
    return total


@overriding(Overrides(advise=False))
def compare(mesh, expressions, draws):
    """By expression: how many split layouts gave one device's values, and how many its gradients too."""
    counts = {}
    for expression in expressions:
        names = [name for name in SHAPES if name in compile(expression, "", "eval").co_names]
        function = eval(f"lambda {', '.join(names)}: {expression}", NAMESPACE)
        arrays = [values(*SHAPES[name], seed=ord(name)) for name in names]
        expected = listed(function(*map(Tensor, arrays)))
        gradient_of = ms.grad(
            lambda *operands, function=function: loss_of(function(*operands)), tuple(range(len(names)))
        )
        has_gradient = any(each.dtype.is_floating_point for each in expected)
        gradients = listed(gradient_of(*map(Tensor, arrays))) if has_gradient else []
        counts[expression] = [0, 0]
        for layouts in _layouts(expression, arrays, mesh):
            if counts[expression][0] == draws:
                break
            where = f"{expression} under {layouts}"
            try:
                operands = [_operand(name, mesh, layout) for name, layout in zip(names, layouts)]
            except ValueError:
                continue  # an empty shard
            try:
                actual = listed(function(*operands))
            except RefusalError:
                continue
            assert [(each.shape, each.dtype) for each in actual] == [(each.shape, each.dtype) for each in expected], (
                where
            )
            for ours, theirs in zip(actual, expected):
                close(ours.full_tensor(), theirs, where)
            counts[expression][0] += 1
            try:
                found = listed(gradient_of(*operands)) if has_gradient else []
            except GradientRefusal:
                continue
            for operand, ours, theirs in zip(operands, found, gradients):
                close(operand.wrap_grad(ours).full_tensor(), theirs, f"the gradient of {where}")
            counts[expression][1] += 1
    return counts


def _layouts(expression, arrays, mesh):
    choices = [
        list(product([R, S0, S1, P][: 1 + array.ndim] + [P] * (array.ndim < 3), repeat=mesh.ndim)) for array in arrays
    ]
    layouts = [each for each in product(*choices) if any(placement != R for own in each for placement in own)]
    random.Random(zlib.crc32(expression.encode())).shuffle(layouts)
    return layouts


def close(actual, expected, where="", tolerance=1e-5):
    actual, expected = (
        each.astype(ms.float32).asnumpy() if isinstance(each, Tensor) else each for each in (actual, expected)
    )
    assert actual.shape == expected.shape, where
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=where)


def redistribute_between_layouts(mesh, count):
    """Each rank's part is cut here with numpy alone."""
    whole, weights = values(7, 11), values(7, 11, seed=1)
    layouts = [(dims, [None] * mesh.ndim) for dims in all_shardings(mesh.ndim)]
    layouts += [(((), ()), [kind] * mesh.ndim) for kind in ("sum", "avg", "max", "prod")]
    layouts += [(((), (1,)), ["sum", None]), (((0,), ()), [None, "avg"])] * (mesh.ndim - 1)
    pairs = list(product(layouts, repeat=2))
    for source, target in random.Random(0).sample(pairs, min(count, len(pairs))):
        before, after = (placements_of(*layout, mesh.shape) for layout in (source, target))

        def moved(plain, before=before, after=after):
            return distribute_tensor(plain, mesh, before).redistribute(mesh, after)

        result, where = moved(Tensor(whole)), f"{before} to {after}"
        assert list(result.placements) == after
        if not any(target[1]):
            close(result.to_local(), _part(whole, target[0], mesh), where, 0)
        loss, gradient = ms.value_and_grad(lambda plain: (moved(plain).full_tensor() * Tensor(weights)).sum())(
            Tensor(whole)
        )
        close(loss, np.array((whole * weights).sum()), where, 0)
        close(gradient, weights, where, 0)
    return len(pairs)


def _part(array, dims, mesh):
    for dim, axes in enumerate(dims):
        for axis in axes:
            step = -(-array.shape[dim] // mesh.size(axis))
            array = np.split(array, [step * index for index in range(1, mesh.size(axis))], dim)[
                mesh.get_local_rank(axis)
            ]
    return array


def entries_that_disagree_with_mindspore(mesh):
    """Many of the primitives have no CPU kernel, but each has a signature."""
    wrong = []
    for name, entry in PRIMITIVES.items():
        kind = getattr(auto_generate, name, None) or getattr(ops, name, None)
        if name.startswith("Deprecated"):  # an overload of a Tensor method, with no class
            continue
        if kind is None:
            wrong.append(f"{name} is no primitive")
            continue
        theirs = [*inspect.signature(kind.__call__).parameters][1:] + [*inspect.signature(kind.__init__).parameters][1:]
        for position, ours in enumerate(entry.names):
            spelled = [SPELLINGS.get(each, each) for each in theirs]
            if ours in spelled and spelled.index(ours) != position:
                wrong.append(f"{name} has {theirs}, and its entry {entry.names}")
    return wrong

"""For a fused operator with many operands: the layouts that a program would use, and their near misses.

Hardly any random combination of five tensors is accepted. A wrong rule shows either on a natural one, in which each
axis shards one named dimension wherever it appears, or on one that differs from it in a single place.
"""

import random
from collections.abc import Sequence

from ...numerics.geometry import Layout, Mesh, Role
from ...specs import Sample, TensorArg
from .case import Combination, reductions


def natural_combination(
    index: int, sample: Sample, splits: Sequence[str], mesh: Mesh, rng: random.Random, misses: bool
) -> Combination:
    group, order = rng.randrange(mesh.ndim), rng.sample(range(mesh.ndim), mesh.ndim)
    if rng.random() < 0.8:  # where most collectives need it
        order.sort(key=lambda axis: axis == group)
    names = [rng.choice(splits if axis == group else ["", *sample.symbols]) for axis in range(mesh.ndim)]
    roles = [[role_of(arg, name) for name in names] for arg in sample.tensors]
    orders = [order] * len(roles)
    if misses:
        odd, axis, how = rng.randrange(len(roles)), rng.randrange(mesh.ndim), rng.random()
        arg = sample.tensors[odd]
        if how < 0.15:
            for own, each in zip(roles, sample.tensors):
                own[group] = role_of(each, ["", *sample.symbols][int(how * 1000) % (1 + len(sample.symbols))])
        elif how < 0.3 and mesh.ndim > 1:
            orders[odd] = order[::-1]
        else:
            others: list[Role] = [None, *range(len(arg.dims)), rng.choice(reductions(arg))]
            roles[odd][axis] = rng.choice([role for role in others if role != roles[odd][axis]])
    layouts = [
        Layout.from_roles(len(arg.dims), tuple(own), tuple(own_order))
        for arg, own, own_order in zip(sample.tensors, roles, orders)
    ]
    return Combination(index, group, tuple(layouts))


def role_of(arg: TensorArg, names: str) -> Role:
    for name in names.split():
        if name.lstrip("-") in arg.dims:
            return None if name.startswith("-") else arg.dims.index(name)
    return None

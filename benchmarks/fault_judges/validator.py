"""PyTorch's rule validator, with its defaults: 2 ranks on one axis, fp32, and its defences against lucky passes.

It checks claims of the form "these input placements give that output placement" by running the plain operator on the
pieces. So it applies to a rule for a torch operator that keeps torch's kernel and is not random. It gets every claim
that the rule makes for the verifier's own calls.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, init_device_mesh
from torch.distributed.tensor._ops import strategy_validation as theirs
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyper_parallel import DistributedOp
from hyper_parallel.verify.checks.layouts import case as replayed
from hyper_parallel.verify.checks.layouts.problems import Problem
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.loading.native import rules_of
from hyper_parallel.verify.numerics.geometry import Layout, Mesh, all_layouts
from hyper_parallel.verify.specs import built_in_specs, find_spec
from tests.corpus import Case, Form, Kind
from tests.corpus.case import LAYOUT

from .score import NOT_APPLICABLE, Alarm, Verdict

_MESH = Mesh((2,))


def judge(case: Case, path: Path) -> Verdict:
    if case.form is not Form.RULE:
        return NOT_APPLICABLE
    (target,) = rules_of(path)
    spec, rule = target.spec, type(target.rule.make())
    # It has no cache, so a rule whose point is its cache key cannot be put to it.
    if (
        spec.fusion
        or spec.random
        or rule.get_expand_impl is not DistributedOp.get_expand_impl
        or case.kind is Kind.CACHE
    ):
        return NOT_APPLICABLE
    asked = [
        replayed.Case(_MESH, replayed.Combination(index, None, layouts))
        for index, sample in enumerate(spec.samples)
        for layouts in product(*[all_layouts(len(arg.dims), _MESH, _kinds(arg.values)) for arg in sample.tensors])
        if any(layout.role(0) is not None for layout in layouts)
    ]
    answers = Replayer(Subject(spec, target.rule, NativeHost()), _MESH).screen(asked, False)[0]
    claims = [(each, answer) for each, answer in zip(asked, answers) if isinstance(answer, tuple)]
    if not claims:
        return NOT_APPLICABLE
    for each, outputs in claims:
        if _is_valid(spec.name, each, outputs) is False:
            text = f"{each.described(spec)} does not give {', '.join(own.described(_MESH) for own in outputs)}"
            return Verdict((Alarm("wrong-layout", LAYOUT, text),))
    return Verdict()


def _kinds(values: str) -> tuple[str, ...]:
    """It splits into floats, and so its own runs have no Partial integers."""
    return () if values in ("bool", *replayed.INTEGER_KINDS) else tuple(theirs.PARTIAL_REDUCE_OPS)


@cache
def _is_valid(operator: str, case: replayed.Case, outputs: tuple[Layout, ...]) -> bool | None:
    spec, (index, _, inputs) = find_spec(operator, built_in_specs()), case.combination
    sample, generator = spec.samples[index], torch.Generator().manual_seed(0)
    tensors = [torch.from_numpy(whole.array) for whole in Problem(spec, index, case.sizes(spec), _MESH, 0).inputs]
    tensors = [
        torch.randn(each.shape, generator=generator) if arg.values == "real" else each
        for arg, each in zip(sample.tensors, tensors)
    ]
    args, kwargs = sample.bind(tensors)
    golden = theirs._to_ground_truth(spec.golden(*args, **kwargs))
    defences = theirs._prepare_aten_mitigations(spec.golden, args, kwargs)
    placements = [tuple(map(_placement, layouts)) for layouts in (inputs, outputs)]
    with _their_mesh() as mesh:
        return theirs._validate_aten_with_mitigations(
            spec.golden, args, kwargs, *placements, golden, _MESH.size, mesh, defences
        )


def _placement(layout: Layout) -> Placement:
    role = layout.role(0)
    return Replicate() if role is None else Shard(role) if isinstance(role, int) else Partial(role)


@contextmanager
def _their_mesh() -> Iterator[Any]:
    dist.init_process_group("fake", rank=0, world_size=_MESH.size, store=FakeStore())
    try:
        with LocalTensorMode(frozenset(range(_MESH.size))):
            yield init_device_mesh("cpu", _MESH.shape)
    finally:
        dist.destroy_process_group()

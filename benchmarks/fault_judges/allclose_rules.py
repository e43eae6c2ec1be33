"""The usual test of a layout rule: DTensors on two meshes, then ``full_tensor()`` and gradients against one device.

It is a thorough one. It has the same calls as the verifier, at sizes that divide. On 2 ranks it tries Replicate, Shard
and Partial for each input, and on a 2x2 mesh it pairs what the rule took there. A ValueError is a refusal, and passes.
"""

import random
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_parallel import DTensor
from hyper_parallel.verify import RankFailure, run_on_ranks
from hyper_parallel.verify.checks.layouts.case import Case, Combination, reductions
from hyper_parallel.verify.checks.layouts.problems import GlobalTensor, Problem, flatten
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.hosts.host import Rank
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.loading.native import rules_of
from hyper_parallel.verify.numerics.geometry import Layout, Mesh, Role
from hyper_parallel.verify.specs import OpSpec, TensorArg

from .closeness import TestFailed, assert_near, under_test

_LINE, _SQUARE = Mesh((2,)), Mesh((2, 2))
_MOST_ON_A_MESH = 60


class _RandomProblem(Problem):
    def _draw(self, arg: TensorArg, shape: tuple[int, ...], sizes: dict[str, int]) -> GlobalTensor:
        whole = super()._draw(arg, shape, sizes)
        return (
            GlobalTensor(self._values.normal(shape).numpy(), 1, self._mesh, self._values)
            if arg.values == "real"
            else whole
        )


def failure(path: Path) -> str | None:
    (target,) = rules_of(path)
    subject = Subject(target.spec, target.rule, NativeHost())
    spec = subject.spec

    def case(mesh: Mesh, index: int, *columns: tuple[Role, ...]) -> Case:
        """Each column says what one axis does to each input. A group is the last axis."""
        sample, axes = spec.samples[index], tuple(range(mesh.ndim))
        layouts = [Layout.from_roles(len(arg.dims), roles, axes) for arg, roles in zip(sample.tensors, zip(*columns))]
        return Case(mesh, Combination(index, axes[-1] if sample.has_group else None, tuple(layouts)))

    def taken(mesh: Mesh, offered: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
        answers = Replayer(subject, mesh).screen([case(mesh, *each) for each in offered], False)[0]
        return [each for each, answer in zip(offered, answers) if answer != "refused"]

    columns = [list(product(*map(_roles, sample.tensors))) for sample in spec.samples]
    on_line = taken(_LINE, [(index, column) for index, own in enumerate(columns) for column in own])
    if not on_line:
        return "every call is refused"
    outer = [_shards(spec, index) if sample.has_group else [own for at, own in on_line if at == index]
             for index, sample in enumerate(spec.samples)]  # fmt: skip
    on_square = taken(_SQUARE, [(index, first, second) for index, second in on_line for first in outer[index]])
    for mesh, found in ((_LINE, on_line), (_SQUARE, on_square)):
        chosen = [case(mesh, *each) for each in random.Random(0).sample(found, min(len(found), _MOST_ON_A_MESH))]
        problems = [_RandomProblem(spec, each.combination.sample, each.sizes(spec), mesh, 0) for each in chosen]
        trials = [(each, own, own.gradients) for each, own in zip(chosen, problems) if own.undefined is None]
        rules = [subject.rule.make() for _ in range(mesh.size)]
        try:
            run_on_ranks(_on_rank, mesh.size, spec, mesh, rules, trials)
        except RankFailure as failed:
            if not isinstance(failed.__cause__, TestFailed):
                raise
            return failed.summary
    return None


def _roles(arg: TensorArg) -> list[Role]:
    return [None, *range(len(arg.dims)), *(["sum"] if "sum" in reductions(arg) else [])]


def _shards(spec: OpSpec, index: int) -> list[tuple[Role, ...]]:
    """Beside a group, the other axis replicates, or splits one size wherever it occurs."""
    sample = spec.samples[index]
    return [
        tuple(arg.dims.index(size) if size in arg.dims else None for arg in sample.tensors)
        for size in (None, *sample.symbols)
    ]


def _on_rank(spec: OpSpec, mesh: Mesh, rules: list[Any], trials: list[tuple[Case, Problem, Any]]) -> None:
    with NativeHost().join(mesh, spec, rules[dist.get_rank()]) as layer:
        for case, problem, gradients in trials:
            inputs = [
                layer.distribute(torch.tensor(whole.piece(layout, dist.get_rank())), layout, whole.array.shape)
                for whole, layout in zip(problem.inputs, case.combination.layouts)
            ]
            backward = spec.differentiable and gradients is not None and not spec.random
            leaves = [each.requires_grad_(backward and each.is_floating_point()) for each in inputs]
            with under_test():
                _compare(layer, leaves, problem, gradients if backward else [], mesh.names[-1])


def _compare(layer: Rank, leaves: list[Any], problem: Problem, gradients: list[Any], group: str) -> None:
    try:
        outputs = [_whole(each) for each in flatten(layer.call(*problem.sample.bind(leaves, group)))]
    except (ValueError, SystemExit) as error:
        if layer.classify(error) == "refused":
            return
        raise RuntimeError(error) from error
    goldens = problem.given([outputs[0].numpy()]).outputs if problem.spec.random else problem.outputs
    for output, golden in zip(outputs, goldens, strict=True):
        assert output.dtype == golden.dtype, f"the result is {output.dtype}"
        assert_near(output, golden, golden.dtype)
    if not gradients:
        return
    terms = [(out * torch.from_numpy(seed.array)).sum() for out, seed in zip(outputs, problem.grad_outputs) if seed]
    try:
        sum(terms).backward()
    except Exception as error:
        if layer.classify(error) == "refused":
            return
        raise
    for leaf, golden in zip(leaves, gradients):
        if golden is not None:
            assert_near(_whole(leaf.grad), torch.from_numpy(golden), problem.lowest_precision)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

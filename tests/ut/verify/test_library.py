"""Every built-in rule passes the verifier, and accepts what PyTorch's DTensor computes without communication."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as theirs
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS
from hyper_parallel.verify import check_layouts
from hyper_parallel.verify.checks.layouts.case import Case
from hyper_parallel.verify.checks.layouts.problems import Problem, flatten
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.checks.layouts.space import Space
from hyper_parallel.verify.hosts.host import Rule
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.numerics.geometry import Mesh
from hyper_parallel.verify.specs import built_in_specs

UNFUSED = [spec for spec in built_in_specs() if spec.fusion is None]


def test_every_rule_has_one_spec():
    assert sorted(_DISTRIBUTED_OPS) == sorted(spec.name for spec in built_in_specs())


@pytest.mark.parametrize("spec", UNFUSED, ids=lambda spec: spec.name)
def test_the_rule_passes_forward_and_backward(spec):
    (check,) = check_layouts([spec.name], effort=0.015 * (1 + len(spec.samples)), seed=1).layouts
    assert [finding.message for finding in check.findings] == []
    sizes = tuple(range(2, 2 + len(spec.samples[0].symbols)))
    if spec.differentiable and Problem(spec, 0, sizes, Mesh((1,)), 0).gradients is not None:
        assert check.total("gradients") > 0


def refused_here_but_local_there(spec, limit):
    mesh = Mesh((2,))
    cases = [Case(mesh, each) for each in Space(spec).draw(mesh, 10**6, None) if None not in each.layouts]
    answers, _ = Replayer(Subject(spec, Rule(), NativeHost()), mesh).screen(cases, both_orders=False)
    refused = [case for case, answer in zip(cases, answers) if answer == "refused"]
    # PyTorch has no Partial product or logical and.
    refused = [case for case in refused if not {"prod", "all"} & {each.role(0) for each in case.combination.layouts}]
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        their_mesh = theirs.init_device_mesh("cpu", (2,))
        for case in random.Random(0).sample(refused, min(limit, len(refused))):
            problem, tensors = Problem(spec, case.combination.sample, case.sizes(spec), mesh, 0), []
            for whole, layout in zip(problem.inputs, case.combination.layouts):
                role, array = layout.role(0), torch.tensor(whole.array)
                placement = (
                    theirs.Shard(role)
                    if isinstance(role, int)
                    else theirs.Partial(role)
                    if role
                    else theirs.Replicate()
                )
                local = torch.tensor(whole.piece(layout, 0))
                tensors.append(
                    theirs.DTensor.from_local(local, their_mesh, [placement], shape=array.shape, stride=array.stride())
                )
            args, kwargs = problem.sample.bind(tensors)
            with CommDebugMode() as collectives:
                try:
                    outputs = flatten(spec.call(*args, **kwargs))
                except Exception:
                    continue
            if not collectives.get_total_counts():
                yield case, [output.placements[0] for output in outputs]
    finally:
        dist.destroy_process_group()


def case_is_floating(spec, case):
    problem = Problem(spec, case.combination.sample, case.sizes(spec), case.mesh, 0)
    return problem.outputs[0].is_floating_point()


COMPARED = "mm matmul addmm linear add sub mul div neg relu exp maximum where to sum mean amax norm var cumsum topk"
COMPARED += " reshape transpose squeeze expand __getitem__ cat stack split softmax layer_norm rms_norm cross_entropy"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "spec", [spec for spec in UNFUSED if spec.name in COMPARED.split()], ids=lambda spec: spec.name
)
def test_what_pytorch_alone_computes_locally_is_wrong_or_has_no_layout_here(spec):
    for case, placements in refused_here_but_local_there(spec, limit=25):
        if type(placements[0]).__name__ == "_StridedShard":
            assert spec.name == "reshape"  # flattening past a whole dimension, which a tensor_map cannot express
            continue
        claim = placements[0]
        if claim.is_partial() and claim.reduce_op in ("max", "min") and not case_is_floating(spec, case):
            continue  # right for these values, but integer pieces can overflow where their maximum does not
        role = claim.dim if claim.is_shard() else claim.reduce_op if claim.is_partial() else None
        subject = Subject(spec, Rule(), NativeHost())
        results = [Replayer(subject, case.mesh, variation).valid_layouts([case])[0] for variation in range(4)]
        assert not all(found and role in [layout.role(0) for layout in found[0]] for found in results), case.encoded()

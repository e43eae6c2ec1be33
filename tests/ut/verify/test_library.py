"""The built-in rules beside their specs, and beside PyTorch's DTensor. `make verify` replays them all."""

import random
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.tensor as theirs
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyper_parallel.core.dtensor.gradients import GradientRefusal
from hyper_parallel.core.shard.ops.parallel_ops_register import _DISTRIBUTED_OPS
from hyper_parallel.verify import check_layouts
from hyper_parallel.verify.checks.layouts.case import Case
from hyper_parallel.verify.checks.layouts.problems import Problem, flatten
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.hosts.host import Rule
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.numerics.geometry import Mesh
from hyper_parallel.verify.specs import built_in_specs, find_spec
from tests.helpers import combinations

MESH = Mesh((2,))
#: Of the inputs that our rules refuse, PyTorch computes some of these operators' with no communication.
SOME_LOCAL = "neg to sum norm cumsum reshape"
COMPARED = f"{SOME_LOCAL} mm matmul addmm linear add sub mul div relu exp maximum where mean amax var topk squeeze"
COMPARED += " expand __getitem__ cat stack split softmax layer_norm rms_norm cross_entropy"
PYTORCH_REFUSES = re.compile(
    "remove or reshape sharded dimension|Cannot flatten unevenly|Sharding propagation failed for aten.expand"
    "|from one partial type|to P.* not supported yet"
    "|in-place operations that require placement changes|got mixed torch.Tensor and DTensor"
)


def test_every_rule_has_one_spec():
    assert sorted(_DISTRIBUTED_OPS) == sorted(spec.name for spec in built_in_specs())


def test_a_built_in_rule_does_not_pass_without_its_backward(monkeypatch):
    def refuse(*_):
        raise GradientRefusal("not implemented")

    assert check_layouts(["sin"], meshes=["2"], effort=0.01).passed
    monkeypatch.setattr("hyper_parallel.verify.hosts.native.NativeRank.gradients", refuse)
    (finding,) = check_layouts(["sin"], meshes=["2"], effort=0.01).findings
    assert finding.kind == "not-checked" and "refuses every backward" in finding.title


@pytest.fixture
def their_mesh():
    """Rank 0 of two, whose collectives do nothing. It is made on demand, after our own ranks have run."""

    def make():
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        return theirs.init_device_mesh("cpu", (2,))

    yield make
    if dist.is_initialized():
        dist.destroy_process_group()


def refused_cases(subject):
    """Those that PyTorch can take: it has no Partial product or logical and, and pieces of an index are no indices."""

    def is_expressible(each):
        pairs = zip(subject.spec.samples[each.sample].tensors, each.layouts)
        return None not in each.layouts and not any(
            own.partial[0] in ("prod", "all") or (own.partial[0] and arg.values == "index") for arg, own in pairs
        )

    cases = [Case(MESH, each) for each in combinations(subject.spec, MESH) if is_expressible(each)]
    cases = random.Random(0).sample(cases, min(len(cases), 400))
    answers, _ = Replayer(subject, MESH).screen(cases, both_orders=False)
    return [case for case, answer in zip(cases, answers) if answer == "refused"][:25]


def local_output(spec, case, mesh):
    """PyTorch's first output; or None if it communicates, or refuses too."""
    problem, tensors = Problem(spec, case.combination.sample, case.sizes(spec), MESH, 0), []
    for whole, layout in zip(problem.inputs, case.combination.layouts):
        role, array, local = layout.role(0), torch.tensor(whole.array), torch.tensor(whole.piece(layout, 0))
        make = theirs.Shard if isinstance(role, int) else theirs.Partial if role else lambda _: theirs.Replicate()
        tensors.append(theirs.DTensor.from_local(local, mesh, [make(role)], shape=array.shape, stride=array.stride()))
    args, kwargs = problem.sample.bind(tensors)
    with CommDebugMode() as collectives:
        try:
            output = flatten(spec.call(*args, **kwargs))[0]
        except (RuntimeError, AssertionError) as error:
            if PYTORCH_REFUSES.search(str(error)):
                return None
            raise
    return None if collectives.get_total_counts() else output


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", COMPARED.split())
def test_what_pytorch_alone_computes_locally_is_wrong_or_has_no_layout_here(name, their_mesh):
    subject = Subject(find_spec(name, built_in_specs()), Rule(), NativeHost())
    refused, mesh = refused_cases(subject), their_mesh()
    local = {case: output for case in refused if (output := local_output(subject.spec, case, mesh)) is not None}
    dist.destroy_process_group()
    assert refused and (local or name not in SOME_LOCAL.split())
    for case, output in local.items():
        (claim,) = output.placements
        if type(claim).__name__ == "_StridedShard":
            assert name == "reshape"  # flattening past a whole dimension, which a tensor_map cannot express
            continue
        if claim.is_partial() and claim.reduce_op in ("max", "min") and not output.is_floating_point():
            continue  # right for these values, but integer pieces can overflow where their maximum does not
        role = claim.dim if claim.is_shard() else claim.reduce_op if claim.is_partial() else None
        # A wrong claim may fit several draws by luck.
        results = (Replayer(subject, MESH, variation).valid_layouts([case])[0] for variation in range(24))
        assert not all(found and role in [layout.role(0) for layout in found[0]] for found in results), case.encoded()

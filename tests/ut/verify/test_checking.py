"""The checking mode passes right programs, leaves them as they were, and names the first wrong call."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyper_parallel import (
    DistributedOp,
    DTensor,
    collectives,
    distribute_tensor,
    distributed_operator,
    manual_seed,
    mc2,
)
from hyper_parallel.mc2 import backends, portable
from hyper_parallel.verify import CheckFailure, OpSpec, UsageError, checking
from tests.helpers import S0, S1, P, R, on_mesh

FP4 = getattr(torch, "float4_e2m1fn_x2", None)


def spread(mesh, shape, placement, dtype=torch.float32, seed=0):
    whole = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)
    return distribute_tensor(whole.requires_grad_(), mesh, [placement] * mesh.ndim)


def verdict(program, **options):
    """What was checked, or the failure, which must be the same on all ranks."""

    def on_rank(mesh):
        try:
            with checking(**options) as checked:
                program(mesh)
        except CheckFailure as failure:
            return failure
        return checked

    first, other = on_mesh((2,), on_rank)
    assert str(first).partition(":")[2] == str(other).partition(":")[2]
    return first


def like_its_input(name, function):
    DistributedOp(name)
    return distributed_operator(name)(function)


def test_a_wrong_rule_is_named_with_its_module_line_and_true_layout():
    gram = like_its_input("Gram", lambda x: x.t() @ x)

    class Block(nn.Module):
        def forward(self, x):
            return gram(x.sin())

    model = nn.Sequential(nn.Identity(), nn.Sequential(Block()))
    failure = verdict(lambda mesh: model(spread(mesh, (8, 4), S0)))
    assert (failure.module, failure.file) == ("1.0 (Block)", __file__)
    assert failure.line == Block.forward.__code__.co_firstlineno + 1 and "return gram(x.sin())" in str(failure)
    assert (failure.finding.op, failure.finding.kind, failure.finding.blame) == ("Gram", "wrong-layout", "layout")
    assert failure.finding.details["true"] == "[Partial('sum')]"


@pytest.mark.parametrize(
    ("function", "title"),
    [
        (lambda x: x.softmax(0), "the output differs from one device's"),
        (lambda x: x.detach().mul_(2) * 1, "it changes input 0"),
        (lambda x: x.float() if len(x) == 8 else x.double(), "the output differs"),
        (lambda x: x + (x.sum(0) - x.sum(0).detach()), "the gradient of input 0 differs"),
        (lambda x: x.detach() + 1 if len(x) == 4 else x + 1, "the gradient of input 0 differs"),
        (lambda x: x * (torch.nan if len(x) == 4 else 1), "the output differs"),
    ],
)
def test_faults_in_an_operator_that_is_its_own_golden(function, title):
    operator = like_its_input("Mine", function)
    assert title in verdict(lambda mesh: operator(spread(mesh, (8, 4), S0))).finding.title


@pytest.mark.parametrize("wrap", [lambda local, mesh: DTensor.from_local(local, mesh, [R]), lambda local, mesh: local])
def test_replicas_that_differ_are_found(wrap):
    failure = verdict(lambda mesh: spread(mesh, (4,), R) * wrap(torch.full((4,), 1 + mesh.rank / 1000), mesh))
    assert failure.finding.title == "input 1 is not what its placements say"


def test_ranks_that_part_ways_are_found_even_if_the_program_catches_it():
    def program(mesh):
        x = spread(mesh, (4,), R)
        with pytest.raises(AssertionError):
            x.sin() if mesh.rank else x.cos()

    assert verdict(program).finding.details["calls"] == "cos, sin"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_is_no_fault_where_sums_cancel(dtype):
    def program(mesh):
        half = spread(mesh, (300, 3), S1, dtype) * 100
        pending = torch.cat([half, -half]).redistribute(mesh, [S0]).sum(0)
        (pending * 3).float()
        mc2.matmul_reduce_scatter(spread(mesh, (32, 256), S1, dtype), spread(mesh, (256, 32), S0, dtype, seed=1))

    assert pending_ops(verdict(program)) == (1, 1)


def pending_ops(checked):
    assert not isinstance(checked, CheckFailure), checked
    return checked.calls["sum"], checked.gradients["MatmulReduceScatter"]


@pytest.mark.parametrize(("dtype", "gain"), [(torch.float32, 1.0001), (torch.bfloat16, 1.025), (torch.float16, 1.003)])
def test_a_small_error_everywhere_is_a_fault_unless_slack_allows_it(dtype, gain):
    kernels = SimpleNamespace(matmul_all_reduce=lambda *args: portable.matmul_all_reduce(*args) * gain)

    def program(mesh):
        mc2.matmul_all_reduce(spread(mesh, (32, 64), S1, dtype), spread(mesh, (64, 32), S0, dtype, 1), backend="off")

    with mock.patch.dict(backends.LOADERS, off=lambda: kernels):
        assert verdict(program).finding.kind == "mismatch"
        assert verdict(program, slack=100, gradients=False).calls == {"MatmulAllReduce": 1}


def test_a_checked_program_computes_what_it_would_unchecked():
    def program(mesh):
        torch.manual_seed(0)
        manual_seed(0)
        x = spread(mesh, (4, 6), S0)
        with torch.autocast("cpu"):
            y = checkpoint(lambda x: F.dropout(x @ torch.ones(6, 6)).tanh().mul(2).add_(1), x, use_reentrant=False)
        noise = torch.empty_like(y).uniform_()
        return x, (y * noise).sum()

    def on_rank(mesh):
        with checking() as checked:
            x, loss = program(mesh)
        loss.backward()
        plain_x, plain_loss = program(mesh)
        plain_loss.backward()
        assert torch.equal(x.grad.to_local(), plain_x.grad.to_local()) and loss.placements == (P,)
        return checked.skipped

    with mock.patch.object(warnings, "warn") as warn:
        assert on_mesh((2,), on_rank)[0] == {"dropout: the gradient of a random operator": 1}
    assert "not checked: dropout" in warn.call_args.args[0]


def test_an_operator_that_communicates_needs_a_spec():
    def centred(x):
        return x - collectives.all_reduce(x.sum(0), dist.group.WORLD)

    operator = like_its_input("Centred", centred)
    with pytest.raises(Exception, match=r"nothing was checked.*it communicates, and has no spec"):
        verdict(lambda mesh: operator(spread(mesh, (4, 2), S0)))
    spec = OpSpec("Centred", lambda x: x - x.sum(0), [[(4, 2)]])
    assert verdict(lambda mesh: operator(spread(mesh, (4, 2), S0)), specs=[spec]).gradients == {"Centred": 1}


def test_a_call_that_could_not_be_judged_fails_the_block_although_others_passed():
    operator = like_its_input("Mine", lambda x: x * 2)

    def program(mesh):
        operator(spread(mesh, (4, 2), S0).sin())

    for golden in (lambda x: x @ x, lambda x: sys.exit(0), lambda x: torch.from_numpy(x.numpy() * 2)):
        specs = [OpSpec("Mine", golden, [[(4, 2)]])]
        failure = verdict(program, specs=specs)
        assert (failure.finding.kind, failure.file) == ("not-checked", __file__) and "its golden raised" in str(failure)
    checked = verdict(program, specs=specs, gradients=False, only=["Mine"])
    assert checked.account.cases("not-owed") == ["sin", "Mine gradients"]


def test_an_operator_that_never_gives_anything_but_nan_is_not_checked():
    def program(mesh, shifts):
        for shift in shifts:
            (spread(mesh, (4, 2), S0).detach() + shift).log()

    assert verdict(lambda mesh: program(mesh, [-9])).finding.title == "no call gave anything but NaN"
    with mock.patch.object(warnings, "warn"):
        assert verdict(lambda mesh: program(mesh, [-9, 9])).calls["log"] == 1


def test_only_and_bad_arguments():
    def program(mesh):
        mc2.all_gather_matmul(spread(mesh, (2, 4, 3), S1).sin(), spread(mesh, (3, 2), S1))

    assert verdict(program, only=["all_gather_matmul"]).calls == {"AllGatherLinear": 1}
    for options, message in [
        ({}, "any operator"),
        ({"only": "sine"}, "sine"),
        ({"slack": 0}, "positive"),
        ({"specs": [torch.sin]}, "list of OpSpec"),
    ]:
        with pytest.raises(UsageError, match=message), checking(**options):
            torch.ones(1).sin()


def fused_calls(mesh, backend):
    """By kernel, a call on plain tensors that differ between the ranks."""
    torch.manual_seed(mesh.rank)
    x, w, wide, bias = torch.randn(3, 4, 8), torch.randn(8, 6), torch.randn(16, 6), torch.arange(6.0)
    rows, experts, counts = torch.randn(7, 8), torch.randn(2, 8, 6), [[3, 0, 1, 2], [0, 0, 4, 3]][mesh.rank]
    ids, fp4 = (
        torch.tensor([[0, 3], [2, 0], [3, 1]])[mesh.rank :],
        torch.randint(256, (4, 6), dtype=torch.uint8).view(FP4),
    )
    scales = {"x1_scale": torch.rand(3, 4, 1), "x2_scale": torch.rand(1, 6), "bias": bias}
    fp8, int8 = x.to(torch.float8_e4m3fn), (x * 9).to(torch.int8)

    def round_trip(backend):
        arrived, _, _, routing = mc2.moe_dispatch(rows[: len(ids)], ids, 4, backend=backend)
        mc2.moe_combine(arrived * 2, ids, torch.rand(ids.shape), routing)

    def on_dtensors(backend):
        x1, x2 = DTensor.from_local(fp8, mesh, [S1]), DTensor.from_local(fp4, mesh, [S1])
        mc2.all_gather_quant_matmul(x1, x2, x1_scale=torch.tensor(0.5), backend=backend)

    def routed_dtensors(backend):
        x1, x2 = DTensor.from_local(rows, mesh, [S0]), DTensor.from_local(experts, mesh, [S0])
        mc2.all_to_all_v_grouped_matmul(x1, x2, counts, capacity=12, backend=backend)

    calls = [
        ("all_gather_matmul", mc2.all_gather_matmul, (x, w), {"bias": bias}),
        ("matmul_reduce_scatter", mc2.matmul_reduce_scatter, (x[0], w.t()), {"trans_x2": True}),
        ("matmul_all_reduce", mc2.matmul_all_reduce_add_rms_norm, (x, w, x[..., :6], bias), {"bias": bias}),
        ("all_to_all_matmul", mc2.all_to_all_matmul, (x.bfloat16(), wide.bfloat16()), {}),
        ("matmul_all_to_all", mc2.matmul_all_to_all, (x, w), {"bias": bias, "sequence_dim": 0}),
        ("all_to_all", mc2.qkv_all_to_all, (x, x + 1, x[:1]), {}),
        ("all_gather_quant_matmul", mc2.all_gather_quant_matmul, (fp8, fp4), scales),
        ("all_gather_quant_matmul", on_dtensors, (), {}),
        ("quant_matmul_all_reduce", mc2.quant_matmul_all_reduce, (int8, w), scales),
        ("all_to_all_v_grouped_matmul", routed_dtensors, (), {}),
        ("grouped_matmul_all_to_all_v", mc2.grouped_matmul_all_to_all_v, (rows, experts, counts), {}),
        ("moe_dispatch", mc2.moe_dispatch, (rows[: len(ids)], ids, 4), {"quantise": True}),
        ("moe_combine", round_trip, (), {}),
    ]
    return [(kernel, lambda f=f, a=a, k=k: f(*a, **k, backend=backend)) for kernel, f, a, k in calls]


@pytest.mark.parametrize("index", range(13))
def test_each_kind_of_fused_call_passes_and_fails_when_one_rank_swaps_two_rows(index):
    def spoiled(*args):
        result = getattr(portable, kernel[0])(*args)
        first = result if torch.is_tensor(result) else result[0]
        if dist.get_rank() == 1:
            first[:2] = first[:2].flip(0)
        return result

    def program(backend):
        def run(mesh):
            kernel[:], call = ([each] for each in fused_calls(mesh, backend)[index])
            setattr(faulty, kernel[0], spoiled)
            call[0]()

        return run

    kernel, faulty = [], SimpleNamespace(**vars(portable))
    right = verdict(program("portable"))
    assert not isinstance(right, CheckFailure), right
    with mock.patch.dict(backends.LOADERS, faulty=lambda: faulty):
        failure = verdict(program("faulty"))
    assert failure.finding.kind == "mismatch" and failure.finding.op in right.calls and failure.file == __file__


@pytest.mark.parametrize("plain", [False, True])
def test_a_half_product_beside_an_fp32_residual_is_no_false_alarm(plain):
    def program(mesh):
        operands = [spread(mesh, *each) for each in [((16, 64), S1), ((64, 32), S0), ((16, 32), R), ((32,), R)]]
        with torch.autocast("cpu", torch.bfloat16):
            mc2.matmul_all_reduce_add_rms_norm(*[each.to_local() if plain else each for each in operands])

    checked = verdict(program)
    assert not isinstance(checked, CheckFailure) and checked.calls["MatmulAllReduceAddRmsNorm"] == 1, checked


@pytest.mark.parametrize(("plain", "dtype"), [(True, torch.float32), (True, torch.bfloat16), (False, torch.bfloat16)])
def test_a_fused_call_that_returns_another_dtype_fails(plain, dtype):
    def program(mesh):
        operands = spread(mesh, (4, 8), S1, dtype), spread(mesh, (8, 4), S0, dtype)
        mc2.matmul_all_reduce(*[each.to_local() if plain else each for each in operands], backend="faulty")

    faulty = SimpleNamespace(matmul_all_reduce=lambda *args: portable.matmul_all_reduce(*args).half())
    with mock.patch.dict(backends.LOADERS, faulty=lambda: faulty):
        assert f"it is torch.float16, not {dtype}" in verdict(program).finding.details["found"]


def test_a_backward_that_crashes_fails():
    def program(mesh):
        mc2.matmul_reduce_scatter(spread(mesh, (4, 8), S1), spread(mesh, (8, 4), S0))

    with mock.patch("hyper_parallel.mc2.operators.gather_scatter.weight_gradient", lambda *_: torch.ones(3, 3)):
        failure = verdict(program)
    assert failure.finding.kind == "crash" and "invalid gradient" in failure.finding.details["found"]


def test_a_fused_call_on_meta_tensors_runs_and_counts_as_no_check():
    def program(mesh):
        x1, x2 = torch.ones(2, 3, device="meta"), torch.ones(3, 4, device="meta")
        with pytest.raises(UsageError, match="nothing was checked"), checking():
            product = mc2.matmul_all_reduce(x1, x2, mesh.get_group(0))
        return product.shape

    assert on_mesh((2,), program) == [(2, 4)] * 2


def wrapped_by(wrap):
    """An operator that doubles, and whose rule wraps the result by itself."""

    class Wraps(DistributedOp):
        def wrap_output(self, output, layouts):
            return wrap(output, layouts[0].mesh)

    Wraps("Double")
    return distributed_operator("Double")(lambda x: x * 2)


@pytest.mark.parametrize(
    ("make", "found"),
    [
        (
            lambda: wrapped_by(lambda local, mesh: DTensor.from_local(local, mesh, [S1 if mesh.rank else S0])),
            "disagree on its dtype, shape or placements",
        ),
        (lambda: like_its_input("Mine", lambda x: x.sum(1)), "it is 1-D, and its layout is for 2-D"),
        (
            lambda: wrapped_by(lambda local, mesh: [DTensor.from_local(local, mesh, [S0])] * 2),
            "2 tensors, and on one device 1",
        ),
    ],
)
def test_outputs_that_make_no_tensor_of_one_devices_form_fail(make, found):
    operator = make()
    assert found in str(verdict(lambda mesh: operator(spread(mesh, (4, 4), S0))))


def test_an_input_whose_part_was_resized_fails():
    def program(mesh):
        x = DTensor.from_local(torch.ones(2, 4), mesh, [S0])
        x.to_local().resize_(2 - mesh.rank, 4)
        x.sin()

    assert "rank 1 holds (1, 4), where the claim gives it (2, 4)" in str(verdict(program))


@pytest.mark.parametrize(
    ("values", "passes"), [([1.0, 1 + 2**-23], True), ([1.0, 1.001], False), ([10**9, 10**9 + 1], False)]
)
def test_replicas_may_differ_by_a_rounding_but_integers_not_at_all(values, passes):
    found = verdict(lambda mesh: -DTensor.from_local(torch.full((4,), values[mesh.rank]), mesh, [R]))
    assert found.calls == {"neg": 1} if passes else "claimed to be replicas" in str(found)


def test_one_byte_floats_that_move_to_the_wrong_place_fail():
    flip = like_its_input("Flip", lambda x: x.view(torch.uint8).flip(0).view(x.dtype))
    failure = verdict(lambda mesh: flip(distribute_tensor(torch.arange(4.0).to(torch.float8_e5m2), mesh, [S0])))
    assert failure.finding.kind == "mismatch"


def test_a_golden_may_take_any_number_of_arguments():
    operator = like_its_input("Total", lambda x, y: x + y)
    spec = OpSpec("Total", lambda *terms: sum(terms), [[(4,), (4,)]])
    checked = verdict(lambda mesh: operator(spread(mesh, (4,), S0), spread(mesh, (4,), S0, seed=1)), specs=[spec])
    assert checked.calls == checked.gradients == {"Total": 1}


def test_an_operator_with_no_backward_is_checked_forward_and_its_gradient_is_skipped():
    class Forward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)

    operator = like_its_input("Mine", lambda x: Forward.apply(x))
    with mock.patch.object(warnings, "warn"):
        checked = verdict(lambda mesh: operator(spread(mesh, (4,), S0)))
    assert checked.calls == {"Mine": 1} and checked.skipped == {"Mine: a gradient that the operator refuses": 1}


def test_a_gather_that_keeps_no_rows_passes_on_plain_tensors():
    def program(mesh):
        mc2.all_gather_matmul(torch.full((2, 3), 1.0 + mesh.rank), torch.ones(3, 4), gather_output=False)

    assert verdict(program).calls == {"AllGatherMatmul": 1}


@pytest.mark.parametrize(
    ("kernel", "found"),
    [
        (lambda x1, x2, group: portable.matmul_all_reduce(x1.mul_(2), x2 / 2, group), "it changes an input"),
        (
            lambda x1, x2, group: portable.matmul_all_reduce(x1, x2, group)[:1],
            "it has shape (1, 4), not (2, 4)",
        ),
    ],
)
def test_a_fused_call_on_plain_tensors_must_keep_its_inputs_and_its_shape(kernel, found):
    with mock.patch.dict(backends.LOADERS, faulty=lambda: SimpleNamespace(matmul_all_reduce=kernel)):
        failure = verdict(lambda mesh: mc2.matmul_all_reduce(torch.ones(2, 3), torch.ones(3, 4), backend="faulty"))
    assert found in str(failure)


def test_ranks_that_call_different_fused_operators_fail_although_their_collectives_match():
    def program(mesh):
        x, w = torch.ones(2, 4), torch.ones(4, 4)
        mc2.matmul_all_reduce_add_rms_norm(x, w, x, w[0]) if mesh.rank else mc2.matmul_all_reduce(x, w)

    assert verdict(program).finding.details["calls"] == "MatmulAllReduce, MatmulAllReduceAddRmsNorm"


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_gradient_that_claims_to_be_replicated_must_be(is_declared):
    from hyper_parallel import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
    from hyper_parallel.verify import run_on_ranks

    def program():
        mesh, model = init_device_mesh("cpu", (2, 2)), torch.nn.Module()
        rows = [Replicate(), Shard(0)]
        x = distribute_tensor(torch.arange(12.0).view(4, 3), mesh, rows)
        model.gain = torch.nn.Parameter(distribute_tensor(torch.ones(3), mesh, [Replicate()] * 2))
        try:
            with checking():
                own = model.gain.to_local(grad_placements=[Replicate(), Partial()] if is_declared else None)
                DTensor.from_local(x.to_local() * own, mesh, rows).square().mean().backward()
        except CheckFailure as failure:
            return failure.finding.op, failure.finding.details["true"]

    assert run_on_ranks(program, 4) == [None if is_declared else ("gain", "ranks [0, 1] differ")] * 4

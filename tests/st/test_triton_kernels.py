"""The Triton back end's results, on emulated ranks. The sanitizer watches every call."""

import os
import time

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import Replicate, Shard, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.mc2.triton_backend import workspace
from hyper_parallel.shmem.watch import live_heaps
from hyper_parallel.verify import check_precision, sanitizer
from hyper_parallel.verify.ranks import ProcessRanks
from tests import fused

DTYPES = [torch.float16, torch.bfloat16, torch.float32]


def watched(body, seed=0):
    sanitizer.install(seed)
    with sanitizer.watching() as hazards:
        result = body()
    assert not hazards, "\n".join(map(str, hazards))
    return result


@pytest.fixture(scope="module")
def run(triton_server):
    """On three ranks, which keep one workspace through all the tests."""
    alive = []

    def run(body):
        ranks = alive.pop() if alive else ProcessRanks(triton_server, 3)
        results = ranks.run(watched, body, timeout=250)
        alive.append(ranks)
        return results

    yield run
    for ranks in alive:
        ranks.close()


@pytest.mark.parametrize("name", fused.OPERATORS)
def test_results_are_exact_and_rounded_once_with_tails_in_every_dimension(run, name):
    def body():
        sizes = [(19, 70, 21), (1, 1, 1), (17, 33, 5)] if name in fused.MATMULS else [(17, 3, 7), (1, 1, 1), (3, 2, 16)]
        for seed, (dtype, each) in enumerate(zip(DTYPES, sizes[::-1])):
            fused.check(name, "triton", each, dtype, seed=seed)
        fused.check(name, "triton", (4, 300, 3) if name in fused.MATMULS else (4, 1, 3), torch.bfloat16)
        for empty in [(0, 2, 2), (2, 0, 2), (2, 2, 0)]:
            fused.check(name, "triton", empty)

    run(body)


@pytest.mark.parametrize("world", [2, 4, 8])
def test_operators_follow_each_other_with_no_barrier_and_a_late_rank(triton_server, world):
    def body():
        rank, calls = dist.get_rank(), []
        for step, name in enumerate(fused.OPERATORS * (2 if world < 8 else 1)):
            inputs = fused.inputs_of(
                name, world, (18 if world == 2 else 2 + step, 3 if world == 2 else 1, 9 - step // 2), step
            )
            mine = [each.float() for each in inputs[rank]]
            if step % world == rank:
                time.sleep(0.05)
            calls.append((name, inputs, mine, fused.call(name, mine, "triton")))
        for name, inputs, mine, outputs in calls:  # only now, so that an overwritten output would show
            fused.same(outputs, fused.golden(name, inputs, rank), torch.float32)
            fused.same(mine, inputs[rank], torch.float32)

    with ProcessRanks(triton_server, world) as ranks:
        ranks.run(watched, body, world, timeout=250)


def test_groups_of_some_ranks_and_of_one(run):
    def body():
        rank = dist.get_rank()
        pair, single = dist.new_group([0, 2]), dist.new_group([1])
        for name in fused.OPERATORS:
            fused.check(name, "triton", (3, 2, 5), group=single if rank == 1 else pair)
        fused.check("matmul_all_reduce", "triton", (3, 2, 5))

    run(body)


@pytest.mark.parametrize("name", fused.OPERATORS)
def test_strided_inputs_and_values_that_are_not_finite(run, name):
    def body():
        rank, inputs = dist.get_rank(), fused.inputs_of(name, 3, (5, 4, 3))
        inputs[1][0].view(-1)[[0, -1]] = torch.tensor([torch.nan, torch.inf]).double()
        inputs[2][-1].view(-1)[5] = -torch.inf
        mine = []
        for tensor in inputs[rank]:
            spread = torch.full([2 * each + 1 for each in reversed(tensor.shape)], torch.nan, dtype=torch.bfloat16)
            view = spread[(slice(1, None, 2),) * tensor.ndim].permute(*reversed(range(tensor.ndim)))
            mine.append(view.copy_(tensor) if rank else view.copy_(-tensor)._neg_view())
        fused.same(fused.call(name, mine, "triton"), fused.golden(name, inputs, rank), torch.bfloat16)

    run(body)


def test_sizes_that_only_one_rank_sees_may_differ(run):
    def body():
        rank, lengths = dist.get_rank(), [0, 40, 3]
        for name, shapes in [
            ("all_gather_matmul", [((2, 5), (5, n)) for n in lengths]),
            ("matmul_reduce_scatter", [((6, k), (k, 5)) for k in lengths]),
            ("matmul_all_reduce", [((6, k), (k, 5)) for k in lengths]),
        ]:
            inputs = [[fused.integers(shape, n) for shape in pair] for n, pair in enumerate(shapes)]
            outputs = fused.call(name, [each.float() for each in inputs[rank]], "triton")
            fused.same(outputs, fused.golden(name, inputs, rank), torch.float32)

    run(body)


def test_exchanges_keep_the_bits_of_any_type_and_products_refuse_other_types(run):
    def body():
        for dtype in (torch.bool, torch.int32, torch.complex64):
            fused.check("reverse_all_to_all", "triton", (1, 1, 2), dtype)
        for name, dtype in [("matmul_all_reduce", torch.float64), ("reverse_all_to_all", torch.complex128)]:
            with pytest.raises(ValueError, match=f"not {dtype}"):
                fused.check(name, "triton", (1, 1, 1), dtype)

    run(body)


def test_sums_have_the_same_bits_on_every_rank_whoever_comes_last(run):
    def body():
        generator = torch.Generator().manual_seed(dist.get_rank())
        x1, x2, results = torch.randn(18, 9, generator=generator), torch.randn(9, 8, generator=generator), []
        for late in range(3):
            time.sleep(0.05 * (dist.get_rank() == late))
            results.append(mc2.matmul_all_reduce(x1, x2, backend="triton").tolist())
        return results

    results = [each for of_rank in run(body) for each in of_rank]
    assert results == results[:1] * 9


@pytest.mark.parametrize("name", fused.OPERATORS)
def test_gradients(run, name):
    def body():
        fused.check_gradients(name, "triton", (2, 3, 4))
        if name != "reverse_all_to_all":
            for only in (0, 1):
                fused.check_gradients(name, "triton", (2, 1, 2), trainable=[only])
        if name == "all_gather_matmul":  # the product on one rank, the gathered rows on another, and both on the third
            fused.check_gradients(name, "triton", (2, 3, 4), used=lambda rank, index: rank in (index, 2))

    run(body)


def test_dtensors_forward_and_backward(run):
    def body():
        mesh, results = init_device_mesh("cpu", (3, 1), mesh_dim_names=("tp", "one")), []
        for backend in ("portable", "triton"):
            launches = sanitizer.launches()
            x, up, down = (
                distribute_tensor(fused.integers(shape, 0).float().requires_grad_(), mesh, [Shard(0), second])
                for shape, second in [((6, 4), Shard(0)), ((7, 4), Replicate()), ((7, 4), Shard(0))]
            )
            hidden, _ = mc2.all_gather_matmul(x, up, "tp", trans_x2=True, backend=backend)
            y = mc2.matmul_reduce_scatter(hidden.redistribute(mesh, [Shard(1)] * 2), down, "one", backend=backend)
            y.full_tensor().sum().backward()
            results.append([each.full_tensor() for each in (y, x.grad, up.grad, down.grad)])
            assert sanitizer.launches() - launches == 4 * (backend == "triton")
        fused.same(*results, torch.float32)

    run(body)


def test_a_workspace_that_is_too_small_is_replaced(run):
    def body():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(workspace, "_LEAST_BYTES", 512)
            patch.setattr(workspace, "_WORKSPACES", {})
            before, sizes = len(live_heaps()), []
            for k in (2, 200, 2, 300):
                fused.check("all_gather_matmul", "triton", (2, k, 2))
                sizes.append(live_heaps()[-1].size)
            assert len(live_heaps()) == before + 1 and sizes[0] < sizes[1] == sizes[2] < sizes[3]
        assert len(live_heaps()) == before

    run(body)


def test_one_program_at_a_time_is_enough_in_whatever_order_they_start(triton_server):
    """As on a GPU that has room for one: the stock interpreter runs each program to its end."""

    def body():
        os.environ["TRITON_INTERPRET"] = "1"
        from triton.runtime.interpreter import InterpreterBuilder

        from hyper_parallel.verify.sanitizer import arithmetic

        with pytest.raises(RuntimeError, match="only in the ranks that hp-verify starts"):
            fused.check("matmul_all_reduce", "triton", (1, 1, 1))
        arithmetic.install()
        start = InterpreterBuilder.set_grid_idx
        InterpreterBuilder.set_grid_idx = lambda self, x, y, z: start(self, self.grid_dim[0] - 1 - x, y, z)
        for name in fused.OPERATORS:
            fused.check(name, "triton", (17, 1, 2))

    with ProcessRanks(triton_server, 2) as ranks:
        ranks.run(body, timeout=250)


def test_the_three_layers_pass_under_the_sanitizer(warm_server):
    report = check_precision(list(fused.OPERATORS), backend="triton", num_cards=[2], dtypes=["bf16"], cases=["small"])
    assert report.passed and len(report.precision) == 5
    for check in report.precision:
        assert [layer.status for layer in check.layers] == ["passed"] * 3

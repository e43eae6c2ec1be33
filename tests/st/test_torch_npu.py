"""The torch_npu back end against the wheel's real schemas and shape functions. No card: CPU kernels stand behind."""

import os
import subprocess
import sys
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import distribute_tensor, mc2
from hyper_parallel.mc2 import backends, limits, npu_backend
from hyper_parallel.mc2.kernels import KERNELS
from hyper_parallel.verify import run_on_ranks
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks
from tests.helpers import ROOT, S0, S1, R, mesh_of
from tests.npu import cpu_kernels, wheel

CARDS = {"A2": "Ascend910B3", "A3": "Ascend910_9392", "950": "Ascend950DT_9581"}
#: Every documented form whose operator has a stand-in, in each of its dtypes and kinds of scale.
FORMS = [
    pytest.param(
        kernel, chip, form.operator, min(size for size in form.ranks if size > 1), variants, id=f"{kernel}-{chip}"
    )
    for kernel in KERNELS
    for chip, forms in KERNELS[kernel].forms.items()
    for form in forms
    if hasattr(cpu_kernels, form.operator)
    for variants in [[(*pair, kind, out) for pair in form.dtypes for kind in form.scales for out in form.outputs]]
]


@pytest.fixture(scope="module")
def on_cards():
    """Runs a function on simulated ranks, in one process that has the wheel loaded."""

    def in_process(chip, size, function, args):
        wheel.install()
        wheel.CARD.name = CARDS.get(chip, chip)
        wheel.CALLED.clear()
        with mock.patch.dict(backends.DEVICE_DEFAULTS, cpu=backends.DEVICE_DEFAULTS["npu"]):
            return run_on_ranks(function, size, *args), set(wheel.CALLED)

    state = {}

    def run(chip, size, function, *args):
        process = state.pop("process", None) or ProcessRanks(ForkServer.shared(), 1)
        result = process.run(in_process, chip, size, function, args, timeout=240)[0]
        state["process"] = process  # after a failure it is gone
        return result

    yield run
    for process in state.values():
        process.close()


def drawn(dtype, *shape):
    if dtype == limits.FP4:
        return torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    return torch.randint(-7, 8, shape).to(getattr(torch, dtype))


def scale(kind, *shape):
    if kind == "mx":
        return torch.randint(122, 126, (*shape[:-1], shape[-1] // 32), dtype=torch.uint8).view(torch.float8_e8m0fnu)
    return 2.0 ** -torch.randint(2, 6, (*shape[:-1], 1) if kind == "token" else ()) * (1 + dist.get_rank())


def assert_same(ours, portable):
    for got, wanted in zip(*[[each] if torch.is_tensor(each) else each for each in (ours, portable)], strict=True):
        assert got.dtype == wanted.dtype
        if got.itemsize == 1:
            assert torch.equal(got.view(torch.uint8), wanted.view(torch.uint8))
        else:
            torch.testing.assert_close(
                got, wanted, rtol=0, atol=2 * torch.finfo(got.dtype).eps * wanted.abs().max().item()
            )


def product_agrees(kernel, first, second, kind, output):
    size, rank, k, n = dist.get_world_size(), dist.get_rank(), 256, 8
    shapes, arguments, options = [(2, 4, k), (n, k * size if kernel.startswith("all_to_all") else k)], [], {}
    if "grouped" in kernel:
        counts = torch.randint(3, (size, size, 2), generator=torch.Generator().manual_seed(1)) * torch.tensor([2, 0])
        counts[:, :, 0] = counts[:, :, 0] // 4 + 4
        counts[0, 1, 1] = 3
        if not kind:  # the vendor wants 2 MB to travel to each peer
            k, counts[:, :, 0] = 32768, counts[:, :, 0] + 28
        shapes, arguments = [(int(counts[rank].sum()), k), (2, n, k)], [counts[rank].flatten().tolist()]
    else:
        options["bias"] = torch.arange(n).to(getattr(torch, output))
    x, weight = drawn(first, *shapes[0]), drawn(second, *shapes[1])
    names = ("x_scale", "weight_scale", "trans_weight") if "grouped" in kernel else ("x1_scale", "x2_scale", "trans_x2")
    if kind:
        options |= {
            names[0]: None if first in limits.HALVES else scale(kind, *shapes[0]),
            names[1]: scale(kind, *shapes[1]),
        }
        options |= {"output_dtype": getattr(torch, output), "block_size": 32 if kind == "mx" else None}
    call = partial(getattr(mc2, kernel), x, weight, *arguments, **options, **{names[2]: True})
    assert_same(call(backend="torch_npu"), call(backend="portable"))


def routing_agrees(dtype, with_norm):
    """Ranks have different numbers of tokens, and expert 3 has none."""
    rank = dist.get_rank()
    x, ids = drawn(dtype, 3 + rank, 1024), torch.stack([torch.randperm(3)[:2] for _ in range(3 + rank)])
    weights, norm = torch.rand(ids.shape), (drawn(dtype, *x.shape), drawn(dtype, 1024)) * with_norm
    combine = partial(mc2.moe_combine_add_rms_norm, epsilon=9.0) if with_norm else mc2.moe_combine
    for quantise in (False, True):
        results = []
        for backend in ("torch_npu", "portable"):
            rows, counts, scales, routing = mc2.moe_dispatch(x, ids, 4, quantise=quantise, backend=backend)
            rows = (rows * scales[:, None]).to(x.dtype) if quantise else rows
            assert not rows[counts.sum() :].any()
            gains = torch.arange(2 * rank + 1, 2 * rank + 3).repeat_interleave(counts)
            rows[: len(gains)] *= gains[:, None]
            results.append((rows.shape, counts.tolist(), combine(rows, ids, weights, *norm, routing)))
        assert results[0][:2] == results[1][:2]
        assert_same(results[0][2], results[1][2])


def all_variants_agree(kernel, variants):
    torch.manual_seed(dist.get_rank())
    for first, second, kind, output in variants:
        if kernel.startswith("moe") and first == output:
            routing_agrees(first, with_norm=kernel.endswith("norm"))
        elif kind or first == output:
            product_agrees(kernel, first, second, kind, output)


@pytest.mark.parametrize(("kernel", "chip", "operator", "size", "variants"), FORMS)
def test_each_documented_form_calls_its_operator_and_equals_the_portable_kernel(
    on_cards, kernel, chip, operator, size, variants
):
    assert operator in on_cards(chip, size, all_variants_agree, kernel, variants[: 1 if size > 2 else None])[1]


def watched(call):
    """Who ran each kernel, and the warnings. Ranks share the process's warning filters, so this patches the call."""
    warned = watched.by_rank.setdefault(dist.get_rank(), [])
    warned.clear()
    with mc2.record_backends() as ran:
        call()
    return [(run.kernel, run.backend) for run in ran], list(warned)


def watching(on_cards, chip, size, call):
    def on_rank():
        watched.by_rank = getattr(watched, "by_rank", {})
        warnings.warn = lambda text, *_, **__: watched.by_rank[dist.get_rank()].append(str(text))
        return watched(call)

    results, _ = on_cards(chip, size, on_rank)
    assert all(ran == results[0][0] and len(warned) == len(results[0][1]) for ran, warned in results)
    return results[0]


def gather(k=256, dtype="bfloat16", **options):
    return mc2.all_gather_matmul(drawn(dtype, 2, k), drawn(dtype, k, 4), **options)


def test_a_model_on_a_mesh_runs_forward_and_backward_on_the_card_and_the_ranks_need_not_confer(on_cards):
    def step():
        mesh = mesh_of(2, 2)
        torch.manual_seed(0)
        wholes = [(torch.randn(shape) / 8).bfloat16().requires_grad_() for shape in [(8, 256), (256, 512), (512, 256)]]
        x, up, down = map(distribute_tensor, wholes, [mesh] * 3, [[S0, S0], [R, S1], [R, S0]])
        npu_backend.collectives = None
        mc2.matmul_reduce_scatter(mc2.all_gather_matmul(x, up)[0], down).full_tensor().sum().backward()
        dist.barrier()
        npu_backend.collectives = sys.modules["hyper_parallel.collectives"]
        torch.linalg.multi_dot([each.float() for each in wholes]).sum().backward()
        for ours, whole in zip((x, up, down), wholes):
            assert_same(ours.grad.full_tensor(), whole.grad)

    kernels = ["all_gather_matmul", "matmul_reduce_scatter"] * 2
    assert watching(on_cards, "A2", 4, step) == ([(kernel, "torch_npu") for kernel in kernels], [])


@pytest.mark.parametrize(
    ("chip", "size", "options", "reason"),
    [
        ("A2", 2, {"k": 255}, "on A2, k is 255, and must be from 256 to 65534"),
        ("A3", 2, {"dtype": "float32"}, "on A3, the dtype is float32, and must be float16 or bfloat16"),
        ("A2", 3, {}, "on A2, the group's size is 3, and must be 2, 4 or 8"),
        ("Ascend310P3", 2, {}, "torch_npu documents no fused operator for Ascend310P3"),
    ],
)
def test_outside_the_limits_it_falls_back_with_one_warning_or_refuses_by_name(on_cards, chip, size, options, reason):
    def calls():
        with pytest.raises(ValueError, match=reason):
            gather(**options, backend="torch_npu")
        return gather(**options), gather(**options)

    ran, (warning,) = watching(on_cards, chip, size, calls)
    assert ran == [("all_gather_matmul", "portable")] * 2 and reason in warning


@pytest.mark.parametrize(("other_k", "reason"), [(255, "outside the limits on rank 1"), (257, "differ in shape")])
def test_ranks_fall_back_together(on_cards, other_k, reason):
    def call():
        k = other_k if dist.get_rank() else 256
        mc2.matmul_reduce_scatter(drawn("float16", 2, k), drawn("float16", k, 4))

    ran, (warning,) = watching(on_cards, "A3", 2, call)
    assert ran == [("matmul_reduce_scatter", "portable")] and reason in warning


def test_a_rank_with_no_tokens_sends_all_to_the_portable_dispatch(on_cards):
    def call():
        tokens = 0 if dist.get_rank() else 2
        mc2.moe_dispatch(drawn("float16", tokens, 32), torch.zeros(tokens, 1, dtype=torch.int64), 2)

    assert watching(on_cards, "A2", 2, call)[0] == [("moe_dispatch", "portable")]


def test_a2_keeps_a_model_to_one_communicator(on_cards):
    def calls():
        mesh = mesh_of(2, 2)
        return [gather(group=mesh.get_group(axis)) for axis in ("tp", "dp", "tp")]

    assert [backend for _, backend in watching(on_cards, "A2", 4, calls)[0]] == ["torch_npu", "portable", "torch_npu"]
    assert [backend for _, backend in watching(on_cards, "A3", 4, calls)[0]] == ["torch_npu"] * 3


def _lacking_the_operator():
    with mock.patch.object(npu_backend.npu, "operator", return_value=None):  # as an older torch_npu does
        try:
            gather(backend="torch_npu")
        finally:
            dist.barrier()


def _on_an_axis_of_one_rank():
    x = distribute_tensor(drawn("float16", 256, 256), mesh_of(2, 1), [R, S0])
    mc2.all_gather_matmul(x, x.redistribute(x.device_mesh, [R, R]), "tp", backend="torch_npu")


def _with_scales_for_blocks():
    x, w, scales = drawn("int8", 2, 256), drawn("int8", 256, 4), torch.ones(2, 4)
    mc2.quant_matmul_all_reduce(x, w, x2_scale=scales, block_size=128, backend="torch_npu")


def _dispatched(ids, dtype="float16"):
    return mc2.moe_dispatch(drawn(dtype, 2, 1024), torch.tensor(ids), 4, backend="torch_npu")


def _combining_and_norming(gamma):
    ids = [[0, 1], [2, 3]]
    rows, _, _, routing = _dispatched(ids, "bfloat16")
    mc2.moe_combine_add_rms_norm(rows, torch.tensor(ids), torch.ones(2, 2), rows[:2], gamma, routing)


def _combining(change):
    ids = [[0, 1], [2, 3]]
    rows, _, _, routing = _dispatched(ids)
    mc2.moe_combine(change(rows), torch.tensor(ids), torch.ones(2, 2), routing)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: mc2.all_gather_matmul(*[torch.ones(2, 2, device="meta")] * 2, backend="torch_npu"), "not on an NPU"),
        (_on_an_axis_of_one_rank, "a mesh axis of one rank has no communicator"),
        (_lacking_the_operator, "this torch_npu has no npu_all_gather_base_mm"),
        (_with_scales_for_blocks, "block"),
        (lambda: _dispatched([[0, 1], [2, 2]]), "differ within a row"),
        (lambda: _combining(lambda rows: rows.repeat(9, 1)), "rows"),
        (lambda: _combining(torch.Tensor.float), "float32"),
    ],
)
def test_a_call_that_the_vendor_cannot_take_is_refused_before_it_gets_there(on_cards, call, reason):
    def on_rank():
        with pytest.raises(ValueError, match=reason):
            call()

    assert all("dispatch" in operator for operator in on_cards("A2", 2, on_rank)[1])


def test_the_vendor_s_norm_takes_no_wider_gamma(on_cards):
    def on_rank():
        with pytest.raises(ValueError, match="one dtype"):
            _combining_and_norming(torch.ones(1024))

    assert on_cards("A3", 2, on_rank)[1] == {"npu_moe_distribute_dispatch_v2"}


def test_an_operand_with_no_scale_is_taken_as_it_is(on_cards):
    def on_rank():
        operands = drawn("int8", 4, 256), drawn("int8", 256, 8)
        call = partial(mc2.quant_matmul_all_reduce, *operands, x1_scale=scale("token", 4, 256), output_dtype=torch.half)
        assert_same(call(backend="torch_npu"), call(backend="portable"))

    assert on_cards("A2", 2, on_rank)[1] == {"npu_mm_all_reduce_base"}


def test_with_no_card_the_back_end_says_so():
    with pytest.raises(ImportError, match="needs an Ascend NPU"):
        mc2.all_gather_matmul(torch.ones(2, 2), torch.ones(2, 2), backend="torch_npu")


def test_every_communicating_operator_of_the_wheel_is_accounted_for():
    assert sorted([*wheel.used_operators(), *wheel.unused_operators()]) == sorted(wheel.communicating_operators())


def test_the_extra_without_cann_breaks_nothing(job):
    """The real package on the path, with its entry point, as `pip install '.[npu]'` leaves it."""
    program = """if True:
        from hyper_parallel.verify import doctor, sanitizer
        import torch
        print([each.detail for each in doctor() if each.name in ("real ranks", "npu (hccl)")])
        sanitizer.install(0)
        import torch_npu
        print(torch.npu.get_device_name(), torch.ones(1).npu().device)
    """
    env = {**job.env, "PYTHONPATH": os.pathsep.join([str(wheel.folder().parent), str(ROOT)])}
    env.pop("TORCH_DEVICE_BACKEND_AUTOLOAD", None)
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(part in done.stdout for part in ("2 processes met", "set_env.sh", "Emulated NPU cpu"))

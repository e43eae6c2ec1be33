"""The fused operators on plain tensors, and the choice of a back end."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import Shard, distribute_tensor, init_device_mesh, mc2
from hyper_parallel.mc2.triton_backend import launch, workspace
from hyper_parallel.verify import run_on_ranks
from tests import fused


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("name", fused.OPERATORS)
def test_portable_kernels_and_their_gradients_match_one_device(name, world):
    def body():
        fused.check(name, None, (5, 3, 2))
        fused.check(name, "portable", (0, 3, 2))
        fused.check_gradients(name, "portable", (2, 3, 4))

    run_on_ranks(body, world)


def test_the_all_to_alls_put_each_element_where_their_docstrings_say():
    def body():
        rank = dist.get_rank()
        x = torch.arange(24).view(6, 4, 1) + 100 * rank
        there, back = mc2.qkv_all_to_all(x, x, x)[2], mc2.reverse_all_to_all(x)
        for p, s, h in torch.cartesian_prod(torch.arange(2), torch.arange(3), torch.arange(2)).tolist():
            assert there[p * 6 + s, h] == 100 * p + 4 * s + (rank * 2 + h)
            assert back[s, p * 4 + h] == 100 * p + 4 * (rank * 3 + s) + h
        assert torch.equal(mc2.reverse_all_to_all(there), x)

    run_on_ranks(body, 2)


def test_bad_calls_are_named():
    def body():
        x, w = torch.ones(4, 2, 3), torch.ones(4, 4)
        sharded = distribute_tensor(w, init_device_mesh("cpu", (2,)), [Shard(0)])
        for call, error, cause in [
            (lambda: mc2.matmul_all_reduce(w, sharded), ValueError, "the layouts imply none"),
            (lambda: mc2.qkv_all_to_all(x, x, None), TypeError, "must be tensors"),
            (lambda: mc2.qkv_all_to_all(x, x, x.half()), ValueError, "same dtype"),
            (lambda: mc2.qkv_all_to_all(x, x[:, :1], x), ValueError, "heads of k, 1, does not divide among 2"),
            (lambda: mc2.reverse_all_to_all(x[:3]), ValueError, "tokens of x, 3, does not divide"),
            (lambda: mc2.reverse_all_to_all(w), ValueError, "must be 3-D"),
            (lambda: mc2.matmul_all_reduce(w, w[:2]), ValueError, "differ in k"),
            (lambda: mc2.matmul_all_reduce(w, w, "tp"), ValueError, "must be a process group"),
            (lambda: mc2.matmul_all_reduce(w, w, backend="fast"), ValueError, "'portable', .*'triton'.*, not 'fast'"),
            (lambda: mc2.all_gather_matmul(sharded, sharded, backend="fast"), ValueError, "not 'fast'"),
            (lambda: mc2.matmul_all_reduce(w, w.to("meta"), backend="triton"), ValueError, "on one device"),
            (lambda: mc2.reverse_all_to_all(x.to("meta"), backend="triton"), RuntimeError, "not on meta"),
        ]:
            with pytest.raises(error, match=cause):
                call()

    run_on_ranks(body, 2)


@pytest.mark.parametrize("name", fused.OPERATORS)
def test_triton_is_refused_where_it_could_not_run_rightly(name, monkeypatch):
    def refused(error, cause):
        with pytest.raises(error, match=cause):
            fused.check(name, "triton", (2, 2, 2))

    run_on_ranks(refused, 2, RuntimeError, "only in the ranks that hp-verify starts")
    monkeypatch.setitem(sys.modules, "triton", None)
    run_on_ranks(refused, 2, ImportError, r"pip install 'hyper-parallel-verify\[triton\]'")


def test_triton_refuses_capture_in_a_cuda_graph(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="CUDA graph"):
        launch._kernels(torch.device("cuda:0"), None)


def test_a_call_on_another_stream_waits_for_the_call_before(monkeypatch):
    waits = []
    first, second = (SimpleNamespace(name=n, wait_stream=lambda other, n=n: waits.append(n + other.name)) for n in "ab")
    streams = iter([first, first, second, first])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: next(streams))

    def body():
        buffers = workspace._Workspace(dist.group.WORLD, torch.device("cpu"))
        buffers.lease(1, [], None)
        buffers._device = torch.device("cuda:0")
        for _ in range(4):
            buffers.lease(1, [], None)

    run_on_ranks(body, 1)
    assert waits == ["ba", "ab"]

"""The operator layer on real gloo processes."""

import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch.distributed as dist

from examples.train_transformer import train
from hyper_parallel import init_device_mesh
from hyper_parallel.core.shard._op_dispatch import Overrides, overriding
from hyper_parallel.verify import run_on_ranks
from hyper_parallel.verify.checks.layouts.case import Case
from hyper_parallel.verify.checks.layouts.problems import Problem
from hyper_parallel.verify.checks.layouts.rank_work import RankWork
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.hosts.host import Rule
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.numerics.geometry import Mesh
from hyper_parallel.verify.specs import built_in_specs, find_spec
from tests import properties
from tests.helpers import ROOT, combinations, on_mesh
from tests.ut.verify.test_simulated_ranks import every_call


@pytest.mark.parametrize(("mesh_shape", "rounds"), [((3,), 60), ((2, 2), 60), ((2, 2, 2), 25)])
def test_redistribution(mesh_shape, rounds):
    def body(mesh):
        properties.redistribution_keeps_the_tensor(mesh, 5, rounds)
        properties.redistribution_passes_the_gradient(mesh, 5, rounds // 5)
        return os.getpid()

    pids = on_mesh(mesh_shape, body, real=True)
    assert len({*pids, os.getpid()}) == len(pids) + 1 and not any(map(psutil.pid_exists, pids))


@pytest.mark.parametrize(("mesh_shape", "every"), [((2,), 1), ((2, 2), 1), ((2, 2, 2), 29)])
def test_fused_matmuls_agree_with_one_device_and_with_simulated_ranks(mesh_shape, every):
    def body(mesh):
        with overriding(Overrides({}, advise=False)):  # advice on each refusal would take most of the time
            return properties.fused_matmuls_match_one_device(mesh, every)

    accepted = on_mesh(mesh_shape, body, real=True)
    assert accepted == on_mesh(mesh_shape, body) and accepted[0] > 0


@pytest.mark.parametrize("check", [properties.collectives_move_every_dtype, properties.collectives_have_their_adjoints])
def test_collectives(check):
    run_on_ranks(check, 3, real=True)


def test_simulated_collectives_give_what_gloo_gives():
    assert run_on_ranks(every_call, 4, real=True) == run_on_ranks(every_call, 4)


def test_meshes_over_some_ranks_or_in_another_order():
    def body():
        rank = dist.get_rank()
        for ranks in [(3, 1, 0, 2), (1, 0) if rank < 2 else (2, 3), None]:
            mesh = init_device_mesh("cpu", (len(ranks or "ab"),), rank_list=ranks)
            properties.redistribution_keeps_the_tensor(mesh, 1, 10)
        flat = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))["a", "b"].flatten()
        properties.redistribution_keeps_the_tensor(flat, 1, 10)
        return flat.rank_list

    assert run_on_ranks(body, 4, real=True) == [(0, 2), (1, 3)] * 2


def test_gloos_threads_do_not_preempt_each_other():
    def policies():
        names = {
            thread.id: Path(f"/proc/self/task/{thread.id}/comm").read_text() for thread in psutil.Process().threads()
        }
        return {os.sched_getscheduler(thread) for thread, name in names.items() if "gloo" in name}

    assert run_on_ranks(policies, 2, real=True) == [{os.SCHED_BATCH}] * 2


def test_ranks_listen_on_loopback_only():
    def addresses():
        return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    assert set.union(*run_on_ranks(addresses, 2, real=True)) in ({"127.0.0.1"}, {"::1"})


def test_a_mesh_starts_the_process_group_that_a_launcher_describes(job):
    """The store is ours and on loopback: torchrun's own would listen on every interface."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, None, True, master_listen_fd=listener.detach())
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    ranks = [
        subprocess.Popen(
            [sys.executable, ROOT / "examples" / "tensor_parallel_mlp.py"],
            env={**job.env, **launcher, "RANK": str(rank), "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "4"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(4)
    ]
    try:
        outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * 4
    assert "w1.grad is (Partial('sum'), Shard(1))" in outputs[0]


def test_a_transformer_trains_on_real_ranks_as_on_simulated_ones():
    assert run_on_ranks(train, 4, 3, real=True)[0] == pytest.approx(run_on_ranks(train, 4, 3)[0], rel=1e-12)


def test_meshes_that_overlap():
    def body():
        for ranks in ([0, 1], [1, 2], [0, 2]):
            if dist.get_rank() in ranks:
                properties.redistribution_keeps_the_tensor(init_device_mesh("cpu", (2,), rank_list=ranks), 1, 5)

    run_on_ranks(body, 3, real=True)


@pytest.mark.parametrize("name", ["linear", "amax", "norm", "embedding", "cross_entropy", "MatmulReduceScatter"])
def test_replay_sees_on_simulated_ranks_what_real_ones_compute(name):
    """The verifier's own rank work, forward and backward, on both kinds of rank."""
    spec, mesh = find_spec(name, built_in_specs()), Mesh((2, 2))
    drawn = [Case(mesh, each, "uneven") for each in combinations(spec, mesh, 1500)]
    answers, _ = Replayer(Subject(spec, Rule(), NativeHost()), mesh).screen(drawn, both_orders=False)
    cases = random.Random(0).sample([case for case, answer in zip(drawn, answers) if answer != "refused"], 12)

    def body():
        spec, seen = find_spec(name, built_in_specs()), []
        with NativeHost().join(mesh, spec, None) as layer:
            for case in cases:
                problem = Problem(spec, case.combination.sample, case.sizes(spec), mesh, 0)
                trace = RankWork(layer, dist.get_rank(), mesh, spec, None).forward_and_backward(case, problem)
                seen += trace.outputs + [each for found in trace.gradients if isinstance(found, list) for each in found]
        return [each for each in seen if each is not None]

    for real, simulated in zip(run_on_ranks(body, 4, real=True), run_on_ranks(body, 4)):
        assert len(real) > len(cases) and [each[1:] for each in real] == [each[1:] for each in simulated]
        for first, second in zip(real, simulated):
            np.testing.assert_allclose(first.local, second.local, rtol=1e-13)

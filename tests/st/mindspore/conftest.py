"""MindSpore is imported once, by a fork server of these tests' own. pytest's process never loads it."""

import pytest

from hyper_parallel.verify.ranks import ForkServer, ProcessRanks


@pytest.fixture(scope="package")
def server():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOG_v", "3")
        server = ForkServer()
    with server:
        server.preload("hyper_parallel.verify.hosts.mindspore_files:preload")
        server.preload(*(f"{__package__}.{name}" for name in ("operators", "programs", "ascend")))
        yield server


@pytest.fixture(scope="package")
def on_ranks(server):
    """Runs ``module.function(mesh, *args)`` on real ranks, which last until one of them raises."""
    jobs = {}

    def run(shape, name, *args):
        size = shape[0] * (shape[1:] or (1,))[0]
        if size not in jobs or not jobs[size].alive:
            jobs[size] = ProcessRanks(server, size)
        return jobs[size].run(_call, shape, name, args, timeout=240)

    yield run
    for job in jobs.values():
        job.close()


def _call(shape, name, args):
    from importlib import import_module

    from tests.helpers import mesh_of

    import_module("hyper_parallel.platform.mindspore.emulation").run_in_one_thread()
    module, function = name.split(".")
    return getattr(import_module(f"{__package__}.{module}"), function)(mesh_of(*shape), *args)

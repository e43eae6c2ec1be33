import os
import time
import uuid
from functools import partial

import psutil
import pytest

from hyper_parallel.verify.ranks import ForkServer
from tests.st.operator_files import Operator


@pytest.fixture
def job(tmp_path):
    """An environment that marks every process a command starts. None of them, and no file, may be left."""

    class Job:
        mark = uuid.uuid4().hex
        scratch = tmp_path / "scratch"

        @property
        def env(self):
            return {**os.environ, "HP_TEST_MARK": self.mark, "TMPDIR": str(self.scratch)}

        def processes(self):
            every = psutil.process_iter(["environ"])
            return [each for each in every if (each.info["environ"] or {}).get("HP_TEST_MARK") == self.mark]

        def wait_until(self, condition):
            deadline = time.monotonic() + 120
            while not condition():
                assert time.monotonic() < deadline
                time.sleep(0.05)

    Job.scratch.mkdir()
    yield Job()
    assert Job().processes() == []
    assert list(Job.scratch.glob("hp-verify-*")) == []


@pytest.fixture
def warm_server():
    """Checks then fork their ranks from one server, and do not each import torch anew."""
    return ForkServer.shared()


@pytest.fixture
def operator(tmp_path, warm_server):
    return partial(Operator, tmp_path)


@pytest.fixture(scope="session")
def triton_server():
    """With Triton imported as an interpreter, which would otherwise be most of each rank's time."""
    with ForkServer() as server:
        server.preload("hyper_parallel.verify.sanitizer:preload", "triton.experimental.gluon", "tests.fused")
        yield server

import textwrap

import coverage
import pytest
from hypothesis import settings

from hyper_parallel.core.shard.ops.parallel_ops_register import scratch_registry

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_sessionfinish():
    """xdist kills a worker that is slow to exit, and coverage saves last of all."""
    if measurement := coverage.Coverage.current():
        measurement.save()


@pytest.fixture(autouse=True)
def _rules_stay_in_their_test():
    with scratch_registry():
        yield


@pytest.fixture
def write(tmp_path):
    def write(source, name="user_file.py"):
        path = tmp_path / name
        path.write_text(textwrap.dedent(source))
        return path

    return write

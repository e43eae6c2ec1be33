"""Setting a rank up for Triton: late, without it, and on a machine that lacks something. Each case needs a new rank."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.shmem import SymmetricHeap
from hyper_parallel.verify import sanitizer
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks
from hyper_parallel.verify.results.errors import UsageError
from hyper_parallel.verify.sanitizer import shared_state


@pytest.fixture(scope="module")
def plain_server():
    """Not the shared one, into which another test may have loaded Triton."""
    with ForkServer() as server:
        yield server


def on_new_ranks(server, function, size=1):
    with ProcessRanks(server, size) as ranks:
        return ranks.run(function, timeout=240)


def test_a_kernel_that_imports_triton_in_the_middle_of_a_watch_is_watched(plain_server):
    def body():
        sanitizer.install(0)
        with SymmetricHeap(1 << 16) as heap:
            buffer, gone = heap.empty(8, torch.int32).fill_(99), torch.ones(1)
            sanitizer.mark_uninitialised(buffer, "workspace")
            sanitizer.mark_uninitialised(gone, "gone")
            del gone
            assert "triton" not in sys.modules
            with sanitizer.watching() as hazards, sanitizer.watching() as inner:
                from tests.st.scenarios.memory import touch_kernel

                touch_kernel[(1,)](buffer, None, 0, None, 0, "load")
        return [(each.kind, each.details["memory"]) for each in hazards], inner

    found = [("uninitialised-read", "elements 0 to 7 of rank 0's symmetric buffer buffer (workspace)")]
    assert on_new_ranks(plain_server, body) == [(found, [])]


def test_without_triton_only_importing_it_is_an_error(plain_server):
    def body():
        installed = Path(importlib.util.find_spec("triton").origin).parents[1]
        sanitizer.install(0)
        usual, sys.path = sys.path, [each for each in sys.path if Path(each) != installed]
        assert importlib.util.find_spec("triton") is None
        with pytest.raises(ImportError, match="this kernel needs Triton: run `hp-verify doctor"):
            importlib.import_module("triton")
        sys.path = usual

    on_new_ranks(plain_server, body)


def test_triton_that_was_imported_to_compile_is_refused(plain_server):
    def body():
        os.environ.pop("TRITON_INTERPRET", None)
        importlib.import_module("triton")
        with pytest.raises(UsageError, match="set TRITON_INTERPRET=1"):
            sanitizer.install(0)

    on_new_ranks(plain_server, body)


def test_ranks_on_two_machines_are_refused(triton_server, write):
    unrelated = write("").with_name("link")
    unrelated.symlink_to("user_file.py")

    def body():
        # What a rank elsewhere offers is, on this machine, the name of some other file.
        dist.distributed_c10d._get_default_store().set(shared_state._STORE_KEY, f"hp-verify-elsewhere {unrelated}")
        with pytest.raises(UsageError, match="all ranks on one machine"):
            sanitizer.install(0)

    on_new_ranks(triton_server, body, 2)


def test_a_real_torch_npu_is_left_alone(triton_server, write):
    source = write("REAL = 'npu'", "torch_npu.py")

    def body():
        sys.path.append(str(source.parent))
        new_group = dist.new_group
        sanitizer.install(0, source)
        with pytest.raises(RuntimeError, match="call aclshmem_init first"):
            importlib.import_module("shmem").my_pe()
        return importlib.import_module("torch_npu").REAL, hasattr(torch, "npu"), dist.new_group is new_group

    assert on_new_ranks(triton_server, body) == [("npu", False, True)]


def test_marking_does_nothing_outside_a_rank():
    tensor = torch.ones(2)
    sanitizer.mark_uninitialised(tensor, "workspace")
    with sanitizer.watching() as hazards:
        tensor.sum()
    assert hazards == [] and tensor.tolist() == [1, 1]

"""Choosing a card, against a stand-in for its runtime. No test here touches one."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hyper_parallel import get_platform
from hyper_parallel.platform import cann, devices


@pytest.fixture
def torch_npu(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    yield tmp_path / "torch_npu.py"
    sys.modules.pop("torch_npu", None)


def test_torch_npu_without_cann_is_reported_and_not_raised(torch_npu):
    torch_npu.write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    found = devices.probe("npu")
    assert found.count == 0 and "is CANN set up?" in found.detail and "libhccl.so" in found.detail


def test_a_rank_takes_its_card_before_hccl_starts(torch_npu, monkeypatch):
    torch_npu.write_text("")
    calls = []
    runtime = SimpleNamespace(is_available=lambda: True, device_count=lambda: 8, set_device=calls.append)
    monkeypatch.setattr(torch, "npu", runtime, raising=False)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.append)
    launcher = {"RANK": "11", "LOCAL_RANK": "3", "WORLD_SIZE": "16", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    with mock.patch.dict("os.environ", launcher):
        get_platform().join_launcher("npu")
    assert calls == [3, "hccl"] and devices.probe("npu").count == 8


def test_cann_is_found_on_the_library_path(torch_npu, tmp_path, monkeypatch):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu" / "__init__.py").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr(cann, "_LIBRARY", "libhccl-of-this-test.so")  # the machine may have the real one
    assert cann.is_missing()
    (tmp_path / cann._LIBRARY).touch()
    assert not cann.is_missing()


def test_a_platform_that_is_unknown_or_not_installed_is_named(monkeypatch):
    monkeypatch.setenv("HYPER_PARALLEL_PLATFORM", "jax")
    with pytest.raises(ValueError, match="must be torch or mindspore, not 'jax'"):
        get_platform()
    monkeypatch.setenv("HYPER_PARALLEL_PLATFORM", "mindspore")
    monkeypatch.setitem(sys.modules, "mindspore", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'hyper-parallel-verify\[mindspore\]'"):
        get_platform()

"""Choosing a card, against a stand-in for its runtime. No test here touches one."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from hyper_parallel import get_platform
from hyper_parallel.platform import devices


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

"""The NPU's commands, on a CPU that passes for one and holds each call to the vendor's limits. No card is involved."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hyper_parallel import collectives
from hyper_parallel.verify import run_on_ranks
from tests.helpers import ROOT, hp_verify

CALLS_THE_VENDOR = """
from hyper_parallel import mc2
IMPLEMENTS = "all_gather_matmul"
def custom_op(x1, x2, *, group):
    {before}
    return mc2.all_gather_matmul(x1, x2, group=group, backend="torch_npu")
"""


@pytest.fixture
def environment(tmp_path):
    path = os.pathsep.join([str(ROOT / "tests/npu/stand_in"), str(ROOT)])
    return {**os.environ, "PYTHONPATH": path, "HP_VERIFY_LOCKS": str(tmp_path / "locks")}


def precision(environment, tmp_path, *words, card="Ascend910B3"):
    report = tmp_path / "report.json"
    done = hp_verify("precision", *words, "--device=npu", "--json", report, env=environment | {"STAND_IN_CARD": card})
    return done, json.loads(report.read_text())["precision"] if report.exists() else []


def test_make_system_checks_the_vendors_kernels_and_then_the_portable_ones(environment, tmp_path):
    venv = Path(sys.prefix)
    targets = "SYSTEM_TARGETS=matmul_reduce_scatter --num-cards 4 --dtype bf16 --case fused"
    command = ["make", "system", "DEVICE=npu", f"NPU_VENV={venv}", "-o", f"{venv}/.beside-npu", targets]
    done = subprocess.run(
        [*command, f"SYSTEM_REPORTS={tmp_path}"], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (vendor,), (portable,) = (
        json.loads((tmp_path / f"system-npu{name}.json").read_text())["precision"] for name in ("", "-portable")
    )
    assert (vendor["kernel"], portable["kernel"]) == ("built-in (torch_npu)", "built-in (portable)")
    (cases,) = (row["cases"] for row in vendor["layers"] if row["layer"] == "fused")
    assert {cases[name] for name in ("small", "tails", "strides", "determinism", "backward")} == {"passed"}
    assert vendor["device"] == "cpu" and "in place of npu" in vendor["ran_on"]


def test_an_operator_that_the_chip_lacks_is_checked_as_a_call_would_run_and_the_report_says_so(environment, tmp_path):
    words = "all_to_all_v_grouped_matmul", "--num-cards=2", "--dtype=bf16", "--case=fused/tails"
    done, (check,) = precision(environment, tmp_path, *words)
    assert done.returncode == 0 and check["kernel"] == "built-in (portable)" and "not the vendor's" in done.stdout
    done, _ = precision(environment, tmp_path, *words, "--backend=torch_npu")
    assert done.returncode == 2 and "A3 only" in done.stderr
    done, checks = precision(environment, tmp_path, "all_gather_matmul", *words, "--backend=torch_npu")
    assert done.returncode == 1 and "INCOMPLETE" in done.stdout and [each["passed"] for each in checks] == [True, False]


@pytest.mark.parametrize(("before", "status"), [("pass", 0), ("x1 = x1.clone(); x1[:, 256:] = 0", 1)])
def test_a_file_that_calls_the_vendor_gets_cases_inside_the_limits(before, status, environment, tmp_path, write):
    path = write(CALLS_THE_VENDOR.format(before=before))
    done, _ = precision(environment, tmp_path, path, "--num-cards=2", "--case=fused/small", "--case=fused/aligned")
    assert done.returncode == status, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("operator", "card"), [("moe_combine", "Ascend910_9392"), ("all_gather_quant_matmul", "Ascend950")]
)
def test_other_chips_have_other_sizes_and_formats(operator, card, environment, tmp_path):
    done, (check,) = precision(
        environment,
        tmp_path,
        operator,
        "--num-cards=2",
        "--case=tails",
        *["--case=backward"] * ("moe" in operator),
        card=card,
    )
    assert done.returncode == 0 and check["kernel"] == "built-in (torch_npu)", done.stdout + done.stderr


def test_float64_never_reaches_hccl(monkeypatch):
    def refusing(usual):
        def call(*tensors, **options):
            assert torch.float64 not in [getattr(each, "dtype", None) for each in tensors]
            return usual(*tensors, **options)

        return call

    def sums():
        own = torch.tensor([1.0, 2.0], dtype=torch.float64) + 2.0**-40 * dist.get_rank()
        return collectives.all_reduce(own, dist.group.WORLD).tolist(), collectives.reduce_scatter(
            own, dist.group.WORLD
        ).tolist()

    expected = run_on_ranks(sums, 2)
    monkeypatch.setattr(torch.Tensor, "is_npu", True, raising=False)
    for name in ("all_reduce", "all_gather_single", "reduce_scatter_single"):
        monkeypatch.setattr(dist, name, refusing(getattr(dist, name)))
    assert run_on_ranks(sums, 2) == expected and expected[1][1] == [4 + 2.0**-40]

"""The system tests that run on every device. Those for an absent one are skipped, with the reason."""

import pytest

from hyper_parallel.verify import bench, check_precision
from hyper_parallel.verify.hosts.devices import BACKENDS
from tests.corpus.kernel_parts import SCATTER, source
from tests.helpers import ROOT

pytestmark = [pytest.mark.level0, pytest.mark.allcards, pytest.mark.essential, pytest.mark.usefixtures("warm_server")]


@pytest.mark.parametrize("operator", ["all_gather_matmul", "matmul_reduce_scatter"])
def test_a_fused_operator_passes_each_layer(hp_device, operator):
    report = check_precision([operator], device=hp_device, num_cards=2, dtypes="fp16", cases=["aligned"])
    assert report.passed and hp_device in report.to_dict()["precision"][0]["ran_on"]


def test_a_fault_is_caught_and_blamed(hp_device, write):
    path = write(source(SCATTER, after="out /= size"))
    (finding,) = check_precision([path], device=hp_device, num_cards=2, dtypes="fp16", cases=["aligned"]).findings
    assert finding.blame == "communication"


def test_an_operator_file_is_timed(hp_device):
    report = bench(ROOT / "examples" / "all_gather_operator.py", device=hp_device, cases=["1"], repeats=3)
    (check,) = report.operators
    assert report.passed and check.emulated == (BACKENDS[hp_device] == "gloo") and min(check.cases[0].timing.custom) > 0

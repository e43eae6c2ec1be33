"""What must work on every torch and every Triton that the manual names. `make oldest` runs it on the oldest."""

import json
import re
import subprocess
import sys

import pytest
import torch

from hyper_parallel.verify import check_layouts, check_precision, scaffold
from hyper_parallel.verify.sanitizer.requirements import own_version
from tests.helpers import ROOT, hp_verify

#: `--host torch` checks torch's private DTensor code, simulated ranks stand in for its private world, and
#: its operator database has no public name.
MAY_BE_PRIVATE = (
    "torch_versions.py",
    "verify/hosts/pytorch/",
    "verify/ranks/simulated.py",
    "verify/specs/examples.py",
)


def test_private_names_of_torch_are_used_in_one_module():
    private = re.compile(r"(?<![\w\"./])(torch|dist)(\.[a-z]\w*)*\._[A-Za-z]")
    files = {path.relative_to(ROOT / "hyper_parallel").as_posix(): path for path in ROOT.glob("hyper_parallel/**/*.py")}
    assert private.search(files[MAY_BE_PRIVATE[0]].read_text())
    users = [name for name, path in files.items() if private.search(path.read_text())]
    assert [name for name in users if not name.startswith(MAY_BE_PRIVATE)] == []


def test_dtensor_is_imported_without_the_compiler():
    code = "import sys; from hyper_parallel import DTensor; sys.exit('torch._dynamo' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_a_starter_rule_and_some_built_in_rules_pass(tmp_path):
    rule, _ = scaffold("my_op", tmp_path)
    assert check_layouts([rule, "all_gather_matmul", "softmax"], meshes=["2"], effort=0.1).passed


@pytest.mark.usefixtures("warm_server")
def test_a_format_that_this_torch_lacks_is_named():
    report = check_precision(["all_gather_quant_matmul"], num_cards=2, dtypes="bf16", cases=["fused/aligned"])
    assert report.passed
    assert ("no dtype for fp4" in json.dumps(report.to_dict())) != hasattr(torch, "float4_e2m1fn_x2")


def test_the_sanitizer_passes_the_right_example_and_finds_the_race():
    if not own_version():
        pytest.importorskip("triton")
    right = hp_verify("bench", ROOT / "examples/triton_all_gather_matmul.py", "--num-cards=2", "--correctness-only")
    assert right.returncode == 0, right.stdout + right.stderr
    racy = hp_verify("bench", ROOT / "examples/triton_racy_all_gather.py", "--num-cards=2", "--correctness-only")
    assert racy.returncode == 1 and "(race" in racy.stdout, racy.stdout + racy.stderr

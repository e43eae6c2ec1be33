"""A finding's standalone script, on real gloo ranks, where the verifier cannot be imported."""

import subprocess
import sys

from hyper_parallel.verify import check_layouts
from hyper_parallel.verify.report.formats import write_scripts
from tests.helpers import ROOT


def script_of(target, case, folder):
    report = check_layouts([target], host="torch", cases=[case])
    write_scripts(report, folder)
    [finding] = report.findings
    return finding.script_file


def run(script, job):
    blocked = job.scratch / "blocked"
    blocked.mkdir(exist_ok=True)
    (blocked / "hyper_parallel.py").write_text("raise ImportError('a script must not need the verifier')")
    environment = {name: value for name, value in job.env.items() if not name.startswith("COVERAGE")}
    environment["PYTHONPATH"] = str(blocked)
    return subprocess.run([sys.executable, script], env=environment, cwd=blocked, capture_output=True, text=True)


def test_torch_npus_drifting_shape_shows_on_real_ranks(job, tmp_path):
    done = run(script_of("matmul_reduce_scatter", "2/0/even/tp/_,tp/tp,_", tmp_path), job)
    assert done.returncode == 1 and "says torch.Size([8, 5]), not torch.Size([4, 5])" in done.stdout, done.stderr


def test_a_wrong_gradient_shows_on_real_ranks(job, tmp_path):
    done = run(script_of("embedding", "2/5/even/_/tp,_/_,_", tmp_path), job)
    assert done.returncode == 1 and "AssertionError: gradient 0 is" in done.stdout, done.stderr


def test_a_script_finds_no_fault_once_the_rule_is_mended(write, job, tmp_path):
    source = (ROOT / "examples" / "torch_rules.py").read_text()
    script = script_of(write(source), "2/2/even/_/_,tp", tmp_path)
    write(source.replace("each != dim", "each != dim % x.ndim"))
    done = run(script, job)
    assert (done.returncode, done.stdout) == (0, "no fault\n"), done.stderr

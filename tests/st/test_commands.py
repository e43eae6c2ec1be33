"""hp-verify as a shell runs it."""

import json
import shlex
import signal
import subprocess
import sys

import pytest
import torch

from tests.corpus.kernel_parts import GATHER, source
from tests.helpers import hp_verify


def test_run_checks_both_fused_operators_on_four_real_ranks(job, tmp_path):
    path = tmp_path / "new folder" / "report.json"
    options = ("--effort", 0.1, "--dtype", "bf16", "--json", path)
    done = hp_verify("run", "all_gather_matmul", "matmul_reduce_scatter", *options, env=job.env)
    assert done.returncode == 0 and done.stdout.endswith("PASSED\n")
    assert all("% " in line for line in done.stderr.splitlines())  # progress, on a slow machine
    report = json.loads(path.read_text())
    assert (report["schema"], report["passed"], report["findings"]) == (1, True, [])
    for section in ("layouts", "precision"):
        assert [check["op"] for check in report[section]] == ["AllGatherMatmul", "MatmulReduceScatter"]
    layers = {
        (layer["ranks"], layer["dtype"], layer["layer"], layer["status"]) for layer in report["precision"][1]["layers"]
    }
    assert sum(ranks in (2, 4) for ranks, *_ in layers) == 6 and (4, "bf16", "fused", "passed") in layers
    assert report["precision"][0]["ran_on"] == "real processes, cpu, gloo"


def test_a_finding_exits_1_and_its_command_reproduces_it_from_any_path(job, write, tmp_path):
    source = "from .parallel_matmul_reduce_scatter import MatmulReduceScatterDistributedOp as Base\nclass Mine(Base):\n"
    path = write(source + "    def infer_layout(self, values): raise KeyError('[red]x[/b]')", "it's [b] $(a).py")
    done = hp_verify(
        "layouts", path, "--as", "MatmulReduceScatter", "--mesh", 2, "--json", tmp_path / "r.json", env=job.env
    )
    (finding,) = json.loads((tmp_path / "r.json").read_text())["findings"]
    assert done.returncode == 1 and "[red]x[/b]" in done.stdout and finding["reproduce"] in done.stdout
    again = hp_verify(*shlex.split(finding["reproduce"])[1:], env=job.env)
    assert again.returncode == 1 and finding["details"]["case"] in again.stdout


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("    def preprocess(self, args, kwargs): print(CODES); raise RuntimeError(CODES)", 1),
        ("    print(CODES, file=sys.stderr); raise RuntimeError(CODES)", 2),
    ],
)
def test_control_characters_that_a_rule_prints_or_raises_are_written_out(job, write, body, status):
    source = "import sys\nfrom hyper_parallel import DistributedOp\nCODES = '\\x1b[2J\\x00'\n"
    path = write(f"{source}class AllGatherMatmulDistributedOp(DistributedOp):\n{body}", "a\x1b[31m.py")
    done = hp_verify("layouts", path, "--mesh", 2, "--effort", 0.02, env=job.env)
    printed = done.stdout + done.stderr
    assert done.returncode == status and not {"\x1b", "\x00"} & set(printed)
    assert r"\x1b[2J\x00" in printed.splitlines() and r"RuntimeError: \x1b[2J\x00" in printed


def test_a_rule_that_exits_its_process_cannot_pass(job, write):
    source = "import os\nfrom hyper_parallel import DistributedOp\nclass AllGatherMatmulDistributedOp(DistributedOp):\n"
    done = hp_verify("layouts", write(source + "    def preprocess(self, args, kwargs): os._exit(0)"), env=job.env)
    assert done.returncode == 1 and "exited with status 0" in done.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["layouts", "absent.py"], "absent.py: no such file"),
        (["layouts", "--json", "tests"], "it is a folder"),
        (["layouts", "--json", "README.md/report.json"], "not a writable folder"),
        (["layouts", "README.md", "--json", "README.md"], "would overwrite a target"),
        (["precision", "--num-cards", "two"], "--num-cards"),
        (["precision", "examples/unchecked_group_rule.py"], "is not a fused kernel"),
        (["precision", "all_gather_matmul", "--backend", "torch_npu", "--num-cards", 2], "needs an Ascend NPU"),
        (["frobnicate"], "No such command"),
    ],
)
def test_bad_usage_exits_2_without_a_traceback(words, cause):
    done = hp_verify(*words)
    assert done.returncode == 2 and cause in done.stderr and "Traceback" not in done.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has the device")
def test_an_absent_device_exits_2():
    done = hp_verify("run", "--device", "cuda")
    assert done.returncode == 2 and "sees no cuda device" in done.stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_the_command_leaves_no_rank_and_no_child_of_one(job, write, tmp_path, how):
    started = tmp_path / "started"
    statement = f"if rank == 1: subprocess.Popen(['sleep', '600']); open({str(started)!r}, 'w'); time.sleep(600)"
    command = [sys.executable, "-m", "hyper_parallel.verify", "precision", write(source(GATHER, before=statement))]
    # A shell's background job inherits an ignored SIGINT.
    with subprocess.Popen(
        command, env=job.env, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        job.wait_until(started.exists)
        assert len(job.processes()) == 6
        process.send_signal(how)
    assert process.returncode in (128 + how, -how)
    job.wait_until(lambda: not job.processes())


def test_list_and_doctor(job, tmp_path):
    assert "AllGatherMatmul" in hp_verify("list").stdout
    assert hp_verify("doctor", "--json", tmp_path / "doctor.json", env=job.env).returncode == 0
    usable = {
        row["name"]: row["available"] for row in json.loads((tmp_path / "doctor.json").read_text())["capabilities"]
    }
    assert usable["real ranks"] and usable["cuda (nccl)"] == torch.cuda.is_available()


def test_the_gate_says_that_its_only_report_is_missing(tmp_path):
    done = hp_verify("gate", "absent.json", cwd=tmp_path)
    assert done.returncode == 1 and "missing-report" in done.stdout and "Traceback" not in done.stderr


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "hyper_parallel.verify", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "layouts" in done.stdout and " typer" in done.stderr and " torch" not in done.stderr


def test_ranks_that_cannot_start_are_the_environments_fault(job):
    environment = {**job.env, "GLOO_SOCKET_IFNAME": "absent0"}
    for words in (["precision", "--num-cards", 2], ["doctor"]):
        done = hp_verify(*words, env=environment)
        assert done.returncode == 2 and "2 ranks cannot start on cpu" in done.stderr and "Traceback" not in done.stderr

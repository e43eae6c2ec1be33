"""The command's exit status is its own, whatever the user's code does to the process."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

from hyper_parallel.verify import UsageError, check_layouts
from tests.helpers import ROOT, hp_verify

RULE = """
import atexit, ctypes, os, pathlib, sys, time
from hyper_parallel import DistributedOp

class Cumsum(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        if any(layouts[0].partial):
            {on_pieces}
        if {refuses_shards} and set(layouts[0].tensor_map) != {{-1}}:
            raise ValueError("no shards")
        return layouts[0]

Cumsum("cumsum")
{at_load}
"""
QUICK = ["--mesh=2", "--effort=0.05"]


@pytest.fixture
def rule(write):
    usual = {"on_pieces": "raise ValueError('no pieces')", "refuses_shards": True, "at_load": ""}
    return lambda **changes: write(RULE.format(**usual | changes))


@pytest.mark.parametrize(
    "changes, status, words",
    [
        ({"at_load": "ctypes.CDLL(None).exit(0)"}, 2, "exited with status 0 before it had a verdict"),
        ({"at_load": "ctypes.string_at(0)"}, 2, "killed by signal 11"),
        ({"at_load": "atexit.register(ctypes.CDLL(None)._exit, 0)", "refuses_shards": False}, 1, "FAILED"),
    ],
)
def test_no_exit_is_a_success(rule, changes, status, words):
    done = hp_verify("layouts", rule(**changes), *QUICK)
    assert done.returncode == status and words in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_a_file_cannot_end_the_callers_process_with_success(rule):
    with pytest.raises(UsageError, match="SystemExit"):
        check_layouts([rule(at_load="os._exit(0)")])
    report = check_layouts([rule(on_pieces="os._exit(0)")], meshes=["2"], effort=0.05)
    assert {finding.kind for finding in report.findings} == {"crash"}


def test_a_known_death_of_the_process_hides_no_other_case(rule, tmp_path):
    known, dies = tmp_path / "known.json", "layouts[0].partial[0] == 'max' and os._exit(3); raise ValueError('no')"
    first = hp_verify("layouts", rule(on_pieces=dies), *QUICK, "--write-known", known)
    assert first.returncode == 0 and "max@tp" in json.loads(known.read_text())["findings"][0]["example"]
    worse = hp_verify("layouts", rule(on_pieces=dies, refuses_shards=False), *QUICK, "--known", known)
    assert worse.returncode == 1 and "FAILED: 1 new finding (1 known)" in worse.stdout


def test_a_killed_run_leaves_no_folder(rule, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    path = rule(on_pieces=f"pathlib.Path({str(tmp_path / 'begun')!r}).touch(); time.sleep(100)")
    words = [sys.executable, "-m", "hyper_parallel.verify", "layouts", path, "--coverage", tmp_path / "data", *QUICK]
    with subprocess.Popen(words, cwd=ROOT, env=os.environ | {"TMPDIR": str(scratch)}, start_new_session=True) as run:
        while run.poll() is None and not (tmp_path / "begun").exists():
            time.sleep(0.1)
        assert list(scratch.glob("hp-verify-*"))
        os.killpg(run.pid, signal.SIGKILL)
    deadline = time.monotonic() + 30
    while list(scratch.glob("hp-verify-*")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(scratch.glob("hp-verify-*"))

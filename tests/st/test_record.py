"""A report rests on the files that its run really read, in whichever process, and on none that it wrote."""

import importlib
import json
import os
import py_compile
import subprocess
import sys
from pathlib import Path

import pytest

from hyper_parallel.verify import check_layouts, check_precision, gate, write_report
from tests.gate_project import commit, negation, put
from tests.helpers import hp_verify, needs_program

KERNEL = """
import ctypes, importlib, os, subprocess, sys
from pathlib import Path
import torch
import torch.distributed as dist
IMPLEMENTS = "all_reduce"
ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "lib"))
{first}
def custom_op(x, *, group):
    {within}
    x = x.clone()
    dist.all_reduce(x, group=group)
    return x
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "lib"), *sys.path])
    yield
    sys.modules.pop("recorded_helper", None)


def of_kernel(first="", within=""):
    put({"ops/k.py": KERNEL.format(first=first, within=within)})
    return check_precision(["ops/k.py"], num_cards=2, dtypes="fp32", cases="aligned")


def of_rule(first="", within="", **options):
    put({"ops/rule.py": negation(first=first, within=within)})
    return check_layouts(["ops/rule.py"], meshes=["2"], effort=0.05, **options)


def read_by(report):
    return set(report.sources) - {"hyper_parallel/", "ops/k.py", "ops/rule.py"}


def stale(report):
    write_report(report, json="report.json")
    return " ".join(each.details["true"] for each in gate("report.json").findings if each.kind == "stale-report")


def test_a_kernel_rests_on_what_any_rank_imports_or_reads_and_not_on_what_it_writes(warm_server):
    names = ["lib/fast.py", "lib/v1/sizes.txt", "ops/beside.py"]
    unread = ["lib/slow.py", "lib/v2/sizes.txt", "env/site-packages/library.py", "cache.txt"]
    put(dict.fromkeys([*names, *unread], ""))
    Path("lib/current").symlink_to("v1")
    py_compile.compile("lib/fast.py")
    report = of_kernel(
        """
import beside
sys.path.append(str(ROOT / "env/site-packages"))
import library
for name in ("cache.txt", "new.txt"):
    with open(name, "a+") as own:
        own.write("again")
torch.save(1, f"{os.getpid()}.pt"), torch.load(f"{os.getpid()}.pt")
""",
        'dist.get_rank() == 1 and (importlib.import_module("fa" + "st"), open("lib/current/sizes.txt").close())',
    )
    assert report.passed and read_by(report) == {*names, "lib/current/sizes.txt"}
    assert report.code["AllReduce"]["kernel"] == ["ops/k.py", "ops/beside.py"]
    put(dict.fromkeys(unread, "changed = True"))
    assert not stale(report)
    Path("lib/current").unlink()
    Path("lib/current").symlink_to("v2")
    put({"lib/fast.py": "changed = True"})
    assert stale(report).endswith(": lib/current/sizes.txt, lib/fast.py")


def test_a_rank_that_is_killed_has_left_its_record(warm_server):
    put({"last.txt": ""})
    report = of_kernel(within='open("last.txt"); os.kill(os.getpid(), 9)')
    assert not report.passed and read_by(report) == {"last.txt"}


def test_compiled_libraries_and_the_sources_of_a_compiler_count(warm_server):
    compiler = needs_program("cc")
    put({"c/inner.c": "int inner(void) { return 1; }", "c/outer.c": "int inner(void); int f() { return inner(); }"})
    put({"c/built.c": '#include "one.h"\nint one = ONE;', "inc/one.h": "#define ONE 1", "inc/unused.h": ""})
    for words in ("c/inner.c -o c/libinner.so", "c/outer.c -o c/outer.so -Lc -linner -Wl,-rpath,$ORIGIN"):
        subprocess.run([compiler, "-shared", "-fPIC", *words.split()], check=True)
    report = of_kernel(f"""
torch.ops.load_library(str(ROOT / "c/outer.so"))
built = f"c/built{{dist.get_rank()}}.so"
subprocess.run(f"{compiler} -shared -Iinc c/built.c -o {{built}}", shell=True, check=True)
ctypes.CDLL(built)
""")
    assert report.passed and read_by(report) == {"c/outer.so", "c/libinner.so", "c/built.c", "inc/one.h"}
    with open("c/libinner.so", "ab") as library:
        library.write(b"\0")
    assert stale(report).endswith(": c/libinner.so")


def test_a_document_rests_on_the_modules_that_it_uses_and_on_its_operators_code(warm_server):
    native = ["op/op_kernel/k.cpp", "op/op_host/h.cpp", "register.cpp"]
    document = "- NPU_CALL: `mine.run(x)`\n- CPU_REF: `-x`\n```python\nimport mine\nTEST_SHAPES = [(4, 4)]\n```"
    files = {"op/test/op-test-cases.md": document, "op/test/mine.py": "def run(x): return -x"}
    put({**files, **dict.fromkeys([*native, "op/test/test_op.py"], "")})
    assert read_by(check_precision(["op/test/op-test-cases.md"], dtypes="fp32")) == {*files, *native}


def test_one_layer_vouches_for_no_file(warm_server):
    put({"ops/k.py": KERNEL.format(first="", within=""), "pyproject.toml": '[tool.hp-verify.gate]\ntargets = ["ops"]'})
    write_report(check_precision(["ops/k.py"], num_cards=2, dtypes="fp32", cases="communication"), json="job.json")
    assert ["or one layer" in each.message for each in gate("job.json").findings] == [True]


def test_a_file_is_digested_as_it_was_when_read():
    put({"lib/recorded_helper.py": "SCALE = 1"})
    edit = 'import recorded_helper\nopen(recorded_helper.__file__, "w").write("SCALE = 2")'
    assert "lib/recorded_helper.py" in stale(of_rule(edit))


def test_bytecode_of_an_earlier_version_is_not_run():
    put({"lib/recorded_helper.py": "SCALE = 1"})
    before = os.stat("lib/recorded_helper.py")
    py_compile.compile("lib/recorded_helper.py")
    put({"lib/recorded_helper.py": "SCALE = 2"})
    os.utime("lib/recorded_helper.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert of_rule("import recorded_helper").passed and sys.modules["recorded_helper"].SCALE == 2


def test_a_module_that_was_imported_earlier_counts_with_its_data_as_they_were_then():
    put({"lib/recorded_helper.py": "SCALE = open('scale.txt').read()", "scale.txt": "1"})
    importlib.import_module("recorded_helper")
    report = of_rule("import recorded_helper")
    assert read_by(report) == {"lib/recorded_helper.py", "scale.txt"} and not stale(report)
    put({"lib/recorded_helper.py": "SCALE = 2", "scale.txt": "2"})
    report = of_rule("import recorded_helper")
    assert stale(report).endswith(": lib/recorded_helper.py, scale.txt") and "since this process" in report.notes[-1]


@pytest.mark.parametrize(
    ("now", "is_stale"),
    [("N = 1\ndef f(): return 1", False), ("N = 2\ndef f(): return 1", True), ("N = 1\nf = 2", True)],
)
def test_a_module_that_nothing_saw_imported_is_held_against_its_file(now, is_stale):
    put({"lib/recorded_helper.py": now})
    spec = importlib.util.find_spec("recorded_helper")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile("N = 1\ndef f(): return 1", spec.origin, "exec"), vars(module))
    assert bool(stale(of_rule("import recorded_helper"))) == is_stale


def test_the_forked_workers_and_the_coverage_stamp_share_the_record(job, monkeypatch):
    monkeypatch.delenv("COVERAGE_RCFILE", raising=False)
    late = 'import sys; sys.path.append("lib"); __import__("la" + "te")'
    put({"ops/rule.py": negation(within=late), "lib/late.py": "N = 1"})
    commit()
    environment = {name: value for name, value in job.env.items() if not name.startswith("COVERAGE_")}
    words = ["--mesh=2", "--effort=0.05", "--jobs=2", "--json=job.json", "--coverage=job.coverage"]
    done = hp_verify("layouts", "ops/rule.py", *words, cwd=Path.cwd(), env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(json.loads(Path("job.json").read_text())["sources"]) == {"hyper_parallel/", "ops/rule.py", "lib/late.py"}
    put({"lib/late.py": "N = 2"})
    (finding,) = gate("job.json", coverage="job.coverage").findings
    assert finding.details["true"].endswith("lib/late.py") and finding.details["also"] == "job.coverage"

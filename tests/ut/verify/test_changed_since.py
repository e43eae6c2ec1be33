"""``--changed-since`` runs whatever a change can affect, and the gate confirms what it skipped."""

import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hyper_parallel.verify import OpSpec, UsageError, check_layouts, check_precision, gate, run, write_report
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.gating.affected import Selection
from tests.gate_project import commit, git, negation, put

QUICK = {"meshes": ["2"], "effort": 0.05}
RULES = ["ops/first.py", "ops/second.py"]
SETTINGS = """
[tool.hp-verify.gate]
reports = ["job.json"]
targets = ["ops"]
operators.first.gradients = true
operators.second.gradients = true
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setattr(sys, "path", [*sys.path])
    put({"ops/first.py": negation("first"), "ops/second.py": negation("second", within="import of_second")})
    put({"ops/of_second.py": "", "README.md": "", "pyproject.toml": SETTINGS})
    yield
    sys.modules.pop("of_second", None)


def affects(file="ops/k.py"):
    return Selection("main").affects([Path(file)])


@pytest.mark.parametrize(
    ("text", "changed"),
    [
        ("def custom_op(x):\n    import helper", "anywhere/helper.py"),
        ("from lib import deep", "lib/deep/__init__.py"),
        ("from . import helper", "ops/helper.py"),
        ("import importlib\nimportlib.import_module('lib.fast')", "lib/fast.py"),
        ("import via", "data/scale.txt"),
        ("import linked", "lib/real.py"),
        ("import json\nTABLE = HERE / 'a' / 'table.json'\njson.load(open(TABLE))", "a/table.json"),
        ("import numpy as np\nnp.load(f'{HERE}/w.npy')", "w.npy"),
        ("import random", "ops/random.py"),
    ],
)
def test_a_target_is_affected_by_what_it_names_and_not_by_the_rest(text, changed):
    put({"ops/k.py": f"import triton.language as tl\ntl.load(pointer)\n{text}", changed: ""})
    put({"ops/via.py": "(HERE / 'data/scale.txt').read_text()", "lib/real.py": ""})
    Path("ops/linked.py").symlink_to("../lib/real.py")
    commit()
    put({"README.md": "more", "ops/first.py": "", "new.txt": ""})
    assert not affects()
    put({changed: "changed = True"})
    assert affects()


@pytest.mark.parametrize(
    "text",
    [
        "open(name + '.txt')",
        "NAME = 'README.md'\ndef f(NAME): open(NAME)",
        "importlib.import_module(f'impl_{kind}')",
        "list(map(open, names))",
        "from numpy import load as get",
        "HERE.glob('*.cfg')",
        "import subprocess",
        "import our_installed_operators",
        "torch.ops.load_library('build/k.so')",
        "open('generated.bin')",
        "exec(text)",
        "def broken(:",
    ],
)
def test_a_target_that_may_read_anything_is_affected_by_any_change(text):
    put({"ops/k.py": text})
    commit()
    assert not affects()
    put({"other/file.dat": ""})
    assert affects()


@pytest.mark.parametrize(
    "change",
    [
        lambda: git("mv", "ops/of_second.py", "ops/renamed.py"),
        lambda: Path("ops/of_second.py").unlink(),
        lambda: (git("switch", "-qc", "topic"), git("rm", "-q", "ops/of_second.py"), git("commit", "-qm", "Drop")),
        lambda: put({"lib/of_second.py": ""}),
    ],
)
def test_renames_deletions_commits_and_untracked_files_are_changes(change):
    commit()
    change()
    assert [affects(name) for name in RULES] == [False, True]


def test_what_the_other_branch_did_since_is_no_change():
    commit()
    put({"ops/first.py": ""})
    git("commit", "-qam", "Later")
    git("switch", "-qc", "topic", "HEAD~")
    assert not affects("ops/first.py")


@pytest.mark.parametrize(
    "files", [{"requirements-npu.txt": "torch"}, {"pyproject.toml": ""}, {"k.json": '{"version": 2, "findings": []}'}]
)
def test_the_environment_and_the_known_findings_affect_every_target(files):
    commit()
    assert not Selection("main").affects([])
    put(files)
    assert Selection("main").affects([]) and affects("ops/first.py")


def test_what_git_cannot_speak_for_is_run():
    put({".gitignore": "ops/k.py", "ops/k.py": "", "../outside.py": ""})
    commit()
    assert affects() and affects("../outside.py")
    assert check_layouts([OpSpec("neg", lambda x: -x, [[(4, 6)]])], changed_since="main", **QUICK).layouts


def test_a_case_document_is_affected_by_the_modules_that_it_calls():
    put({"op-test-cases.md": "- NPU_CALL: `mine.run(x)`\n- CPU_REF: `-x`\n", "mine.py": ""})
    commit()
    put({"README.md": "more"})
    assert not affects("op-test-cases.md")
    put({"mine.py": "changed = True"})
    assert affects("op-test-cases.md")


def test_a_change_to_a_checkouts_rule_file_affects_its_heirs_and_shared_code_affects_all():
    folder = Path("../checkout/hyper_parallel/core/shard/ops").resolve()
    package = folder.parents[2]
    rules = {"matmul": "from .parallel_ops import *", "linear": "from .parallel_matmul import *", "sort": "", "ops": ""}
    put({folder / f"parallel_{name}.py": text for name, text in rules.items()})
    put({package / "__init__.py": "from .core.shard.ops.parallel_ops import Op", package.parent / "tests/test.py": ""})
    put({"mine.py": "from hyper_parallel.core.shard.ops.parallel_linear import Linear"})
    for each in (".", package.parent):
        commit(each)
    files = [*(folder / f"parallel_{name}.py" for name in ("matmul", "linear", "sort")), Path("mine.py")]
    for changed, affected in (
        (package.parent / "tests/test.py", [False, False, False, False]),
        (folder / "parallel_matmul.py", [True, True, False, True]),
        (folder / "parallel_sort.py", [False, False, True, False]),
        (folder / "parallel_ops.py", [True] * 4),
        (package / "__init__.py", [True] * 4),
        (Path("mine.py"), [False, False, False, True]),
    ):
        before = changed.read_text()
        changed.write_text(f"{before}\nchanged = True")
        assert [Selection("main", package).affects([file]) for file in files] == affected, changed
        changed.write_text(before)


def job(since="main"):
    report = run(RULES, changed_since=since, **QUICK)
    write_report(report, json="job.json")
    return [check.op for check in report.layouts]


def told(**options):
    return [f"{each.op}: {each.title}" for each in gate(**options).findings]


def test_only_the_affected_target_runs_and_the_gate_confirms_the_other():
    commit()
    assert job() == [] and told() == []
    put({"ops/of_second.py": "changed = True"})
    assert "ops/second.py: a skipped target may be affected" in told()
    assert job() == ["second"] and told() == []
    assert "not owed: no change since main can affect ops/first.py" in gate().to_dict()["notes"][0]
    put({"ops/third.py": negation("third")})
    assert told() == ["ops/third.py: no job checks this file"]


def test_the_gate_holds_a_job_to_its_own_branch():
    commit()
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    put({"ops/first.py": negation("first", within="return None")})
    git("commit", "-qam", "Break")
    assert job("HEAD") == []
    assert told()[0] == told(compare_branch="origin/main")[0] == "ops/first.py: a skipped target may be affected"
    Path(".git").rename("elsewhere")
    assert "cannot confirm" in gate().findings[0].message


def test_jobs_with_nothing_to_run_pass_and_owe_no_device_and_no_coverage():
    put({"ops/k.py": "IMPLEMENTS = 'all_reduce'\ndef custom_op(x, *, group): ...", ".gitignore": "job.*"})
    more = 'coverage = ["job.coverage"]\nsource = ["ops"]\nlines = 100\ndevices = ["cpu"]\n'
    put({"pyproject.toml": SETTINGS + more + 'operators.all_reduce.ranks = [2]\ncompare-branch = "main"'})
    commit()
    words = ["run", *RULES, "ops/k.py", "--changed-since=main", "--json=job.json", "--coverage=job.coverage"]
    done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert done.exit_code == 0 and "nothing is affected" in done.output
    assert told() == []
    assert check_precision(["ops/k.py"], changed_since="main").passed
    assert check_layouts(["neg"], host="torch", changed_since="main").unaffected[0]["op"] == "torch/neg"


def test_a_bad_ref_or_no_git_is_an_error(monkeypatch):
    with pytest.raises(UsageError, match="is in no git checkout"):
        job()
    commit()
    for since in ("absent", "--all", ""):
        with pytest.raises(UsageError, match="cannot be found"):
            job(since)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="without git"):
        job()

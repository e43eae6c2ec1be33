"""Changes as authors make them, through real jobs to the gate: in a user's project, and in this one."""

import sys
from contextlib import suppress
from pathlib import Path

import pytest
from typer.testing import CliRunner

from hyper_parallel import DistributedOp
from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op
from hyper_parallel.verify import UsageError, accept_known, check_layouts, gate, run, write_known, write_report
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.loading.native import rules_of
from tests.helpers import ROOT
from tests.reports import layouts, precision, report_of

QUICK = {"meshes": ["2"], "effort": 0.1}
FUSED = "AllGatherMatmul"
GUARD = "if any(layouts[0].partial):"
SQUARE = f"""
from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec

SPEC = OpSpec("square", lambda x: x * x, [[(4, 6)]], exact=True)

class Square(DistributedOp):
    def infer_layout(self, layouts, extra=None):
        {GUARD}
            raise ValueError("pieces must be reduced first")
        return layouts[0]

Square("square")
"""
CUBE = SQUARE.replace("quare", "quare3").replace("x * x", "x * x * x")
FOR_TORCH = """
import torch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.experimental import register_sharding
from hyper_parallel.verify import OpSpec

SPECS = [OpSpec("neg", torch.neg, [[(4, 6)]]), OpSpec("abs", torch.abs, [[(4, 6)]])]
for operator in (torch.ops.aten.neg.default, torch.ops.aten.abs.default):
    register_sharding(operator)(lambda x: [([Replicate()], [Replicate()])])
"""
HEIR = "from gated_square import Square\nclass Abs(Square): ...\nAbs('abs')\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # a job adds its rule's folder
    monkeypatch.delenv("COVERAGE_RCFILE", raising=False)
    Path("rules").mkdir()
    Path("rules/gated_square.py").write_text(SQUARE)
    Path("pyproject.toml").write_text('[tool.hp-verify.gate]\nreports = ["*.json"]\ntargets = ["rules/*"]')


def command(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


def job(*targets, name="job.json", **options):
    with suppress(UsageError):  # the pipeline goes on to the gate
        write_report(check_layouts(targets or ["rules/gated_square.py"], **QUICK, **options), json=name)


def told():
    return [f"{each.kind}: {each.message}" for each in gate().findings]


def test_a_change_that_breaks_a_rule_is_stopped_with_the_case_and_a_command():
    job()
    assert command("gate").exit_code == 0
    Path("rules/gated_square.py").write_text(SQUARE.replace(GUARD, "if False:"))
    assert "rules/gated_square.py" in told()[0] and "run its job again" in told()[0]
    job()
    shut = command("gate")
    assert shut.exit_code == 1 and all(text in shut.output for text in ("square", "wrong-layout", "Partial", "fix"))
    assert command(*gate().findings[0].reproduce.split()[1:], "--jobs=0").exit_code == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CUBE, "untested: rules/new.py: no job checks this file"),
        (CUBE.replace("SPEC =", "#"), 'declare OpSpec("square3", golden, samples) in that file'),
        ("from gated_square import Square\nSquare(op_name='abs')", "derive a class from Square"),
        ("class AbsDistributedOp(DistributedOp): ...", "it is in no report"),
        ("for name in NAMES:\n    class Mine(FactorRule): ...\n    Mine(name)", "add it to a job's targets"),
        ("IMPLEMENTS = 'all_gather'\ndef custom_op(x1, *, group): ...", "it is in no report"),
        ("def broken(:", "no report rests on it"),
    ],
)
def test_a_change_that_adds_an_untested_operator_is_stopped(text, words):
    job()
    Path("rules/new.py").write_text(text)
    (only,) = told()
    assert words in only


HELPER = "from hyper_parallel import DistributedOp\nclass Any(DistributedOp): ...\ndef register(name): Any(name)\n"
NO_SPEC = 'declare OpSpec("cube", golden, samples) in that file'


@pytest.mark.parametrize(
    ("helper", "added", "words"),
    [
        ("Any('cube')", "import gated_helper", NO_SPEC),
        ("Any('abs')", "import gated_helper", "derive a class from Any"),
        ("", "from gated_helper import register\nregister('cube')", NO_SPEC),
        ("", "from gated_helper import Any\nfor name in ['cube']: Any(name)", NO_SPEC),
        ("", "class Cube(Square): ...\ndef register(): Cube('cube')", 'put Cube("cube") at the top level'),
        ("", "IMPLEMENTS = 'all_gather'\ndef custom_op(x1, *, group): ...", "the kernel is in no report"),
        ("", "from gated_helper import Any, register\ndef again(): Square('square')", None),
    ],
)
def test_what_a_checked_file_adds_unchecked_is_stopped(helper, added, words, monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("gated_helper.py").write_text(HELPER + helper)
    Path("rules/gated_square.py").write_text(SQUARE + added)
    job()
    sys.modules.pop("gated_helper", None)
    assert [words in each for each in told()] == [True] * bool(words)


def test_another_operators_spec_in_the_file_is_no_spec():
    Path("rules/gated_square.py").write_text(f"{SQUARE}Square('cube')")
    job()
    assert NO_SPEC in told()[1]


def test_a_folder_does_not_hide_the_family_of_its_name():
    Path("mc2").mkdir()
    assert FUSED in [target.spec.name for target in rules_of("mc2")]


def test_the_author_does_as_told_and_the_gate_opens():
    Path("rules/new.py").write_text(CUBE.replace("SPEC =", "#"))
    job("rules/gated_square.py", "rules/new.py")
    shut = command("gate")
    assert shut.exit_code == 1 and "no such report" in shut.output and 'declare OpSpec("square3"' in shut.output
    Path("rules/new.py").write_text(CUBE)
    job("rules/gated_square.py", "rules/new.py")
    assert told() == []


def test_a_rule_that_is_only_imported_is_not_checked_and_helpers_need_not_be():
    Path("rules/heir.py").write_text(f"import gated_base\n{HEIR}")
    Path("rules/gated_base.py").write_text("from hyper_parallel import *\nclass BaseDistributedOp(DistributedOp): ...")
    for name in ("__init__.py", "test_square.py"):
        Path("rules", name).write_text("")
    job("rules/heir.py")
    (only,) = told()
    assert only.startswith("untested: rules/gated_square.py") and "only imported it" in only
    job(name="other.json")
    assert told() == []


def test_a_run_of_one_case_vouches_for_no_file():
    job(cases=["2/0/even/_/_,_"])
    assert "ran chosen cases of it" in told()[0]
    Path("rules/op-test-cases.md").write_text("")
    assert "if it is no case document" in told()[1]
    write_report(report_of(["rules/op-test-cases.md"], layouts=[layouts()], only=["1"]), json="document.json")
    assert "ran chosen cases of it" in told()[1]


def test_a_known_finding_lets_a_merge_through_until_its_entry_is_taken_out():
    Path("rules/gated_square.py").write_text(SQUARE.replace(GUARD, "if False:"))
    write_known(check_layouts(["rules/gated_square.py"], **QUICK), "known.txt")
    write_report(accept_known(check_layouts(["rules/gated_square.py"], **QUICK), "known.txt"), json="job.json")
    assert gate().passed
    Path("known.txt").write_text('{"version": 1, "findings": []}')
    assert "known.txt" in told()[-1] and not gate().passed


def test_a_rule_for_pytorch_that_as_left_out_is_unchecked():
    Path("rules/gated_square.py").write_text(FOR_TORCH)
    job(host="torch", operator="aten.neg")
    (only,) = told()
    assert only.startswith("untested: torch/aten.abs") and "without --as" in only
    job(host="torch", operator="aten.abs", name="other.json")
    assert told() == []


def test_a_target_that_matches_nothing_is_no_pass():
    job()
    Path("pyproject.toml").write_text('[tool.hp-verify.gate]\nreports = ["*.json"]\ntargets = ["rule/*.py"]')
    assert "no file matches this target" in told()[0]


def test_shards_belong_together_by_their_command_and_not_by_their_checkouts_path():
    Path("rules/new.py").write_text(CUBE)
    files = ["rules/gated_square.py", "rules/new.py"]
    job(*files, shard="1/2")
    write_report(run(files, shard="2/2", **QUICK), json="other.json")
    assert [each.details["true"] for each in gate().findings] == ["missing: 2/2", "missing: 1/2"]
    job(*(Path(name).resolve() for name in files), shard="2/2", name="other.json")
    assert told() == []


def test_a_built_in_rule_is_measured_in_the_file_that_describes_it():
    files = check_layouts(["cumsum"], **QUICK).code["cumsum"]["rule"]
    assert files[0].endswith("ops/parallel_rowwise.py") and any(name.endswith("factors/rule.py") for name in files)


def ours(report, tmp_path, monkeypatch):
    """By this project's own settings."""
    write_report(report, json=tmp_path / "job.json")
    monkeypatch.chdir(ROOT)
    return gate(tmp_path / "job.json", coverage=tmp_path / "none").findings


def test_our_own_gate_stops_a_broken_rule_and_an_operator_with_no_spec(tmp_path, monkeypatch):
    rule = type(get_distributed_op(FUSED))
    monkeypatch.setattr(rule, "infer_layout", lambda self, values, *_: ((values[0], values[0]), None))
    type("New", (DistributedOp,), {"__module__": __name__})("new_op")
    found = ours(check_layouts([FUSED], **QUICK), tmp_path, monkeypatch)
    assert any(each.blame == "layout" and each.reproduce.startswith(f"hp-verify layouts {FUSED}") for each in found)
    (new,) = (each for each in found if each.op == "new_op")
    assert new.kind == "no-spec" and "hyper_parallel/verify/specs" in new.details["next"]


@pytest.mark.parametrize(("label", "counts"), [("built-in", True), ("mine.py", False)])
def test_our_own_gate_wants_every_built_in_rule_and_kernel_itself(label, counts, tmp_path, monkeypatch):
    rule, kernel = layouts("AllGatherMatmul"), precision("AllGatherMatmul")
    rule.rule = kernel.kernel = label
    found = ours(report_of(layouts=[rule], precision=[kernel]), tmp_path, monkeypatch)
    absent = [each.details["true"].split(", ") for each in found if each.op == "built-in"]
    assert ["AllGatherMatmul" not in names for names in absent] == [counts] * 2

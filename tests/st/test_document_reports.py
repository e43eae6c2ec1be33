"""A case document's reports, its exit status, and the files that scaffold writes for it."""

import io
import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from hyper_parallel.verify import UsageError, check_precision, scaffold_document, write_known
from hyper_parallel.verify.checks.case_documents.check import check_document
from hyper_parallel.verify.checks.options import Options
from hyper_parallel.verify.ranks import ForkServer
from hyper_parallel.verify.report import documents as reports
from tests.helpers import ROOT

HOSTILE = "a|b <script>*c*</script> [red]d[/red] `e` _f_ \\"
DOCUMENT = f"""
CPU_REF: `x * 2`

```python
SUPPORTED_DTYPES = ["float16", "float32"]
TEST_SHAPES = [("1D", {HOSTILE!r}, (8,)), ("2D", "large\\x1b[2J", (8, 16)), ("2D", "unclear", (8, 8), "mode")]
BOUNDARY_VALUES = [("zero", 0), ("not a number", float("nan"))]
```
"""
WRONG_WHEN_LARGE = "-x * -(2 + (x.numel() == 128) * (dtype == torch.float32))"


@pytest.fixture(scope="module", params=["en", "zh"])
def checked(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("a folder") / "twice-test-cases.md"
    path.write_text(DOCUMENT)
    check = check_document(path, Options(call=WRONG_WHEN_LARGE, language=request.param), ForkServer.shared())
    reports.write(check)
    return check


def command(job, *words, cwd=None):
    return subprocess.run([sys.executable, *map(str, words)], cwd=cwd, env=job.env, capture_output=True, text=True)


def test_the_json_report_is_strict_and_has_each_case(checked):
    text = (checked.folder / "twice_precision_report.json").read_text(encoding="utf-8")
    report = json.loads(text, parse_constant=pytest.fail)
    assert (report["schema"], report["passed"], report["ran_on"]) == (1, False, ["cpu"])
    assert report["summary"] == {"total": 30, "passed": 27, "failed": 1, "not_run": 2, "pass_rate": 90.0}
    finding, hole = report["findings"]
    assert (report["verdict"], hole["kind"], hole["cases"]) == ("FAILED", "not-checked", 2)
    assert (finding["op"], finding["kind"], finding["blame"]) == ("twice", "mismatch", "computation")
    (failed,) = [case for case in report["cases"] if case["status"] == "failed"]
    assert (failed["id"], failed["shape"], failed["line"]) == ("shape-2-float32", [8, 16], 6)
    assert (failed["mere"], failed["mare"], failed["cosine"]) == pytest.approx((0.5, 0.5, 1), rel=1e-4)


def test_the_markdown_report_has_every_section_and_keeps_text_as_text(checked):
    text = (checked.folder / "twice_precision_report.md").read_text(encoding="utf-8")
    sections = {
        "en": "Overview|Warnings|Precision thresholds|Regular shape tests|Boundary value tests|Summary by dtype"
        "|Failed cases|Cases not run|Key findings",
        "zh": "总览|警告|精度阈值标准|常规 Shape 测试结果|边界值测试结果|按 dtype 汇总统计"
        "|失败用例|未运行的用例|关键发现",
    }
    assert re.findall("^## (.*)", text, re.M) == sections[checked.language].split("|")
    assert re.findall("^### (.*)", text, re.M) == ["1D", "2D"]
    assert "| 30 | 27 | 1 | 2 | 90.0% |" in text
    assert "| float16 | 9.77e-04 | 9.77e-04 | 9.77e-03 |" in text
    assert len(re.findall(r"^\| added-.*\((?:added|补充)\)", text, re.M)) == 20
    assert len(re.findall(r"^\d+\. ", text, re.M)) >= 3
    tokens = MarkdownIt("commonmark").enable("table").parse(text)
    cells = [[(child.type, child.content) for child in token.children] for token in tokens if token.children]
    assert [("text", HOSTILE)] in cells


def test_the_console_has_the_counts_the_failures_the_findings_and_last_the_paths(checked):
    screen = io.StringIO()
    reports.show(Console(file=screen, width=200), checked)
    lines = screen.getvalue().strip().splitlines()
    for expected in ("90.0%", "shape-2-float32  2D / large\\x1b[2J / (8, 16): MERE 5.00e-01", "MERE < T", "1.22e-04"):
        assert any(expected in line for line in lines)
    assert all(any(finding in line for line in lines) for finding in checked.key_findings)
    assert [line.split(": ")[1] for line in lines[-2:]] == [str(path) for path in checked.report_files]


@pytest.mark.parametrize("checked", ["en"], indirect=True)
def test_the_reproduce_command_fails_alike_and_leaves_the_reports_alone(checked, job):
    before = [path.read_bytes() for path in checked.report_files]
    finding, _ = checked.findings
    done = command(job, "-m", "hyper_parallel.verify", *shlex.split(finding.reproduce)[1:])
    assert done.returncode == 1, done.stderr
    assert "".join(finding.details["result"].split()) in "".join(done.stdout.split())
    assert [path.read_bytes() for path in checked.report_files] == before


def test_the_scaffolded_script_says_that_an_npu_operator_was_not_run(job, tmp_path):
    options = {"call": "torch.ops.npu.acosh(x)", "reference": "torch.acosh(x.float()).to(dtype)"}
    _, script = scaffold_document("acosh", tmp_path / "test", **options)
    done = command(job, script, cwd=tmp_path)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "torch.ops.npu.acosh is not registered here" in done.stderr
    report = json.loads((tmp_path / "test" / "acosh_precision_report.json").read_text())
    assert (report["passed"], report["self_designed"], report["summary"]["passed"]) == (False, True, 0)
    with pytest.raises(UsageError, match="exists already"):
        scaffold_document("acosh", tmp_path / "test", **options)


def test_the_scaffolded_tests_catch_a_fault_after_their_folder_has_moved(job, tmp_path):
    (tmp_path / "old").mkdir()
    document, adapter = (
        shutil.copy(ROOT / "examples" / name, tmp_path / "old")
        for name in ("rms_norm-test-cases.md", "rms_norm_adapter.py")
    )
    scaffold_document(document, adapter=adapter)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    adapter = folder / "rms_norm_adapter.py"
    adapter.write_text(adapter.read_text().replace("if eps < 0:", "if eps < 0 and hidden.dtype != torch.half:"))
    done = command(job, "-m", "pytest", "-q", folder / "test_rms_norm_precision.py", cwd=tmp_path)
    assert "1 failed, 29 passed" in done.stdout, done.stdout
    assert "test_precision[boundary-4-float16]" in done.stdout


def test_every_report_gives_the_commands_verdict_on_a_table_that_was_not_read(job, tmp_path):
    def verdicts():
        stored = json.loads((tmp_path / "twice_precision_report.json").read_text())
        text = (tmp_path / "twice_precision_report.md").read_text()
        return stored["passed"], stored["verdict"], re.findall(r"Verdict: (\w+)", text)[0], "All passed" in text

    path = tmp_path / "twice-test-cases.md"
    path.write_text("CPU_REF: `x * 2`\n\nTEST_SHAPES = [(4,)]\n\n| shape | dim |\n|-|-|\n| (3, 5) | 1 |\n")
    tests, _ = scaffold_document(path, call="x + x")
    done = command(job, "-m", "pytest", "-q", tests, cwd=tmp_path)
    assert done.returncode == 1 and "INCOMPLETE" in done.stdout and "line 7" in done.stdout
    assert verdicts() == (False, "INCOMPLETE", "INCOMPLETE", False)
    report = check_precision([path], call="x + x")
    assert (report.verdict, report.unfinished) == ("INCOMPLETE", [])
    assert write_known(report, tmp_path / "known.json").passed and verdicts() == (True, "PASSED", "PASSED", False)

"""What a team's pipeline does: jobs write reports and coverage, and the gate reads them."""

import json
import os
import re
import subprocess
from pathlib import Path

from typer.testing import CliRunner

from hyper_parallel.verify.commands.cli import app
from tests.corpus.kernel_parts import GATHER, source
from tests.helpers import ROOT, hp_verify, needs_program

RULE = """
from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec

SPEC = OpSpec("double", lambda x: x + x, [[(4, 6)]], exact=True)

class Double(DistributedOp):
    def infer_layout(self, layouts, extra=None):
        spare = 1
        if "max" in layouts[0].partial and len(layouts) > 5:
            raise ValueError("not this one")
        if any(kind == "prod" for kind in layouts[0].partial):
            raise ValueError("it would be doubled on every rank")
        return layouts[0]

Double("double")
"""
SETTINGS = """
[tool.hp-verify.gate]
reports = ["part*.json"]
coverage = ["part*.coverage"]
targets = ["*.py"]
operators.double.mutants = 95
operators.all_gather_matmul = { lines = 100, ranks = [2] }
"""


def command(*words):
    done = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    return done.exit_code, done.output


def test_sharded_jobs_feed_the_gate_which_says_what_to_do_next(write, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COVERAGE_RCFILE", raising=False)
    # The jobs are processes, since they measure coverage, and this one may be measured already.
    environment = {name: value for name, value in job.env.items() if not name.startswith("COVERAGE_")}
    write(RULE, "rule.py")
    kernel = write(
        source(GATHER, after="if rank == 1:\n        out = +out\n    if rank == 5:\n        out = -out"), "k.py"
    )
    write(SETTINGS, "pyproject.toml")
    options = ["--mesh=2", "--effort=0.1", "--num-cards=2", "--dtype=fp32", "--mutants"]
    for part in (1, 2):
        outputs = [f"--shard={part}/2", f"--json=part{part}.json", f"--coverage=part{part}.coverage"]
        done = hp_verify("run", "rule.py", "k.py", *options, *outputs, cwd=tmp_path, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
    mutants = json.loads((tmp_path / "part1.json").read_text())["layouts"][0]["mutants"]
    assert mutants["caught"] >= 2 and mutants["stricter"] >= 1
    assert "rule.py:Double.infer_layout: 1 -> 0" in [each["id"] for each in mutants["survivors"]]

    status, output = command("gate", "--json", "gate.json", "--junit", "gate.xml")
    content = json.loads(Path("gate.json").read_text())
    told = {each["op"]: each["details"]["next"] for each in content["findings"]}
    unreached = kernel.read_text().splitlines().index("        out = -out") + 1
    assert status == 1 and set(told) == {"double", "AllGatherMatmul"}, output
    assert told["AllGatherMatmul"].endswith(f"k.py: {unreached}") and "1 -> 0" in told["double"]
    # Only mutants reach this line.
    never = RULE.splitlines().index('            raise ValueError("not this one")') + 1
    assert content["coverage"]["operators"][1]["rule"]["gaps"] == [f"rule.py: {never}"]

    write(SETTINGS.replace("95", "10").replace("100", "90"), "pyproject.toml")
    assert command("gate")[1].endswith("PASSED\n")
    assert command("report", "gate.json", "--junit", "again.xml")[0] == 0
    assert Path("again.xml").read_text() == Path("gate.xml").read_text()
    write(RULE.replace("spare = 1", "spare = 2"), "rule.py")
    assert re.search(r"also .*part1.coverage", command("gate")[1])


CALLS = """
import org.codehaus.groovy.ast.CodeVisitorSupport
import org.codehaus.groovy.ast.builder.AstBuilder
import org.codehaus.groovy.ast.expr.MethodCallExpression
import org.codehaus.groovy.control.CompilePhase

new AstBuilder().buildFromString(CompilePhase.CONVERSION, new File(args[0]).text)[0].visit(new CodeVisitorSupport() {
    void visitMethodCallExpression(MethodCallExpression call) {
        println "$call.methodAsString ${call.methodAsString == 'sh' ? call.arguments.text : ''}"
        super.visitMethodCallExpression(call)
    }
})
"""


def test_the_jenkinsfile_is_groovy_and_calls_only_the_targets_that_ci_runs(write):
    command = [needs_program("groovy"), write(CALLS, "calls.groovy"), ROOT / "Jenkinsfile"]
    environment = {**os.environ, "JAVA_HOME": str(Path(needs_program("java")).resolve().parent.parent)}
    calls = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout.splitlines()
    commands = [call.removeprefix("sh ").strip("()").split() for call in calls if call.startswith("sh ")]
    assert calls[0] == "pipeline " and {"lock ", "checkout ", "junit ", "publishHTML "} <= set(calls)
    assert {words[0] for words in commands} == {"make"}
    ours = re.findall(r"^make (.*)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)
    assert {word for words in commands for word in words[1:] if "=" not in word} == set(" ".join(ours).split())

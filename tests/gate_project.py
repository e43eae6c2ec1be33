"""A user's project for the tests of the gate: one rule, its helper, and a report on them."""

import subprocess
from pathlib import Path

from coverage import CoverageData

from hyper_parallel.verify import gate, write_report
from hyper_parallel.verify.results.layouts import Mutants, Survivor
from tests.reports import layouts, precision, report_of

#: A right rule for ``name``, after the statements of ``first``.
NEGATION = """
from hyper_parallel import DistributedOp
from hyper_parallel.verify import OpSpec
{first}
SPEC = OpSpec("{name}", lambda x: -x, [[(4, 6)]], exact=True)

class Negation(DistributedOp):
    def infer_layout(self, layouts, extra=None):
        {within}
        if any(layouts[0].partial):
            raise ValueError("pieces must be reduced first")
        return layouts[0]

Negation("{name}")
"""
RULE = "import helper\ndef rule(x):\n    if x:\n        return 1\n    return 2\n"
LOADING, TRUE, FALSE = [(-1, 1), (1, 2), (2, -1)], [(-2, 3), (3, 4), (4, -2)], [(-2, 3), (3, 5), (5, -2)]


def start(folder, monkeypatch):
    (folder / "rules").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.delenv("COVERAGE_RCFILE", raising=False)
    Path("rules/scale.py").write_text(RULE)
    Path("rules/helper.py").write_text("")
    store()


def store(name="a.json", **sections):
    mutants = Mutants(9, 3, [Survivor("scale.py:rule: 1 -> 0", "rules/scale.py", 4, "1 -> 0", "")])
    default = {"layouts": [layouts(mutants=mutants)], "precision": [precision()], "targets": ["rules/scale.py"]}
    code = {"Scale": {"rule": ["rules/scale.py"]}}
    write_report(report_of(["rules/scale.py", "rules/helper.py"], code=code, **{**default, **sections}), json=name)


def cover(name, arcs, root="/another/job/checkout", file="rules/scale.py"):
    data = CoverageData(name)
    data.read()  # or a second call would erase the first
    data.add_arcs({f"{root}/{file}": LOADING + arcs})
    data.write()
    return name


def decide(settings="", reports=("a.json",), **options):
    Path("pyproject.toml").write_text(f"[tool.hp-verify.gate]\n{settings}")
    result = gate(reports, **options)
    assert result.passed == result.to_dict()["passed"] == all(each.known for each in result.findings)
    return [f"{each.kind}: {each.message}" for each in result.findings if not each.known]


def negation(name="negated", first="", within=""):
    return NEGATION.format(name=name, first=first, within=within)


def put(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def commit(folder="."):
    for words in (["init", "-qb", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        git("-C", folder, *words)


def git(*words):
    subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words], check=True)

"""Each reason for which the gate stays shut, and that it opens once the reason is gone."""

import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from coverage import CoverageData

from hyper_parallel import DistributedOp
from hyper_parallel.verify import UsageError, gate, load_report, write_report
from hyper_parallel.verify.results.layouts import Mutants, Survivor
from hyper_parallel.verify.results.report import Shard
from tests.reports import finding, layouts, precision, report_of

RULE = "import helper\ndef rule(x):\n    if x:\n        return 1\n    return 2\n"
LOADING, TRUE, FALSE = [(-1, 1), (1, 2), (2, -1)], [(-2, 3), (3, 4), (4, -2)], [(-2, 3), (3, 5), (5, -2)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COVERAGE_RCFILE", raising=False)
    Path("rules").mkdir()
    Path("rules/scale.py").write_text(RULE)
    Path("rules/helper.py").write_text("")
    store()


def store(name="a.json", **sections):
    mutants = Mutants(9, 3, [Survivor("scale.py:rule: 1 -> 0", "rules/scale.py", 4, "1 -> 0", "")])
    default = {"layouts": [layouts(mutants=mutants)], "precision": [precision()]}
    code = {"Scale": {"rule": ["rules/scale.py"]}}
    write_report(report_of(["rules/scale.py"], code=code, **{**default, **sections}), json=name)


def cover(name, arcs, root="/another/job/checkout"):
    data = CoverageData(name)
    data.add_arcs({f"{root}/rules/scale.py": LOADING + arcs})
    data.write()
    return name


def decide(settings="", reports=("a.json",), **options):
    Path("pyproject.toml").write_text(f"[tool.hp-verify.gate]\n{settings}")
    result = gate(reports, **options)
    assert result.passed == result.to_dict()["passed"] == all(each.known for each in result.findings)
    return [f"{each.kind}: {each.message}" for each in result.findings if not each.known]


def test_a_finding_shuts_it_unless_it_is_known():
    assert decide() == []
    store("b.json", layouts=[layouts(findings=[finding()])])
    assert "it is wrong" in decide(reports=["*.json"])[0]
    store("b.json", layouts=[layouts(findings=[finding(known="an old fault")])])
    assert decide('reports = ["*.json"]', reports=()) == []


def test_a_registered_operator_needs_a_spec():
    type("Mine", (DistributedOp,), {"__module__": __name__})("Untested")
    (told,) = decide()
    assert told.startswith("no-spec: Untested") and "test_gate.py registers" in told and "add an OpSpec" in told


def test_a_missing_or_empty_report_shuts_it():
    Path("blank.json").write_text("\n")
    write_report(report_of(), json="idle.json")
    for name, words in (("absent.json", "no such report"), ("blank.json", "empty"), ("idle.json", "checked nothing")):
        (told,) = decide(reports=["a.json", name])
        assert told.startswith(f"missing-report: {name}") and words in told
    assert decide(reports=["none/*.json"])


@pytest.mark.parametrize("name", ["rules/scale.py", "rules/helper.py"])
def test_a_report_on_other_code_is_stale(name):
    Path(name).write_bytes(Path(name).read_bytes().replace(b"\n", b"\r\n"))
    assert decide() == []
    Path(name).write_text("changed = True")
    (told,) = decide()
    assert told.startswith("stale-report") and name in told


def test_a_report_of_another_version_of_the_package_is_stale():
    stored = load_report("a.json")
    for sources in ({"hyper_parallel/": "0" * 64}, {}):
        stored.content["sources"] = sources
        write_report(stored, json="a.json")
        assert decide()[0].startswith("stale-report")


def test_every_shard_must_come():
    for index in (1, 3):
        store(f"part{index}.json", shard=Shard(index, 3, "the run"))
    assert "missing: 2/3" in decide(reports=["part*.json"])[0]
    store("part2.json", shard=Shard(2, 3, "the run"))
    assert decide(reports=["part*.json"]) == []


def test_targets_and_devices_can_be_required():
    assert decide('targets = ["rules/*.py"]\ndevices = ["cpu"]') == []
    Path("rules/new.py").write_text("")
    told = decide('targets = ["rules/*.py", "built-in"]', devices=["npu"])
    assert [words in each for words, each in zip(("AllGatherMatmul", "rules/new.py", "on npu"), told)] == [True] * 3
    for status, opens in (("skipped", False), ("passed", True)):
        store("npu.json", precision=[precision(device="npu", status=status)])
        assert (decide(reports=["*.json"], devices=["npu"]) == []) == opens


@pytest.mark.parametrize(
    ("met", "missed", "words"),
    [
        ("lines = 80", "lines = 80.1", "4 of 5 is 80%, and 80.1% is required. Next: add cases or tests that reach "),
        ("branches = 50", "branches = 100", "rules/scale.py: 5"),
        ("layouts = 50", "layouts = 51", "raise --effort"),
        ("mutants = 90", "mutants = 95", '"scale.py:rule: 1 -> 0" (line 4)'),
        ('dtypes = ["bfloat16"]', 'dtypes = ["bf16", "fp16"]', "--dtype fp16"),
        ("ranks = [2]", "ranks = [2, 8]", "--num-cards 8"),
        ('layers = ["fused"]', 'layers = ["computation"]', "not on computation"),
        ("gradients = true", "kernel-lines = 1", "its kernel has no coverage"),
        ('devices = ["cpu"]', 'devices = ["npu"]', "--device npu"),
    ],
)
def test_an_operators_thresholds(met, missed, words):
    data = [cover("one", TRUE)]
    assert decide(f'[tool.hp-verify.gate.operators."sca*"]\n{met}', coverage=data) == []
    (told,) = decide(f"[tool.hp-verify.gate.operators.Scale]\n{missed}", coverage=data)
    assert told.startswith("threshold: Scale") and words in told


def test_a_threshold_is_not_met_by_an_absence():
    assert "in no report" in decide("[tool.hp-verify.gate.operators.Other]\nlines = 1")[0]
    assert "no coverage of lines" in decide("lines = 1")[0]
    assert "data is missing" in decide(coverage=["absent"])[0]
    assert "data is empty" in decide(coverage=[unrelated()])[0]
    store(layouts=[layouts()])
    assert "add --mutants" in decide("[tool.hp-verify.gate.operators.Scale]\nmutants = 1")[0]


def unrelated():
    data = CoverageData("unrelated")
    data.add_arcs({"/gone/other.py": LOADING})
    data.write()
    return "unrelated"


def test_an_equivalent_mutant_is_set_aside_with_its_reason():
    settings = "operators.Scale.mutants = 100\n[tool.hp-verify.gate.equivalent-mutants]\n'scale.py:rule: 1 -> 0' = "
    assert decide(f"{settings}'any number will do'") == []
    with pytest.raises(UsageError, match="each with its reason"):
        decide(f"{settings}''")


def test_coverage_of_jobs_is_merged_and_files_that_never_ran_count():
    settings, data = 'lines = 100\nbranches = 100\nsource = ["rules"]', [cover("one", TRUE), cover("two", FALSE, "C:")]
    assert len(decide(settings, coverage=data[:1])) == 2 and decide(settings, coverage=data) == []
    Path("rules/idle.py").write_text("a = 1\nb = 2\n")
    assert "rules/idle.py: 1-2" in decide(settings, coverage=data)[0]


def test_changed_lines_must_be_covered():
    def git(*words):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *words], check=True)

    Path("rules/scale.py").write_text(RULE.replace("return 2", "return 3"))
    for words in (["init", "-qb", "main"], ["add", "rules"], ["commit", "-qm", "Start"]):
        git(*words)
    Path("rules/scale.py").write_text(RULE)
    (told,) = decide(coverage=[cover("one", TRUE)], compare_branch="main")
    assert "rules/scale.py: 5" in told and "0 of 1" in told
    assert decide('changed-lines = 100\ncompare-branch = "main"', coverage=[cover("two", FALSE)]) == []
    with pytest.raises(UsageError, match="changes against absent cannot be found"):
        decide(coverage=["one"], compare_branch="absent")


def test_it_writes_cobertura_and_pages_that_the_report_links_to():
    result = gate(["a.json"], coverage=[cover("one", TRUE)], cobertura="out/c.xml", coverage_html="out/pages")
    write_report(result, html="out/index.html", json="out/gate.json")
    assert ElementTree.parse("out/c.xml").find(".//class").attrib["filename"] == "rules/scale.py"
    page = Path(load_report("out/gate.json").to_dict()["coverage"]["pages"]["Scale"])
    assert "rules" in page.read_text() and f'href="./pages/{page.name}"' in Path("out/index.html").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.hp-verify.gate]\nline = 95", "unknown key, 'line'. Did you mean lines?"),
        ("[tool.hp-verify.gate.operators.A]\nsource = []", "unknown key, 'source'"),
        ("[tool.hp-verify.gate]\nlines = '95'", "must be a number from 0 to 100"),
        ("[tool.hp-verify.gate]\nlines = nan", "must be a number from 0 to 100"),
        ("[tool.hp-verify.gate]\ndevices = ['gpu']", "some of cpu, cuda, npu"),
        ("[tool.hp-verify]\nlines = 95", "thresholds go under"),
        ("[tool.hp_verify.gate]\nlines = 95", "is not read"),
        ("[tool.hp-verify.gate", "is not TOML"),
    ],
)
def test_a_mistake_in_the_settings_is_an_error(text, words):
    Path("pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=words):
        gate(["a.json"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(encoding):
    Path("pyproject.toml").write_bytes("[tool.hp-verify.gate]\r\ndevices = ['npu']\r\n".encode(encoding))
    assert [each.op for each in gate(["a.json"]).findings] == ["npu"]

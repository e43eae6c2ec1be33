"""Each reason for which the gate stays shut, and that it opens once the reason is gone."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel import DistributedOp
from hyper_parallel.verify import UsageError, compare_files, gate, load_report, write_report
from hyper_parallel.verify.documents import DocumentOptions
from hyper_parallel.verify.documents.neighbours import neighbours
from hyper_parallel.verify.fingerprints import names_of
from hyper_parallel.verify.results import MeshCounts
from hyper_parallel.verify.results.documents import DocumentCase, DocumentCheck
from hyper_parallel.verify.results.layouts import Mutants, Survivor
from hyper_parallel.verify.results.report import Shard
from tests.gate_project import RULE, TRUE, cover, decide, start, store
from tests.reports import finding, layouts, precision, report_of, timed


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    start(tmp_path / "project", monkeypatch)


def test_a_finding_shuts_it_unless_it_is_known():
    assert decide() == []
    store("b.json", layouts=[layouts(findings=[finding()])])
    assert "it is wrong" in decide(reports=["*.json"])[0]
    store("b.json", layouts=[layouts(findings=[finding(known="an old fault")])])
    assert decide('reports = ["*.json"]', reports=()) == []


def test_a_registered_operator_needs_a_spec():
    type("Mine", (DistributedOp,), {"__module__": __name__})("Untested")
    (told,) = decide()
    assert told.startswith("no-spec: Untested") and "test_gate.py registers" in told and "add its OpSpec" in told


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
        store(f"part{index}.json", shard=Shard(index, 3.0, "the run"))  # as some JSON tools write numbers
    assert "missing: 2/3" in decide(reports=["part*.json"])[0]
    store("part2.json", shard=Shard(2, 3, "the run"))
    assert decide(reports=["part*.json"]) == []


def test_merging_reports_hides_neither_a_missing_shard_nor_older_code():
    store("old.json", shard=Shard(1, 3, "the run"))
    Path("rules/helper.py").write_text("changed = True")
    store("new.json", shard=Shard(2, 3, "the run"))
    write_report(load_report("old.json", "new.json"), json="both.json")
    stale, shard = decide(reports=["both.json"])
    assert "rules/helper.py" in stale and "missing: 3/3" in shard


def test_its_own_verdict_of_last_time_is_no_jobs_report():
    write_report(gate("a.json", devices="npu"), json="gate.json")
    assert decide(reports=["*.json", "a.json"]) == []
    assert "no such report" in decide(reports=["gate*.json"])[0]
    assert "on npu" in decide(reports=["gate.json"])[0]


def test_a_check_of_which_no_case_ran_does_not_pass_beside_others():
    store(operators=[timed(2, "idle", status="skipped")])
    assert load_report("a.json").passed and "no case of idle was run" in decide()[0]
    cases = [DocumentCase("1", "TEST_SHAPES", "document", 1, "", "", "float16", status="passed", device="npu:0")]
    store(documents=[DocumentCheck("acosh", None, None, cases=cases)], operators=[timed(1)])
    assert decide('operators.acosh = {dtypes = ["fp16"], devices = ["npu"]}\noperators.ring.ranks = [2]') == []
    store(documents=[DocumentCheck("acosh", None, None, cases=cases, unfinished="one needs a card")])
    assert "one needs a card" in decide()[0]


def test_a_report_rests_on_what_its_rule_imports_from_anywhere_in_the_project(monkeypatch):
    for name in ("lib/__init__.py", "lib/sizes.py", "src/shared.py", "venv/site-packages/other.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("")
    for folder in ("src", "venv/site-packages"):
        monkeypatch.syspath_prepend(folder)
    Path("rules/helper.py").write_text("from lib.sizes import N\nimport shared, other, hyper_parallel.mc2")
    store()
    ours = {"rules/scale.py", "rules/helper.py", "lib/__init__.py", "lib/sizes.py", "src/shared.py"}
    assert set(load_report("a.json").to_dict()["sources"]) == {"hyper_parallel/", *ours}


@pytest.mark.parametrize(
    ("text", "loaded"),
    [
        ('importlib.import_module("lib.fast")', "lib/fast.py"),
        ('__import__("impl_fast")', "rules/impl_fast.py"),
        ('import_module(".impl_fast", __package__)', "rules/impl_fast.py"),
        ('import_module(f"impl_{kind}")', "rules/impl_fast.py"),
        ('import_module("lib." + kind)', "lib/fast.py"),
        ('for name in ("impl_fast", "os"):\n    import_module(name)', "rules/impl_fast.py"),
        ('spec_from_file_location("x", Path(__file__).with_name("impl_fast.py"))', "rules/impl_fast.py"),
        ('runpy.run_path(Path(__file__).parents[1] / "lib" / "fast.py")', "lib/fast.py"),
        ('runpy.run_path(f"{HERE}/../lib/fast.py")', "lib/fast.py"),
        ('load("ext", [os.path.join(HERE, "csrc[1]", "k.cpp")])', "rules/csrc[1]/k.cpp"),
    ],
)
def test_a_report_rests_on_what_its_rule_loads_without_an_import_statement(text, loaded):
    for name in (loaded, "rules/unused.py", "rules/below.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("import rules.below" if name == loaded else "")
    Path("rules/helper.py").write_text(f'{text}\nopen(name + ".py")')
    store()
    Path("rules/unused.py").write_text("changed = True")
    assert decide() == []
    for name in [loaded, "rules/below.py"] if loaded.endswith(".py") else [loaded]:
        Path(name).write_text("changed = True")
        assert name in decide()[0]


def test_a_document_rests_on_the_modules_that_it_uses_and_on_its_operators_code():
    used = ["op/test/golden.py", "op/test/kernel.py", "rules/helper.py", "extra.py", "op/op_kernel/k.cpp"]
    used += ["op/op_host/h.cpp", "register.cpp"]
    for name in (*used, "op/test/test_op.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("")
    text = "见 test_op.py\n- NPU_CALL: `kernel.run(x)`\n```python\nfrom rules import helper\nimport os, golden\n```"
    Path("op/test/op-test-cases.md").write_bytes(text.encode("utf-16"))
    found = neighbours(Path("op/test/op-test-cases.md"), DocumentOptions(reference="extra.f"))
    assert sorted(names_of(found)) == sorted(used)


def test_compared_tensors_make_a_report_stale_if_they_differ_and_not_if_they_stayed_behind():
    for name in ("actual.npy", "golden.npy"):
        np.save(name, np.ones(3))
    write_report(compare_files("actual.npy", "golden.npy"), json="a.json")
    Path("actual.npy").unlink()
    assert decide() == []
    np.save("golden.npy", np.zeros(3))
    assert "golden.npy" in decide()[0]


def test_reports_serve_in_another_checkout_even_from_one_of_its_folders(monkeypatch):
    for folder in (".git", "ci"):
        Path(folder).mkdir()
    monkeypatch.chdir("ci")
    write_report(report_of(["../rules/scale.py"], layouts=[layouts()]), json="../b.json")
    monkeypatch.chdir(shutil.copytree("..", "../../other") + "/ci")
    assert decide(reports=["../b.json"]) == []
    assert "in the folder in which that job ran" in decide(reports=["../a.json"])[0]
    Path("../rules/scale.py").write_text(RULE + "changed = True")
    assert "../rules/scale.py" in decide(reports=["../b.json"])[0]


def test_devices_can_be_required():
    assert decide('devices = ["cpu"]') == []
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
    assert "Did you mean Scale?" in decide("[tool.hp-verify.gate.operators.Sclae]\nlines = 1")[0]
    assert "no coverage of lines" in decide("lines = 1")[0]
    assert "data is missing" in decide(coverage=["absent"])[0]
    assert "data is empty" in decide(coverage=[cover("unrelated", [], file="other.py")])[0]
    store(layouts=[], precision=[], operators=[timed(1)])
    assert "no gradient was checked" in decide("operators.ring.gradients = true")[0]
    store(layouts=[layouts()])
    assert "add --mutants" in decide("[tool.hp-verify.gate.operators.Scale]\nmutants = 1")[0]


def test_a_run_of_chosen_cases_meets_no_threshold_but_shows_a_device_used():
    store(only=["tails"])
    assert decide('devices = ["cpu"]') == []
    assert "runs with --case meet no target" in gate("a.json").to_dict()["notes"][-1]
    assert "without --case" in decide('operators.Scale.dtypes = ["bf16"]')[0]


def test_each_rule_of_an_operator_is_held_to_its_thresholds_by_its_best_run():
    settings = "operators.Scale = {layouts = 50, mutants = 90}"
    weak = layouts(mutants=Mutants(1, 0, [Survivor("x", "other.py", 1, "", "")]))
    weak.meshes = [MeshCounts("2", 100, sound=1)]
    store("b.json", layouts=[weak])
    assert decide(settings, ["*.json"]) == []
    weak.rule = "other.py:Scale"
    store("b.json", layouts=[weak])
    too_few, surviving = decide(settings, ["*.json"])
    assert "1 of 100" in too_few and "1 of 2" in surviving


def test_a_rule_of_which_no_mutant_was_made_has_no_score():
    settings = "operators.Scale.mutants = 95"
    store(layouts=[layouts(mutants=Mutants())])
    assert "no mutation score" in decide(settings)[0]
    assert gate("a.json").to_dict()["coverage"]["operators"][0]["mutants"] is None
    store(layouts=[layouts(mutants=Mutants(0, 2))])
    assert decide(settings) == []
    store(layouts=[layouts(mutants=Mutants(0, 0, [Survivor("x", "rules/scale.py", 1, "", "")]))])
    assert decide(f'{settings}\nequivalent-mutants.x = "it changes nothing"') == []


def test_what_several_operators_miss_alike_is_told_once():
    store(layouts=[layouts(), layouts("Scatter")], precision=[])
    (told,) = decide('operators."Sca*".gradients = false\noperators."S*".layouts = 60\noperators."*".layouts = 60')
    assert told.startswith("threshold: Scale") and told.endswith("Also: Scatter.")


def test_a_rule_that_refuses_everything_has_covered_nothing():
    refusing = layouts(findings=[finding(known="not written yet")])
    refusing.meshes = [MeshCounts("2", 100, refused=100)]
    store(layouts=[refusing])
    assert "0 of 100" in decide("operators.Scale.layouts = 1")[0]


def test_an_equivalent_mutant_is_set_aside_with_its_reason():
    settings = "operators.Scale.mutants = 100\n[tool.hp-verify.gate.equivalent-mutants]\n'scale.py:rule: 1 -> 0' = "
    assert decide(f"{settings}'any number will do'") == []
    with pytest.raises(UsageError, match="each with its reason"):
        decide(f"{settings}''")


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
        ("[tool.hp-verify.gate]\nlines = true", "must be a number from 0 to 100"),
        ("[hp-verify.gate]\nlines = 95", "is not read"),
        ("[tools.hp-verify.gate]\nlines = 95", "is not read"),
        ("[tool.hyper-parallel-verify.gate]\nlines = 95", "is not read"),
        ("[tool]\nhp-verify = 1", "must be a table"),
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


def test_other_tools_tables_are_left_alone():
    Path("pyproject.toml").write_text("[tool.py-verify]\nstrict = true\n[tool.other.gate]\n[project]\nname = 'a'")
    assert gate("a.json").passed and "lists no targets" in gate("a.json").to_dict()["notes"][0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reports": []}, "name the reports"),
        ({"devices": ["gpu"]}, "one of cpu, cuda, npu"),
        ({"cobertura": "c.xml"}, "need coverage data"),
        ({"config": "absent.toml"}, "no such file"),
        ({"config": "rules/helper.py"}, r"has no \[tool.hp-verify.gate\]"),
        ({"config": "gbk.toml"}, "save it as UTF-8"),
        ({"reports": ["rules"]}, "cannot be read"),
    ],
)
def test_bad_usage_is_an_error(options, words):
    Path("gbk.toml").write_bytes("[tool.hp-verify.gate]\n\n# 门禁".encode("gbk"))
    with pytest.raises(UsageError, match=words):
        gate(**{"reports": ["a.json"], **options})

"""Each gate failure, and that the gate passes once its cause is gone."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel import DistributedOp
from hyper_parallel.verify import UsageError, compare_files, gate, load_report, write_report
from hyper_parallel.verify.results import KnownFinding, LayerResult, MeshCounts
from hyper_parallel.verify.results.documents import DocumentCase, DocumentCheck
from hyper_parallel.verify.results.layouts import Mutants, Survivor
from hyper_parallel.verify.results.report import Shard
from tests.gate_project import RULE, TRUE, cover, decide, git, start, store
from tests.reports import finding, layouts, precision, report_of, timed


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    start(tmp_path / "project", monkeypatch)


def test_a_finding_fails_it_unless_it_is_known():
    assert decide() == []
    store("b.json", layouts=[layouts(findings=[finding()])])
    assert "it is wrong" in decide(reports=["*.json"])[0]
    store("b.json", layouts=[layouts(findings=[finding(known="an old fault")])])
    assert decide('reports = ["*.json"]', reports=()) == []


def test_a_registered_operator_needs_a_spec():
    type("Mine", (DistributedOp,), {"__module__": __name__})("Untested")
    (told,) = decide()
    assert told.startswith("no-spec: Untested") and "test_gate.py registers" in told and "add its OpSpec" in told


def test_a_missing_or_empty_report_fails_it():
    Path("blank.json").write_text("\n")
    Path("idle.json").write_text(json.dumps(report_of().to_dict() | {"findings": []}))  # as the first release wrote it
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
    (told,) = decide('targets = ["rules"]')
    assert told.startswith("not-checked: idle") and gate("a.json").verdict == "INCOMPLETE"
    cases = [DocumentCase("1", "TEST_SHAPES", "document", 1, "", "", "float16", status="passed", device="npu:0")]
    document = DocumentCheck("acosh", None, None, cases=cases)
    document.account.passed("--case=1")
    store(documents=[document], operators=[timed(1)])
    assert decide('operators.acosh = {dtypes = ["fp16"], devices = ["npu"]}\noperators.ring.ranks = [2]') == []


def test_known_findings_of_version_1_ask_for_their_upgrade():
    store(outdated_known={"known.json": "hp-verify run --write-known known.json"})
    result = gate("a.json")
    assert (result.verdict, result.to_dict()["verdict"]) == ("INCOMPLETE", "INCOMPLETE")
    assert [(each.op, each.reproduce) for each in result.findings] == [
        ("known.json", "hp-verify run --write-known known.json")
    ]


def test_whatever_a_job_warned_of_reaches_the_summary():
    checks = [layouts(warnings=["the values are so small"])]
    more = {"notes": ["a class was left out"], "not_replayed": {"mean": "it has no spec"}}
    store("b.json", layouts=checks, stale=[KnownFinding("layouts/Scale#mended", "old")], **more)
    write_report(gate(["a.json", "b.json"]), markdown="summary.md")
    summary = Path("summary.md").read_text()
    assert all(words in summary for words in ("so small", "a class was left out", "it has no spec", "mended"))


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


def test_a_familys_name_stands_for_its_operators():
    store(layouts=[layouts(), layouts("AllGatherMatmul")])
    (told,) = decide("operators.mc2.layouts = 60")
    assert told.startswith("threshold: AllGatherMatmul") and "Scale" not in told


def test_a_threshold_is_not_met_by_an_absence():
    assert "Did you mean Scale?" in decide("[tool.hp-verify.gate.operators.Sclae]\nlines = 1")[0]
    assert "no coverage of lines" in decide("lines = 1")[0]
    assert "data is missing" in decide(coverage=["absent"])[0]
    assert "data is empty" in decide(coverage=[cover("unrelated", [], file="other.py")])[0]
    store(layouts=[], precision=[], operators=[timed(1)])
    assert "no gradient was checked" in decide("operators.ring.gradients = true")[0]
    store(layouts=[layouts()])
    assert "add --mutants" in decide("[tool.hp-verify.gate.operators.Scale]\nmutants = 1")[0]


def test_a_run_of_chosen_cases_meets_no_threshold_and_no_device():
    store(only=["tails"])
    assert "a required device was not used" in decide('devices = ["cpu"]')[0]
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
    assert "no report has its layouts" in decide("operators.Scale.layouts = 1")[0]
    assert "no case of it was accepted" in decide('targets = ["rules"]')[0]


def on_one_rank():
    rule, kernel, timing = layouts(), precision(), timed(1, "Scale")
    rule.meshes = [MeshCounts(mesh, 100, sound=100, gradients=9) for mesh in ("1", "1x1")]
    kernel.layers[0].ranks = kernel.layers[1].ranks = timing.ranks = 1
    return {"layouts": [rule], "precision": [kernel], "operators": [timing]}


@pytest.mark.parametrize("section", ["layouts", "precision", "operators"])
@pytest.mark.parametrize("settings", ['targets = ["rules"]', "operators.Scale.layouts = 0", 'devices = ["cpu"]'])
def test_evidence_from_one_rank_meets_nothing(section, settings):
    store("b.json")
    store(**{"layouts": [], "precision": [], section: on_one_rank()[section]})
    (told,) = decide(settings)
    assert told.startswith("untested") and "rank" in told
    assert decide(settings, ["*.json"]) == []


def test_one_rank_adds_nothing_to_a_run_on_more():
    rule, kernel = layouts(), precision()
    rule.meshes = [MeshCounts("1", 900, sound=900, gradients=9), MeshCounts("2", 100, sound=10)]
    kernel.layers.append(LayerResult("fused", 1, "fp16", "passed"))
    store(layouts=[rule], precision=[kernel])
    told = decide('operators.Scale = {layouts = 50, gradients = true, dtypes = ["fp16"], ranks = [1, 2]}')
    assert [words in each for words, each in zip(("10 of 100", "no gradient", "not on fp16"), told, strict=True)] == [
        True
    ] * 3


def test_a_target_whose_cases_all_fail_as_known_is_let_through_and_meets_no_device():
    kernel = precision(status="failed")
    kernel.findings = [finding(known="it waits for a driver")]
    store(layouts=[], precision=[kernel])
    assert decide('targets = ["rules"]') == []
    assert "a required device" in decide('devices = ["cpu"]')[0]


KERNEL = "IMPLEMENTS = 'all_reduce'\ndef custom_op(x, *, group): ...\n"
DOCUMENT = "- NPU_CALL: `x + 1`\n- CPU_REF: `x + 1`\n\n```python\nTEST_SHAPES = [(4, 4)]\n```\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("deep/double-test-cases.md", ""),
        ("cases.MARKDOWN", DOCUMENT),
        ("K.PY", KERNEL),
        ("test_kernel.py", "try:\n    import mindspore\nfinally:\n    " + KERNEL.replace("\ndef", "\n    def")),
        ("timed.py", "from shapes import make_cases\ndef build_plan(context): ..."),
        ("for_torch.py", "@register_sharding(aten.neg.default)\ndef strategies(x): ..."),
    ],
)
@pytest.mark.parametrize("targets", ["rules", "rules/**/*.*", "rules/**"])
def test_every_kind_of_target_is_noticed_even_behind_a_link(name, text, targets):
    path = Path("vendor", name)
    path.parent.mkdir(parents=True)
    path.write_text(text)
    for link, to in (("rules/vendor", "../vendor"), ("vendor/back", "../rules"), ("vendor/up", ".."), ("rules/x", "x")):
        Path(link).symlink_to(to)
    write_report(report_of([path], layouts=[layouts("other")]), json="b.json")  # to be imported is not enough
    (told,) = decide(f'targets = ["{targets}"]', ["*.json"])
    assert told.startswith(f"untested: {path}")


def test_prose_and_written_reports_under_targets_are_no_targets():
    Path("rules/README.md").write_text("Put a TEST_SHAPES table in each case document.")
    Path("rules/double_precision_report.md").write_text(DOCUMENT)
    assert decide('targets = ["rules"]') == []


def test_a_build_product_that_stayed_with_its_job_is_noted_and_one_that_differs_is_stale():
    git("init", "-q")
    Path(".gitignore").write_text("*.so")
    Path("k.so").write_bytes(b"\0\r\n")
    write_report(report_of(["k.so"], layouts=[layouts()]), json="a.json")
    Path("k.so").write_bytes(b"\0\n")
    assert "k.so" in decide()[0]
    Path("k.so").unlink()
    assert decide() == [] and "k.so" in gate("a.json").to_dict()["notes"][-1]


@pytest.mark.parametrize("scored", [True, False])
def test_an_equivalent_mutant_that_no_longer_exists_is_reported(scored):
    store(**({} if scored else {"layouts": [layouts("other")]}))
    names = ["scale.py:rule: 1 -> 0", "scale.py:rule: 7 -> 8", "renamed.py:rule: 1 -> 0"]
    assert decide("".join(f"equivalent-mutants.'{name}' = 'no matter'\n" for name in names)) == []
    notes = " ".join(gate("a.json").to_dict()["notes"])
    assert [f'"{name}" no longer exists' in notes for name in names] == [False, True, True]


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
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
        ({"reports": ["rules"]}, "cannot be read"),
    ],
)
def test_bad_usage_is_an_error(options, words):
    with pytest.raises(UsageError, match=words):
        gate(**{"reports": ["a.json"], **options})

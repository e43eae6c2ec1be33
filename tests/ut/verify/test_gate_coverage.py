"""How the gate reads coverage data: from other checkouts, of other code, and against a change."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from coverage import CoverageData
from typer.testing import CliRunner

from hyper_parallel.verify import UsageError, gate, load_report, write_report
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.files.fingerprints import PACKAGE
from tests.gate_project import FALSE, RULE, TRUE, commit, cover, decide, git, start, store


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    start(tmp_path / "checkout" / "project", monkeypatch)


def stamp(name):
    CliRunner().invoke(app, ["stamp", name], catch_exceptions=False)
    return name


def edit(text):
    Path("rules/scale.py").write_text(text)
    store()


def test_coverage_of_jobs_is_merged_and_files_that_never_ran_count():
    settings, data = 'lines = 100\nbranches = 100\nsource = ["rules"]', [cover("one", TRUE), cover("two", FALSE, "C:")]
    assert len(decide(settings, coverage=data[:1])) == 2 and decide(settings, coverage=data) == []
    Path("rules/idle.py").write_text("a = 1\nb = 2\n")
    assert "rules/idle.py: 1-2" in decide(settings, coverage=data)[0]
    Path(".coveragerc").write_text("[report]\nomit = */idle.py")
    assert decide(settings, coverage=data) == []


def test_the_layer_is_no_part_of_a_users_total():
    cover("one", [], PACKAGE, "__init__.py")
    cover("one", [], PACKAGE.parent, "_hp_verify/clash.py")
    assert gate("a.json", coverage=cover("one", TRUE)).to_dict()["coverage"]["total"]["lines"] == [4, 5]


def test_stamped_data_is_stale_after_any_edit_and_serves_in_another_checkout(monkeypatch):
    cover("one", [], PACKAGE, "mc2/clipping.py")
    data = [stamp(cover("one", TRUE + FALSE, Path.cwd()))]
    monkeypatch.chdir(shutil.copytree(".", "../other"))
    Path("rules/scale.py").write_bytes(RULE.replace("\n", "\r\n").encode())
    assert decide('lines = 100\ntargets = ["rules"]', coverage=data) == []
    assert gate("a.json", coverage=data).to_dict()["notes"] == []
    edit(RULE.replace("if x", "if not x"))
    (told,) = decide("lines = 100", coverage=data)
    assert told.startswith("stale-report: one") and "rules/scale.py" in told


@pytest.mark.parametrize("name", ["tests/test_scale.py", "tests/deep/scale_test.py", "conftest.py"])
def test_stamped_data_is_stale_once_a_test_is_gone_that_may_have_made_it(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("")
    commit()
    Path("test_of_this_job_alone.py").write_text("")
    data = [stamp(cover("one", TRUE, Path.cwd()))]
    Path("test_of_this_job_alone.py").unlink()
    assert decide(coverage=data) == []
    Path(name).unlink()
    (told,) = decide(coverage=data)
    assert told.startswith("stale-report: one") and name in told


def test_stamping_again_does_not_make_old_data_new():
    stamp(cover("one", TRUE, Path.cwd()))
    edit(RULE.replace("if x", "if not x"))
    assert decide(coverage=[stamp("one")])[0].startswith("stale-report")


def test_stamped_data_gives_no_credit_for_a_copy_elsewhere():
    cover("one", FALSE, "/a/copy")
    assert "4 of 5" in decide("lines = 100", coverage=[stamp(cover("one", TRUE, Path.cwd()))])[0]


def test_undated_data_is_noted_and_is_stale_once_its_lines_are_no_code():
    data = [cover("one", TRUE + FALSE)]
    assert "run `hp-verify stamp`" in gate("a.json", coverage=data).to_dict()["notes"][-1]
    edit('import helper\ntext = f"""\n# {helper}\n\n"""\n')
    assert decide(coverage=data) == []
    for text in (RULE.replace("    if", "    # why\n    if"), "import helper\n"):
        edit(text)
        assert decide(coverage=data)[0].startswith("stale-report: one")


def test_a_changed_file_outside_the_project_does_not_date_the_data(tmp_path):
    (tmp_path / "scratch.py").write_text("# written again by a test\n")
    cover("one", TRUE + FALSE, tmp_path, "scratch.py")
    data = [cover("one", TRUE + FALSE, Path.cwd())]
    assert decide(coverage=data) == []
    assert decide(coverage=[stamp("one")]) == []


def test_a_longer_copy_of_a_file_neither_counts_nor_alarms():
    cover("one", [*FALSE, (5, 40)], "/a/copy")
    (told,) = decide("lines = 100", coverage=[cover("one", TRUE)])
    assert "4 of 5" in told


def test_data_without_branches_serves_for_lines_alone():
    data = CoverageData("lines")
    data.add_lines({"rules/scale.py": range(1, 6)})
    assert decide("lines = 100", coverage=[stamp("lines")]) == []
    assert "no coverage of branches" in decide("branches = 1", coverage=["lines"])[0]
    with pytest.raises(UsageError, match="one has branches and lines has none"):
        decide(coverage=["lines", cover("one", TRUE)])


def test_each_jobs_data_must_have_something():
    Path("blank").touch()
    for name in ("blank", cover("unrelated", [], file="other.py")):
        (told,) = decide(coverage=[cover("one", TRUE), name])
        assert told.startswith(f"missing-report: {name}")


def test_what_cannot_be_used_is_an_error():
    Path("empty").mkdir()
    for attempt, words in (
        (lambda: decide(coverage=["a.json"]), "coverage data cannot be used"),
        (lambda: decide('source = ["absent"]', coverage=[cover("one", TRUE)]), "does not exist"),
        (lambda: decide('source = ["empty"]', coverage=["one"]), "has no Python"),
        (lambda: stamp("absent"), "no such file"),
        (lambda: stamp("one"), "in the job that measured"),
    ):
        with pytest.raises(UsageError, match=words):
            attempt()


def test_changed_lines_must_be_covered(monkeypatch):
    edit(RULE.replace("return 2", "return 3"))
    commit()
    git("config", "diff.noprefix", "true")
    Path("rules/scale.py").write_bytes(RULE.replace("\n", "\r\n").encode())
    store()
    (told,) = decide(coverage=[cover("one", TRUE)], compare_branch="main")
    assert "rules/scale.py: 5" in told and "0 of 1" in told
    assert decide('compare-branch = "main"', coverage=["one"]) == [told]
    assert decide('changed-lines = 100\ncompare-branch = "main"', coverage=[cover("two", FALSE)]) == []
    with pytest.raises(UsageError, match="changes against absent cannot be found"):
        decide(coverage=["one"], compare_branch="absent")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(UsageError, match="without git"):
        decide(coverage=["one"], compare_branch="main")


def test_a_change_inside_a_long_statement_counts_and_a_comment_does_not():
    long = RULE.replace("return 2", "return (\n        # why\n        2\n    )")
    edit(long)
    commit()
    edit(long.replace("why", "because"))
    assert decide(coverage=[cover("one", TRUE)], compare_branch="main") == []
    edit(long.replace("  2", "  3"))
    git("checkout", "-qb", "topic")
    git("commit", "-qam", "Change")
    assert "rules/scale.py: 5" in decide(coverage=["one"], compare_branch="main")[0]


@pytest.mark.parametrize("settings", ['source = ["rules"]', 'targets = ["rules/*.py"]'])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_new_file_that_never_ran_is_a_change_in_any_folder_of_a_checkout(settings, tracked):
    commit("..")
    Path("rules/新 rule.py").write_text("a = 1\n")
    if tracked:
        git("add", "rules")
    assert "rules/新 rule.py: 1" in decide(settings, coverage=[cover("one", TRUE)], compare_branch="main")[-1]


def test_it_writes_cobertura_and_pages_that_the_report_links_to():
    result = gate(["a.json"], coverage=[cover("one", TRUE)], cobertura="out/c.xml", coverage_html="out/pages")
    write_report(result, html="out/index.html", json="out/gate.json")
    assert ElementTree.parse("out/c.xml").find(".//class").attrib["filename"] == "rules/scale.py"
    page = Path(load_report("out/gate.json").to_dict()["coverage"]["pages"]["Scale"])
    assert "rules" in page.read_text() and f'href="./pages/{page.name}"' in Path("out/index.html").read_text()

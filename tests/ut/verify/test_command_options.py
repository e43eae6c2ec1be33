"""Commands and their options, in this process."""

import os
import shlex

import numpy as np
import pytest
from typer.testing import CliRunner

from hyper_parallel.verify import UsageError, check_layouts, check_precision, load_report, write_report
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.ranks import ForkServer


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda words: CliRunner().invoke(app, shlex.split(words), catch_exceptions=False)


def test_scaffold_prints_a_command_that_passes(command):
    told = command("scaffold scaled --dir 'new rules'").stdout.splitlines()
    assert shlex.split(told[2])[0] == "pytest" and told[1].startswith("  hp-verify layouts 'new rules/")
    assert command(told[1].removeprefix("  hp-verify") + " --mesh 2 --effort 0.02 --jobs 0").exit_code == 0


def test_scaffold_of_a_document_prints_the_files_that_it_wrote(command, tmp_path):
    ForkServer.shared()
    _, *told = command("scaffold exp-test-cases.md --call 'x.exp()' --reference 'x.double().exp()'").stdout.splitlines()
    (tester, test), (runner, script) = map(shlex.split, told)
    assert (tester, runner) == ("pytest", "python") and set(tmp_path.glob("*.py")) == {
        tmp_path / test,
        tmp_path / script,
    }


def test_scripts_are_written_for_the_findings_on_another_host(command, tmp_path):
    done = command("layouts embedding --host torch --case 2/5/even/_/tp,_/_,_ --jobs 0 --scripts shown")
    (script,) = (tmp_path / "shown").iterdir()
    assert done.exit_code == 1 and script.name in done.stdout and "compare('gradient'" in script.read_text()


def test_compare_may_replace_a_file_that_is_none_of_its_inputs(command, tmp_path):
    np.save("a.npy", np.ones(3))
    (tmp_path / "report.txt").write_text("old")
    assert command("compare a.npy a.npy --markdown report.txt").exit_code == 0
    assert "PASSED" in (tmp_path / "report.txt").read_text().upper()


def test_a_negative_number_of_jobs_is_refused(command):
    with pytest.raises(UsageError, match="--jobs must be 0 or more, not -1"):
        command("layouts neg --jobs -1")


def test_shards_divide_the_targets_and_name_the_same_run():
    runs = set()
    for host in (None, "torch"):
        names, options = ["neg", "abs", "sin"], {"meshes": ["2"], "effort": 0.005, "host": host}
        first, second = (check_layouts(names, shard=f"{part}/2", **options) for part in (1, 2))
        assert [[check.op for check in each.layouts] for each in (first, second)] == [["neg", "sin"], ["abs"]]
        assert first.shard.of == second.shard.of != check_layouts(names[:2], shard="1/2", **options).shard.of
        runs.add(first.shard.of)
    assert len(runs) == 2


def test_reports_of_other_seeds_merge_with_a_note_and_a_huge_one_is_not_read(tmp_path):
    paths = [tmp_path / "0.json", tmp_path / "7.json"]
    for path in paths:
        write_report(check_layouts(["neg"], cases=["2/0/even/_/tp,_"], seed=int(path.stem)), json=path)
    assert "The jobs had the seeds 0, 7" in load_report(*paths).to_dict()["notes"]
    os.truncate(paths[0], (512 << 20) + 1)
    with pytest.raises(UsageError, match="larger than 512 MB"):
        load_report(*paths)


def test_an_unused_as_is_pointed_out():
    report = check_layouts(["neg"], operator="abs", cases=["2/0/even/_/tp,_"])
    assert report.layouts[0].op == "neg" and report.notes[0].startswith("--as abs was not used")


@pytest.mark.parametrize(
    ("check", "targets", "options", "told"),
    [
        (check_layouts, ["neg"], {"mutants": True, "host": "torch"}, "--mutants is for a whole rule"),
        (check_layouts, ["neg"], {"shard": "1/2", "host": "torch"}, "2 shards need at least as many targets"),
        (check_layouts, ["neg"], {"cases": ["2/0/even/_/plain"]}, "is not a case of neg"),
        (check_precision, ["AllGather"], {"call": "x"}, "are for a case document, or for no target"),
        (check_precision, ["AllGather"], {"backend": "tpu"}, "the back end must be one of portable"),
        (check_precision, ["AllGather"], {"backend": "triton"}, "AllGather has no triton kernel"),
    ],
)
def test_options_that_do_not_go_together(check, targets, options, told):
    ForkServer.shared()
    with pytest.raises(UsageError, match=told):
        check(targets, **options)


@pytest.mark.parametrize(("specs", "told"), [("[]", "and not empty"), ("[3]", "holds 3, which is no spec")])
def test_pytest_refuses_a_list_of_specs_that_would_test_nothing(write, capsys, specs, told):
    module = write(f"HP_SPECS = {specs}", f"test_specs_{len(specs)}.py")
    status = pytest.main([str(module), "--import-mode=importlib", "-p", "no:cacheprovider", "--collect-only"])
    assert status == pytest.ExitCode.INTERRUPTED and told in capsys.readouterr().out

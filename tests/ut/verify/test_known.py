"""Known findings: old faults are shown, new ones fail, and mended ones are reported."""

import copy
import json

import pytest
import torch
from typer.testing import CliRunner

from hyper_parallel.verify import UsageError, accept_known, assert_rule, check_layouts, write_known
from hyper_parallel.verify.commands.cli import app
from hyper_parallel.verify.results import Finding, PrecisionCheck, Report
from hyper_parallel.verify.results.precision import LayerResult

RULE = """
from hyper_parallel import DistributedOp

class Cumsum(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        if any(layouts[0].partial):
            raise (ValueError if {refuse_pieces} else KeyError)("no pieces")
        if {refuse_shards} and set(layouts[0].tensor_map) != {{-1}}:
            raise ValueError("no shards")
        return layouts[0]

Cumsum("cumsum")
"""
QUICK = {"meshes": ["2"], "effort": 0.2}


@pytest.fixture
def rule(write):
    return lambda pieces, shards: write(RULE.format(refuse_pieces=not pieces, refuse_shards=not shards))


@pytest.fixture
def known(tmp_path):
    return tmp_path / "known.json"


def identities(report):
    return sorted(finding["id"] for finding in report.to_dict()["findings"])


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def kernel_report(*titles, kernel="/some/folder/kernel.py"):
    check = PrecisionCheck("AllGatherMatmul", kernel, "cpu", "gloo")
    check.layers = [LayerResult("fused", 2, "fp32", "failed")]
    check.findings = [Finding.tell(check.op, "race", None, title, {}, "") for title in titles]
    return Report(0, {}, precision=[check])


def test_a_code_base_adopts_the_verifier_and_then_mends_a_fault(rule, known):
    def run(path, *words):
        return command("layouts", path, "--mesh=2", "--effort=0.2", "--jobs=0", *words)

    first = run(rule(pieces=False, shards=True), "--write-known", known)
    assert first.exit_code == 0 and "PASSED (1 known)" in first.output
    content = json.loads(known.read_text())
    assert content["version"] == 2 and len(content["findings"]) == 1
    content["findings"][0]["reason"] = "we never [shard] it"
    known.write_text(json.dumps(content))

    worse = run(rule(pieces=True, shards=True), "--known", known, "--seed=5")
    assert worse.exit_code == 1 and "FAILED: 1 new finding (1 known)" in worse.output
    assert "we never [shard] it" in worse.output

    mended = run(rule(pieces=False, shards=False), "--known", known, "--json", known.with_name("out.json"))
    assert mended.exit_code == 0 and f"Stale {content['findings'][0]['id']}" in mended.output
    assert json.loads(known.with_name("out.json").read_text())["stale"][0]["reason"] == "we never [shard] it"


def test_identities_depend_on_neither_the_seed_nor_the_mesh_nor_the_folder(rule, tmp_path):
    path = rule(pieces=True, shards=True)
    moved = tmp_path / "elsewhere" / path.name
    moved.parent.mkdir()
    moved.write_text("# lines move too\n" + path.read_text())
    first = identities(check_layouts([path], **QUICK))
    assert len(set(first)) == 2
    assert identities(check_layouts([moved], seed=11, meshes=["3"], effort=0.2)) == first


def test_assert_rule_fails_only_for_new_findings(rule, known):
    write_known(check_layouts([rule(pieces=False, shards=True)], **QUICK), known)
    assert_rule(rule(pieces=False, shards=True), known=known, **QUICK)
    with pytest.raises(AssertionError, match="KeyError"):
        assert_rule(rule(pieces=True, shards=True), known=known, **QUICK)


def test_compare_takes_known_findings(tmp_path, known):
    torch.save({"a": torch.ones(3), "b": torch.ones(3)}, tmp_path / "golden.pt")
    for wrong, flag, status in (("a", "--write-known", 0), ("a", "--known", 0), ("b", "--known", 1)):
        torch.save({name: torch.ones(3) + (name == wrong) for name in "ab"}, tmp_path / "actual.pt")
        assert command("compare", tmp_path / "actual.pt", tmp_path / "golden.pt", flag, known).exit_code == status


def test_an_entry_accepts_only_as_many_findings_as_it_counts(known):
    write_known(kernel_report("rank 0 races", "rank 3 races"), known)
    assert [entry["count"] for entry in json.loads(known.read_text())["findings"]] == [2]
    assert accept_known(kernel_report("rank 1 races", "rank 2 races", kernel="other/kernel.py"), known).passed
    assert len(accept_known(kernel_report(*["rank 1 races"] * 3), known).new_findings) == 1
    assert not accept_known(kernel_report("rank 1 races", kernel="second.py"), known).passed


def test_entries_about_other_subjects_are_kept_and_are_not_stale(known):
    write_known(kernel_report("a race"), known)
    known.write_text(known.read_text().replace("it was there", "my reason"))
    report = write_known(kernel_report("a race", kernel="second.py"), known)
    assert report.stale == [] and "1 known findings are about what this run did not check" in report.notes
    assert [entry["reason"][:9] for entry in json.loads(known.read_text())["findings"]] == ["my reason", "it was th"]


def test_a_run_that_checked_nothing_is_not_excused_by_a_known_fault(known):
    write_known(kernel_report("a race"), known)
    assert accept_known(kernel_report(), known).verdict == "INCOMPLETE"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(known, encoding):
    report = kernel_report("a race")
    write_known(copy.deepcopy(report), known)
    known.write_bytes(known.read_text().replace("it was", "已知").replace("\n", "\r\n").encode(encoding))
    assert accept_known(report, known).passed and report.findings[0].known.startswith("已知")


def listing(*entries):
    return json.dumps({"version": 1, "findings": entries})


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('{"schema": 1, "findings": []}', "no list of known findings"),
        ('{"version": 3, "findings": []}', "format version 3"),
        (listing({"reason": "r"}), 'entry 1 needs an "id"'),
        (listing({"id": "a#b", "reason": " "}), 'needs a "reason"'),
        (listing({"id": "a#b", "reason": "r", "cont": 2}), "the field 'cont'"),
        (listing({"id": "a#b", "reason": "r", "count": 0}), "whole number"),
        (listing(*[{"id": "a#b", "reason": "r"}] * 2), "2 times"),
        (" " * (5 << 20), "larger than 4 MB"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file_is_refused_with_its_cause(known, text, cause):
    known.write_text(text)
    with pytest.raises(UsageError, match=cause):
        accept_known(kernel_report(), known)


def test_the_commands_guard_the_file(known, write):
    other = write("x = 1")
    for words, cause in [
        (["--known", known], "--write-known writes the first"),
        (["--write-known", other], "is not JSON"),
        (["--known", known, "--json", known], "would overwrite"),
        (["--known", known, "--write-known", other], "different files"),
        (["--scripts", known], "add --host"),
    ]:
        assert cause in str(command("layouts", "mm", *words).exception)
    assert other.read_text() == "x = 1"

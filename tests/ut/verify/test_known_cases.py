"""A known finding excuses the failures that it recorded, and no others."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyper_parallel.verify import UsageError, accept_known, check_layouts, gate, write_known, write_report
from hyper_parallel.verify.gating.known.packing import packed, unpacked

RULE = """
import time
import torch
from hyper_parallel import DistributedOp, distributed_operator
from hyper_parallel.verify import OpSpec, Sample, tensor

@distributed_operator("centre")
def centre(x):
    return {kernel}

class Centre(DistributedOp):
    def infer_layout(self, layouts, extra_args):
        (x,) = layouts
        rows, columns, depth = (axis != -1 for axis in x.tensor_map)
        {first}
        if any(x.partial) or {refuses}:
            raise ValueError("no")
        return x

Centre("centre")
SPEC = OpSpec("centre", lambda x: {golden}, [Sample(tensor("a b c"))], call=centre)
"""
CENTRED = "x - x.mean((1, 2), keepdim=True)"
# Sharded columns are the known fault.
USUAL = {"kernel": CENTRED, "golden": CENTRED, "refuses": "depth", "first": ""}


@pytest.fixture
def run(write):
    def run(name="rule.py", *, options=(), **changes):
        path = write(RULE.format(**USUAL | changes), name)
        return check_layouts([path], **{"meshes": ["2"], "effort": 0.1, **dict(options)})

    return run


@pytest.fixture
def known(tmp_path, run):
    assert write_known(run(), tmp_path / "known.json").passed
    return tmp_path / "known.json"


@pytest.mark.parametrize(
    "changes, before",
    [
        ({"refuses": "False"}, "it passed"),
        ({"kernel": "x * 0"}, "it passed"),
        ({"kernel": f"({CENTRED}) * (x.shape[1] == 3)", "refuses": "depth or rows"}, "it "),
    ],
    ids=["a refused case", "a sound case", "other values"],
)
def test_the_same_cause_in_other_cases_is_new(run, known, changes, before):
    report = accept_known(run(**changes), known)
    (listed,) = json.loads(known.read_text())["findings"]
    (finding,) = [each for each in report.to_dict()["findings"] if each["id"] == listed["id"]]
    assert report.verdict == "FAILED" and not finding["known"] and finding["details"]["before"].startswith(before)
    assert finding["reproduce"].endswith(finding["details"]["case"])


def test_a_case_that_fails_in_another_way_is_new(run, tmp_path):
    def crashing(error):
        return run(first=f"assert not columns, {error!r}")

    write_known(crashing("not there yet"), tmp_path / "known.json")
    assert accept_known(crashing("not there yet"), tmp_path / "known.json").passed
    (finding,) = accept_known(crashing("out of step"), tmp_path / "known.json").new_findings
    assert "not there yet" in finding.details["before"] and "out of step" in finding.details["now"]


def test_a_refusal_stands_for_every_size(run, tmp_path):
    golden = "x - x.sum(1, keepdim=True) + x.shape[2] % 2"
    write_known(run(kernel=golden, golden=golden, refuses="depth"), tmp_path / "known.json")
    report = run(kernel=golden, golden=golden, refuses="False", options={"cases": ["2/0/unit/_/_,_,tp"]})
    assert accept_known(report, tmp_path / "known.json").new_findings[0].details["before"] == "it passed"


def test_another_file_of_the_same_name_is_not_excused(run, known, tmp_path):
    (tmp_path / "other").mkdir()
    assert not accept_known(run("other/rule.py"), known).passed
    write_known(run("other/rule.py"), known)
    assert [entry["file"] for entry in json.loads(known.read_text())["findings"]] == ["other/rule.py", "rule.py"]
    assert accept_known(run(), known).passed


@pytest.mark.parametrize("options", [{"seed": 7}, {"meshes": ["3", "2x2"]}, {"effort": 0.01}, {"effort": 1}])
def test_cases_that_had_not_run_are_accepted_for_the_same_cause_only(run, known, options):
    assert accept_known(run(options=options), known).passed
    assert not accept_known(run(options=options, first="assert not rows"), known).passed


def test_a_fault_that_has_spread_is_new_under_any_seed(run, known):
    assert not accept_known(run(refuses="False", options={"seed": 7}), known).passed


def test_the_file_is_the_same_whichever_seed_writes_it(run, tmp_path):
    for seed in (0, 3):
        write_known(run(options={"seed": seed, "meshes": ["2x2x2"], "effort": 0.03}), tmp_path / f"{seed}.json")
    assert (tmp_path / "0.json").read_text() == (tmp_path / "3.json").read_text()


def test_a_known_hang_stops_no_other_case(run, tmp_path):
    hangs = {"first": "rows and time.sleep(30)", "options": {"timeout": 1}}
    assert write_known(run(**hangs, refuses="depth or columns"), tmp_path / "known.json").passed
    report = accept_known(run(**hangs), tmp_path / "known.json")
    assert [each.kind for each in report.new_findings] == ["wrong-layout"]


def test_a_hole_can_be_accepted_and_cannot_grow(run, tmp_path):
    right = {"refuses": "depth or columns"}
    broken = right | {"golden": f"{CENTRED} if len(x) != 5 else typo"}
    assert run(**broken).verdict == "INCOMPLETE" and write_known(run(**broken), tmp_path / "known.json").passed
    assert accept_known(
        run(**right, golden=f"{CENTRED} if len(x) == 2 else typo"), tmp_path / "known.json"
    ).new_findings


def test_stale_is_said_only_once_every_case_of_an_entry_has_passed(run, known):
    mended = {"refuses": "depth or columns"}
    for options in ({"cases": ["2/0/even/_/tp,_,_"]}, {"cases": ["2/0/even/_/_,tp,_"]}, {"meshes": ["3"]}):
        assert not accept_known(run(**mended, options=options), known).stale
    assert len(accept_known(run(**mended, options={"effort": 0.001}), known).stale) == 1


def test_a_version_1_entry_excuses_its_cause_until_one_run_upgrades_it(run, known, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (entry,) = json.loads(known.read_text())["findings"]
    elsewhere = {"id": "precision/k.py/Op#crash", "reason": "another job's", "count": 2}
    known.write_text(json.dumps({"version": 1, "findings": [{"id": entry["id"], "reason": "mine"}, elsewhere]}))
    old = accept_known(run(refuses="False"), known)
    write_report(old, json="report.json")
    (asked,) = gate(["report.json"]).to_dict()["findings"][1:]
    assert old.passed and asked["kind"] == "not-checked" and "--write-known" in asked["reproduce"]

    assert not write_known(run(), known).outdated_known
    upgraded, kept = json.loads(known.read_text())["findings"]
    assert (upgraded["reason"], upgraded["cases"], kept) == ("mine", entry["cases"], elsewhere)
    assert not accept_known(run(refuses="False"), known).passed


@pytest.mark.parametrize("damage", [lambda line: line[:-20], lambda line: "", lambda line: 5, None])
def test_a_damaged_record_is_refused(run, known, damage):
    content = json.loads(known.read_text())
    content["records"] = {key: damage(line) for key, line in content["records"].items() if damage}
    known.write_text(json.dumps(content))
    with pytest.raises(UsageError, match="missing or damaged"):
        accept_known(run(), known)


@given(st.lists(st.lists(st.text(max_size=3), max_size=5), max_size=12))
def test_packed_rows_come_back_whole(rows):
    assert sorted(unpacked(packed(rows))) == sorted(rows)

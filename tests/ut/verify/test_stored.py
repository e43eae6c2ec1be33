"""What users stored with earlier releases opens whole. The files in tests/stored are never written again."""

import json
from dataclasses import asdict

import pytest

from hyper_parallel.verify import accept_known, check_layouts, gate, load_report, write_known, write_report
from hyper_parallel.verify.checks.operator_files.baseline import Baseline
from hyper_parallel.verify.gating.settings import read_settings
from hyper_parallel.verify.results.operators import CaseResult, OperatorCheck
from tests.helpers import ROOT

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("name", ["report-1.json", "shard-report-1.json", "baseline-1.json", "gate-report-1.json"])
def test_a_report_is_written_again_as_it_was(name, tmp_path):
    write_report(load_report(STORED / name), json=tmp_path / name)
    assert json.loads((tmp_path / name).read_text()) == json.loads((STORED / name).read_text())


def test_every_section_of_a_gates_report_is_rendered(tmp_path):
    paths = {name: tmp_path / name for name in ("html", "junit", "markdown")}
    stored = load_report(STORED / "gate-report-1.json")
    write_report(stored, **paths)
    operators = ["double", "AllGatherMatmul", "MatmulReduceScatter", "all_gather", "acosh", "actual.npy"]
    for path in paths.values():
        assert all(text in path.read_text() for text in [*operators, *(each.title for each in stored.findings)])
    page = paths["html"].read_text()
    assert all(text in page for text in ("Who holds what", "the error on rank 1", "Speed-up", "80%", "rules/double.py"))


def test_the_gate_reads_a_shard_with_its_mutants_and_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = gate([STORED / "shard-report-1.json"])
    stale, shard = (each.details["true"] for each in result.findings)
    assert "rules/double.py" in stale and shard == "missing: 2/2"
    assert result.to_dict()["coverage"]["operators"][0]["mutants"]["score"] == [4, 6]


def test_known_findings_still_match_their_faults(tmp_path):
    report = check_layouts([ROOT / "examples" / "unchecked_group_rule.py"], meshes=["2"], effort=0.1)
    assert not report.passed and accept_known(report, STORED / "known-1.json").passed and not report.stale
    (tmp_path / "known.json").write_bytes((STORED / "known-1.json").read_bytes())
    write_known(report, tmp_path / "known.json")
    (old,), (new,) = (
        json.loads(path.read_text())["findings"] for path in (STORED / "known-1.json", tmp_path / "known.json")
    )
    assert old.items() < new.items() and new["file"] == "examples/unchecked_group_rule.py"


def test_a_baseline_gives_its_times():
    case = CaseResult(1, {"ROWS": 7, "HIDDEN": 128}, [[7, 128]])
    check = OperatorCheck("ring_all_gather", "", 2, "cpu", "gloo", "", cases=[case], dtype="bfloat16")
    timing = json.loads((STORED / "baseline-1.json").read_text())["operators"][0]["cases"][0]["timing"]
    assert asdict(Baseline(STORED / "baseline-1.json").match(check, [1])[1]) == timing


def test_settings_keep_every_key():
    assert asdict(read_settings(STORED / "gate-settings-1.toml")) == {
        **{"reports": ["out/job-*.json"], "coverage": ["out/*.coverage"], "coverage_config": "coverage.ini"},
        **{"source": ["rules"], "targets": ["rules/*.py"], "devices": ["cpu"]},
        **{"lines": 90, "branches": 87.5, "changed_lines": 100, "compare_branch": "main"},
        "operators": {
            "dou*": {
                **{"lines": 100, "branches": 100, "kernel_lines": 50, "kernel_branches": 40},
                **{"layouts": 80, "mutants": 95, "gradients": True, "dtypes": ["fp16", "bfloat16"], "ranks": [2, 4]},
                **{"layers": ["computation", "communication", "fused"], "devices": ["cpu", "npu"]},
            }
        },
        "equivalent_mutants": {"double.py:Double.infer_layout: 1 -> 0": "the value is never read"},
    }

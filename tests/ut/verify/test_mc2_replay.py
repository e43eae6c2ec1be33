"""Faults seeded into the two fused rules, each caught and explained; and right rules, passed."""

import itertools
import shlex

import pytest

from hyper_parallel.core.shard.ops.parallel_ops_register import get_distributed_op
from hyper_parallel.verify import check_layouts
from hyper_parallel.verify.checks.layouts.case import Case, Combination
from hyper_parallel.verify.checks.layouts.replay import Replayer, Subject
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.loading.native import rules_of
from hyper_parallel.verify.numerics.geometry import Mesh, all_layouts
from tests.corpus.scatter_rule_faults import FAULTS, source
from tests.helpers import ROOT

EXAMPLE = ROOT / "examples" / "unchecked_group_rule.py"


def scatter_rule(write, body):
    return write(source(body))


def replay_again(finding):
    words = shlex.split(finding.reproduce)
    cases = [word for flag, word in itertools.pairwise(words) if flag == "--case"]
    assert words[:2] == ["hp-verify", "layouts"] and cases
    return check_layouts([words[2]], cases=cases)


def test_every_combination_on_one_axis_is_checked():
    report = check_layouts(["all_gather_matmul"], meshes=["2"])
    (counts,) = report.layouts[0].meshes
    assert report.passed and counts.sound and counts.refused and counts.gradients and not counts.skipped
    assert counts.checked == counts.combinations


def test_the_verdicts_on_a_two_by_two_mesh_are_those_worked_out_by_hand():
    """The gather is valid for 18 combinations. A rule that ignores the group gets 14, and accepts 36 others."""
    mesh = Mesh((2, 2))
    layouts = all_layouts(2, mesh, ())
    cases = [
        (Case(mesh, Combination(0, group, pair)), False)
        for group in (0, 1)
        for pair in itertools.product(layouts, layouts)
    ]

    def verdicts(target):
        (found,) = rules_of(target)
        return [
            outcome.verdict for outcome in Replayer(Subject(found.spec, found.rule, NativeHost()), mesh).replay(cases)
        ]

    pairs = list(zip(verdicts("AllGatherMatmul"), verdicts(EXAMPLE)))
    assert {pair: pairs.count(pair) for pair in set(pairs)} == {
        ("sound", "sound"): 14,
        ("refused", "wrong"): 36,
        ("sound", "refused"): 4,
        ("refused", "refused"): 188,
    }


def test_the_example_rule_is_shown_at_its_smallest_case_and_replaces_nothing():
    built_in = get_distributed_op("AllGatherMatmul")
    report = check_layouts([EXAMPLE, "AllGatherMatmul"], meshes=["2x2", "2x1"], effort=0.6)
    finding = report.findings[0]
    assert (finding.op, finding.kind, finding.blame) == ("AllGatherMatmul", "wrong-layout", "layout")
    assert finding.details["case"] == "mesh (tp=2); x1 (4, 3) [Replicate()]; x2 (3, 5) [Replicate()]; group 'tp'"
    assert "rows 0, 1, 2, 3, 0, 1, 2, 3" in finding.picture and "innermost axis that shards m" in finding.details["fix"]
    assert len(report.findings) == 1 and finding.cases > 30
    assert get_distributed_op("AllGatherMatmul") is built_in and not report.layouts[1].findings
    assert replay_again(finding).findings[0].details == finding.details


@pytest.mark.parametrize("fault", FAULTS)
def test_a_seeded_fault_is_one_finding_that_reproduces(write, fault):
    body, kind, words = FAULTS[fault]
    report = check_layouts([scatter_rule(write, body)], meshes=["2", "2x2"], effort=0.4)
    assert not report.passed
    assert [(finding.kind, words in finding.message) for finding in report.findings] == [(kind, True)]
    if kind != "nothing-checked":
        assert replay_again(report.findings[0]).findings[0].title == report.findings[0].title


def test_a_findings_case_passes_once_the_rule_refuses_it():
    assert check_layouts(["AllGatherMatmul"], cases=["2/0/even/tp/_,_/_,_"]).passed


def test_upstreams_way_to_wrap_outputs_is_no_false_alarm(write):
    body = """
    def wrap_output(self, output, layouts):
        from hyper_parallel import DTensor
        return DTensor.from_local(output, layouts[0].mesh, layouts[0].placements)
"""
    report = check_layouts([scatter_rule(write, body)], meshes=["2x2"], effort=0.3)
    assert report.passed and report.layouts[0].total("gradients")


def test_a_rule_that_never_returns_is_a_hang(write):
    rule = scatter_rule(write, "\n    def infer_layout(self, values):\n        while True:\n            pass\n")
    (finding,) = check_layouts([rule], timeout=1).findings
    assert finding.kind == "hang" and "infer_layout" in finding.picture


def test_state_that_each_process_would_own_is_no_false_alarm(write):
    body = """
    ranks = []
    def infer_layout(self, values):
        self.ranks.append(dist.get_rank())
        assert len(set(self.ranks)) == 1
        return super().infer_layout(values)
"""
    assert check_layouts([scatter_rule(write, body)], meshes=["2x2"], effort=0.2).passed


def test_missed_rules_are_advice_on_request():
    assert not check_layouts(["MatmulReduceScatter"], meshes=["2"]).layouts[0].missed
    report = check_layouts(["MatmulReduceScatter"], meshes=["2"], missed=True)
    advice = "x1 (4, 3) [Partial('sum')]; x2 (3, 5) [Replicate()]; group 'tp' is refused, but could return [Shard(0)]"
    assert report.passed and any(advice in line for line in report.layouts[0].missed)
    assert not any("max" in line for line in report.layouts[0].missed)

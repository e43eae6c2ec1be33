"""The built-in fused rules keep their promises, and each way to break one is found."""

import pytest

from hyper_parallel.core.shard.ops import fused_matmul, fused_rule, parallel_all_gather_matmul, parallel_fused_linear
from hyper_parallel.verify import check_layouts, list_operators
from hyper_parallel.verify.checks.layouts.promises import broken_promises, makes_promises
from hyper_parallel.verify.checks.layouts.replay import Subject
from hyper_parallel.verify.gating.operators import matches
from hyper_parallel.verify.gating.settings import read_settings
from hyper_parallel.verify.hosts.native import NativeHost
from hyper_parallel.verify.loading.native import rules_of
from tests.helpers import ROOT

GATHER = parallel_all_gather_matmul


def subject_of(name):
    (target,) = rules_of(name)
    return Subject(target.spec, target.rule, NativeHost())


def refuse(*_, **__):
    raise ValueError("no")


@pytest.mark.parametrize("name", [target.spec.name for target in rules_of("mc2")])
def test_each_fused_rule_keeps_its_promises(name):
    subject = subject_of(name)
    assert makes_promises(subject) and [each.finding.message for each in broken_promises(subject, [])] == []


@pytest.mark.parametrize(
    ("name", "owner", "attribute", "faulty", "title", "words"),
    [
        ("AllGatherMatmul", GATHER, "check_options", lambda **_: None, "has no meaning", "bias="),
        ("AllGatherMatmul", GATHER, "_rows_without_group", refuse, "promises to take", "upstream's cache values"),
        ("AllGatherMatmul", GATHER, "_rows_without_group", lambda operands: (1,), "different answers", "upstream's"),
        ("MatmulReduceScatter", fused_matmul.Operands, "check_rows", lambda *_: None, "has no meaning", "m longer"),
        ("MatmulAllReduce", fused_rule.Call, "named", lambda *_: 1 / 0, "without saying", "ZeroDivisionError"),
        ("QuantMatmulAllReduce", fused_rule, "packing", lambda tensor: 1, "promises to take", "in FP4"),
        ("MatmulAllToAll", parallel_fused_linear.Product, "summed", refuse, "promises to take", "ValueError: no"),
    ],
)
def test_a_broken_promise_is_found(monkeypatch, name, owner, attribute, faulty, title, words):
    monkeypatch.setattr(owner, attribute, faulty)
    findings = [each.finding for each in broken_promises(subject_of(name), ["hp-verify", "layouts", name])]
    (finding,) = [each for each in findings if title in each.title]
    assert words in finding.details["true"] and finding.blame == "layout"


def test_a_dropped_guard_that_replay_never_meets_fails_the_check(monkeypatch):
    monkeypatch.setattr(GATHER, "check_options", lambda **_: None)
    (finding,) = check_layouts(["AllGatherMatmul"], meshes=["2"], effort=0.05).findings
    assert finding.reproduce == "hp-verify layouts AllGatherMatmul --mesh 2 --effort 0.05"


def test_a_rule_that_a_program_registered_promises_nothing():
    class Lenient(GATHER.AllGatherMatmulDistributedOp):
        def preprocess(self, args, kwargs):
            return super().preprocess(args, {**kwargs, "comm_turn": 0})

    Lenient("AllGatherMatmul")
    assert check_layouts(["AllGatherMatmul"], meshes=["2"], effort=0.05).passed


def test_a_family_names_each_of_its_operators_once():
    names = [target.spec.name for target in rules_of("all_gather_matmul", "mc2")]
    assert len(names) == len(set(names)) and "MoeCombine" in names


def test_our_own_gate_asks_for_the_mutants_of_every_fused_rule():
    patterns = [pattern for pattern, asked in read_settings(ROOT / "pyproject.toml").operators.items() if asked.mutants]
    named = {each.name for each in list_operators() if any(matches(each.name, pattern) for pattern in patterns)}
    assert named == {target.spec.name for target in rules_of("mc2")}

"""Timing by device events, on a stand-in card, and what counts as a regression."""

import json
import random
from types import SimpleNamespace

import pytest
import torch

from hyper_parallel.verify import UsageError
from hyper_parallel.verify.checks.operator_files.baseline import Baseline, judge_change
from hyper_parallel.verify.checks.operator_files.case_run import CaseRun
from hyper_parallel.verify.checks.operator_files.file import OperatorFile
from hyper_parallel.verify.results.operators import CaseResult, OperatorCheck, Timing
from operator_api import InputBundle, LaunchPlan, OperatorCase, RuntimeContext


@pytest.mark.parametrize("card", ["npu", "cuda"])
def test_a_card_is_timed_by_events_with_the_barrier_and_the_hook_outside_them(card):
    steps = []

    class Event:
        def __init__(self, enable_timing=False):
            assert enable_timing

        def record(self):
            steps.append("event")

        def elapsed_time(self, end):
            assert end is not self and steps[-1] == "wait"
            return 1.5  # milliseconds

    module = SimpleNamespace(**{card: SimpleNamespace(Event=Event, synchronize=lambda: steps.append("wait"))})
    dist = SimpleNamespace(barrier=lambda device_ids: steps.append(f"barrier on {device_ids}"))
    runtime = RuntimeContext(1, 2, 1, SimpleNamespace(type=card, index=1), module, dist)
    exports = {
        "make_cases": lambda runtime: [],
        "input_factory": lambda case, runtime: InputBundle(),
        "golden": lambda: None,
        "build_plan": lambda context: LaunchPlan(
            lambda: steps.append("launch"), torch.ones(1), before_custom=lambda: steps.append("hook")
        ),
    }
    run = CaseRun(OperatorFile(exports, None), OperatorCase(), runtime, None)
    run.prepare()
    assert run.time("custom", 2) == [1500, 1500]
    assert steps == ["hook", "wait", "barrier on [1]", "wait", "event", "launch", "event", "wait"] * 2


def noisy(rng, golden, custom, spread):
    return Timing(*([middle * rng.lognormvariate(0, spread) for _ in range(50)] for middle in (golden, custom)))


@pytest.mark.parametrize(
    ("golden", "custom", "spread", "verdict"),
    [
        (100, 50, 0.2, "within noise"),
        (100, 55, 0.2, "within noise"),
        (100, 55, 0.005, "regression"),
        (100, 100, 0.05, "regression"),
        (100, 25, 0.05, "improvement"),
        (150, 75, 0.02, "within noise"),  # the whole machine is slower
        (60, 70, 0.02, "regression"),  # and here it is faster
        (1000, 450, 0.02, "the golden's time has changed too much"),
    ],
)
def test_a_change_counts_only_beyond_the_noise(golden, custom, spread, verdict):
    for rng in map(random.Random, range(40)):
        assert judge_change(noisy(rng, 100, 50, spread), noisy(rng, golden, custom, spread))["verdict"] == verdict


def test_one_run_shows_no_noise_and_so_no_regression():
    assert judge_change(Timing([1], [1]), Timing([1], [9]))["verdict"] == "too few runs to tell"


def saved(custom):
    case = CaseResult(1, {"名": 4}, [], "passed", timing=custom and Timing([1.0], custom))
    check = OperatorCheck("op", "op.py", 2, "cpu", "gloo", "snr", cases=[case])
    return check, json.dumps({"operators": [check.to_dict()]}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_baseline_opens_as_windows_saves_it(tmp_path, encoding):
    check, text = saved([2.0])
    (tmp_path / "old.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Baseline(tmp_path / "old.json").match(check, [1])[1].custom == [2.0]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is no report"),
        ("S,H\n1,2", "is no report"),
        (saved([2.0])[1].replace("{", '{"schema": 2,', 1), "has schema 2, from a later release"),
        (saved([-1])[1], "is no time"),
        (saved(None)[1], "has no times"),
    ],
    ids=["empty", "a CSV", "later", "negative", "not timed"],
)
def test_an_unusable_baseline_is_refused(tmp_path, text, words):
    (tmp_path / "old.json").write_text(text, encoding="utf-8")
    with pytest.raises(UsageError, match=words):
        Baseline(tmp_path / "old.json")

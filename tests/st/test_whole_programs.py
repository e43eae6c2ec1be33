"""``hp-verify program``: right scripts pass, each fault is named with its relation, and the rest is INCOMPLETE."""

import json
import re

import pytest
import torch

from hyper_parallel.verify import UsageError, assert_program, check_precision, check_program, write_known
from hyper_parallel.verify.checks.programs.fitting import Allowance, Fitter, grids_of
from hyper_parallel.verify.checks.programs.tensors import sketch_of
from tests.corpus.programs import BY_HAND, LIBRARIES, STAGES
from tests.helpers import ROOT, hp_verify

pytestmark = pytest.mark.usefixtures("warm_server")


@pytest.mark.parametrize(
    ("text", "cards", "words"),
    [
        (BY_HAND, 4, ["dropout", "bf16", "evaluate"]),
        (BY_HAND, 4, ["dp", "accumulate", "checkpoint"]),
        (BY_HAND, 2, ["checkpoint", "reentrant"]),
        *((LIBRARIES, 2, words.split(",")) for words in ("ddp,zero", "ddp,scaler", "ddp,no optimizer", "loaded")),
        *((LIBRARIES, 2, [word]) for word in ("dtensor", "ours", "flat", "inference", "by hand")),
        (LIBRARIES, 4, ["fsdp"]),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, list) else "",
)
def test_a_right_program_passes_in_fp64(text, cards, words, write):
    (check,) = assert_program(write(text), words, num_cards=cards).programs
    assert check.is_widened and check.steps and check.gradients != ("inference" in words)
    assert ("dropout" in check.account.entries) == ("dropout" in words)


@pytest.mark.parametrize(
    ("text", "words", "told"),
    [
        (BY_HAND, ["bias on every rank"], r"output: block\.out.*leave\(F.linear.*the bias is counted twice"),
        (BY_HAND, ["no all-reduce"], r"never summed: block\.out.*right once summed over ranks \[0, 1\]"),
        (BY_HAND, ["a little off"], r"output: block\.out.*no way of joining"),
        (BY_HAND, ["input gradient not summed"], r"gradient is wrong.*backward of block\.up "),
        (BY_HAND, ["summed twice"], r"block\.down\.weight.*twice the true value.*backward of block\.down "),
        (BY_HAND, ["shared gain not summed"], r"block\.head_gain.*right once summed over ranks \[0, 1\]"),
        (BY_HAND, ["dp", "sum for a mean"], r"head\.weight.*twice the true value.*every gradient"),
        (BY_HAND, ["dp", "late"], r"step 3.*right once averaged over ranks \[0, 1\]"),
        (BY_HAND, ["accumulate", "accumulated without a mean"], "twice the true value"),
        (BY_HAND, ["clip", "norm of one shard"], "clipping norm"),
        (BY_HAND, ["other rate"], r"new value is wrong.*right on ranks \[0\] only"),
        (LIBRARIES, ["ddp", "past the wrapper"], "right once averaged"),
        (LIBRARIES, ["by hand", "sum"], "no layout explains"),
        (LIBRARIES, ["flat", "sum"], "twice the true value"),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, list) else "",
)
def test_a_fault_is_one_finding_with_its_place_and_relation(text, words, told, write):
    (finding,) = check_program(write(text), words).findings
    assert finding.kind == "mismatch" and re.search(told, finding.message), finding.message


@pytest.mark.parametrize(
    ("text", "words", "reason"),
    [
        (BY_HAND, ["seeded by rank"], "different weights"),
        (BY_HAND, ["dp", "own data"], "different data"),
        (BY_HAND, ["more steps"], "different numbers of steps"),
        ("import torch\ntorch.nn.Linear(2, 2).to_empty(device='cpu')(torch.ones(2))", [], "never initialised"),
        (STAGES, [], "pipeline stages"),
        ("import torch.distributed as dist\nassert dist.get_world_size() == 2", [], "one-rank run fails"),
        ("raise SystemExit(0)", [], "no output or gradient"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_compared_is_incomplete(text, words, reason, write):
    report = check_program(write(text), words)
    assert report.verdict == "INCOMPLETE" and reason in report.findings[0].title and report.findings[0].details["fix"]


def test_it_leaves_the_shared_ranks_fit_for_kernels(write):
    assert_program(write(LIBRARIES), ["ddp"])
    assert check_precision(
        [ROOT / "examples/plain_kernel.py"], num_cards=2, dtypes="bf16", cases=["fused/small"]
    ).passed


def test_a_hang_names_the_collectives_that_do_not_match(write):
    text = "import time, torch, torch.distributed as dist\n"
    text += "time.sleep(99) if dist.get_rank() else dist.all_reduce(torch.ones(3))"
    (finding,) = check_program(write(text), timeout=1).findings
    assert finding.kind == "hang" and "rank 1 did not arrive at the all_reduce" in finding.details["collectives"]


def test_in_its_own_dtypes_the_allowance_is_measured(write):
    (check,) = assert_program(write(LIBRARIES), ["ddp", "asserts fp32"]).programs
    assert not check.is_widened and "own dtypes" in check.warnings[0]
    assert check_program(write(BY_HAND), ["bf16"], own_dtypes=True, steps=1).passed
    assert check_program(write(BY_HAND), ["a little off"], own_dtypes=True).verdict == "FAILED"


def test_a_wide_allowance_proves_nothing_but_hides_no_fault_beyond_it(write, monkeypatch):
    monkeypatch.setattr("hyper_parallel.verify.checks.programs.check._LOOSEST_MEASURED", 0)
    assert check_program(write(BY_HAND), own_dtypes=True).verdict == "INCOMPLETE"
    assert check_program(write(BY_HAND), ["bias on every rank"], own_dtypes=True).verdict == "FAILED"


def test_a_known_finding_excuses_no_other_fault(write, tmp_path):
    script, known = write(BY_HAND), tmp_path / "known.toml"
    write_known(check_program(script, ["shared gain not summed"]), known)
    assert_program(script, ["shared gain not summed"], known=known)
    with pytest.raises(AssertionError, match="FAILED"):
        assert_program(script, ["shared gain not summed", "input gradient not summed"], known=known)


def test_the_command_shows_the_plan_and_feeds_the_gate(write, tmp_path, job):
    write(BY_HAND, "train.py"), write(BY_HAND, "single.py")
    write('[tool.hp-verify.gate]\nreports = ["r.json"]\ntargets = ["train.py"]\n', "pyproject.toml")
    words = ["--reference=single.py", "--reference-args=checkpoint", "--steps=2", "--json=r.json", "--html=r.html"]
    done = hp_verify("program", "train.py", *words, "--verbose", "--", "accumulate", cwd=tmp_path, env=job.env)
    assert done.returncode == 0 and "Shard(2)" in done.stdout and "left out by --steps" in done.stdout, done.stdout
    (check,) = json.loads((tmp_path / "r.json").read_text())["programs"]
    plan = {each["name"]: each for each in check["plan"]}
    assert plan["block.qkv"]["parameters"]["weight"] == "Shard(0) over [0, 1], in another order"
    assert plan["head"]["parameters"]["weight"].endswith("padded") and check["steps"] == 2
    assert plan["block.down"]["collectives"] == ["all_reduce over [0, 1]"]
    assert "The plan of train" in (tmp_path / "r.html").read_text()
    gated = hp_verify("gate", cwd=tmp_path, env=job.env)
    assert gated.returncode == 0, gated.stdout + gated.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_cards": 1}, "2 or more"),
        ({"steps": 0}, "--steps"),
        ({"reference": "absent.py"}, "absent.py"),
        ({"args": "'"}, "split"),
    ],
)
def test_bad_usage(options, message, write):
    with pytest.raises(UsageError, match=message):
        check_program(write("pass"), **options)


@pytest.mark.parametrize("shape", [(7, 6), (2, 9, 5), (3, 70000), (70001, 2, 2)])
def test_any_sharding_fits_and_no_wrong_element_does(shape):
    generator, fitter = torch.Generator().manual_seed(0), Fitter(grids_of(4, []), True)
    whole = torch.randn(shape, dtype=torch.float64, generator=generator)
    for outer in range(len(shape)):
        for inner in range(len(shape)):
            parts = [each.clone() for half in whole.tensor_split(2, outer) for each in half.tensor_split(2, inner)]
            assert fitter.fit(list(map(sketch_of, parts)), sketch_of(whole), Allowance(1e-8)).dims == sorted(
                {outer, inner}
            )
            parts[0].view(-1)[-1] *= 1.0001
            assert not fitter.fit(list(map(sketch_of, parts)), sketch_of(whole), Allowance(1e-8), partial=True)

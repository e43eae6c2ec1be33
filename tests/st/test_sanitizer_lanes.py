"""The masked lanes of a load with no ``other`` are a finding when they reach a result, and only then."""

import pytest

from hyper_parallel.verify import check_precision
from hyper_parallel.verify.ranks import ProcessRanks
from tests.corpus.protocols import GATHER
from tests.helpers import hp_verify

from .scenarios import clean, play

ROW_SUMS = """
import torch, triton, triton.language as tl
{imports}
from operator_api import OperatorCase

@triton.jit
def sums(x, work, out):
    at = tl.arange(0, 8)
    row = tl.load(x + at, at < 5)
    tl.store(work + at, row)
    tl.store(out, {total})

def make_cases(runtime): return [OperatorCase(((5,),))]
def golden(x): return x.float().sum()
def custom_op(x):
    sums[(1,)](x, x.new_empty(8), out := torch.empty(()))
    return out
"""


@pytest.fixture(scope="module")
def rank(triton_server):
    with ProcessRanks(triton_server, 1) as ranks:
        yield ranks


@pytest.mark.parametrize(
    "how",
    [
        *("stored under the mask", "chosen away, then summed", "summed along the other axis", "a product's rows"),
        *("integers times zero", "a running sum", "an index under the mask"),
    ],
)
def test_lanes_that_are_masked_off_again_are_no_finding(rank, how):
    assert clean(play(rank, "lanes.use", how)) == [True]


@pytest.mark.parametrize(
    "how",
    [
        *("summed", "the largest", "compared and counted", "floats times zero", "a product's inner dimension"),
        *("a running sum from the end", "wide integers", "an index", "a mask"),
    ],
)
def test_lanes_that_reach_a_result_are_named_with_their_load(rank, how):
    outcome = play(rank, "lanes.use", how)
    assert outcome.kinds == {"uninitialised-read"} and "care_padding=False" in outcome.hazards[0].details["load"]
    assert outcome.results == [how in ("an index", "a mask")]


@pytest.mark.parametrize(
    ("imports", "total", "passes"),
    [
        ("", "tl.sum(row.to(tl.float32))", False),
        ("import torch_npu", "tl.sum(row.to(tl.float32))", True),
        ("", "tl.sum(tl.where(at < 5, row.to(tl.float32), 0))", True),
    ],
    ids=["stock Triton", "Ascend's, which pads", "only a workspace's padding"],
)
def test_no_other_is_undefined_except_on_ascend(warm_server, write, imports, total, passes):
    findings = check_precision([write(ROW_SUMS.format(imports=imports, total=total))], num_cards=1).findings
    assert [each.kind for each in findings] == ["uninitialised-read"] * (not passes)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("    shmem.fence()\n", "", "a signal can overtake its data"),
        ("inbox = dl.consume_token(inbox, dl.wait(", "token = (dl.wait(", "token is never consumed"),
        ("inbox = dl.consume_token(", "dl.consume_token(", "token is never consumed"),
    ],
)
def test_what_only_a_card_would_reorder_is_a_finding(warm_server, write, tmp_path, old, new, words):
    report = check_precision([write(GATHER.replace(old, new))], num_cards=2)
    (finding,) = report.findings
    assert finding.kind == "race" and words in finding.title
    if "overtake" in words:
        writer, reader = sorted(finding.figure["lanes"], key=lambda lane: "load of" in lane["steps"][-1])
        assert {writer["rank"], reader["rank"]} == {0, 1} and reader["steps"][-2].startswith("wait at")
        hp_verify("precision", report.operators[0].file, "--num-cards", "2", "--html", str(tmp_path / "race.html"))
        assert 'class="timeline"' in (tmp_path / "race.html").read_text()

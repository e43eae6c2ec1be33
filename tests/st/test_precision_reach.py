"""Faults that just one case of the verifier can show, most of them from the benchmark's catalogue."""

import pytest

from hyper_parallel.verify import check_precision
from tests.corpus import catalogue
from tests.corpus.kernel_parts import GATHER, source

pytestmark = pytest.mark.usefixtures("warm_server")

CASES = {case.id: case for case in catalogue()}
BOTH_SUB_GROUPS = ["fused/sub-groups", "fused/neighbour-sub-groups"]


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("kernel/a communicator cached by its size", BOTH_SUB_GROUPS),
        ("kernel/a tail of one column is lost", ["one-over"]),
        ("kernel/a tail past half a tile is lost", ["one-short"]),
        ("kernel/a tiling cached by the weight's shape", ["fused/repeated-calls"]),
        ("kernel/a rank with a zero gradient skips its reduction", ["fused/backward-frozen"]),
        ("kernel/backward over the whole job", ["computation/backward"]),
        ("family/a linear layer's communicator cached by size", BOTH_SUB_GROUPS),
        ("family/a linear layer's tail of one column", ["one-over"]),
        (
            "family/a linear layer's tiling cached by the weight's shape",
            ["computation/tails", "fused/tails", "more-rows"],
        ),
        ("family/a linear layer's weight cached by identity", ["fused/repeated-calls"]),
    ],
)
def test_it_is_caught_and_rightly_blamed(write, name, cases):
    fault = CASES[name]
    options = {"num_cards": 4 if cases is BOTH_SUB_GROUPS else 2, **({"timeout": 3} if fault.hangs else {})}
    findings = check_precision([write(fault.source)], dtypes="bf16", cases=cases, **options).findings
    assert {finding.blame for finding in findings} == {fault.blame}
    assert fault.crashes or {finding.kind for finding in findings} == {"mismatch"}


def test_a_fault_that_does_not_repeat_is_not_put_down_to_the_fusion(write):
    path = write(source(GATHER, after="out += size > 1 and state['calls'] == 1"))
    (finding,) = check_precision([path], num_cards=2, dtypes="bf16", cases=["fused/small"]).findings
    assert finding.blame is None and "made again" in finding.message


def by_default(write, **lines):
    (result,) = check_precision([write(source(GATHER, top="SHAPES = [(2, 8, 8)]", **lines))], dtypes="bf16").precision
    return result, [row for row in result.layers if row.ranks == 3]


def test_a_silent_fault_on_three_ranks_is_caught_by_default(write):
    result, _ = by_default(write, between="parts = [parts[peer & (size - 1)] for peer in range(size)]")
    (finding,) = result.findings
    assert finding.blame == "communication" and "--num-cards 3" in finding.reproduce


def test_a_kernel_need_not_run_on_three_ranks_unless_they_are_asked_for(write):
    result, (row,) = by_default(write, before="assert size != 3, 'a power of two'")
    assert not result.findings and row.status == "skipped" and "a power of two" in row.note
    result, rows = by_default(write)
    assert not result.findings and [row.status for row in rows] == ["passed"] * 3


ENDLESS = """
import triton
import triton.language as tl

@triton.jit
def count(steps):
    done = 0
    while done != steps:
        done += 2
        tl.sum(tl.exp(tl.zeros((1 << 18,), tl.float32)))
"""


def test_a_triton_kernel_that_never_ends_at_one_small_size_does_not_pass(write):
    path = write(source(GATHER, before="count[(1,)](1 if x1.shape[1] == 129 else 2)") + ENDLESS)
    report = check_precision([path], num_cards=2, dtypes="bf16", cases=["k=128", "k=129"], timeout=10)
    assert not report.passed and "k=129" in report.findings[0].message  # a hang, if its own line is on top

"""Ranks that crash or hang are findings that name the rank, and the other cases still run."""

import pytest

from tests.corpus.kernel_parts import GATHER, source
from tests.st.test_precision import check, skipped

pytestmark = pytest.mark.usefixtures("warm_server")

ON_ONE_SHAPE = "rank == 1 and len(x2) == 5"


@pytest.mark.parametrize(
    ("statement", "words", "shown"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", "rank 1 was killed by SIGSEGV", "custom_op"),
        ("print('last words'); os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL", "last words"),
        ("print('last words'); os._exit(0)", "rank 1 exited with status 0", "last words"),
        ("sys.exit(3)", "rank 1 raised SystemExit: 3", "custom_op"),
        ("raise KeyError('tile')", "rank 1 raised KeyError: 'tile'", "custom_op"),
    ],
)
def test_a_rank_that_dies_is_a_finding_with_its_output(write, statement, words, shown):
    path = write(source(GATHER, before=f"if {ON_ONE_SHAPE}: {statement}"))
    result = check(path, cases=["communication/small", "communication/tails"])
    (finding,) = result.findings
    assert finding.kind == "crash" and words in finding.message and shown in finding.picture
    assert result.layers[1].cases == {"small": "failed", "tails": "passed"}


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("time.sleep(600)", "rank 1 did not arrive at the all_gather that ranks 0 and 2 entered"),
        ("return x1", "rank 1 did not arrive"),
        ("dist.all_reduce(x1.clone(), group=group)", "mismatched collectives: ranks 0 and 2 entered all_gather"),
    ],
)
def test_a_hang_names_the_rank_that_did_not_arrive(write, statement, words):
    path = write(source(GATHER, before=f"if {ON_ONE_SHAPE}: {statement}"))
    (finding,) = check(path, num_cards=3, cases=["communication/small"], timeout=3).findings
    assert (finding.kind, finding.blame) == ("hang", "communication") and words in finding.message
    # Where Triton is loaded, the sanitizer tells of the deadlock at once, with each rank's line in place of its stack.
    assert "user_file.py" in (finding.picture or finding.message)
    assert "deadlock" in finding.title or all(f"rank {rank}" in finding.picture for rank in range(3))


def test_collectives_of_different_sizes_are_named(write):
    before = "total = torch.zeros(64 * (rank + 1)); dist.all_reduce(total, group=group)"
    findings = check(write(source(GATHER, before=before)), cases=["communication/small"], timeout=3).findings
    assert (
        "rank 0 entered all_reduce of 64 float32 elements, but rank 1 entered all_reduce of 128" in findings[0].message
    )


def test_a_hang_that_repeats_is_not_waited_for_again(write):
    result = check(write(source(GATHER, before="if rank == 1: time.sleep(600)")), dtypes=["fp16", "bf16"], timeout=3)
    (finding,) = result.findings
    assert finding.cases == 2 and "is not waited for again" in skipped(result)["tails"]
    assert [layer.status for layer in result.layers if layer.layer == "computation"] == ["passed"] * 2


def test_a_crash_while_loading_on_more_ranks_keeps_what_fewer_found(write):
    path = write(source(GATHER, top="if dist.get_world_size() == 3: os.abort()", after="out += 1"))
    result = check(path, num_cards=[2, 3], cases=["fused/small"])
    assert [each.kind for each in result.findings] == ["mismatch", "crash"] and result.layers[2].status == "failed"


def test_a_crash_while_loading_is_a_finding(write):
    (finding,) = check(write(source(GATHER, top="os.abort()"))).findings
    assert finding.kind == "crash" and "load the kernel" in finding.title

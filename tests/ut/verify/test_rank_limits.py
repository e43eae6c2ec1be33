"""What ranks refuse to do, and what their logs say of messages."""

import pytest
import torch
import torch.distributed as dist

from hyper_parallel.verify import RankFailure, UsageError, run_on_ranks
from hyper_parallel.verify.ranks import ForkServer, ProcessRanks
from hyper_parallel.verify.ranks.collective_log import Entry, absence, mismatch


@pytest.mark.parametrize(
    ("size", "options", "told"),
    [
        (2, {"device": "npu"}, "pass real=True for npu"),
        (9, {"real": True}, "from 1 to 8, not 9"),
        (2, {"real": True, "device": "tpu"}, "one of cpu, cuda, npu, not 'tpu'"),
    ],
)
def test_ranks_that_cannot_be_had(size, options, told):
    with pytest.raises(UsageError, match=told):
        run_on_ranks(dist.get_rank, size, **options)


def test_ranks_that_have_all_answered_are_not_killed_and_take_no_more_work(tmp_path):
    def fail():
        import os
        import time

        leave = os._exit
        os._exit = lambda code: (time.sleep(0.2), (tmp_path / "saved").touch(), leave(code))  # as coverage.py does
        raise KeyError

    with ProcessRanks(ForkServer.shared(), 1) as ranks:
        with pytest.raises(RankFailure, match="rank 0 raised KeyError"):
            ranks.run(fail)
        assert (tmp_path / "saved").exists()
        with pytest.raises(UsageError, match="these ranks have ended"):
            ranks.run(dist.get_rank)


def test_simulated_ranks_refuse_a_tensor_that_does_not_divide():
    with pytest.raises(RankFailure, match=r"shape \(3,\) does not divide among 2 ranks"):
        run_on_ranks(lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)), 2)


@pytest.mark.parametrize(
    ("sent", "received", "mismatched", "absent"),
    [
        ("ab", "ba", None, None),  # tags may pair them in any order
        ("ab", "ac", "mismatched messages: rank 0 sent b, but rank 1 expected c", None),
        ("a", "aa", None, "rank 0 did not send what rank 1 waits for"),
        ("a", "", None, "rank 1 did not receive what rank 0 sent"),
    ],
)
def test_messages_are_paired_after_a_collective_that_all_entered(sent, received, mismatched, absent):
    logs = [
        [Entry(1, "barrier", (0, 1)), *(Entry(1, name, (0, 1), payload) for payload in payloads)]
        for name, payloads in (("send", sent), ("recv", received))
    ]
    assert (mismatch(logs), absence(logs)) == (mismatched, absent)

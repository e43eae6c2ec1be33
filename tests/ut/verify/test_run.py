"""The run that all checks on real ranks share: when it stops, and what it enters in the account."""

import os

import pytest
import torch.distributed as dist

from hyper_parallel.verify import RankFailure
from hyper_parallel.verify.checks.run import Outcome, Run, StopRule
from hyper_parallel.verify.ranks import AdaptiveTimeout, ForkServer, RankPool
from hyper_parallel.verify.ranks.pool import GOLDEN, OPERATOR, Step
from hyper_parallel.verify.results import Account


class Scripted(Run):
    """A case is its place and a letter: it passes, crashes, hangs, or is not owed."""

    def name(self, case):
        return str(case[0])

    def skip_reason(self, case):
        return "ruled out" if case[1] == "n" else None

    def run_case(self, case):
        if case[1] != "p":
            raise RankFailure({"c": "crash", "h": "hang"}[case[1]], "")
        return Outcome()

    def on_failure(self, case, failure):
        return Outcome.failed()


@pytest.mark.parametrize(
    ("rule", "keep_going", "script", "statuses"),
    [
        (StopRule(hangs=2, crashes=3), False, "ccpccnchp", "ffpffnfss"),
        (StopRule(hangs=2, crashes=3), False, "hphchnp", "fpfffns"),
        (StopRule(hangs=2), False, "hchccchhp", "ffffffffs"),
        (StopRule(hangs=3, in_a_row=False), False, "hphchp", "fpfffs"),
        (StopRule(hangs=1, crashes=1), True, "hchp", "fffp"),
    ],
)
def test_a_run_stops_by_its_rule_and_enters_every_case(rule, keep_going, script, statuses):
    shares = []
    run = Scripted(Account(), keep_going, shares.append)
    run.stop_rule = rule
    run.run_cases(list(enumerate(script)))
    assert "".join(entry.status[0] for entry in run.account.entries.values()) == statuses
    assert sum(shares) == pytest.approx(1)


def test_a_pool_knows_whose_step_crashed_and_loads_its_new_ranks_again():
    def steps(crashes_in):
        everyone = yield Step(GOLDEN, dist.get_rank())
        if crashes_in == GOLDEN:
            os._exit(1)
        first_only = yield Step(OPERATOR, os.environ["LOADED"], to=0)
        return everyone, first_only

    with RankPool(ForkServer.shared(), 2, "cpu", AdaptiveTimeout(60)) as pool:
        pool.load(lambda: os.environ.update(LOADED="yes"))
        with pytest.raises(RankFailure) as caught:
            pool.run_steps(steps, GOLDEN)
        assert caught.value.during == GOLDEN and not pool.alive
        assert pool.run_steps(steps, None) == [([0, 1], ["yes", "yes"]), ([0, 1], None)]

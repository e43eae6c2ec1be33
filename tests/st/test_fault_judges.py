"""The fault score's allclose test runs kernels on real ranks, forward and backward."""

import pytest

from benchmarks.fault_judges import allclose
from benchmarks.fault_judges.score import outcome
from tests.corpus import catalogue


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("family/bias on every rank", "not blamed"),
        ("family/no gradient for gamma", "not blamed"),
        ("family/rows past 512", "missed"),
        ("family/a linear layer with a backward of its own", "passed"),
    ],
)
def test_the_usual_test_sees_plain_faults_but_cannot_blame_them(write, name, expected):
    (case,) = [case for case in catalogue() if case.id == name]
    assert outcome(case, allclose.judge(case, write(case.source))) == expected

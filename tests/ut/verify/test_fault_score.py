"""The catalogue behind benchmarks/faults.py is wide enough, and its score can fail."""

from dataclasses import replace

import pytest

from benchmarks.fault_judges import allclose
from benchmarks.fault_judges.score import NOT_APPLICABLE, Alarm, Score, Verdict, outcome
from tests.corpus import Case, Form, Kind, catalogue, labels, sample

FAULT = Case("fault", Form.KERNEL, Kind.TAIL, "", "computation")
CORRECT = Case("correct", Form.KERNEL, Kind.TAIL, "")


def said(*blames, kind="mismatch", text=""):
    return Verdict(tuple(Alarm(kind, blame, text) for blame in blames))


@pytest.mark.parametrize("chosen", [list, sample])
def test_there_are_sixty_faults_of_every_kind_and_as_many_correct_variants(chosen):
    cases = chosen(catalogue())
    faults, correct = ([case for case in cases if case.is_fault == wanted] for wanted in (True, False))
    assert 60 <= len(faults) <= len(correct)
    assert {case.kind for case in faults} == {case.kind for case in correct} == set(Kind)
    assert len({case.id for case in cases}) == len({case.source for case in cases}) == len(cases)
    for case in cases:
        compile(case.source, case.id, "exec")


def test_every_label_names_a_fault():
    labelled = {name for table in (labels.KINDS, labels.BLAMES) for names in table.values() for name in names}
    assert labelled <= {case.name for case in catalogue()}


@pytest.mark.parametrize(
    ("case", "verdict", "expected"),
    [
        (FAULT, said("computation", None), "rightly blamed"),
        (FAULT, said(), "missed"),
        (FAULT, said("communication"), "wrongly blamed"),
        (FAULT, said("computation", "fusion"), "wrongly blamed"),
        (FAULT, said(None), "not blamed"),
        (FAULT, NOT_APPLICABLE, "not applicable"),
        (FAULT, Verdict(error="UsageError: cannot be loaded"), "error"),
        (FAULT, said("computation", kind="crash"), "error"),
        (FAULT, said("computation", kind="nothing-checked"), "error"),
        (replace(FAULT, crashes=True), said("computation", kind="crash"), "rightly blamed"),
        (replace(FAULT, crashes=True), said("computation", kind="crash", text="raised NameError: x"), "error"),
        (replace(FAULT, crashes=True), said(None, kind="crash", text="ranks crash while they load it"), "error"),
        (CORRECT, said(), "passed"),
        (CORRECT, said(None), "false alarm"),
    ],
)
def test_what_a_verdict_counts_as(case, verdict, expected):
    assert outcome(case, verdict) == expected


def test_the_target_fails_on_one_miss_one_false_alarm_or_too_many_wrong_blames():
    def score(*more):
        return Score.of([*[(FAULT, said("computation"))] * 9, (CORRECT, said()), *more])

    wrong = FAULT, said("fusion")
    assert score(wrong).meets_target and not score(wrong, wrong).meets_target
    missed, alarmed, broken = score((FAULT, said())), score((CORRECT, said(None))), score((FAULT, Verdict(error="")))
    assert (missed.caught, missed.faults, alarmed.false_alarms, broken.caught, broken.errors) == (9, 10, 1, 9, 1)
    assert not (missed.meets_target or alarmed.meets_target or broken.meets_target)
    assert score((FAULT, NOT_APPLICABLE)) == replace(score(), not_applicable=1)


@pytest.mark.parametrize(
    ("name", "usual"), [("rule/uneven mean", "missed"), ("rule/gradient scaled", "rightly blamed")]
)
def test_the_usual_test_sees_a_plain_fault_and_misses_one_of_uneven_shards(write, name, usual):
    (case,) = [case for case in catalogue() if case.id == name]
    assert outcome(case, allclose.judge(case, write(case.source))) == usual

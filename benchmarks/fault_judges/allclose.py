"""The usual practice: random inputs, an unfused reference, and ``assert_close``, forward and backward."""

from pathlib import Path

from tests.corpus import Case, Form
from tests.corpus.case import LAYOUT

from . import allclose_ranks, allclose_rules
from .score import Alarm, Verdict
from .verifier import HANG_SECONDS


def judge(case: Case, path: Path) -> Verdict:
    """A failing test of a rule blames the rule. One of a fused kernel does not say which part is at fault."""
    if case.form is Form.RULE:
        failure = allclose_rules.failure(path)
    else:
        failure = allclose_ranks.failure(path, case.form, HANG_SECONDS if case.hangs else 60)
    blame = LAYOUT if case.form is Form.RULE else None
    return Verdict(() if failure is None else (Alarm("mismatch", blame, failure),))

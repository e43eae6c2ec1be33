"""This project's verdict: ``hp-verify layouts FILE`` for a rule, and ``hp-verify precision FILE`` for the rest."""

from pathlib import Path

from hyper_parallel.verify import check_layouts, check_precision
from tests.corpus import Case, Form

from .score import Alarm, Verdict

#: The one option that is ever given. The default would wait a minute for each hang.
HANG_SECONDS = 5


def judge(case: Case, path: Path) -> Verdict:
    check = check_layouts if case.form is Form.RULE else check_precision
    report = check([path], **({"timeout": HANG_SECONDS} if case.hangs else {}))
    return Verdict(tuple(Alarm(each.kind, each.blame, each.message) for each in report.findings))

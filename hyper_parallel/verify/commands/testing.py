"""A one-line assertion for anyone's tests."""

import os
from pathlib import Path
from typing import Any

from ..gating.known import file as known_file
from ..gating.known.accepting import accept_known, recheck_of
from ..report.terminal import as_text
from ..results import Report
from ..specs import OpSpec
from .verifying import check_layouts


def assert_rule(
    target: str | os.PathLike[str] | OpSpec, *, known: str | os.PathLike[str] | None = None, **options: Any
) -> Report:
    """Replay the rule of an operator name, a rule file or a spec, and fail with the findings.

    The options are those of ``check_layouts``, such as ``meshes=["2x4"]``. ``known`` is a file of accepted findings.
    """
    __tracebackhide__ = True
    recheck = None if known is None else recheck_of(known_file.read(Path(known)))
    report = check_layouts([target], recheck=recheck, **options)
    if known is not None:
        accept_known(report, known)
    if not report.passed:
        raise AssertionError(f"{report.verdict}\n{as_text(report.new_findings)}")
    return report

"""A one-line assertion for anyone's tests."""

import os
from typing import Any

from .api.known import accept_known
from .api.verifying import check_layouts
from .report.terminal import as_text
from .results import Report
from .specs import OpSpec


def assert_rule(
    target: str | os.PathLike[str] | OpSpec, *, known: str | os.PathLike[str] | None = None, **options: Any
) -> Report:
    """Replay the rule of an operator name, a rule file or a spec, and fail with the findings.

    The options are those of ``check_layouts``, such as ``meshes=["2x4"]``. ``known`` is a file of accepted findings.
    """
    __tracebackhide__ = True
    report = check_layouts([target], **options)
    if known is not None:
        accept_known(report, known)
    if not report.passed:
        raise AssertionError(f"\n{as_text(report.new_findings)}")
    return report

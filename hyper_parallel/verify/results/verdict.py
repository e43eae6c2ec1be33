"""The one verdict. The terminal, every report format, the Python API, pytest and the gate all take it from here."""

from collections.abc import Iterable, Mapping
from typing import Any

from .findings import Finding

PASSED, FAILED, INCOMPLETE = "PASSED", "FAILED", "INCOMPLETE"
#: The kind of a finding about something that was owed and not checked.
NOT_CHECKED = "not-checked"


def verdict_of(findings: Iterable[Finding]) -> str:
    kinds = {finding.kind for finding in findings if not finding.known}
    return FAILED if kinds - {NOT_CHECKED} else INCOMPLETE if kinds else PASSED


def stored_verdict(report: Mapping[str, Any]) -> str:
    """Of a JSON report. One from the first release has no finding for what it left unchecked, and only did not pass."""
    verdict = verdict_of(map(Finding.from_dict, report["findings"]))
    return INCOMPLETE if verdict == PASSED and not report["passed"] else verdict

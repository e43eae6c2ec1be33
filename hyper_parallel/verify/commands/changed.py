"""``--changed-since`` on another host."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..checks.layouts.replay import Subject
from ..gating.affected import Selection
from ..results import Report
from ..specs import OpSpec

Rules = list[tuple[Subject, list[str]]]


def affected_rules(selection: Selection, report: Report, rules: Rules, given: Sequence[Any]) -> Rules:
    """Each comes with its command, whose third word is the target. A spec that was given as an object always runs."""
    kept, files = (
        [],
        [os.path.normpath(each) for each in given if not isinstance(each, OpSpec) and os.path.isfile(each)],
    )
    for subject, command in rules:
        own = [Path(command[2])] * (os.path.normpath(command[2]) in files)
        own += [subject.rule.source] if subject.rule.source and subject.rule.source not in own else []
        op = "/".join(filter(None, (subject.host.name, subject.spec.name)))
        is_object = any(isinstance(each, OpSpec) and each.name == subject.spec.name for each in given)
        if is_object or not selection.skips(report, op, ["rule"], own):
            kept.append((subject, command))
    selection.tell(report, bool(kept))
    return kept

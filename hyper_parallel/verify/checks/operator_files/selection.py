"""Which cases ``--case`` chooses."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ...results.errors import UsageError
from ...results.operators import CaseResult


def select(cases: Sequence[CaseResult], patterns: Sequence[str]) -> list[CaseResult]:
    """A pattern is a case's number, or labels that must all agree, as ``S=2048,H=1``. Each must choose something."""
    chosen = set()
    for pattern in patterns:
        if re.fullmatch(r"[0-9]{1,9}", pattern.strip()):
            found = {int(pattern)} & {case.number for case in cases}
            if not found:
                raise UsageError(f"--case {pattern}: the cases are numbered from 1 to {len(cases)}")
        else:
            wanted = _conditions(pattern, list(cases[0].labels))
            found = {case.number for case in cases if all(_is(case.labels[name], text) for name, text in wanted)}
            if not found:
                name = wanted[0][0]
                values = list(dict.fromkeys(str(case.labels[name]) for case in cases))
                raise UsageError(f"--case {pattern} matches no case; {name} is one of {', '.join(values[:20])}")
        chosen |= found
    return [case for case in cases if case.number in chosen or not patterns]


def patterns_of(cases: Sequence[CaseResult]) -> dict[int, str]:
    """By number, what chooses each case alone: its labels if they can, since those stay when a case is added."""
    written = {case.number: [(name, str(value)) for name, value in case.labels.items()] for case in cases}
    texts = {number: ",".join(map("=".join, own)) for number, own in written.items()}
    counts = Counter(text.replace(" ", "") for text in texts.values())

    def is_usable(number: int) -> bool:
        text = texts[number]
        if not text or counts[text.replace(" ", "")] > 1 or not text.isprintable() or " at 0x" in text:
            return False
        try:
            return _conditions(text, list(dict(written[number]))) == written[number]
        except UsageError:
            return False

    return {number: text if is_usable(number) else str(number) for number, text in texts.items()}


def _conditions(pattern: str, names: list[str]) -> list[tuple[str, str]]:
    """A comma separates only before another name and =, since a value may be a shape."""
    pairs = [part.partition("=") for part in re.split(r",(?=[^,=]+=)", pattern)]
    for name, equals, _ in pairs:
        if not equals or name.strip() not in names:
            known = f"the labels are {', '.join(names)}" if names else "the cases have no labels"
            raise UsageError(f"--case {pattern}: write a case's number, or LABEL=VALUE; {known}")
    return [(name.strip(), text.strip()) for name, _, text in pairs]


def _is(value: Any, text: str) -> bool:
    if isinstance(value, int | float) and not isinstance(value, bool):
        try:
            return value == float(text) or str(value) == text
        except ValueError:
            return False
    return str(value).replace(" ", "") == text.replace(" ", "")

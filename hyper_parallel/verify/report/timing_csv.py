"""The timing CSV: the labels in their declared order, then the times and speed-ups."""

import csv
import io
import re
from typing import Any

from ..results.operators import TIMING_COLUMNS, OperatorCheck

_NUMBER = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")


def timing_csv(check: OperatorCheck) -> str:
    """A run that failed or was not timed has the header alone."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*map(_as_text, check.label_names), *TIMING_COLUMNS])
    for case in check.cases:
        if case.timing is not None:
            figures = ("" if value is None else f"{value:.9g}" for value in case.timing.columns().values())
            writer.writerow([*(_as_text(case.labels[name]) for name in check.label_names), *figures])
    return text.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe before it keeps it text."""
    if (
        isinstance(value, str)
        and not _NUMBER.fullmatch(value)
        and re.match(r"[\t\r\n]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", value)
    ):
        return f"'{value}"
    return value

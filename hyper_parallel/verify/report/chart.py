"""A chart of time and speed-up by case, as SVG with no script and no style sheet."""

import re
from importlib.resources import files
from statistics import median

from ..results.operators import OperatorCheck

_MAX_CASES, _MAX_NAME = 500, 38
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def timing_chart(check: OperatorCheck) -> str:
    from jinja2 import Environment  # only a chart needs it, and a run should start quickly

    timed = [(case, case.timing) for case in check.cases if case.timing is not None]
    varying = [name for name in check.label_names if len({str(case.labels[name]) for case, _ in timed}) > 1]
    rows = [
        {
            "name": _short(case.number, {name: case.labels[name] for name in varying or check.label_names}),
            "full_name": case.name,
            "golden": median(timing.golden),
            "custom": median(timing.custom),
            "speedup": timing.columns()["speedup_median"] or 0,
        }
        for case, timing in timed[:_MAX_CASES]
    ]
    source = (files(__package__.rpartition(".")[0]) / "templates" / "timing_chart.svg.tmpl").read_text(encoding="utf-8")
    template = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    text = template.render(
        check=check,
        rows=rows,
        left_out=len(timed) - len(rows),
        longest=max((row[path] for row in rows for path in ("golden", "custom")), default=0) or 1,
        fastest=max([1, *(row["speedup"] for row in rows)]),
    )
    return _NOT_XML.sub("\ufffd", text) + "\n"


def _short(number: int, labels: dict[str, object]) -> str:
    text = f"{number}. " + ", ".join(f"{name}={value}" for name, value in labels.items())
    return text if len(text) <= _MAX_NAME else f"{text[: _MAX_NAME - 3]}..."

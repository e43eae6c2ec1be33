"""A chart of time and speed-up by case, as SVG with no script and no style sheet."""

from .outline import Json
from .templates import render

_MAX_NAME = 38


def timing_chart(check: Json, most: int = 500) -> str:
    """``check`` is one of a JSON report's operators."""
    timed = [case for case in check["cases"] if case["statistics"]]
    every = list(timed[0]["labels"]) if timed else []
    varying = [name for name in every if len({str(case["labels"].get(name)) for case in timed[:most]}) > 1]
    rows = [
        {
            "name": _name(case, varying or every, _MAX_NAME),
            "full_name": _name(case, every, 500),
            **{path: case["statistics"][f"{path}_median_us"] for path in ("golden", "custom")},
            "speedup": case["statistics"]["speedup_median"] or 0,
        }
        for case in timed[:most]
    ]
    return render(
        "timing_chart.svg.tmpl",
        check=check,
        rows=rows,
        left_out=len(timed) - len(rows),
        longest=max((row[path] for row in rows for path in ("golden", "custom")), default=0) or 1,
        fastest=max([1, *(row["speedup"] for row in rows)]),
    )


def _name(case: Json, labels: list[str], longest: int) -> str:
    text = f"{case['number']}. " + ", ".join(f"{name}={case['labels'].get(name)}" for name in labels)
    return text if len(text) <= longest else f"{text[: longest - 3]}..."

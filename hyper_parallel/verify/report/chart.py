"""A chart of time and speed-up by case, as SVG with no script and no style sheet."""

from .outline import Json
from .templates import render

_MAX_NAME = 38


def timing_chart(check: Json, most: int = 500) -> str:
    """``check`` is one of a JSON report's operators."""
    timed = [case for case in check["cases"] if case["statistics"]]
    rows = []
    for case in timed[:most]:
        name = ", ".join(f"{label}={value}" for label, value in case["labels"].items()) or f"case {case['number']}"
        rows.append(
            {
                "name": name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME - 3]}...",
                "full_name": name[:500],
                **{path: case["statistics"][f"{path}_median_us"] for path in ("golden", "custom")},
                "speedup": case["statistics"]["speedup_median"] or 0,
            }
        )
    return render(
        "timing_chart.svg.tmpl",
        check=check,
        rows=rows,
        left_out=len(timed) - len(rows),
        longest=max((row[path] for row in rows for path in ("golden", "custom")), default=0) or 1,
        fastest=max([1, *(row["speedup"] for row in rows)]),
    )

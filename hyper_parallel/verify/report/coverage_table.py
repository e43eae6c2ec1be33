"""The gate's coverage figures as rows of text, for the terminal, Markdown and HTML."""

from collections.abc import Sequence

from ..results.wording import percent
from .outline import Json

_SHORT = {"computation": "comp.", "communication": "comm."}


def coverage_table(coverage: Json) -> list[list[str]]:
    """The headers, the totals, then each operator. Columns that nobody has are left out."""
    rows = [
        {"operator": name, **_code("", coverage[key])}
        for key, name in (("total", "(all files)"), ("changed", "(changed lines)"))
        if coverage.get(key)
    ]
    for own in coverage["operators"]:
        mutants = own["mutants"]
        rows.append(
            {
                "operator": own["op"],
                **_code("", own["rule"]),
                **_code("kernel ", own["kernel"]),
                "layouts": _share(own["layouts"]),
                "mutants": _share(mutants and mutants["score"]),
                "gradients": "yes" * own["gradients"],
                **{name: " ".join(map(str, own[name])) for name in ("dtypes", "ranks", "devices")},
                "layers": "all 3"
                if len(own["layers"]) == 3
                else " ".join(_SHORT.get(each, each) for each in own["layers"]),
            }
        )
    order = ("operator", "lines", "branches", "kernel lines", "kernel branches", "layouts", "mutants", "gradients")
    headers = [name for name in (*order, "dtypes", "ranks", "layers", "devices") if any(row.get(name) for row in rows)]
    return [headers, *([row.get(name) or "-" for name in headers] for row in rows)]


def _code(prefix: str, figures: Json | None) -> dict[str, str]:
    return {f"{prefix}{name}": _share(figures.get(name)) for name in ("lines", "branches") if figures}


def _share(counts: Sequence[int] | None) -> str:
    return percent(counts[0] / counts[1] if counts[1] else 1) if counts else ""

"""Compared tensors in a terminal: a row of figures for each, and what every standard says."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..results.comparisons import TensorComparison, printable
from ..standards import STANDARDS, Comparison
from .widgets import line, new_table, verdict

_FIGURES = {
    "max abs": ("max_abs_error", ".3g"),
    "mean abs": ("mean_abs_error", ".3g"),
    "MERE": ("mere", ".3g"),
    "MARE": ("mare", ".3g"),
    "SNR, dB": ("snr_db", ".1f"),
    "ULP": ("max_ulp", ".3g"),
    "cosine": ("cosine", ".6f"),
}
_MOST_ROWS = 40


def show(console: Console, comparisons: Sequence[TensorComparison]) -> None:
    judged = [each.comparison for each in comparisons if each.comparison is not None]
    line(console, Text.assemble(("Compared", "bold"), f" {len(judged)} tensor{'s' * (len(judged) != 1)}"))
    for limits in dict.fromkeys(_limits(each) for each in judged if each.metrics.differing is not None):
        line(console, Text(limits))
    for reason in dict.fromkeys(each.reason for each in judged if each.reason):
        line(console, Text(f"Reason for the limits: {reason}", "yellow"))

    # Every failure has a row, and passes fill what room is left.
    room = max(0, _MOST_ROWS - sum(bool(each.findings) for each in comparisons))
    hidden = set([id(each) for each in comparisons if not each.findings][room:])
    table = new_table("tensor", "shape", *_FIGURES, "result", right=_FIGURES)
    for each in comparisons:
        if id(each) not in hidden:
            result = verdict(not each.findings)
            if each.comparison is not None and each.comparison.metrics.nonfinite_mismatched:
                result.append(" NaN/inf")  # which the figures beside it leave out
            table.add_row(Text(printable(each.name)), *_cells(each.comparison), result)
    console.print(table)
    if hidden:
        line(console, Text(f"{len(hidden)} more passed; --json lists them all"))
    for label, wanted in (("Met", True), ("Not met", False)):
        if names := [name for name in STANDARDS if _overall(judged, name) is wanted]:
            line(console, Text(f"{label} at the published limits: {', '.join(names)}"))
    console.print()


def _limits(comparison: Comparison) -> str:
    limits = ", ".join(f"{name} {value:.3g}" for name, value in comparison.limits.items()) or "must be equal"
    return f"{comparison.format} by {comparison.standard}: {limits}"


def _cells(comparison: Comparison | None) -> list[str]:
    if comparison is None:
        return ["unpaired", *("-" for _ in _FIGURES)]
    figures = ((getattr(comparison.metrics, name), style) for name, style in _FIGURES.values())
    shape = "x".join(map(str, comparison.shape)) or "scalar"
    return [shape, *("-" if value is None else format(value, style) for value, style in figures)]


def _overall(judged: Sequence[Comparison], standard: str) -> bool | None:
    """Met only if it applies to every tensor."""
    verdicts = {each.verdicts[standard] for each in judged}
    return False if False in verdicts else True if verdicts == {True} else None

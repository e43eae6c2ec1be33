"""Compared tensors in a terminal: a row of figures for each, and what every standard says."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..results.comparisons import TensorComparison
from ..standards import STANDARDS, Comparison
from .widgets import line, new_table, result

_FIGURES = {
    "max abs": ("max_abs_error", ".3g"),
    "mean abs": ("mean_abs_error", ".3g"),
    "MERE": ("mere", ".3g"),
    "MARE": ("mare", ".3g"),
    "SNR, dB": ("snr_db", ".1f"),
    "ULP": ("max_ulp", ".3g"),
    "cosine": ("cosine", ".6f"),
}
_FEW_ROWS, _MOST_ROWS = 4, 40


def show(console: Console, comparisons: Sequence[TensorComparison], verbose: bool) -> None:
    judged = [each.comparison for each in comparisons if each.comparison is not None]
    for limits in dict.fromkeys(_limits(each) for each in judged if each.metrics.differing is not None):
        line(console, Text(limits))

    # Failures have the first claim on the rows, and passes fill what room is left.
    most = max(_MOST_ROWS, sum(bool(each.findings) for each in comparisons)) if verbose else _FEW_ROWS
    shown = {id(each) for each in sorted(comparisons, key=lambda each: each.passed)[:most]}
    table = new_table("tensor", "result", "shape", *_FIGURES, right=_FIGURES)
    for each in (each for each in comparisons if id(each) in shown):
        word = result(each.findings)
        if each.comparison is not None and each.comparison.metrics.nonfinite_mismatched:
            word.append(" NaN/inf")  # which the figures beside it leave out
        table.add_row(each.subject, word, *_cells(each.comparison))
    console.print(table)
    if hidden := len(comparisons) - len(shown):
        line(console, Text(f"{hidden:,} more {'passed; --json lists them all' if verbose else 'are in --verbose'}"))
    for label, wanted in (("Met", True), ("Not met", False)):
        if names := [name for name in STANDARDS if _overall(judged, name) is wanted]:
            line(console, Text(f"{label} at the published limits: {', '.join(names)}"))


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

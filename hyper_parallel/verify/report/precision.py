"""The three layers, and the published standards' view of them, in a terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..results import Accuracy, Finding, LayerResult, PrecisionCheck
from .widgets import failure, line, new_table

_FIGURES = {"MERE": "mere", "MARE": "mare", "SNR dB": "snr_db", "ULP": "max_ulp", "max abs": "max_abs_error"}
_STANDARDS = ("allclose", "mere-mare", "cann", "l0", "l1", "l2", "snr")


def show(console: Console, checks: Sequence[PrecisionCheck]) -> None:
    layers = list(dict.fromkeys(layer.layer for check in checks for layer in check.layers))
    table = new_table("operator", "ranks", "dtypes", *layers, "calls", right=("ranks", "calls"))
    for check in checks:
        for position, size in enumerate(dict.fromkeys(layer.ranks for layer in check.layers)):
            own = [layer for layer in check.layers if layer.ranks == size]
            cells = [_cell([layer for layer in own if layer.layer == name], check.findings) for name in layers]
            dtypes, calls = " ".join(dict.fromkeys(layer.dtype for layer in own)), sum(layer.calls for layer in own)
            table.add_row(Text(check.op if position == 0 else ""), str(size), dtypes, *cells, str(calls))
    first = checks[0]
    line(console, Text.assemble(("Precision", "bold"), f" on real processes ({first.device}, {first.backend})"))
    kernels: dict[str, list[str]] = {}
    for check in checks:
        how = ", in Triton's interpreter under the sanitizer" if check.emulated else ""
        if check.framework == "mindspore":
            how = ", in MindSpore, with Ascend's collectives emulated"
        kernels.setdefault(check.kernel + how, []).append(check.op)
    for kernel, names in kernels.items():
        line(console, Text(f"{', '.join(names)}: {kernel}"))
    console.print(table)
    if any(check.accuracy for check in checks):
        _accuracy(console, [check for check in checks if check.accuracy])


def skips(checks: Sequence[PrecisionCheck]) -> Counter[str]:
    verdicts = (each for check in checks for layer in check.layers for each in layer.cases.values())
    return Counter(each for each in verdicts if each not in ("passed", "failed"))


def _cell(layers: Sequence[LayerResult], findings: Sequence[Finding]) -> Text:
    failed = [layer.dtype for layer in layers if layer.status == "failed"]
    if failed:
        return failure(findings) + f" {' '.join(failed)}"
    return Text("pass", "green") if layers and all(layer.status == "passed" for layer in layers) else Text("skipped")


def _accuracy(console: Console, checks: Sequence[PrecisionCheck]) -> None:
    """The largest group stands for all; the JSON report has the others."""
    first = checks[0]
    judge = f"{first.standard} decides" if first.standard else "for information: the rounding bound decides"
    line(console, Text.assemble(("Published standards", "bold"), f" on the worst rank ({judge})"))
    numbers = ("ranks", *_FIGURES, "of bound")
    for check in checks:
        if len(checks) > 1:
            line(console, Text(check.op, "bold"))
        table = new_table("inputs", *numbers, "standards not met", right=numbers)
        largest = max(row.ranks for row in check.accuracy)
        for row in (row for row in check.accuracy if row.ranks == largest):
            figures = [_figure(row.metrics.get(name)) for name in _FIGURES.values()]
            share = "-" if row.share_of_bound is None else f"{row.share_of_bound:.0%}"
            table.add_row(f"{row.dtype} {row.inputs}", str(row.ranks), *figures, share, _unmet(row))
        console.print(table)
    if any("*" in _unmet(row) for check in checks for row in check.accuracy):
        line(console, Text("* The unfused torch.distributed baseline does not meet it either."))


def _unmet(row: Accuracy) -> str:
    shared = row.baseline.get("verdicts", {})
    return " ".join(name + "*" * (shared.get(name) is False) for name in _STANDARDS if row.verdicts.get(name) is False)


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"

"""The terminal's tables of figures. What passed and what failed is the outline's, and no table here repeats that."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from ..results import Accuracy, LayoutCheck, PrecisionCheck
from ..results.comparisons import TensorComparison
from ..results.limits import LimitCheck
from ..results.metrics import Comparison
from ..results.operators import OperatorCheck
from ..results.programs import ProgramCheck
from ..results.wording import counted, percent
from ..standards import STANDARDS
from .outline import check_status
from .widgets import Table, heading, line, status_text, whole_line

_FEW, _COMMONEST, _MOST_TENSORS, _BAR = 4, 6, 40, 12
#: By header: the metric and its format.
_METRICS = {
    "max abs": ("max_abs_error", ".3g"),
    "mean abs": ("mean_abs_error", ".3g"),
    "MERE": ("mere", ".3g"),
    "MARE": ("mare", ".3g"),
    "SNR, dB": ("snr_db", ".1f"),
    "ULP": ("max_ulp", ".3g"),
    "cosine": ("cosine", ".6f"),
}
_PUBLISHED = ("allclose", "mere-mare", "cann", "l0", "l1", "l2", "snr")
_RATES = {
    "algorithm_gb_per_s": ("alg GB/s", "{:.3g}"),
    "bus_gb_per_s": ("bus GB/s", "{:.3g}"),
    "tflop_per_s": ("TFLOP/s", "{:.3g}"),
    "communication_hidden": ("hidden", "{:.0%}"),
}


def show_mutants_and_missed(console: Console, check: LayoutCheck) -> None:
    if (mutants := check.mutants) is not None:
        count = mutants.caught + len(mutants.survivors)
        score = f"{mutants.caught} of {count} caught ({percent(mutants.caught / count) if count else 'none to catch'})"
        heading(console, "Mutants", f"of {check.op}: {score}; {mutants.stricter} more only refuse more")
        for each in mutants.survivors:
            where = f"at line {each.line}, {each.id} ({each.effect})"
            whole_line(console, Text.assemble(("  Survived ", "yellow"), where))
    for advice in check.missed:
        whole_line(console, Text.assemble(("Missed ", "yellow"), f"{check.op}: {advice}"))


def show_communication(console: Console, checks: Sequence[LayoutCheck]) -> None:
    """What a host that redistributes by itself added: with an example of each for a few operators, else in all."""
    for group in [[check] for check in checks] if len(checks) <= _FEW else [checks]:
        meshes, is_one = [mesh for check in group for mesh in check.meshes], len(group) == 1
        added = sum((Counter(mesh.communication) for mesh in meshes), Counter[str]())
        if not added:
            continue
        name, calls = group[0].op if is_one else f"{len(group)} operators", sum(mesh.replays for mesh in meshes)
        heading(console, "Communication", f"that the host added to {name}, in {added.total()} of {calls} calls")
        examples = {kind: case for mesh in reversed(meshes) for kind, case in mesh.communication_examples.items()}
        rows = [[kind, str(count), *[examples[kind]] * is_one] for kind, count in added.most_common(_COMMONEST)]
        rows += [[f"{len(added) - _COMMONEST} rarer ones, in --json"]] * (len(added) > _COMMONEST)
        console.print(Table(["collectives", "calls", *["as in"] * is_one], rows, right=["calls"]))


def show_accuracy(console: Console, check: PrecisionCheck) -> None:
    """For the largest group; the JSON report has the others."""
    if not check.accuracy:
        return
    ranks = max(row.ranks for row in check.accuracy)
    judge = f"{check.standard} decides" if check.standard else "for information: the rounding bound decides"
    heading(console, "Published standards", f"for {check.op}, on the worst of {ranks} ranks ({judge})")
    rows = [
        [f"{row.dtype} {row.inputs}", *_figures(row.metrics), _figure(row.share_of_bound, ".0%"), _unmet(row)]
        for row in check.accuracy
        if row.ranks == ranks
    ]
    console.print(Table(["inputs", *_METRICS, "of bound", "standards not met"], rows, right=[*_METRICS, "of bound"]))
    if any("*" in row[-1] for row in rows):
        line(console, Text("* The unfused torch.distributed baseline does not meet it either."))


def show_output_and_times(console: Console, check: OperatorCheck, verbose: bool) -> None:
    for text in check.output[: None if verbose else _FEW]:
        line(console, Text(text, "dim"))
    if not verbose and len(check.output) > _FEW:
        line(console, Text(f"The ranks printed {len(check.output):,} lines; --verbose shows them all", "dim"))
    timed = [(case, case.timing.columns()) for case in check.cases if case.timing is not None]
    if not timed:
        return
    rates = [name for name in _RATES if any(name in case.rates for case, _ in timed)]
    compared = ["baseline"] * any(case.baseline for case, _ in timed)
    fastest, rows = max([1.0, *(times["speedup_median"] or 0 for _, times in timed)]), []
    for case, times in timed:
        speedup = times["speedup_median"] or 0
        cells: list[Text | str] = [*map(str, (case.number, *case.labels.values()))]
        cells += [f"{times['golden_median_us']:,.1f}", f"{times['custom_median_us']:,.1f}", f"{speedup:.2f}"]
        cells += [_RATES[name][1].format(case.rates[name]) if name in case.rates else "-" for name in rates]
        cells += [case.baseline["verdict"] if case.baseline else "-"] * len(compared)
        rows.append([*cells, Text("#" * round(_BAR * speedup / fastest), "green" if speedup >= 1 else "red")])
    figures = ["golden us", "custom us", "speed-up", *(_RATES[name][0] for name in rates)]
    heading(console, check.op, f"on {counted(check.ranks, 'rank')}")
    console.print(Table(["case", *check.label_names, *figures, *compared, ""], rows, right=["case", *figures]))
    runs = f"Medians of {check.repeats} runs after {check.warmup} to warm up; each lasts as long as its slowest rank."
    line(console, Text(runs))
    if check.emulated:
        caveat = "These times, and those in the CSV, are of emulated ranks on a CPU. They say nothing of a card."
        line(console, Text(caveat, "yellow"))


def show_comparisons(console: Console, checks: Sequence[TensorComparison], verbose: bool) -> None:
    judged = [each.comparison for each in checks if each.comparison is not None]
    for limits in dict.fromkeys(_limits(each) for each in judged if each.metrics.differing is not None):
        line(console, Text(limits))
    # Failures get their rows first, and passes fill what room is left.
    most = max(_MOST_TENSORS, sum(bool(each.findings) for each in checks)) if verbose else _FEW
    shown = {id(each) for each in sorted(checks, key=lambda each: each.passed)[:most]}
    rows = [_tensor_row(each) for each in checks if id(each) in shown]
    console.print(Table(["tensor", "result", "shape", *_METRICS], rows, right=_METRICS))
    if hidden := len(checks) - len(shown):
        line(console, Text(f"{hidden:,} more {'passed; --json lists them all' if verbose else 'are in --verbose'}"))
    verdicts = {name: {each.verdicts[name] for each in judged} for name in STANDARDS}
    met = [name for name in STANDARDS if verdicts[name] == {True}]  # it must apply to every tensor
    for label, names in (("Met", met), ("Not met", [name for name in STANDARDS if False in verdicts[name]])):
        if names:
            line(console, Text(f"{label} at the published limits: {', '.join(names)}"))


def show_plan(console: Console, check: ProgramCheck) -> None:
    for each in check.plan:
        parts = [*(f"{name} {layout}" for name, layout in each.parameters.items()), *each.collectives]
        parts += [f"output {layout}" for layout in each.outputs]
        line(console, Text(f"{each.name}: {'; '.join(parts)}"))


def show_limits(console: Console, checks: Sequence[LimitCheck]) -> None:
    rows = [
        (each.chip, each.step, each.operator or "none", each.case, status_text(check_status(each))) for each in checks
    ]
    console.print(Table(["chip", "step", "torch_npu operator", "case", "limits"], rows))


def _tensor_row(check: TensorComparison) -> list[Text | str]:
    result, comparison = status_text(check_status(check)), check.comparison
    if comparison is None:
        return [check.subject, result, "unpaired", *_figures({})]
    result.append(" NaN/inf" * bool(comparison.metrics.nonfinite_mismatched))  # which the figures leave out
    shape = "x".join(map(str, comparison.shape)) or "scalar"
    return [check.subject, result, shape, *_figures(vars(comparison.metrics))]


def _limits(comparison: Comparison) -> str:
    limits = ", ".join(f"{name} {value:.3g}" for name, value in comparison.limits.items()) or "must be equal"
    return f"{comparison.format} by {comparison.standard}: {limits}"


def _unmet(row: Accuracy) -> str:
    baseline = row.baseline.get("verdicts", {})
    unmet = (name for name in _PUBLISHED if row.verdicts.get(name) is False)
    return " ".join(name + "*" * (baseline.get(name) is False) for name in unmet)


def _figures(metrics: dict[str, float | None]) -> list[str]:
    return [_figure(metrics.get(name), style) for name, style in _METRICS.values()]


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)

"""An operator file's cases in a terminal."""

from rich.console import Console
from rich.text import Text

from ..results.operators import CaseResult, OperatorCheck
from .widgets import counted, failure, line, new_table

_RATES = {
    "algorithm_gb_per_s": ("alg GB/s", "{:.3g}"),
    "bus_gb_per_s": ("bus GB/s", "{:.3g}"),
    "tflop_per_s": ("TFLOP/s", "{:.3g}"),
    "communication_hidden": ("hidden", "{:.0%}"),
}
_BAR = 12
_MAX_PASSED_ROWS = 40
_FEW_LINES = 4


def show(console: Console, check: OperatorCheck, verbose: bool) -> None:
    shown = check.output if verbose else check.output[:_FEW_LINES]
    for text in shown:
        line(console, Text(text, "dim"))
    if len(shown) < len(check.output):
        line(console, Text(f"The ranks printed {len(check.output):,} lines; --verbose shows them all", "dim"))
    timed = [case for case in check.cases if case.timing is not None]
    if timed or verbose:
        line(console, Text.assemble((check.op, "bold"), f" on {counted(check.ranks, 'rank')}"))
    if timed:
        _times(console, check, timed)
    elif verbose:
        _verdicts(console, check)


def _verdicts(console: Console, check: OperatorCheck) -> None:
    shown = [case for case in check.cases if case.status == "failed" or len(check.cases) <= _MAX_PASSED_ROWS]
    table = new_table("case", *check.label_names, "input shapes", "result", right=["case"])
    words = {"passed": Text("pass", "green"), "failed": failure(check.findings)}
    for case in shown:
        table.add_row(*_names(case), Text(str(case.input_shapes)), words.get(case.status, case.status))
    if shown:
        console.print(table)
    for case in (case for case in shown if case.status != "passed" and case.note):
        line(console, Text(f"{case.name}: {case.note}"))


def _times(console: Console, check: OperatorCheck, cases: list[CaseResult]) -> None:
    rates = [name for name in _RATES if any(name in case.rates for case in cases)]
    compared = ["baseline"] * any(case.baseline for case in cases)
    figures = ["golden us", "custom us", "speed-up", *(_RATES[name][0] for name in rates)]
    table = new_table("case", *check.label_names, *figures, *compared, "", right=["case", *figures])
    columns = [case.timing.columns() for case in cases if case.timing is not None]
    fastest = max([1.0, *(own["speedup_median"] or 0 for own in columns)])
    for case, own in zip(cases, columns):
        speedup = own["speedup_median"] or 0
        times = [f"{own['golden_median_us']:,.1f}", f"{own['custom_median_us']:,.1f}", f"{speedup:.2f}"]
        amounts = [_RATES[name][1].format(case.rates[name]) if name in case.rates else "-" for name in rates]
        change = [case.baseline["verdict"] if case.baseline else "-"] * len(compared)
        bar = Text("#" * round(_BAR * speedup / fastest), "green" if speedup >= 1 else "red")
        table.add_row(*_names(case), *times, *amounts, *change, bar)
    console.print(table)
    runs = f"Medians of {check.repeats} runs after {check.warmup} to warm up; each lasts as long as its slowest rank."
    line(console, Text(runs))
    if check.emulated:
        caveat = "These times, and those in the CSV, are of emulated ranks on a CPU. They say nothing of a card."
        line(console, Text(caveat, "yellow"))


def _names(case: CaseResult) -> list[Text]:
    return [Text(str(value)) for value in (case.number, *case.labels.values())]

"""An operator file's cases in a terminal."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from ..results.operators import CaseResult, OperatorCheck
from .widgets import line, new_table, verdict

_RATES = {
    "algorithm_gb_per_s": ("alg GB/s", "{:.3g}"),
    "bus_gb_per_s": ("bus GB/s", "{:.3g}"),
    "tflop_per_s": ("TFLOP/s", "{:.3g}"),
    "communication_hidden": ("hidden", "{:.0%}"),
}
_BAR = 12
_MAX_PASSED_ROWS = 40


def show(console: Console, check: OperatorCheck) -> None:
    for text in check.output:
        line(console, Text(text, "dim"))
    how = ", Triton's interpreter under the sanitizer" if check.interpreted else ""
    line(
        console,
        Text.assemble((check.op, "bold"), f" on {check.ranks} ranks ({check.ran_on}{how}); judged by {check.standard}"),
    )
    if check.reason:
        line(console, Text(f"Reason for the tolerance: {check.reason}"))
    timed = [case for case in check.cases if case.timing is not None]
    if timed:
        _times(console, check, timed)
    else:
        _verdicts(console, check)
    counts = Counter(case.status if case.status != "skipped" else f"skipped ({case.note})" for case in check.cases)
    told = ", ".join(f"{count} {status}" for status, count in counts.items())
    line(console, Text(f"{len(check.cases)} case{'s' * (len(check.cases) != 1)}: {told or 'none ran'}"))
    for warning in check.warnings:
        line(console, Text.assemble(("Warning ", "yellow"), warning))


def _verdicts(console: Console, check: OperatorCheck) -> None:
    ran = [case for case in check.cases if case.status != "skipped"]
    shown = [case for case in ran if case.status == "failed" or len(ran) <= _MAX_PASSED_ROWS]
    table = new_table("case", *check.label_names, "input shapes", "result", right=["case"])
    for case in shown:
        table.add_row(*_names(case), Text(str(case.input_shapes)), verdict(case.status == "passed"))
    if shown:
        console.print(table)
    failed = [case for case in shown if case.status == "failed"]
    for case in failed if len(failed) > 1 else ():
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
    line(
        console,
        Text(
            f"Medians of {check.repeats} runs after {check.warmup} to warm up; a run lasts as long as its slowest rank."
        ),
    )
    if check.emulated:
        line(
            console,
            Text(
                "These times, and those in the CSV, are of emulated ranks on a CPU. They say nothing of a card.",
                "yellow",
            ),
        )


def _names(case: CaseResult) -> list[Text]:
    return [Text(str(value)) for value in (case.number, *case.labels.values())]

"""The report in a terminal: each section's table, then the findings, the notes and the verdict."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..results import Capability, Finding, OperatorInfo, Report
from ..results.comparisons import printable
from ..results.stored import StoredReport
from . import comparisons, documents, layouts, limits, operators, outline, precision
from .coverage_table import coverage_table
from .widgets import line, new_console, new_table

_QUIET_SECONDS = 15
_MAX_COVERAGE_ROWS = 30


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields ``update(what, share_done)``. A log gets a line now and then. No thread starts that a fork could cut."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    options = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False, "transient": True}
    with Progress(*columns, console=console, disable=not console.is_terminal, **options) as progress:  # type: ignore[arg-type]
        task, spoke_at = progress.add_task("loading", total=1), progress.get_time()

        def update(what: str, done: float) -> None:
            nonlocal spoke_at
            progress.update(task, description=what, completed=done, refresh=True)
            if not console.is_terminal and progress.get_time() - spoke_at > _QUIET_SECONDS:
                spoke_at = progress.get_time()
                line(console, Text(f"{done:4.0%} {what}"))

        yield update


def show_report(report: Report, verbose: bool = False) -> None:
    console = new_console()
    if report.layouts:
        layouts.show(console, report.layouts, report.host)
    if report.precision:
        precision.show(console, report.precision)
    for operator in report.operators:
        operators.show(console, operator)
    for document in report.documents:
        documents.show(console, document)
    if report.comparisons:
        comparisons.show(console, report.comparisons)
    if report.limits:
        limits.show(console, report.limits)
    _findings(console, report)
    for check in report.layouts:
        for advice in check.missed:
            line(console, Text.assemble(("Missed ", "yellow"), f"{check.op}: {advice}"))
    skipped = layouts.skips(report.layouts) + precision.skips(report.precision)
    for note in (*(f"{count} skipped: {reason}" for reason, count in skipped.items()), *report.notes):
        line(console, Text.assemble(("Note ", "yellow"), note))
    for reason in dict.fromkeys(report.not_replayed.values()):
        names = ", ".join(name for name, own in report.not_replayed.items() if own == reason)
        line(console, Text.assemble(("Not replayed ", "yellow"), f"{names}: {reason}"))
    count, known = len(report.new_findings), len(report.findings) - len(report.new_findings)
    why = "not every case was run" if report.unfinished else "nothing was checked"
    failed = f"FAILED: {count} {'new ' * bool(known)}finding{'s' * (count != 1)}" if count else f"FAILED: {why}"
    result = Text("PASSED", "bold green") if report.passed else Text(failed, "bold red")
    line(console, result + (f" ({known} known)" if known else ""))


def show_stored(report: StoredReport, verbose: bool = False) -> None:
    """Earlier reports, with what the gate made of them."""
    console, content = new_console(), report.content
    counts = Counter(unit.status for unit in outline.units(content))
    line(console, Text(f"Checks: {', '.join(f'{count:,} {status}' for status, count in counts.items()) or 'none'}"))
    if content.get("coverage"):
        headers, *rows = coverage_table(content["coverage"])
        table = new_table(*(header.replace(" ", "\n") for header in headers))
        for first in table.columns[:1]:  # with no report there is none
            first.no_wrap = True
        for row in rows[:_MAX_COVERAGE_ROWS]:
            table.add_row(*map(Text, row))
        console.print(table if rows else "")
        if len(rows) > _MAX_COVERAGE_ROWS:
            line(console, Text(f"{len(rows) - _MAX_COVERAGE_ROWS} more operators are in --json and --html"))
    for number, finding in enumerate([each for each in report.findings if not each.known], 1):
        _finding(console, number, finding)
    for note in dict.fromkeys(content.get("notes", ())):
        line(console, Text.assemble(("Note ", "yellow"), printable(note)))
    known = sum(bool(finding.known) for finding in report.findings)
    verdict = Text(outline.verdict(content), "bold green" if report.passed else "bold red")
    line(console, verdict + (f" ({known} known)" if known else ""))


def as_text(findings: Sequence[Finding]) -> str:
    text = io.StringIO()
    for number, finding in enumerate(findings, 1):
        _finding(Console(file=text, highlight=False, color_system=None), number, finding)
    return text.getvalue().rstrip()


def show_operators(known: Sequence[OperatorInfo]) -> None:
    table = new_table("family", "checks", "operators")
    families: dict[tuple[str, str], list[str]] = {}
    for operator in known:
        checks = ", ".join(["layouts"] * operator.has_rule + ["precision"] * bool(operator.collective))
        families.setdefault((operator.family, checks), []).append(operator.name)
    for (family, checks), names in families.items():
        table.add_row(family, checks, Text(" ".join(names)))
    new_console().print(table)


def show_capabilities(capabilities: Sequence[Capability]) -> None:
    table = new_table("what", "usable", "detail")
    for capability in capabilities:
        usable = Text("yes", "green") if capability.available else Text("no", "red" if capability.required else "dim")
        table.add_row(capability.name, usable, Text(capability.detail))
    new_console().print(table)


def _findings(console: Console, report: Report) -> None:
    """Known findings take a line each, and come first, so that the new ones are what is left on the screen."""
    identified = [pair for own in report.identified() for pair in own]
    for identity, finding in identified:
        if finding.known is not None:
            line(
                console,
                Text.assemble(("Known ", "yellow"), f"{identity}: {finding.title} ({printable(finding.known)})"),
            )
    for entry in report.stale:
        text = f"{printable(entry.id)} did not fail in this run; if it is fixed, remove it from the known findings"
        line(console, Text.assemble(("Stale ", "yellow"), text))
    for number, (identity, finding) in enumerate([pair for pair in identified if pair[1].known is None], 1):
        _finding(console, number, finding, identity)


def _finding(console: Console, number: int, finding: Finding, identity: str = "") -> None:
    blame = f", blame: {finding.blame}" if finding.blame else ""
    cases = f", {finding.cases} cases" if finding.cases > 1 else ""
    heading = (f"{number}. {finding.op}: {finding.title}", "bold red")
    line(console, Text.assemble(heading, f" ({finding.kind}{blame}{cases})"))
    script = finding.script_file or (finding.script and "--scripts FOLDER writes one that shows it on real ranks")
    optional = [
        (name, text) for name, text in (("script", script), ("id", identity), ("reproduce", finding.reproduce)) if text
    ]
    for name, text in (*finding.details.items(), *optional):
        line(console, Text.assemble((f"   {name:<10} ", "cyan"), text))
    if finding.picture:
        line(console, Text("".join(f"\n     {each}" for each in finding.picture.splitlines())))
    console.print()

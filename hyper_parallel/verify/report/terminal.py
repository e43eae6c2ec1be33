"""The report in a terminal: what the checks cover, the remarks, the findings and the verdict.

A clean run fits one screen, and ``verbose`` adds the tables. In a log a finding's parts and a warning keep to a line
each, however long, since logs are searched.
"""

import io
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..results import CallInfo, Capability, Finding, OperatorInfo, Report
from ..results.stored import StoredReport
from ..results.verdict import FAILED, INCOMPLETE, NOT_CHECKED, PASSED, stored_verdict
from ..results.wording import counted
from . import documents, outline, remarks, tables
from .coverage_table import coverage_table
from .covered import covered
from .outline import Json
from .widgets import Table, heading, line, new_console, plain, status_text, whole_line, wrapped

_QUIET_SECONDS = 20
#: Of a screen's 24 lines, those left after the verdict and a long run's lines of progress.
_SCREEN = 19
#: More entries than this are counted. The gate lists more, since its reader may have seen no job's own log.
_FEW, _FEW_IN_A_GATE = 3, 8
_STYLES = {PASSED: "bold green", FAILED: "bold red", INCOMPLETE: "bold yellow"}
_SEARCHED = (remarks.WARNING, remarks.TOLERANCE, remarks.UPGRADE, remarks.STALE)
_INDENT, _MOST_ROWS = 14, 200


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields ``update(what, share_done)``. A log gets lines, ever more rarely. No thread starts, for forks' sake."""
    console = new_console(sys.stderr)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    options = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False, "transient": True}
    with Progress(*columns, console=console, disable=not console.is_terminal, **options) as progress:  # type: ignore[arg-type]
        task, began, quiet = progress.add_task("loading", total=1), monotonic(), float(_QUIET_SECONDS)

        def update(what: str, done: float) -> None:
            nonlocal quiet
            what = " ".join(plain(what).split())
            progress.update(task, description=what, completed=done, refresh=True)
            if not console.is_terminal and (elapsed := monotonic() - began) > quiet:
                quiet = 3 * elapsed
                line(console, Text(f"{done:4.0%} {what}"))

        yield update


def show_report(report: Report | StoredReport, verbose: bool = False) -> None:
    console, content = new_console(), report.to_dict()
    if verbose:
        _checks(console, content)
    if isinstance(report, Report):
        _figures(console, report, verbose)
    _summary(console, content, None if verbose else _FEW if isinstance(report, Report) else _FEW_IN_A_GATE)


def as_text(findings: Sequence[Finding]) -> str:
    text = io.StringIO()
    console = Console(file=text, force_terminal=False, color_system=None, soft_wrap=True)
    for number, finding in enumerate(findings, 1):
        _finding(console, number, finding.to_dict())
    return text.getvalue().rstrip()


def show_operators(known: Sequence[OperatorInfo]) -> None:
    families: dict[tuple[str, str], list[str]] = {}
    for operator in known:
        checks = ", ".join(["layouts"] * operator.has_rule + ["precision"] * bool(operator.collective))
        families.setdefault((operator.family, checks), []).append(operator.name)
    rows = [(*family, " ".join(names)) for family, names in families.items()]
    new_console().print(Table(["family", "checks", "operators"], rows))


def show_calls(calls: Sequence[CallInfo]) -> None:
    rows = [(str(each.number), each.call, each.change or "a sample") for each in calls]
    new_console().print(Table(["number", "call", "with"], rows))


def show_capabilities(capabilities: Sequence[Capability]) -> None:
    def usable(each: Capability) -> Text:
        return Text("yes", "green") if each.available else Text("no", "red" if each.required else "dim")

    rows = [(each.name, usable(each), each.detail) for each in capabilities]
    new_console().print(Table(["what", "usable", "detail"], rows))


def _checks(console: Console, report: Json) -> None:
    """A row for each unit of the outline. Of very many, those that passed are only counted."""
    units = outline.units(report)
    counts = Counter(unit.status for unit in units)
    heading(console, "Checks:", ", ".join(f"{count:,} {status}" for status, count in counts.items()) or "none")
    shown = units if len(units) <= _MOST_ROWS else [unit for unit in units if unit.status != "passed"]
    if rows := [(unit.op, unit.name, status_text(unit.status), unit.note) for unit in shown[:_MOST_ROWS]]:
        console.print(Table(["operator", "check", "result", "note"], rows))
    if len(rows) < len(units):
        line(console, Text(f"{len(units) - len(rows):,} more are in --junit and --json"))
    headers, *coverage = coverage_table(report["coverage"]) if report.get("coverage") else [[]]
    if coverage:
        console.print(Table(headers, coverage))


def _figures(console: Console, report: Report, verbose: bool) -> None:
    if verbose:
        tables.show_communication(console, report.layouts)
        for program in report.programs:
            tables.show_plan(console, program)
        for kernel in report.precision:
            tables.show_accuracy(console, kernel)
    for rule in report.layouts:
        tables.show_mutants_and_missed(console, rule)
    for operator in report.operators:
        tables.show_output_and_times(console, operator, verbose)
    for document in report.documents:
        documents.show(console, document, verbose)
    if report.comparisons:
        tables.show_comparisons(console, report.comparisons, verbose)
    if report.limits:
        tables.show_limits(console, report.limits)


def _summary(console: Console, report: Json, few: int | None) -> None:
    """The new findings come last, so that they are what is left on the screen. With no ``few``, all is listed."""
    verdict, used = stored_verdict(report), 0

    def show(label: str, text: str, style: str = "yellow") -> None:
        nonlocal used
        used += len(wrapped(labelled := _labelled(label, text, style), console.width, 2))
        (_searchable if label in (*_SEARCHED, "Known") else line)(console, labelled)

    for label, text in covered(report):
        show(label, text, "bold")
    every = [_known(report), *remarks.remarks(report, few and _FEW)]
    for label, texts, in_short in every:
        if few is not None and label == remarks.NOT_OWED:  # it is the last, and a pass gives it the rest of the screen
            room = max(_SCREEN - used, 2 * few) if verdict == PASSED else few
            texts = _fitting(console, label, texts, room) or [f"{in_short}; see --verbose"]
        elif few is not None and in_short and len(texts) > few:
            texts = [f"{in_short}; see --verbose"]
        for text in texts:
            show(label, text)
    findings = outline.new_findings(report, merge_unchecked=few is not None)
    if findings and used:
        console.print()
    for number, finding in enumerate(findings, 1):
        _finding(console, number, finding)
    line(console, Text(outline.headline(report), _STYLES[verdict]))


def _known(report: Json) -> remarks.Remarks:
    known = [each for each in report["findings"] if each.get("known")]
    texts = [f"{each.get('id', each['op'])}: {each.get('title', each['kind'])} ({each['known']})" for each in known]
    unchecked = sum(each["kind"] == NOT_CHECKED for each in known)
    in_short = counted(len(known), "finding") + f", {unchecked:,} of them of what was not checked" * bool(unchecked)
    return remarks.Remarks("Known", texts, in_short)


def _fitting(console: Console, label: str, texts: list[str], room: int) -> list[str]:
    """As many as ``room`` lines hold, the last of which may count the others."""
    heights = [len(wrapped(_labelled(label, text), console.width, 2)) for text in texts]
    if sum(heights) <= room:
        return texts
    count = sum(height < room for height in accumulate(heights))
    return [*texts[:count], f"for {counted(len(texts) - count, 'more reason')}; see --verbose"] * bool(count)


def _finding(console: Console, number: int, finding: Json) -> None:
    cases = finding.get("cases", 1)
    about = [finding["kind"], finding["blame"] and f"blame: {finding['blame']}", f"{cases} cases" * (cases > 1)]
    style = _STYLES[INCOMPLETE if finding["kind"] == NOT_CHECKED else FAILED]
    title = f"{number}. {finding['op']}: {finding.get('title') or finding['message']}"
    _searchable(console, Text.assemble((title, style), f" ({', '.join(filter(None, about))})"), 3)
    hint = finding.get("script") and "--scripts FOLDER writes one that shows it on real ranks"
    for name, text in finding.get("details", {}).items():
        _searchable(console, _labelled(f"   {name:<10}", text, "cyan"), _INDENT)
    identity = None if outline.is_gate_failure(finding) else finding.get("id")  # those cannot be accepted as known
    copied = {"script": finding.get("script_file") or hint, "id": identity, "reproduce": finding["reproduce"]}
    for name, text in copied.items():
        if text:
            whole_line(console, _labelled(f"   {name:<10}", text.replace("\n", r"\n"), "cyan"))
    if picture := finding.get("picture"):
        whole_line(console, Text("\n" + picture.replace("\r\n", "\n")), 5)
    console.print()


def _searchable(console: Console, text: Text, indent: int = 2) -> None:
    (line if console.is_terminal else whole_line)(console, text, indent)


def _labelled(label: str, text: str, style: str = "yellow") -> Text:
    return Text.assemble((label, style), " ", text)

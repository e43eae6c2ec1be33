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
from pathlib import Path
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from ..results import Capability, Finding, OperatorInfo, Report
from ..results.documents import DocumentCheck
from ..results.stored import StoredReport
from ..results.verdict import FAILED, INCOMPLETE, NOT_CHECKED, PASSED, stored_verdict
from . import comparisons, documents, layouts, limits, operators, outline, precision, remarks
from .coverage_table import coverage_table
from .covered import covered
from .document_words import words_for
from .outline import Json
from .widgets import counted, line, new_console, new_table, plain, whole_line, wrapped

_QUIET_SECONDS = 20
#: Of a screen's 24 lines, those left after the verdict and a long run's lines of progress.
_SCREEN = 19
#: More entries than this are counted. The gate lists more, since its reader may have seen no job's own log.
_FEW, _FEW_IN_A_GATE = 3, 8
_STYLES = {PASSED: "bold green", FAILED: "bold red", INCOMPLETE: "bold yellow"}
_SEARCHED = (remarks.WARNING, remarks.TOLERANCE, remarks.UPGRADE, remarks.STALE)
_INDENT = 14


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


def show_report(report: Report, verbose: bool = False) -> None:
    console, content = new_console(), report.to_dict()
    if verbose:
        _tables(console, report)
    layouts.show_asked_for(console, report.layouts)
    for operator in report.operators:
        operators.show(console, operator, verbose)
    for document in report.documents:
        (documents.show if verbose else _document)(console, document)
    if report.comparisons:
        comparisons.show(console, report.comparisons, verbose)
    if report.limits:
        limits.show(console, report.limits)
    _summary(console, content, None if verbose else _FEW)


def show_stored(report: StoredReport, verbose: bool = False) -> None:
    """Earlier reports, with what the gate made of them."""
    console, content = new_console(), report.content
    if verbose:
        counts = Counter(unit.status for unit in outline.units(content))
        line(console, Text(f"Checks: {', '.join(f'{count:,} {each}' for each, count in counts.items()) or 'none'}"))
        headers, *rows = coverage_table(content["coverage"]) if content.get("coverage") else [[]]
        table = new_table(*headers)
        for row in rows:
            table.add_row(*row)
        console.print(table if rows else "")
    _summary(console, content, None if verbose else _FEW_IN_A_GATE)


def as_text(findings: Sequence[Finding]) -> str:
    text = io.StringIO()
    console = Console(file=text, force_terminal=False, color_system=None, soft_wrap=True)
    for number, finding in enumerate(findings, 1):
        _finding(console, number, finding.to_dict())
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


def _tables(console: Console, report: Report) -> None:
    if report.layouts:
        layouts.show(console, report.layouts, report.host)
        console.print()
    if report.precision:
        precision.show(console, report.precision)
        console.print()
    for reason, count in (layouts.skips(report.layouts) + precision.skips(report.precision)).items():
        line(console, _labelled(remarks.NOTE, f"{count} skipped: {reason}"))


def _document(console: Console, check: DocumentCheck) -> None:
    say, tally = words_for(check), check.tally
    line(console, Text(say("title", op=check.op), "bold"))
    line(console, Text(say("summary", **vars(tally), rate=tally.pass_rate)))
    for path in map(Path.resolve, check.report_files):
        near = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        whole_line(console, _labelled(f"{say('written')}:", str(near), "bold"))


def _summary(console: Console, report: Json, few: int | None) -> None:
    """The new findings come last, so that they are what is left on the screen. With no ``few``, all is listed."""
    verdict, used = stored_verdict(report), 0

    def tell(label: str, text: str, style: str = "yellow") -> None:
        nonlocal used
        used += len(wrapped(told := _labelled(label, text, style), console.width, 2))
        (_searchable if label in (*_SEARCHED, "Known") else line)(console, told)

    for label, text in covered(report):
        tell(label, text, "bold")
    every = [_known(report), *remarks.remarks(report, few and _FEW)]
    for label, texts, in_short in every:
        if few is not None and label == remarks.NOT_OWED:  # it is the last, and a pass gives it the rest of the screen
            room = max(_SCREEN - used, 2 * few) if verdict == PASSED else few
            texts = _fitting(console, label, texts, room) or [f"{in_short}; see --verbose"]
        elif few is not None and in_short and len(texts) > few:
            texts = [f"{in_short}; see --verbose"]
        for text in texts:
            tell(label, text)
    findings = outline.new_findings(report, merge_holes=few is not None)
    if findings and used:
        console.print()
    for number, finding in enumerate(findings, 1):
        _finding(console, number, finding)
    line(console, Text(outline.headline(report), _STYLES[verdict]))


def _known(report: Json) -> remarks.Remarks:
    known = [each for each in report["findings"] if each.get("known")]
    texts = [f"{each.get('id', each['op'])}: {each.get('title', each['kind'])} ({each['known']})" for each in known]
    holes = sum(each["kind"] == NOT_CHECKED for each in known)
    in_short = counted(len(known), "finding") + f", {holes:,} of them of what was not checked" * bool(holes)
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
    heading = f"{number}. {finding['op']}: {finding.get('title') or finding['message']}"
    _searchable(console, Text.assemble((heading, style), f" ({', '.join(filter(None, about))})"), 3)
    hint = finding.get("script") and "--scripts FOLDER writes one that shows it on real ranks"
    for name, text in finding.get("details", {}).items():
        _searchable(console, _labelled(f"   {name:<10}", text, "cyan"), _INDENT)
    identity = None if outline.is_objection(finding) else finding.get("id")  # an objection cannot be accepted as known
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

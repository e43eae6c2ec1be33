"""A case document's results: in the terminal, and as the two report files."""

from functools import partial
from pathlib import Path

from rich.console import Console
from rich.text import Text

from ..files.writing import require_writable, write_atomically
from ..results import SCHEMA, environment
from ..results.documents import FAILED, DocumentCheck, Tally
from ..results.report import strict_json
from ..results.verdict import PASSED
from . import document_markdown
from . import document_words as words
from .outline import check_status
from .widgets import Table, line, plain, whole_line

_FAILURES_SHOWN = 40


def write(check: DocumentCheck) -> None:
    """A run of chosen cases writes nothing, so the files always speak of the whole document."""
    whole = {
        "schema": SCHEMA,
        "verdict": check.verdict,
        "seed": check.seed,
        "environment": environment(),
        "findings": [finding.to_dict() for finding in check.findings],
        **check.to_dict(),
        "passed": check.verdict == PASSED,
    }
    data = strict_json(whole, ensure_ascii=False)
    for path in check.report_files:
        require_writable(path)
    for path, text in zip(check.report_files, (plain(document_markdown.render(check)), data)):
        write_atomically(path, text)


def show(console: Console, check: DocumentCheck, verbose: bool = True) -> None:
    say, tally = words.words_for(check), check.tally
    _labelled(console, say("title", op=check.op), "")
    for name, value in words.provenance(check).items() if verbose else ():
        _labelled(console, f"  {name}:", value, "cyan")
    line(console, Text(say("summary", **vars(tally), rate=tally.pass_rate)))
    if verbose:
        _details(console, check)
    for path in map(Path.resolve, check.report_files):
        near = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        whole_line(console, Text.assemble((f"{say('written')}:", "bold"), f" {near}"))


def _labelled(console: Console, label: str, text: str, style: str = "bold") -> None:
    line(console, Text.assemble((label, style), " " * bool(label and text), text))


def _details(console: Console, check: DocumentCheck) -> None:
    say, show_line, rows = words.words_for(check), partial(_labelled, console), []
    counts = say("counts").split("|")[:-1]
    for dtype, cases in check.grouped(lambda case: case.dtype).items():
        figures = [[each for case in cases if (each := getattr(case, name)) is not None] for name in ("mere", "mare")]
        worst = [words.figure(max(each, default=None)) for each in figures]
        limit = words.threshold(check.limits.get(dtype), say)
        rows.append([dtype, *map(str, vars(Tally.of(cases)).values()), limit, *worst])
    console.print(Table(["dtype", *counts, say("threshold"), "max MERE", "max MARE"], rows, right=counts))
    failed = [case for case in check.cases if case.status == FAILED]
    label = say("failed") if (status := check_status(check)) == "failed" else status
    for case in failed[:_FAILURES_SHOWN]:
        name = " / ".join(filter(None, (case.category, words.described(case, say), str(case.shape or ""))))
        errors = {"MERE": case.mere, "MARE": case.mare, "MaxAbsErr": case.max_abs_error}
        is_plain = len(case.outputs) == 1 and case.mare and not case.outputs[0]["metrics"]["nonfinite_mismatched"]
        why = ", ".join(f"{key} {words.figure(value)}" for key, value in errors.items()) if is_plain else case.reason
        show_line(label, f"{case.id}  {name}: {why}", "red")
    if len(failed) > _FAILURES_SHOWN:
        show_line(label, say("more", count=len(failed) - _FAILURES_SHOWN), "red")
    for reason in words.not_run(check):
        show_line(say("not-run"), reason, "yellow")
    show_line(say("key-findings"), "")
    for number, conclusion in enumerate(check.key_findings, 1):
        show_line(f"  {number}.", conclusion, "")
    for sentence in words.standard_in_words(check):
        show_line("", sentence)

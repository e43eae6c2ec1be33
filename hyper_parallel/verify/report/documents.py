"""A case document's results: in the terminal, and as the two report files."""

from rich.console import Console
from rich.text import Text

from ..files.writing import require_writable, write_atomically
from ..results import SCHEMA, environment
from ..results.documents import FAILED, DocumentCheck, Tally
from ..results.report import strict_json
from ..results.verdict import PASSED
from . import document_markdown
from . import document_words as words
from .widgets import failure, line, new_table, plain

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


def show(console: Console, check: DocumentCheck) -> None:
    say, tally = words.words_for(check), check.tally

    def tell(label: str, text: str, style: str = "bold") -> None:
        line(console, Text.assemble((label, style), " " * bool(label and text), text))

    tell(say("title", op=check.op), "")
    for name, value in words.provenance(check).items():
        tell(f"  {name}:", value, "cyan")
    tell("", say("summary", **vars(tally), rate=tally.pass_rate))
    counts = say("counts").split("|")[:-1]
    table = new_table("dtype", *counts, say("threshold"), "max MERE", "max MARE", right=counts)
    for dtype, cases in check.grouped(lambda case: case.dtype).items():
        figures = [[each for case in cases if (each := getattr(case, name)) is not None] for name in ("mere", "mare")]
        worst = [words.figure(max(each, default=None)) for each in figures]
        limit = words.threshold(check.limits.get(dtype), say)
        table.add_row(Text(dtype), *map(str, vars(Tally.of(cases)).values()), limit, *worst)
    console.print(table)
    failed = [case for case in check.cases if case.status == FAILED]
    label = say("failed") if (word := failure(check.findings).plain) == "FAIL" else word
    for case in failed[:_FAILURES_SHOWN]:
        name = " / ".join(filter(None, (case.category, words.described(case, say), str(case.shape or ""))))
        errors = {"MERE": case.mere, "MARE": case.mare, "MaxAbsErr": case.max_abs_error}
        is_plain = len(case.outputs) == 1 and case.mare and not case.outputs[0]["metrics"]["nonfinite_mismatched"]
        why = ", ".join(f"{key} {words.figure(value)}" for key, value in errors.items()) if is_plain else case.reason
        tell(label, f"{case.id}  {name}: {why}", "red")
    if len(failed) > _FAILURES_SHOWN:
        tell(label, say("more", count=len(failed) - _FAILURES_SHOWN), "red")
    for reason in words.not_run(check):
        tell(say("not-run"), reason, "yellow")
    tell(say("key-findings"), "")
    for number, conclusion in enumerate(check.key_findings, 1):
        tell(f"  {number}.", conclusion, "")
    for sentence in words.standard_in_words(check):
        tell("", sentence)
    for path in check.report_files:
        tell(f"{say('written')}:", str(path.resolve()))
    console.print()

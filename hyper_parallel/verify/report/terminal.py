"""The report in a terminal. Users' text goes through ``Text``, so brackets in it are never read as markup."""

import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from ..results import Capability, Finding, LayoutCheck, MeshCounts, OperatorInfo, PrecisionCheck, Report

_COUNTS = ("accepted", "refused", "wrong", "crashed")


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yields ``update(what, share_done)``. It draws only on a terminal, and starts no thread that a fork could cut."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    options = {"redirect_stdout": False, "redirect_stderr": False, "auto_refresh": False, "transient": True}
    with Progress(*columns, console=console, disable=not console.is_terminal, **options) as progress:  # type: ignore[arg-type]
        task = progress.add_task("loading", total=1)
        yield lambda what, done: progress.update(task, description=what, completed=done, refresh=True)


def show_report(report: Report) -> None:
    console = _console()
    if report.layouts:
        _layouts(console, report.layouts)
    if report.precision:
        _precision(console, report.precision)
    for number, finding in enumerate(report.findings, 1):
        _finding(console, number, finding)
    for check in report.layouts:
        for advice in check.missed:
            _line(console, Text.assemble(("Missed ", "yellow"), f"{check.op}: {advice}"))
    for note in (*_skips(report), *report.notes):
        _line(console, Text.assemble(("Note ", "yellow"), note))
    count = len(report.findings)
    failed = f"FAILED: {count} finding{'s' * (count != 1)}" if count else "FAILED: nothing was checked"
    _line(console, Text("PASSED", "bold green") if report.passed else Text(failed, "bold red"))


def as_text(findings: Sequence[Finding]) -> str:
    text = io.StringIO()
    for number, finding in enumerate(findings, 1):
        _finding(Console(file=text, highlight=False, color_system=None), number, finding)
    return text.getvalue().rstrip()


def show_operators(operators: Sequence[OperatorInfo]) -> None:
    table = _table("family", "checks", "operators")
    families: dict[tuple[str, str], list[str]] = {}
    for operator in operators:
        checks = "layouts, precision" if operator.collective else "layouts"
        families.setdefault((operator.family, checks), []).append(operator.name)
    for (family, checks), names in families.items():
        table.add_row(family, checks, Text(" ".join(names)))
    _console().print(table)


def show_capabilities(capabilities: Sequence[Capability]) -> None:
    table = _table("what", "usable", "detail")
    for capability in capabilities:
        usable = Text("yes", "green") if capability.available else Text("no", "red" if capability.required else "dim")
        table.add_row(capability.name, usable, Text(capability.detail))
    _console().print(table)


def _layouts(console: Console, checks: Sequence[LayoutCheck]) -> None:
    table = _table("operator", "meshes", *_COUNTS, "covered", "result")
    for name, label, meshes, passed in _layout_rows(checks):
        share = sum(mesh.checked for mesh in meshes) / max(sum(mesh.combinations for mesh in meshes), 1)
        totals = [str(sum(getattr(mesh, count) for mesh in meshes)) for count in _COUNTS]
        table.add_row(Text(name), label, *totals, _percent(share), _verdict(passed) if name else "")
    _line(console, Text.assemble(("Layouts", "bold"), " on simulated ranks (cpu)"))
    for check in checks:
        if check.rule != "built-in":
            _line(console, Text(f"{check.op}: {check.rule}"))
    console.print(table)


def _layout_rows(checks: Sequence[LayoutCheck]) -> Iterator[tuple[str, str, list[MeshCounts], bool]]:
    """A row for each mesh of a rule or two, for each rule of a few, and for each family of many."""
    families: dict[str, list[LayoutCheck]] = {}
    for check in checks:
        if len(checks) <= 2 and check.meshes:
            for position, mesh in enumerate(check.meshes):
                yield "" if position else check.op, mesh.mesh, [mesh], not check.findings
        elif len(checks) <= 20 or check.findings or check.family in ("mc2", "user"):
            yield check.op, str(len(check.meshes)), check.meshes, not check.findings
        else:
            families.setdefault(check.family, []).append(check)
    for family, members in families.items():
        meshes = [mesh for check in members for mesh in check.meshes]
        yield f"{len(members)} {family} operators", str(len(members[0].meshes)), meshes, True


def _precision(console: Console, checks: Sequence[PrecisionCheck]) -> None:
    layers = list(dict.fromkeys(layer.layer for layer in checks[0].layers))
    table = _table("operator", "ranks", "dtypes", *layers)
    for check in checks:
        for position, size in enumerate(dict.fromkeys(layer.ranks for layer in check.layers)):
            own = [layer for layer in check.layers if layer.ranks == size]
            cells = []
            for name in layers:
                unpassed = [layer for layer in own if layer.layer == name and layer.status != "passed"]
                failed = [layer.dtype for layer in unpassed if layer.status == "failed"]
                cells.append(
                    Text(f"FAIL {' '.join(failed)}", "red")
                    if failed
                    else Text("skipped")
                    if unpassed
                    else _verdict(True)
                )
            dtypes = " ".join(dict.fromkeys(layer.dtype for layer in own))
            table.add_row(Text(check.op if position == 0 else ""), str(size), dtypes, *cells)
    _line(
        console, Text.assemble(("Precision", "bold"), f" on real processes ({checks[0].device}, {checks[0].backend})")
    )
    for check in checks:
        _line(console, Text(f"{check.op}: {check.kernel}"))
    console.print(table)


def _finding(console: Console, number: int, finding: Finding) -> None:
    blame = f", blame: {finding.blame}" if finding.blame else ""
    cases = f", {finding.cases} cases" if finding.cases > 1 else ""
    heading = (f"{number}. {finding.op}: {finding.title}", "bold red")
    _line(console, Text.assemble(heading, f" ({finding.kind}{blame}{cases})"))
    for name, text in (*finding.details.items(), ("reproduce", finding.reproduce)):
        _line(console, Text.assemble((f"   {name:<10} ", "cyan"), text))
    if finding.picture:
        _line(console, Text("".join(f"\n     {line}" for line in finding.picture.splitlines())))
    console.print()


def _skips(report: Report) -> list[str]:
    skipped: Counter[str] = Counter()
    for check in report.layouts:
        for mesh in check.meshes:
            skipped.update(mesh.skipped)
    skipped.update(layer.note for check in report.precision for layer in check.layers if layer.status == "skipped")
    skipped["accepted combinations past the budget; --effort raises it"] = sum(
        check.total("not_replayed") for check in report.layouts
    )
    return [f"{count} skipped: {reason}" for reason, count in skipped.items() if count]


def _percent(share: float) -> str:
    """Never rounded up to 100%, nor down to 0%."""
    return f"{int(share * 100)}%" if share >= 0.01 or not share else "<1%"


def _verdict(passed: bool) -> Text:
    return Text("pass", "green") if passed else Text("FAIL", "red")


def _table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE, collapse_padding=True, pad_edge=False)
    for header in headers:
        table.add_column(
            header, justify="right" if header in (*_COUNTS, "covered", "ranks") else "left", overflow="fold"
        )
    return table


def _line(console: Console, text: Text) -> None:
    console.print(text, soft_wrap=True)  # so that a command can be copied whole


def _console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=120)

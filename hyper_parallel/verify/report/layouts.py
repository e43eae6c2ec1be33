"""Layout replay in a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from ..results import Finding, LayoutCheck, MeshCounts
from ..results.layouts import Mutants
from .widgets import line, new_table, percent, result, whole_line

_COUNTS = ("accepted", "refused", "wrong", "crashed")
_FEW = 4
_COMMONEST = 6


def show(console: Console, checks: Sequence[LayoutCheck], host: str | None = None) -> None:
    table = new_table("operator", "meshes", *_COUNTS, "covered", "result", right=(*_COUNTS, "covered"))
    for name, label, meshes, findings in _rows(checks):
        share = sum(mesh.checked for mesh in meshes) / max(sum(mesh.combinations for mesh in meshes), 1)
        totals = [str(sum(getattr(mesh, count) for mesh in meshes)) for count in _COUNTS]
        table.add_row(Text(name), label, *totals, percent(share), result(findings) if name else "")
    line(console, Text.assemble(("Layouts", "bold"), f"{f' of {host},' if host else ''} on simulated ranks (cpu)"))
    for check in checks:
        if check.rule != "built-in":
            line(console, Text(f"{check.op}: {check.rule}"))
    console.print(table)
    _communication(console, checks)


def show_asked_for(console: Console, checks: Sequence[LayoutCheck]) -> None:
    """What --mutants and --missed add."""
    for check in checks:
        if check.mutants is not None:
            _mutants(console, check.op, check.mutants)
        for advice in check.missed:
            whole_line(console, Text.assemble(("Missed ", "yellow"), f"{check.op}: {advice}"))


def _mutants(console: Console, op: str, mutants: Mutants) -> None:
    count = mutants.caught + len(mutants.survivors)
    score = f"{mutants.caught} of {count} caught ({percent(mutants.caught / count) if count else 'none to catch'})"
    line(console, Text.assemble(("Mutants ", "bold"), f"of {op}: {score}; {mutants.stricter} more only refuse more"))
    for each in mutants.survivors:
        whole_line(console, Text.assemble(("  Survived ", "yellow"), f"at line {each.line}, {each.id} ({each.effect})"))


def _communication(console: Console, checks: Sequence[LayoutCheck]) -> None:
    """What a host that redistributes by itself added: with an example of each for a few operators, else in all."""
    for group in [[check] for check in checks] if len(checks) <= _FEW else [checks]:
        meshes = [mesh for check in group for mesh in check.meshes]
        added = sum((Counter(mesh.communication) for mesh in meshes), Counter[str]())
        if not added:
            continue
        name = group[0].op if len(group) == 1 else f"{len(group)} operators"
        share = f"{added.total()} of {sum(mesh.replays for mesh in meshes)} calls"
        line(console, Text.assemble(("Communication ", "bold"), f"that the host added to {name}, in {share}"))
        table = new_table("collectives", "calls", *["as in"] * (len(group) == 1), right=("calls",))
        for collectives, count in added.most_common(_COMMONEST):
            examples = [
                mesh.communication_examples[collectives] for mesh in meshes if collectives in mesh.communication
            ]
            table.add_row(collectives, str(count), *[Text(examples[0])] * (len(group) == 1))
        if len(added) > _COMMONEST:
            table.add_row(f"{len(added) - _COMMONEST} rarer ones, in --json", "")
        console.print(table)


def skips(checks: Sequence[LayoutCheck]) -> Counter[str]:
    skipped: Counter[str] = Counter()
    for check in checks:
        for mesh in check.meshes:
            skipped.update(mesh.skipped)
        skipped["accepted combinations past the budget; --effort raises it"] += check.total("not_replayed")
    return skipped


def _rows(checks: Sequence[LayoutCheck]) -> Iterator[tuple[str, str, list[MeshCounts], list[Finding]]]:
    """A row for each mesh of a rule or two, for each rule of a few, and for each family of many."""
    families: dict[str, list[LayoutCheck]] = {}
    for check in checks:
        if len(checks) <= 2 and check.meshes:
            for position, mesh in enumerate(check.meshes):
                yield "" if position else check.op, mesh.mesh, [mesh], check.findings
        elif len(checks) <= 20 or check.findings or check.family in ("mc2", "user"):
            yield check.op, str(len(check.meshes)), check.meshes, check.findings
        else:
            families.setdefault(check.family, []).append(check)
    for family, members in families.items():
        meshes = [mesh for check in members for mesh in check.meshes]
        yield f"{len(members)} {family} operators", str(len(members[0].meshes)), meshes, []

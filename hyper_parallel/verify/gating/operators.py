"""What the reports show of each operator, and whether that meets its thresholds."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from ..report.widgets import percent
from ..results import Finding
from .code_coverage import CodeCoverage
from .objections import objection, some
from .settings import OperatorThresholds

Json = dict[str, Any]

_LISTS = {"dtypes": "--dtype", "ranks": "--num-cards", "layers": "--case", "devices": "--device"}
_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def summarise(report: Json, code: CodeCoverage | None, equivalent: Mapping[str, str]) -> list[Json]:
    """Only what passed counts as checked. Those with kernels come first."""
    by_op: dict[str, Json] = defaultdict(
        lambda: {"layouts": None, "mutants": None, "gradients": False, **{name: set() for name in _LISTS}}
    )
    for check in report.get("layouts", ()):
        _add_layouts(by_op[f"{check['host']}/{check['op']}" if check.get("host") else check["op"]], check, equivalent)
    for check in report.get("precision", ()):
        own = by_op[check["op"]]
        for row in (row for row in check["layers"] if row["status"] == "passed"):
            _add(own, dtypes=row["dtype"], ranks=row["ranks"], layers=row["layer"], devices=check.get("device", "cpu"))
            own["gradients"] |= row.get("cases", {}).get("backward") == "passed"
    for check in report.get("operators", ()):
        _add(by_op[check["op"]], **({"ranks": check["ranks"], "devices": check["device"]} if check["passed"] else {}))
    for check in report.get("documents", ()):
        for case in (case for case in check["cases"] if case["status"] == "passed"):
            device = (case.get("device") or "cpu").partition(":")[0]
            _add(by_op[check["op"]], dtypes=_SHORT_DTYPES.get(case["dtype"], case["dtype"]), devices=device)
    for op, own in by_op.items():
        own |= {name: sorted(own[name]) for name in _LISTS}
        for part in ("rule", "kernel"):
            files = report.get("code", {}).get(op, {}).get(part)
            own[part] = code.figures(files) if code and files else None
    return sorted(({"op": op, **own} for op, own in by_op.items()), key=lambda own: not own["ranks"])


def _add(own: Json, **values: Any) -> None:
    for name, value in values.items():
        own[name].add(value)


def _add_layouts(own: Json, check: Json, equivalent: Mapping[str, str]) -> None:
    """Jobs may replay the same combinations, so the widest run counts and not their sum."""
    meshes = check["meshes"]
    share = [
        sum(mesh["accepted"] + mesh["refused"] + mesh["crashed"] for mesh in meshes),
        sum(mesh["combinations"] for mesh in meshes),
    ]
    own["layouts"] = max(share, own["layouts"] or share)
    own["gradients"] |= check["passed"] and any(mesh["gradients"] for mesh in meshes)
    if mutants := check.get("mutants"):
        survivors = [each for each in mutants["survivors"] if each["id"] not in equivalent]
        scored = {**mutants, "survivors": survivors, "score": [mutants["caught"], mutants["caught"] + len(survivors)]}
        own["mutants"] = max(scored, own["mutants"] or scored, key=lambda each: each["caught"])


def missed_thresholds(operators: Sequence[Json], wanted: Mapping[str, OperatorThresholds]) -> Iterator[Finding]:
    for pattern, thresholds in wanted.items():
        chosen = [own for own in operators if fnmatchcase(_folded(own["op"]), _folded(pattern))]
        if not chosen:
            true, remedy = "it has thresholds, and is in no report", "add it to a job, or correct the name"
            yield objection(pattern, "untested", "no job checks this operator", true, remedy)
        for own in chosen:
            yield from _missed(own, thresholds)


def missed_code(op: str, what: str, figures: Json | None, name: str, least: float | None) -> Iterator[Finding]:
    """``name`` is lines or branches."""
    share = figures and figures.get(name)
    if least is not None and not share:
        remedy = "measure it, with --coverage FILE or coverage.py with branches on, and give the gate that file"
        yield objection(op, "threshold", f"{what} has no coverage of {name}", f"{least:g}% is required", remedy)
    elif figures and share and _is_below(share, least):
        remedy = f"add cases or tests that reach {some(figures['gaps'], '; ')}"
        yield objection(op, "threshold", f"too few {name} of {what} are covered", _short_of(share, least), remedy)


def _missed(own: Json, wanted: OperatorThresholds) -> Iterator[Finding]:
    op = own["op"]
    for name in ("lines", "branches"):
        # An operator with no rule has only its kernel.
        part = "rule" if own["layouts"] else "kernel"
        yield from missed_code(op, f"its {part}", own[part], name, getattr(wanted, name))
        yield from missed_code(op, "its kernel", own["kernel"], name, getattr(wanted, f"kernel_{name}"))
    if _is_below(own["layouts"] or [0, 1], wanted.layouts):
        true = _short_of(own["layouts"], wanted.layouts) if own["layouts"] else "no report has its layouts"
        yield objection(op, "threshold", "too few layouts are replayed", true, "raise --effort, or choose fewer meshes")
    mutants = own["mutants"]
    if wanted.mutants is not None and not mutants:
        remedy = "add --mutants to a job that replays it"
        yield objection(op, "threshold", "it has no mutation score", f"{wanted.mutants:g}% is required", remedy)
    elif mutants and _is_below(mutants["score"], wanted.mutants):
        survivors = some((f'"{each["id"]}" (line {each["line"]})' for each in mutants["survivors"]), "; ")
        remedy = f"add samples to its spec, or list those that change nothing under equivalent-mutants: {survivors}"
        yield objection(
            op, "threshold", "too many mutants survive", _short_of(mutants["score"], wanted.mutants), remedy
        )
    if wanted.gradients and not own["gradients"]:
        yield objection(op, "threshold", "no gradient was checked", "gradients are required", "give it a backward")
    for name, flag in _LISTS.items():
        if absent := [str(each) for each in getattr(wanted, name) if _SHORT_DTYPES.get(each, each) not in own[name]]:
            true = f"it passed on {', '.join(map(str, own[name])) or 'none'}, and not on {', '.join(absent)}"
            remedy = f"run it with {shlex.join(word for each in absent for word in (flag, each))}"
            yield objection(op, "threshold", f"some required {name} were not checked", true, remedy)


def _is_below(share: Sequence[int], least: float | None) -> bool:
    return least is not None and 100 * share[0] < least * share[1]


def _short_of(share: Sequence[int], least: float | None) -> str:
    return f"{share[0]:,} of {share[1]:,} is {percent(share[0] / share[1])}, and {least:g}% is required"


def _folded(name: str) -> str:
    """all_gather_matmul is AllGatherMatmul, but add is not add_."""
    return name.rstrip("_").replace("_", "").lower() + "_" * name.endswith("_")

"""What the reports show of each operator, and whether that meets its thresholds."""

import difflib
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from ..results import Finding
from ..results.wording import listed, percent
from ..specs import built_in_specs
from .code_coverage import CodeCoverage
from .evidence import Evidence, has_several_ranks
from .failures import gate_failure
from .settings import OperatorThresholds

Json = dict[str, Any]

_LISTS = {"dtypes": "--dtype", "ranks": "--num-cards", "layers": "--case", "devices": "--device"}
_OF_PARTS = {
    "rule": ("lines", "branches", "layouts", "mutants", "gradients"),
    "kernel": ("kernel_lines", "kernel_branches", "gradients", *_LISTS),
}
_SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}


def summarise(
    checks: Sequence[Evidence], files: Json, code: CodeCoverage | None, equivalent: Mapping[str, str]
) -> list[Json]:
    """Only what passed on several ranks counts as checked. ``files`` is a report's ``code``. Kernels come first."""
    by_op: dict[str, Json] = defaultdict(
        lambda: {"layouts": None, "mutants": None, "gradients": False, **{name: set() for name in _LISTS}}
    )
    whole: dict[str, list[Json]] = defaultdict(list)
    replays: dict[str, list[Json]] = defaultdict(list)
    for each in (each for each in checks if each.shortfall is None):
        (replays[each.op] if each.section == "layouts" else whole[each.section]).append(each.check)
    for op, own_checks in replays.items():
        by_op[op] |= _of_rules(own_checks, equivalent)
    for check in whole["precision"]:
        own = by_op[check["op"]]
        for row in (row for row in check["layers"] if row["status"] == "passed" and row["ranks"] > 1):
            _add(own, dtypes=row["dtype"], ranks=row["ranks"], layers=row["layer"], devices=check.get("device", "cpu"))
            own["gradients"] |= row.get("cases", {}).get("backward") == "passed"
    for check in (*whole["operators"], *whole["programs"]):
        _add(by_op[check["op"]], **({"ranks": check["ranks"], "devices": check["device"]} if check["passed"] else {}))
        by_op[check["op"]]["gradients"] |= bool(check["passed"] and check.get("gradients"))
    for check in whole["documents"]:
        for case in (case for case in check["cases"] if case["status"] == "passed"):
            device = (case.get("device") or "cpu").partition(":")[0]
            _add(by_op[check["op"]], dtypes=_SHORT_DTYPES.get(case["dtype"], case["dtype"]), devices=device)
    for each in (each for each in checks if each.op in by_op and _passed_on_one_rank(each)):
        by_op[each.op]["ranks"] |= {1} if by_op[each.op]["ranks"] else set()  # beside more, it may be required too
    for op, own in by_op.items():
        own |= {name: sorted(own[name]) for name in _LISTS}
        for part in ("rule", "kernel"):
            names = files.get(op, {}).get(part)
            own[part] = code.figures(names) if code and names else None
    return sorted(({"op": op, **own} for op, own in by_op.items()), key=lambda own: not own["ranks"])


def _passed_on_one_rank(each: Evidence) -> bool:
    check = each.check
    sizes = [row["ranks"] for row in check.get("layers", ()) if row["status"] == "passed"]
    return not check.get("only") and (1 in sizes or (check.get("ranks") == 1 and check["passed"]))


def _add(own: Json, **values: Any) -> None:
    for name, value in values.items():
        own[name].add(value)


def _of_rules(checks: Sequence[Json], equivalent: Mapping[str, str]) -> Json:
    """Jobs may replay the same combinations, so a rule's best run counts. Of an operator's rules, the worst does."""
    shares: dict[str, list[list[int]]] = defaultdict(list)
    scores: dict[str, list[Json]] = defaultdict(list)
    for check in checks:
        rule, meshes = check.get("scope", ""), list(filter(has_several_ranks, check["meshes"]))
        judged = sum(mesh["accepted"] + mesh["refused"] + mesh["crashed"] for mesh in meshes)
        judged *= any(mesh["accepted"] for mesh in meshes)
        shares[rule].append([judged, max(sum(mesh["combinations"] for mesh in meshes), 1)])
        mutants = check.get("mutants")
        if mutants and (mutants["caught"] or mutants["stricter"] or mutants["survivors"]):  # or nothing was measured
            survivors = [each for each in mutants["survivors"] if each["id"] not in equivalent]
            score = [mutants["caught"], mutants["caught"] + len(survivors)]
            scores[rule].append({**mutants, "survivors": survivors, "score": score})
    best = [max(own, key=lambda each: each["caught"]) for own in scores.values()]
    return {
        "layouts": min(map(max, shares.values()), key=_ratio),
        "mutants": min(best, key=lambda each: _ratio(each["score"]), default=None),
        "gradients": any(
            check["passed"] and mesh["gradients"]
            for check in checks
            for mesh in filter(has_several_ranks, check["meshes"])
        ),
    }


def _ratio(share: Sequence[int]) -> float:
    return share[0] / share[1] if share[1] else 1


def missed_thresholds(
    operators: Sequence[Json], wanted: Mapping[str, OperatorThresholds], excused: Collection[tuple[str, str]]
) -> Iterator[Finding]:
    """``excused`` has each operator's rule or kernel that no change affects, and that no job ran."""
    for pattern, thresholds in wanted.items():
        chosen = [own for own in operators if matches(own["op"], pattern)]
        if not chosen and not any(matches(op, pattern) for op, _ in excused):
            names = {_folded(own["op"]): own["op"] for own in operators}
            near = "".join(
                f". Did you mean {names[name]}?" for name in difflib.get_close_matches(_folded(pattern), names, 1)
            )
            true, remedy = (
                "it has thresholds, and no report has accepted cases of it on several ranks",
                f"add it to a job without --case, or correct the name{near}",
            )
            yield gate_failure(pattern, "untested", "no job checks this operator", true, remedy)
        for own in chosen:
            yield from _missed(own, _less(thresholds, {part for op, part in excused if op == own["op"]}))


def matches(op: str, pattern: str) -> bool:
    """A key of the settings' ``operators`` is a pattern of names, or the name of a built-in family."""
    family = [spec.name for spec in built_in_specs() if spec.family == pattern]
    return op in family or fnmatchcase(_folded(op), _folded(pattern))


def _less(wanted: OperatorThresholds, parts: Collection[str]) -> OperatorThresholds:
    """Without what only those parts could meet."""
    dropped = [name for part in parts for name in _OF_PARTS[part]]
    return replace(wanted, **{name: getattr(OperatorThresholds(), name) for name in dropped})


def missed_code(op: str, what: str, figures: Json | None, name: str, least: float | None) -> Iterator[Finding]:
    """``name`` is lines or branches."""
    share = figures and figures.get(name)
    if least is not None and not share:
        remedy = "measure it, with --coverage FILE or coverage.py with branches on, and give the gate that file"
        yield gate_failure(op, "threshold", f"{what} has no coverage of {name}", f"{least:g}% is required", remedy)
    elif figures and share and _is_below(share, least):
        remedy = f"add cases or tests that reach {listed(figures['gaps'], separator='; ')}"
        yield gate_failure(op, "threshold", f"too few {name} of {what} are covered", _short_of(share, least), remedy)


def _missed(own: Json, wanted: OperatorThresholds) -> Iterator[Finding]:
    op = own["op"]
    for name in ("lines", "branches"):
        # An operator with no rule has only its kernel.
        part = "rule" if own["layouts"] else "kernel"
        yield from missed_code(op, f"its {part}", own[part], name, getattr(wanted, name))
        yield from missed_code(op, "its kernel", own["kernel"], name, getattr(wanted, f"kernel_{name}"))
    if _is_below(own["layouts"] or [0, 1], wanted.layouts):
        true = _short_of(own["layouts"], wanted.layouts) if own["layouts"] else "no report has its layouts"
        yield gate_failure(
            op, "threshold", "too few layouts are replayed", true, "raise --effort, or choose fewer meshes"
        )
    mutants = own["mutants"]
    if wanted.mutants is not None and not mutants:
        remedy = (
            "add --mutants to a job that replays it, and fix its findings if it has any; "
            "or drop this threshold, if its rule has no code of its own to change"
        )
        yield gate_failure(op, "threshold", "it has no mutation score", f"{wanted.mutants:g}% is required", remedy)
    elif mutants and _is_below(mutants["score"], wanted.mutants):
        survivors = listed((f'"{each["id"]}" (line {each["line"]})' for each in mutants["survivors"]), separator="; ")
        remedy = f"add samples to its spec, or list those that change nothing under equivalent-mutants: {survivors}"
        yield gate_failure(
            op, "threshold", "too many mutants survive", _short_of(mutants["score"], wanted.mutants), remedy
        )
    if wanted.gradients and not own["gradients"]:
        remedy = "fix its findings, since only a check that passes counts; if it has none, give it a backward"
        yield gate_failure(op, "threshold", "no gradient was checked", "gradients are required", remedy)
    for name, flag in _LISTS.items():
        if absent := [str(each) for each in getattr(wanted, name) if _SHORT_DTYPES.get(each, each) not in own[name]]:
            true = f"it passed on {', '.join(map(str, own[name])) or 'none'}, and not on {', '.join(absent)}"
            words = shlex.join(word for each in absent for word in (flag, _SHORT_DTYPES.get(each, each)))
            remedy = f"run it on real ranks, with {words}"
            yield gate_failure(op, "threshold", f"some required {name} were not checked", true, remedy)


def _is_below(share: Sequence[int], least: float | None) -> bool:
    return least is not None and 100 * share[0] < least * share[1]


def _short_of(share: Sequence[int], least: float | None) -> str:
    return f"{share[0]:,} of {share[1]:,} is {percent(share[0] / share[1])}, and {least:g}% is required"


def _folded(name: str) -> str:
    """all_gather_matmul is AllGatherMatmul, but add is not add_."""
    return name.rstrip("_").replace("_", "").lower() + "_" * name.endswith("_")

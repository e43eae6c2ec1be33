"""Whether some job has checked each file that the settings list under ``targets``."""

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

from ..files.fingerprints import name_of, path_of
from ..loading.declarations import Declarations, Registration, declarations_of, is_markdown, with_helpers
from ..results import Finding
from ..specs import built_in_specs, find_spec
from ..specs.catalog import is_same_operator
from .evidence import Evidence
from .failures import gate_failure
from .listing import checkable_files, matching
from .skipped import Skipped

Json = dict[str, Any]

_SUPPORT = ("__init__.py", "conftest.py", "test_*.py")


def target_files(patterns: Sequence[str], report: Json) -> dict[str, list[Path]]:
    """By pattern. A folder stands for its Python files and case documents, unless a job checked it whole, as a host."""
    return {
        pattern: [
            file
            for path in matching(pattern)
            for file in ([path] if name_of(path) in report.get("sources", {}) else checkable_files(path))
        ]
        for pattern in patterns
    }


def unchecked_targets(
    files: dict[str, list[Path]], report: Json, checks: Sequence[Evidence], skipped: Skipped
) -> Iterator[Finding]:
    for pattern in (pattern for pattern, own in files.items() if not own):
        yield gate_failure(pattern, "untested", "no file matches this target", "targets lists it", "correct targets")
    replayed = {check["op"] for check in report.get("layouts", ()) if check["rule"] != "built-in"}
    declared = {name_of(path): declarations_of(path) for path in dict.fromkeys(chain(*files.values()))}
    in_the_text = {each.operator for own in declared.values() for each in own.registrations}
    checked = [name for name in report.get("targets", ()) if not is_markdown(Path(name))]
    # A helper may be imported only on a path that no job took, as on another device.
    helpers = {name_of(file) for name in checked for file in with_helpers(path_of(name))}
    helpers |= {name_of(file) for found in skipped.dependencies for file in found.files}
    helpers |= declared.keys() if any(found.is_unbounded for found in skipped.dependencies) else set()
    helpers |= report.get("sources", {}).keys()
    for name, own in declared.items():
        if name in skipped.files and name not in report.get("targets", ()):
            continue
        # Its job saw what the text does not show: what a helper, a loop or a function registered.
        borrowed = report.get("borrowed", {}).get(name, {})
        own.registrations.extend(
            Registration(op, rule, False) for op, rule in borrowed.items() if op not in in_the_text
        )
        yield from _of_file(name, own, report, replayed, name in helpers, _checks_of(name, checks, report))
        yield from _left_out(name, own, report, replayed) if name in report.get("targets", ()) else ()


def _checks_of(name: str, checks: Sequence[Evidence], report: Json) -> list[Evidence]:
    """A host's folder has that host's. No check names an adapter or a file of specs, so it has all that may be its."""

    def is_of(each: Evidence, name: str) -> bool:
        file = each.label.rpartition(":")[0] if each.section == "layouts" and ":" in each.label else each.label
        return bool(file) and (name_of(Path(file)) == name or (os.path.isabs(file) and file.endswith(f"/{name}")))

    if path_of(name).is_dir():
        return [each for each in checks if each.check.get("host")]
    own = [each for each in checks if is_of(each, name)]
    if own or name not in report.get("targets", ()):
        return own
    unclaimed = [each for each in checks if not any(is_of(each, other) for other in report["targets"])]
    return [each for each in checks if each.section == "documents"] or unclaimed


def _shortfalls(name: str, checks: Sequence[Evidence], command: str) -> Iterator[Finding]:
    """Each rule and kernel that a job found in the file needs one run that counts."""
    met = {(each.op, each.part) for each in checks if not each.falls_short}
    for each in checks:
        if each.shortfall and (each.op, each.part) not in met and not (met and path_of(name).is_dir()):
            title = f"no job's check of this {each.part} counts"
            yield gate_failure(name, "untested", title, *each.shortfall, "" if path_of(name).is_dir() else command)


def _left_out(name: str, declared: Declarations, report: Json, replayed: set[str]) -> Iterator[Finding]:
    """A job that was given the file may have checked only a part of it."""
    command = shlex.join(["hp-verify", "run", name])
    classes = {check["rule"].rpartition(":")[2] for check in report.get("layouts", ())}
    for operator, rule, _ in dict.fromkeys(declared.deferred):
        if operator and rule not in classes and not _is_among(operator, replayed):
            true = f"{name} registers {rule} for it in a function, which no job calls"
            remedy = f'put {rule}("{operator}") at the top level of that file'
            yield gate_failure(operator, "untested", "no job checks this operator", true, remedy, command)
    for op, parts in report.get("code", {}).items():  # --as chooses one of a file's rules for PyTorch
        host, _, operator = op.rpartition("/")
        if host and name in parts.get("rule", ()) and operator not in replayed | report.get("not_replayed", {}).keys():
            true, remedy = f"{name} registers a rule for it, which is in no report", "check that file without --as"
            again = shlex.join(["hp-verify", "layouts", name, "--host", "torch"])
            yield gate_failure(op, "untested", "no job checks this operator", true, remedy, again)
    rules = {each.rule for each in declared.registrations if each.is_own_class}
    has_kernel = any(name in own.get("kernel", ()) for own in report.get("code", {}).values())
    if declared.is_kernel and rules and not (has_kernel and rules & classes):
        true = f"it has a rule and a kernel, and the {'rule' if has_kernel else 'kernel'} is in no report"
        remedy = "check it with `hp-verify run`, which does both"
        yield gate_failure(name, "untested", "no job checks a part of this file", true, remedy, command)


def _is_among(operator: str, names: Iterable[str | None]) -> bool:
    """A name that is computed could be any."""
    return any(name is None or is_same_operator(name, operator) for name in names)


def _of_file(
    name: str, declared: Declarations, report: Json, replayed: set[str], is_imported: bool, checks: Sequence[Evidence]
) -> Iterator[Finding]:
    words = ["layouts", name, "--host", "torch"] if declared.has_torch_rule else ["run", name]
    specs, command = built_in_specs(), shlex.join(["hp-verify", *words])
    is_checked = name in report.get("targets", ()) or bool(checks)
    yield from _shortfalls(name, checks, command)
    reported = False
    for operator, rule, is_own_class in dict.fromkeys(declared.registrations):
        if operator is None or (is_checked and is_own_class) or _is_among(operator, replayed):
            continue
        if find_spec(operator, specs) is None and not _is_among(operator, declared.specs):
            true = f"loading {name} registers a rule for it, and nothing says what it computes"
            remedy = f'declare OpSpec("{operator}", golden, samples) in that file; hp-verify scaffold writes an example'
            yield gate_failure(
                operator, "no-spec", "a registered operator has no spec, so nothing checks it", true, remedy
            )
            reported = True
        elif not is_own_class:
            true = f"loading {name} registers {rule} for it, and a job checks only the classes that a file defines"
            remedy = f"derive a class from {rule} in that file, and register that"
            yield gate_failure(operator, "untested", "no job checks this operator", true, remedy, command)
            reported = True
    if is_checked or reported:
        return
    has_rule = any(each.is_own_class for each in declared.registrations)
    # The rules that a checked file registers through a helper are checked with it.
    hosted = [file for op, own in report.get("code", {}).items() if "/" in op for file in own.get("rule", ())]
    has_rule |= declared.has_torch_rule and all(
        path_of(name).resolve() not in with_helpers(path_of(own)) for own in hosted
    )
    is_document = is_markdown(Path(name))
    if declared.is_kernel or is_document or has_rule or any(find_spec(each, specs) for each in declared.named_for):
        true, remedy = "it is in no report", "add it to a job's targets"
        if is_imported:
            true, remedy = "the jobs only imported it, or ran chosen cases of it", f"{remedy}, without --case"
        elif is_document:
            remedy += "; or narrow targets, if it is no case document"
    elif is_imported or any(fnmatchcase(Path(name).name, each) for each in _SUPPORT):
        return
    else:
        true, remedy = (
            "no report rests on it",
            "add it to a job's targets; or narrow targets, if it is nothing to check",
        )
    yield gate_failure(name, "untested", "no job checks this file", true, remedy, command)

"""Holds the files that the settings list under ``targets`` to the reports."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import chain
from pathlib import Path
from typing import Any

from ..fingerprints import name_of
from ..results import Finding
from ..specs import built_in_specs, find_spec
from ..specs.catalog import is_same_operator
from .declarations import Declarations, Registration, declarations_of
from .evidence import matching, python_files
from .objections import objection

Json = dict[str, Any]

_SUPPORT = ("__init__.py", "conftest.py", "test_*.py")


def target_files(patterns: Sequence[str], report: Json) -> dict[str, list[Path]]:
    """By pattern. A folder stands for its Python files, unless a job checked it whole, as a host."""
    return {
        pattern: [
            file
            for path in matching(pattern)
            for file in ([path] if name_of(path) in report.get("sources", {}) else python_files(path))
        ]
        for pattern in patterns
    }


def unchecked_targets(files: dict[str, list[Path]], report: Json) -> Iterator[Finding]:
    for pattern in (pattern for pattern, own in files.items() if not own):
        yield objection(pattern, "untested", "no file matches this target", "targets lists it", "correct targets")
    replayed = {check["op"] for check in report.get("layouts", ()) if check["rule"] != "built-in"}
    declared = {name_of(path): declarations_of(path) for path in dict.fromkeys(chain(*files.values()))}
    in_the_text = {each.operator for own in declared.values() for each in own.registrations}
    for name, own in declared.items():
        # Its job saw what the text does not show: what a helper, a loop or a function registered.
        borrowed = report.get("borrowed", {}).get(name, {})
        own.registrations.extend(
            Registration(op, rule, False) for op, rule in borrowed.items() if op not in in_the_text
        )
        yield from _of_file(name, own, report, replayed)
        yield from _left_out(name, own, report, replayed) if name in report.get("targets", ()) else ()


def _left_out(name: str, declared: Declarations, report: Json, replayed: set[str]) -> Iterator[Finding]:
    """A job that was given the file may have checked only a part of it."""
    command = shlex.join(["hp-verify", "run", name])
    classes = {check["rule"].rpartition(":")[2] for check in report.get("layouts", ())}
    for operator, rule, _ in dict.fromkeys(declared.deferred):
        if operator and rule not in classes and not _is_among(operator, replayed):
            true = f"{name} registers {rule} for it in a function, which no job calls"
            remedy = f'put {rule}("{operator}") at the top level of that file'
            yield objection(operator, "untested", "no job checks this operator", true, remedy, command)
    rules = {each.rule for each in declared.registrations if each.is_own_class}
    has_kernel = any(name in own.get("kernel", ()) for own in report.get("code", {}).values())
    if declared.is_kernel and rules and not (has_kernel and rules & classes):
        true = f"it has a rule and a kernel, and the {'rule' if has_kernel else 'kernel'} is in no report"
        remedy = "check it with `hp-verify run`, which does both"
        yield objection(name, "untested", "no job checks a part of this file", true, remedy, command)


def _is_among(operator: str, names: Iterable[str | None]) -> bool:
    """A name that is computed could be any."""
    return any(name is None or is_same_operator(name, operator) for name in names)


def _of_file(name: str, declared: Declarations, report: Json, replayed: set[str]) -> Iterator[Finding]:
    specs, command = built_in_specs(), shlex.join(["hp-verify", "run", name])
    is_checked, is_imported = name in report.get("targets", ()), name in report.get("sources", {})
    told = False
    for operator, rule, is_own_class in dict.fromkeys(declared.registrations):
        if operator is None or (is_checked and is_own_class) or _is_among(operator, replayed):
            continue
        if find_spec(operator, specs) is None and not _is_among(operator, declared.specs):
            true = f"loading {name} registers a rule for it, and nothing says what it computes"
            remedy = f'declare OpSpec("{operator}", golden, samples) in that file; hp-verify scaffold writes an example'
            yield objection(
                operator, "no-spec", "a registered operator has no spec, so nothing checks it", true, remedy
            )
            told = True
        elif not is_own_class:
            true = f"loading {name} registers {rule} for it, and a job checks only the classes that a file defines"
            remedy = f"derive a class from {rule} in that file, and register that"
            yield objection(operator, "untested", "no job checks this operator", true, remedy, command)
            told = True
    if is_checked or told:
        return
    has_rule = any(each.is_own_class for each in declared.registrations)
    is_document = Path(name).suffix.lower() in (".md", ".markdown")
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
    yield objection(name, "untested", "no job checks this file", true, remedy, command)

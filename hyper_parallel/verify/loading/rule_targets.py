"""Pairs each rule class of a user's file with the specs of its operator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..hosts.host import Host
from ..results.errors import UsageError
from ..specs import OpSpec, find_spec
from ..specs.catalog import is_same_operator
from .loader import Loader, case_prefix, suggestion
from .rule_files import RuleClass, UserFile
from .targets import RuleTarget

_SUFFIX = "DistributedOp"


def rule_targets(
    loader: Loader, word: str, file: UserFile, host: Host, built_in: Sequence[OpSpec]
) -> Iterator[RuleTarget]:
    specs, classes = [*file.specs, *built_in], file.rule_classes()
    for found in (each for each in classes if not _is_base_class(each, classes, specs)):
        spec, words = find_spec(operator_name(found), specs), [word]
        is_named_for_one = spec is not None and found.cls.__name__.endswith(_SUFFIX)
        if not (found.registered_as or is_named_for_one) and any(other.registered_as for other in classes):
            note = f"{file.path}: {found.cls.__name__} was not checked, since the file never instantiates it"
            loader.report.notes.append(note)
            continue
        if spec is None:
            spec = _spec_from_option(found, file, loader.operator, specs)
            words += ["--as", spec.name]
        others = [each for each in file.specs if each is not spec and is_same_operator(each.name, spec.name)]
        rule = file.rule(found, spec.name)
        for number, each in enumerate([spec, *(replace(other, name=spec.name) for other in others)]):
            yield RuleTarget(tuple(words), each, rule, host, file.path, case_prefix(number))


def operator_name(found: RuleClass) -> str:
    return found.registered_as or found.cls.__name__.removesuffix(_SUFFIX)


def _is_base_class(found: RuleClass, classes: list[RuleClass], specs: list[OpSpec]) -> bool:
    """It has subclasses and is never instantiated. One that is named for another operator than theirs is a rule."""
    subclasses = [other for other in classes if found.cls in other.cls.__mro__[1:]]
    if found.registered_as or not subclasses:
        return False
    spec = find_spec(operator_name(found), specs)
    return (
        spec is None
        or not found.cls.__name__.endswith(_SUFFIX)
        or any(find_spec(operator_name(each), specs) is spec for each in subclasses)
    )


def _spec_from_option(found: RuleClass, file: UserFile, operator: str | None, specs: list[OpSpec]) -> OpSpec:
    name, names = operator_name(found), [spec.name for spec in specs]
    if operator is None:
        raise UsageError(
            f"{file.path}: {found.cls.__name__} is a rule for {name!r}, which has no spec. "
            f"Name its operator with --as NAME, or declare an OpSpec in the file.{suggestion(name, names)}"
        )
    spec = find_spec(operator, specs)
    if spec is None:
        raise UsageError(f"--as {operator}: no such operator.{suggestion(operator, names)}")
    return spec

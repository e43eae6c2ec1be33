"""What the user named on the command line, sorted by how each is checked."""

import ast
import difflib
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..files.fingerprints import name_of
from ..files.sources import imported_modules, parsed, top_level_names
from ..hosts.host import Rule
from ..hosts.user_files import RuleClass, UserFile, registered_rule
from ..results import Unchecked
from ..results.errors import UsageError
from ..specs import OpSpec, built_in_specs, find_spec
from ..specs.catalog import is_same_operator
from ..specs.family import FAMILY_SPECS, FamilySpec
from ..specs.kernels import KERNEL_SPECS, KernelSpec

_KERNELS: list[KernelSpec | FamilySpec] = [*KERNEL_SPECS, *FAMILY_SPECS]
_KERNEL_FILE = 'a kernel file needs IMPLEMENTS = "<operator>" and custom_op(x1, x2, *, group)'


@dataclass(frozen=True)
class Target:
    #: The command-line words that select it.
    words: tuple[str, ...]
    spec: OpSpec | None = None
    rule: Rule | None = None
    kernel: KernelSpec | FamilySpec | None = None
    kernel_file: Path | None = None
    operator_file: Path | None = None
    document: Path | None = None
    #: As a ``Subject`` has it.
    prefix: str = ""


@dataclass
class Resolved:
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: As a report's.
    borrowed: dict[str, dict[str, str]] = field(default_factory=dict)
    unchecked: list[Unchecked] = field(default_factory=list)


def resolve(given: Sequence[str | os.PathLike[str] | OpSpec], operator: str | None = None) -> Resolved:
    """No target means every built-in operator. ``operator`` is for a rule file that does not name its own."""
    specs, resolved = built_in_specs(), Resolved()
    # A spec by itself stands for whichever rule is registered for it.
    for own in given:
        if isinstance(own, OpSpec):
            resolved.targets.append(Target((own.name,), own, registered_rule(own.name)))
    texts = dict.fromkeys(os.fspath(target) for target in given if not isinstance(target, OpSpec))
    every: list[OpSpec | KernelSpec | FamilySpec] = [*specs, *_KERNELS]
    for text in texts if given else dict.fromkeys(spec.name for spec in every):
        spec, kernel = find_spec(text, specs), find_spec(text, _KERNELS)
        if spec is not None:
            resolved.targets.append(_built_in(spec))
        elif kernel is not None:
            resolved.targets.append(Target((kernel.name,), kernel=kernel))
        elif text.lower().endswith((".md", ".markdown")):
            resolved.targets.append(Target((text,), document=Path(text)))
        elif (family := [each for each in specs if each.family == text]) and not os.path.isfile(text):
            named = [find_spec(other, specs) for other in texts]
            resolved.targets += [_built_in(each) for each in family if not any(each is other for other in named)]
        elif os.path.exists(text) or os.sep in text or text.endswith(".py"):
            resolved.targets += _from_file(Path(text), operator, specs, resolved)
        else:
            raise UsageError(f"{text!r} is neither a file nor an operator.{guess(text, every)}")
    if operator is not None and not any("--as" in target.words or target.document for target in resolved.targets):
        resolved.notes.append(f"--as {operator} was not used: it is for a rule whose file does not name its operator")
    return resolved


def _built_in(spec: OpSpec) -> Target:
    return Target((spec.name,), spec, registered_rule(spec.name), find_spec(spec.name, _KERNELS))


def _from_file(path: Path, operator: str | None, built_in: list[OpSpec], resolved: Resolved) -> list[Target]:
    """Kernel and operator files are told by their text, and run only in ranks: they may need a card to load."""
    is_a_name = find_spec(str(path), built_in) or find_spec(str(path), _KERNELS)
    word = f".{os.sep}{path}" if str(path).startswith("-") or is_a_name else str(path)
    tree = parsed(path)
    names, has_rules = top_level_names(tree), "DistributedOp" in ast.dump(tree)
    if "IMPLEMENTS" not in names and not has_rules:
        if {"make_cases", "build_plan"} & set(names) or "operator_api" in imported_modules(tree):
            return [Target((word,), operator_file=path)]
    elif (
        "custom_op" in names
        and not has_rules
        and isinstance(written := getattr(names["IMPLEMENTS"], "value", None), ast.Constant)
    ):
        return [_kernel_target(word, path, written.value)]
    file = UserFile(path)
    targets = rule_targets(word, file, operator, built_in, resolved.notes)
    resolved.unchecked += _specs_without_a_rule(file, targets, word) if targets else ()
    if borrowed := file.borrowed_rules():
        resolved.borrowed[name_of(path)] = borrowed
    if "make_cases" in file.namespace and "IMPLEMENTS" not in file.namespace:
        targets.append(Target((word,), operator_file=path))
    elif "IMPLEMENTS" in file.namespace or "custom_op" in file.namespace:
        implements = file.namespace.get("IMPLEMENTS") if "custom_op" in file.namespace else None
        targets.append(_kernel_target(word, path, implements))
    if not targets:
        raise UsageError(
            f"{path} defines no rule (a DistributedOp subclass), no kernel (IMPLEMENTS and custom_op) "
            "and no operator (make_cases and golden)"
        )
    return targets


def _kernel_target(word: str, path: Path, implements: object) -> Target:
    if not isinstance(implements, str):
        raise UsageError(f"{path}: {_KERNEL_FILE}; an operator file needs make_cases(runtime)")
    kernel = find_spec(implements, _KERNELS)
    if kernel is None:
        raise UsageError(f"{path}: IMPLEMENTS = {implements!r} is no fused operator.{guess(implements, _KERNELS)}")
    return Target((word,), kernel=kernel, kernel_file=path)


def rule_targets(
    word: str, file: UserFile, operator: str | None, built_in: list[OpSpec], notes: list[str]
) -> list[Target]:
    specs = file.specs + built_in
    targets = []
    classes = file.rule_classes()
    for found in classes:
        if _is_helper(found, classes, specs):
            continue
        named_like_a_rule = found.cls.__name__.endswith("DistributedOp") and find_spec(_own_name(found), specs)
        if not (found.registered_as or named_like_a_rule) and any(other.registered_as for other in classes):
            notes.append(f"{file.path}: {found.cls.__name__} was not checked, since the file never instantiates it")
            continue
        spec, named_by_flag = _operator_of(found, file.path, operator, specs)
        words = (word, "--as", spec.name) if named_by_flag else (word,)
        kernel = find_spec(spec.name, _KERNELS) if spec.fusion else None
        alike = [each for each in file.specs if each is not spec and is_same_operator(each.name, spec.name)]
        rule = file.rule(found, spec.name)
        for number, own in enumerate([spec, *(replace(each, name=spec.name) for each in alike)]):
            targets.append(Target(words, own, rule, kernel, prefix=prefix_of(number)))
    return targets


def prefix_of(number: int) -> str:
    """For the cases of an operator's second spec, and of later ones."""
    return f"spec{number + 1}:" if number else ""


def _specs_without_a_rule(file: UserFile, targets: Sequence[Target], word: str) -> Iterator[Unchecked]:
    """A spec that the file only imports is another file's to check."""
    checked = [target.spec.name for target in targets if target.spec]
    for name in dict.fromkeys(spec.name for spec in file.own_specs):
        if not any(is_same_operator(name, other) for other in checked):
            fix = f"correct the spec's name, or define a rule class in the file and instantiate it with {name!r}"
            command = shlex.join(["hp-verify", "layouts", word])
            yield Unchecked.of(name, "the file has a spec for it, and no rule", fix, command)


def _own_name(found: RuleClass) -> str:
    return found.registered_as or found.cls.__name__.removesuffix("DistributedOp")


def _is_helper(found: RuleClass, classes: list[RuleClass], specs: list[OpSpec]) -> bool:
    """A base class that is never instantiated, unless it is named for an operator that its subclasses are not."""
    heirs = [other for other in classes if found.cls in other.cls.__mro__[1:]]
    if found.registered_as or not heirs:
        return False
    spec = find_spec(_own_name(found), specs)
    return (
        spec is None
        or not found.cls.__name__.endswith("DistributedOp")
        or any(find_spec(_own_name(heir), specs) is spec for heir in heirs)
    )


def _operator_of(found: RuleClass, path: Path, operator: str | None, specs: list[OpSpec]) -> tuple[OpSpec, bool]:
    own_name = _own_name(found)
    spec = find_spec(own_name, specs)
    if spec is not None:
        return spec, False
    if operator is None:
        raise UsageError(
            f"{path}: {found.cls.__name__} is a rule for {own_name!r}, which has no spec. "
            f"Name its operator with --as NAME, or declare an OpSpec in the file.{guess(own_name, specs)}"
        )
    spec = find_spec(operator, specs)
    if spec is None:
        raise UsageError(f"--as {operator}: no such operator.{guess(operator, specs)}")
    return spec, True


def guess(name: str, specs: Sequence[OpSpec | KernelSpec | FamilySpec]) -> str:
    names = {spec.name.lower(): spec.name for spec in specs}
    near = difflib.get_close_matches(name.lower(), names, n=1)
    return f" Did you mean {names[near[0]]}?" if near else " `hp-verify list` shows the operators."

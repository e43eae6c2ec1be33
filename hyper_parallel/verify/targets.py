"""What the user named on the command line, as rules and kernels to check."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .errors import UsageError
from .hosts import Rule
from .hosts.user_files import RuleClass, UserFile, registered_rule
from .specs import OpSpec, built_in_specs, find_spec


@dataclass(frozen=True)
class Target:
    spec: OpSpec
    #: The command-line words that select it.
    words: tuple[str, ...]
    rule: Rule | None = None
    has_kernel: bool = False
    kernel_file: Path | None = None


@dataclass
class Resolved:
    targets: list[Target] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def resolve(given: Sequence[str | os.PathLike[str] | OpSpec], operator: str | None = None) -> Resolved:
    """No target means every built-in operator. ``operator`` is for a rule file that does not name its own."""
    specs, resolved = built_in_specs(), Resolved()
    # A spec by itself stands for whichever rule is registered for it.
    for own in given:
        if isinstance(own, OpSpec):
            resolved.targets.append(Target(own, (own.name,), registered_rule(own.name)))
    texts = dict.fromkeys(os.fspath(target) for target in given if not isinstance(target, OpSpec))
    for text in texts if given else [spec.name for spec in specs]:
        spec = find_spec(text, specs)
        if spec is not None:
            resolved.targets.append(
                Target(spec, (spec.name,), registered_rule(spec.name), has_kernel=spec.fusion is not None)
            )
        elif os.path.exists(text) or os.sep in text or text.endswith(".py"):
            resolved.targets += _from_file(Path(text), operator, specs, resolved.notes)
        else:
            raise UsageError(f"{text!r} is neither a file nor an operator.{_guess(text, specs)}")
    if operator is not None and not any("--as" in target.words for target in resolved.targets):
        resolved.notes.append(f"--as {operator} was not used: it is for a rule whose file does not name its operator")
    return resolved


def _from_file(path: Path, operator: str | None, built_in: list[OpSpec], notes: list[str]) -> list[Target]:
    file = UserFile(path)
    specs = [value for value in file.namespace.values() if isinstance(value, OpSpec)] + built_in
    word = f".{os.sep}{path}" if str(path).startswith("-") or find_spec(str(path), built_in) else str(path)
    targets = []
    classes = file.rule_classes()
    for found in classes:
        if _is_helper(found, classes, specs):
            continue
        named_like_a_rule = found.cls.__name__.endswith("DistributedOp") and find_spec(_own_name(found), specs)
        if not (found.registered_as or named_like_a_rule) and any(other.registered_as for other in classes):
            notes.append(f"{path}: {found.cls.__name__} was not checked, since the file never instantiates it")
            continue
        spec, named_by_flag = _operator_of(found, path, operator, specs)
        words = (word, "--as", spec.name) if named_by_flag else (word,)
        targets.append(Target(spec, words, file.rule(found, spec.name), has_kernel=spec.fusion is not None))
    if "IMPLEMENTS" in file.namespace or "custom_op" in file.namespace:
        implements = file.namespace.get("IMPLEMENTS")
        if not isinstance(implements, str) or not callable(file.namespace.get("custom_op")):
            raise UsageError(f'{path}: a kernel file needs IMPLEMENTS = "<operator>" and custom_op(x1, x2, *, group)')
        fused = [spec for spec in built_in if spec.fusion]
        kernel_spec = find_spec(implements, fused)
        if kernel_spec is None:
            raise UsageError(f"{path}: IMPLEMENTS = {implements!r} is no fused operator.{_guess(implements, fused)}")
        targets.append(Target(kernel_spec, (word,), has_kernel=True, kernel_file=path))
    if not targets:
        raise UsageError(f"{path} defines no rule (a DistributedOp subclass) and no kernel (IMPLEMENTS and custom_op)")
    return targets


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
            f"Name its operator with --as NAME, or declare an OpSpec in the file.{_guess(own_name, specs)}"
        )
    spec = find_spec(operator, specs)
    if spec is None:
        raise UsageError(f"--as {operator}: no such operator.{_guess(operator, specs)}")
    return spec, True


def _guess(name: str, specs: Sequence[OpSpec]) -> str:
    names = {spec.name.lower(): spec.name for spec in specs}
    near = difflib.get_close_matches(name.lower(), names, n=1)
    return f" Did you mean {names[near[0]]}?" if near else " `hp-verify list` shows the operators."

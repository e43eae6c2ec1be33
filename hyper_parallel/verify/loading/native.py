"""Targets on this project's own layer. It is the only host that has kernels, operator files and documents."""

import os
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..files.fingerprints import name_of
from ..hosts.native import NativeHost
from ..hosts.rules import registered_rule
from ..results import Report, Unchecked
from ..results.errors import UsageError
from ..specs import OpSpec, built_in_specs, find_spec, kernel_specs
from ..specs.catalog import is_same_operator
from .declarations import is_markdown, names_without_running, refuse_bare_kernels
from .loader import Loader, suggestion
from .rule_files import UserFile
from .rule_targets import rule_targets
from .targets import DocumentTarget, KernelTarget, OperatorTarget, RuleTarget, Target, word_for

_KERNELS = kernel_specs()


class NativeLoader(Loader):
    def __init__(self, report: Report, operator: str | None = None, host: NativeHost | None = None) -> None:
        super().__init__(report, operator)
        self._specs, self._host = built_in_specs(), host or NativeHost()
        self.identity, report.host = self._host.name, self._host.title or None

    def all_names(self) -> Iterable[str]:
        return [*(spec.name for spec in self._specs), *(spec.name for spec in _KERNELS)]

    def from_spec(self, spec: OpSpec) -> Target:
        return replace(self._registered(spec), is_object=True)

    def from_name(self, name: str) -> Sequence[Target] | None:
        if found := self._built_in(name):
            return found
        if is_markdown(Path(name)):
            return [DocumentTarget((name,), Path(name))]
        family = [] if os.path.isfile(name) else [spec.name for spec in self._specs if spec.family == name]
        return [target for member in family for target in self._built_in(member)] or None

    def from_unknown_name(self, name: str) -> Sequence[Target]:
        raise UsageError(f"{name!r} is neither a file nor an operator.{suggestion(name, self.all_names())}")

    def from_file(self, path: Path) -> Sequence[Target]:
        word = word_for(path, is_ambiguous=any(is_same_operator(str(path), name) for name in self.all_names()))
        targets: list[Target] = []
        names = names_without_running(path)
        if names is None:
            refuse_bare_kernels(path)
            file = UserFile(path)
            names = file.namespace
            targets += self._rules_in(word, file)
        if "make_cases" in names and "IMPLEMENTS" not in names:
            targets.append(OperatorTarget((word,), path))
        elif "IMPLEMENTS" in names or "custom_op" in names:
            targets.append(_kernel_file(word, path, names.get("IMPLEMENTS") if "custom_op" in names else None))
        if not targets:
            raise UsageError(
                f"{path} defines no rule (a DistributedOp subclass, or factor_rule), "
                "no kernel (IMPLEMENTS and custom_op) and no operator (make_cases and golden)"
            )
        return targets

    def _registered(self, spec: OpSpec) -> RuleTarget:
        return RuleTarget((spec.name,), spec, registered_rule(spec.name), self._host)

    def _built_in(self, name: str) -> list[Target]:
        spec = find_spec(name, self._specs)
        targets: list[Target | None] = [self._registered(spec) if spec else None, _built_in_kernel(name)]
        return [each for each in targets if each is not None]

    def _rules_in(self, word: str, file: UserFile) -> list[RuleTarget]:
        rules = list(rule_targets(self, word, file, self._host, self._specs))
        # A spec that the file only imports is another file's to check.
        for name in dict.fromkeys(spec.name for spec in file.own_specs) if rules else ():
            if not any(is_same_operator(name, target.spec.name) for target in rules):
                fix = f"correct the spec's name, or define a rule class in the file and instantiate it with {name!r}"
                command = shlex.join(["hp-verify", "layouts", word])
                self.report.unchecked.append(
                    Unchecked.of(name, "the file has a spec for it, and no rule", fix, command)
                )
        if imported := file.imported_rules():
            self.report.borrowed[name_of(file.path)] = imported
        return [replace(each, kernel=_built_in_kernel(each.spec.name)) if each.spec.fusion else each for each in rules]


def rules_of(*given: str | os.PathLike[str], operator: str | None = None) -> list[RuleTarget]:
    """For a caller that replays rules by itself."""
    return [each for each in NativeLoader(Report(0, {}), operator).load(given) if isinstance(each, RuleTarget)]


def _built_in_kernel(name: str) -> KernelTarget | None:
    spec = find_spec(name, _KERNELS)
    return None if spec is None else KernelTarget((spec.name,), spec)


def _kernel_file(word: str, path: Path, implements: object) -> KernelTarget:
    if not isinstance(implements, str):
        raise UsageError(
            f'{path}: a kernel file needs IMPLEMENTS = "<operator>" and custom_op(x1, x2, *, group); '
            "an operator file needs make_cases(runtime)"
        )
    spec = find_spec(implements, _KERNELS)
    if spec is None:
        hint = suggestion(implements, (each.name for each in _KERNELS))
        raise UsageError(f"{path}: IMPLEMENTS = {implements!r} is no fused operator.{hint}")
    return KernelTarget((word,), spec, path)

"""What the user named, among the rules of a checkout. Imported only in its process, once it is loaded."""

import difflib
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..hosts.host import Rule
from ..hosts.upstream.loading import Checkout
from ..hosts.user_files import UserFile
from ..results import Unchecked
from ..results.errors import UsageError
from ..specs import OpSpec, built_in_specs, find_spec
from ..specs.moves import DISTRIBUTE, GATHER, REDISTRIBUTE
from ..specs.signs import with_both_signs
from ..specs.upstream_names import WITHOUT_SPEC, upstream_specs
from .targets import Resolved, Target, prefix_of, rule_targets

_MOVES = {spec.name: spec for spec in (REDISTRIBUTE, DISTRIBUTE, GATHER)}
_DECLARE = "declare an OpSpec of this name in a file, and give that file as a target"
_NO_SPEC = f"it has no spec; {_DECLARE}"


def resolve_in_checkout(
    checkout: Checkout, given: Sequence[str | os.PathLike[str] | OpSpec], operator: str | None, has_cases: bool
) -> tuple[Resolved, dict[str, str]]:
    """No target means every rule that it registers. The second result says why any of those is left out."""
    catalog = _Catalog(checkout)
    resolved, not_replayed = Resolved(), {}
    for name in [] if given else catalog.names:
        if reason := catalog.why_not(name):
            not_replayed[name] = reason
            if reason == _NO_SPEC:
                resolved.unchecked.append(
                    Unchecked.of(name, "the checkout has a rule for it, and there is no spec", _DECLARE)
                )
        else:
            resolved.targets.append(catalog.target(catalog.specs[name], name))
    if REDISTRIBUTE.name in given and not has_cases:  # a case belongs to one of the moves
        given = [*given, *_MOVES]
    for each in given:
        if isinstance(each, OpSpec):
            resolved.targets.append(catalog.target(each, each.name))
        else:
            known = [target.words for target in resolved.targets]
            found = catalog.find(os.fspath(each), operator, resolved.notes)
            resolved.targets += [target for target in found if target.words not in known]
    if operator is not None and not any("--as" in target.words for target in resolved.targets):
        resolved.notes.append(f"--as {operator} was not used: it is for a rule whose file does not name its operator")
    return resolved, not_replayed


class _Catalog:
    def __init__(self, checkout: Checkout) -> None:
        self._checkout, self._own = checkout, checkout.tree.generation == "own"
        specs = {spec.name: with_both_signs(spec) for spec in built_in_specs()} if self._own else upstream_specs()
        self.specs = _MOVES | specs
        self.names = [*sorted(checkout.rules, key=lambda name: (name.lower(), name)), *_MOVES]

    def why_not(self, name: str) -> str | None:
        if name not in self.specs:
            return WITHOUT_SPEC.get(name, _NO_SPEC)
        if name in getattr(self._checkout.dispatcher, "whitelist", ()):
            return "the dispatcher runs it on the local tensors, and never asks its rule"
        if self.specs[name].random and not self._own:
            return WITHOUT_SPEC["multinomial"]
        return None

    def target(self, spec: OpSpec, word: str) -> Target:
        if spec.name not in self.names:
            raise UsageError(f"the checkout has no rule for {spec.name}.{self._guess(spec.name)}")
        return self._fitted(Target((word,), spec, Rule(source=self._checkout.source_of(spec.name))))

    def find(self, text: str, operator: str | None, notes: list[str]) -> list[Target]:
        alike = find_spec(text, [spec for name, spec in self.specs.items() if name in self.names])
        name = text if text in self.names else alike and alike.name
        if name:
            if reason := self.why_not(name):
                raise UsageError(f"{name} cannot be replayed: {reason}")
            return [self.target(self.specs[name], name)]
        if os.path.isfile(text) or os.sep in text or text.endswith(".py"):
            return self._from_file(text, operator, notes)
        raise UsageError(f"{text!r} is neither a file nor an operator that the checkout registers.{self._guess(text)}")

    def _from_file(self, word: str, operator: str | None, notes: list[str]) -> list[Target]:
        """Its rules stand in for the checkout's. Its other specs are for rules that the checkout has."""
        file = UserFile(Path(word))
        targets = list(map(self._fitted, rule_targets(word, file, operator, list(self.specs.values()), notes)))
        taken = {target.spec.name for target in targets if target.spec}
        for name in dict.fromkeys(spec.name for spec in file.specs if spec.name not in taken):
            own = [spec for spec in file.specs if spec.name == name]
            targets += [replace(self.target(spec, word), prefix=prefix_of(number)) for number, spec in enumerate(own)]
        if not targets:
            raise UsageError(f"{word} defines no rule (a DistributedOp subclass) and no OpSpec")
        return targets

    def _fitted(self, target: Target) -> Target:
        assert target.spec is not None
        return target if self._own else replace(target, spec=replace(target.spec, differentiable=False))

    def _guess(self, name: str) -> str:
        near = difflib.get_close_matches(name, self.names, n=1)
        return f" Did you mean {near[0]}?" if near else ""

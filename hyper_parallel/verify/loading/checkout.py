"""Targets among the rules of a checkout. Imported only in the checkout's process, once it is loaded."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ..files.fingerprints import digest
from ..hosts.host import Rule
from ..hosts.upstream import limits
from ..hosts.upstream.layer import CheckoutHost
from ..hosts.upstream.loading import Checkout
from ..ranks.simulated import SimulatedRanks
from ..results import Report, Unchecked
from ..results.errors import RankFailure, UsageError
from ..specs import OpSpec, built_in_specs, find_spec
from ..specs.moves import DISTRIBUTE, GATHER, REDISTRIBUTE
from ..specs.upstream_names import WITHOUT_SPEC, upstream_specs
from .loader import Given, Loader, case_prefix, suggestion
from .rule_files import UserFile
from .rule_targets import rule_targets
from .targets import RuleTarget, Target, word_for

_MOVES = {spec.name: spec for spec in (REDISTRIBUTE, DISTRIBUTE, GATHER)}
_DECLARE = "declare an OpSpec of this name in a file, and give that file as a target"
_NO_SPEC = f"it has no spec; {_DECLARE}"


class CheckoutLoader(Loader):
    def __init__(
        self, report: Report, operator: str | None, checkout: Checkout, timeout: float, has_cases: bool
    ) -> None:
        super().__init__(report, operator)
        self._loaded, self._has_cases, self._is_ours = checkout, has_cases, checkout.tree.generation == "own"
        self._host = _own_host(checkout) if self._is_ours else _measured_host(checkout, timeout)
        specs = {spec.name: spec for spec in built_in_specs()} if self._is_ours else upstream_specs()
        self._specs = _MOVES | specs
        self._names = [*sorted(checkout.rules, key=lambda name: (name.lower(), name)), *_MOVES]
        self.checkout, self.identity = checkout.tree.package, digest(checkout.tree.package) or ""

    def load(self, given: Given) -> list[Target]:
        if REDISTRIBUTE.name in given and not self._has_cases:  # a case belongs to only one of the moves
            given = [*given, *_MOVES]
        targets, report = super().load(given), self.report
        report.host = self._loaded.tree.described()
        report.notes += [] if self._is_ours else self._host.limits.notes()
        if not given:
            count = len(self._loaded.rules)
            replayed = count - len(report.not_replayed)
            report.notes.append(f"{replayed} of the {count} names that it registers can be replayed")
        return targets

    def all_names(self) -> Iterable[str]:
        for name in self._names:
            reason = self._why_not(name)
            if reason is None:
                yield name
                continue
            self.report.not_replayed[name] = reason
            if reason == _NO_SPEC:
                unchecked = Unchecked.of(name, "the checkout has a rule for it, and there is no spec", _DECLARE)
                self.report.unchecked.append(unchecked)

    def from_spec(self, spec: OpSpec) -> Target:
        return replace(self._registered(spec, spec.name), is_object=True)

    def from_name(self, name: str) -> Sequence[Target] | None:
        if name not in self._names:
            spec = find_spec(name, [spec for known, spec in self._specs.items() if known in self._names])
            return None if spec is None else self.from_name(spec.name)
        if reason := self._why_not(name):
            raise UsageError(f"{name} cannot be replayed: {reason}")
        return [self._registered(self._specs[name], name)]

    def from_unknown_name(self, name: str) -> Sequence[Target]:
        hint = suggestion(name, self._names, "")
        raise UsageError(f"{name!r} is neither a file nor an operator that the checkout registers.{hint}")

    def from_file(self, path: Path) -> Sequence[Target]:
        """Its rules replace the checkout's. Its other specs are for rules that the checkout has."""
        file, word = UserFile(path), word_for(path, is_ambiguous=not path.suffix)
        targets = list(map(self._fitted, rule_targets(self, word, file, self._host, list(self._specs.values()))))
        with_rule = {target.spec.name for target in targets}
        for name in dict.fromkeys(spec.name for spec in file.specs if spec.name not in with_rule):
            for number, spec in enumerate(spec for spec in file.specs if spec.name == name):
                targets.append(replace(self._registered(spec, word), path=path, prefix=case_prefix(number)))
        if not targets:
            raise UsageError(f"{path} defines no rule (a DistributedOp subclass) and no OpSpec")
        return targets

    def _why_not(self, name: str) -> str | None:
        if name not in self._specs:
            return WITHOUT_SPEC.get(name, _NO_SPEC)
        if name in getattr(self._loaded.dispatcher, "whitelist", ()):
            return "the dispatcher runs it on the local tensors, and never asks its rule"
        if self._specs[name].random and not self._is_ours:
            return WITHOUT_SPEC["multinomial"]
        return None

    def _registered(self, spec: OpSpec, word: str) -> RuleTarget:
        if spec.name not in self._names:
            raise UsageError(f"the checkout has no rule for {spec.name}.{suggestion(spec.name, self._names, '')}")
        return self._fitted(RuleTarget((word,), spec, Rule(source=self._loaded.source_of(spec.name)), self._host))

    def _fitted(self, target: RuleTarget) -> RuleTarget:
        """Upstream gives gradients no layout."""
        return target if self._is_ours else replace(target, spec=replace(target.spec, differentiable=False))


def _own_host(checkout: Checkout) -> CheckoutHost:
    from ..hosts.upstream.own import OwnCheckoutHost  # it imports parts of the layer that upstream lacks

    return OwnCheckoutHost(checkout)


def _measured_host(checkout: Checkout, timeout: float) -> CheckoutHost:
    host = CheckoutHost(checkout)
    try:
        by_rank = SimulatedRanks(limits.MESH.size, host.on_turn).run(host.measure, limits.MESH, timeout=timeout)
    except RankFailure as failure:
        raise UsageError(f"the checkout at {checkout.tree.root} cannot make a mesh: {failure.summary}") from failure
    host.limits = limits.Limits(*[next(filter(None, answers), None) for answers in zip(*by_rank)])
    return host

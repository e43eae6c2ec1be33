"""``checking``: the context manager, and what it counts."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ..errors import UsageError
from ..hosts.live import LiveCall, LocalCall, intercepting
from ..results import Finding
from ..specs import OpSpec, built_in_specs, find_spec
from .local_goldens import GOLDENS, ROUTED
from .local_trial import LocalTrial
from .meaning import Meaning
from .site import current_site
from .trial import Fault, Trial, Verdict

_WITH_BATCH_OR_BIAS = {"AllGatherMatmul": "AllGatherLinear", "MatmulReduceScatter": "LinearReduceScatter"}


class CheckFailure(AssertionError):
    """The first call that went wrong. Every rank of its mesh raises the same one."""

    def __init__(self, finding: Finding, module: str, file: str, line: int) -> None:
        super().__init__(finding, module, file, line)
        self.finding, self.module, self.file, self.line = finding, module, file, line

    def __str__(self) -> str:
        rows = [f"  {name:<8} {text}" for name, text in self.finding.details.items()]
        return "\n".join([f"{self.finding.op}: {self.finding.title}", *rows])


@dataclass
class Checked:
    """By operator, the calls whose outputs and whose gradients passed; and by reason, what could not be judged."""

    calls: Counter[str] = field(default_factory=Counter)
    gradients: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)


@contextmanager
def checking(
    *, only: Sequence[str] = (), gradients: bool = True, specs: Sequence[OpSpec] = (), slack: float = 1
) -> Iterator[Checked]:
    """Judge each call on DTensors and each fused call, and raise ``CheckFailure`` at the first wrong one.

    Every rank must enter the block and make the same calls in it. ``only`` names the operators to judge; ``specs``
    gives goldens for your own; ``slack`` multiplies the allowance for rounding.
    """
    if not (isinstance(slack, int | float) and 0 < slack < inf):
        raise UsageError(f"slack must be a positive number, not {slack!r}")
    if not all(isinstance(spec, OpSpec) for spec in specs):
        raise UsageError("specs must be a list of OpSpec")
    known = {spec.name: spec for spec in (*built_in_specs(), *specs)}
    asked = {name: _operators_named(name, known) for name in ([only] if isinstance(only, str) else only)}
    chosen = {name for names in asked.values() for name in names}
    checked, failures = Checked(), []

    def note(name: str, verdict: Verdict, passed: Counter[str]) -> bool:
        if isinstance(verdict, Fault):
            site = current_site()
            details = site.described() | verdict.details
            command = f"hp-verify run {name}" if name in known and known[name].family != "user" else ""
            failures.append(
                CheckFailure(Finding.tell(name, verdict.kind, verdict.blame, verdict.title, details, command), *site)
            )
            raise failures[0]
        if verdict is None:
            passed[name] += 1
        else:
            checked.skipped[f"{name}: {verdict}"] += 1
        return verdict is None

    def handle(call: LiveCall) -> Any:
        if (chosen and call.name not in chosen) or call.name in ROUTED:
            return call.run(call.args, call.kwargs)
        trial = Trial(call, Meaning(call, known.get(call.name)), slack)
        result = call.run(call.args, call.kwargs)
        if note(call.name, trial.forward(result), checked.calls) and gradients and trial.has_gradient(result):
            note(call.name, trial.backward(), checked.gradients)
        return result

    def handle_local(call: LocalCall) -> Any:
        if (chosen and call.name not in chosen) or call.name not in (ROUTED if call.of_dtensors else GOLDENS):
            return call.run()
        trial, result = LocalTrial(call, slack), call.run()
        note(call.name, trial.forward(result), checked.calls)
        return result

    with intercepting(handle, handle_local):
        yield checked
    if failures:  # the program caught it
        raise failures[0]
    skipped = "; ".join(f"{reason} ({count} times)" for reason, count in checked.skipped.items())
    unseen = [name for name, names in asked.items() if not names & set(checked.calls)]
    if unseen or not checked.calls:
        why = f"no distributed call of {' or '.join(unseen) or 'any operator'} could be judged"
        raise UsageError(f"nothing was checked: {why}" + f"; skipped {skipped}" * bool(skipped))
    if skipped:
        warnings.warn(f"not checked: {skipped}", stacklevel=3)


def _operators_named(name: str, known: dict[str, OpSpec]) -> set[str]:
    spec = find_spec(name, list(known.values()))
    return {name} if spec is None else {spec.name, _WITH_BATCH_OR_BIAS.get(spec.name, spec.name)}

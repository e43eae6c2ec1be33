"""``checking``: the context manager, and what it counts."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ..errors import UsageError
from ..hosts.live import LiveCall, intercepting
from ..results import Finding
from ..specs import OpSpec, built_in_specs, find_spec
from .meaning import Meaning
from .site import current_site
from .trial import Fault, Trial, Verdict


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
    """Judge each operator call on DTensors against one device, and raise ``CheckFailure`` at the first wrong one.

    Every rank must enter the block and make the same calls in it. ``only`` names the operators to judge; ``specs``
    gives goldens for your own; ``slack`` multiplies the allowance for rounding.
    """
    if not (isinstance(slack, int | float) and 0 < slack < inf):
        raise UsageError(f"slack must be a positive number, not {slack!r}")
    if not all(isinstance(spec, OpSpec) for spec in specs):
        raise UsageError("specs must be a list of OpSpec")
    known = {spec.name: spec for spec in (*built_in_specs(), *specs)}
    chosen = {
        getattr(find_spec(name, [*known.values()]), "name", name)
        for name in ([only] if isinstance(only, str) else only)
    }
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
        if chosen and call.name not in chosen:
            return call.run(call.args, call.kwargs)
        trial = Trial(call, Meaning(call, known.get(call.name)), slack)
        result = call.run(call.args, call.kwargs)
        if note(call.name, trial.forward(result), checked.calls) and gradients and trial.has_gradient(result):
            note(call.name, trial.backward(), checked.gradients)
        return result

    with intercepting(handle):
        yield checked
    if failures:  # the program caught it
        raise failures[0]
    skipped = "; ".join(f"{reason} ({count} times)" for reason, count in checked.skipped.items())
    if unseen := sorted(chosen - set(checked.calls)) or not checked.calls:
        what = "no operator" if unseen is True else f"no {' or '.join(unseen)}"
        raise UsageError(f"nothing was checked: {what} was called on DTensors" + f", but for {skipped}" * bool(skipped))
    if skipped:
        warnings.warn(f"not checked: {skipped}", stacklevel=3)

"""``checking``: the context manager, and what it counts."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from math import inf
from typing import Any

from ...hosts.live import LiveCall, LocalCall, intercepting
from ...results import Finding
from ...results.account import Account
from ...results.errors import UsageError
from ...results.verdict import PASSED, verdict_of
from ...specs import OpSpec, built_in_specs, find_spec
from .call_check import ALL_NAN, NOT_OWED, CallCheck, Fault, Verdict
from .golden import Golden
from .local_check import LocalCheck
from .replicas import AfterBackward
from .site import Site, current_site

_WITH_BATCH_OR_BIAS = {"AllGatherMatmul": "AllGatherLinear", "MatmulReduceScatter": "LinearReduceScatter"}
_FIX_FOR_NO_GOLDEN = (
    "pass a golden in torch that works on whole tensors, as specs=[...]; or narrow the check with only= or gradients="
)


class CheckFailure(AssertionError):
    """The first call that went wrong, or that could not be judged. Every rank of its mesh raises the same one."""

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
    #: By operator, and by operator and "gradients": whether it passed, was not checked, or was not owed and why.
    account: Account = field(default_factory=Account)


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
    fused = {spec.name: spec for spec in built_in_specs() if spec.fusion}
    # Their results depend on how rows are routed, so they are judged rank by rank on DTensors too.
    routed = {name for name, spec in fused.items() if spec.fusion and spec.fusion.routing}
    checked, failures = Checked(), []
    account = checked.account
    #: By case, where it first could not be judged.
    sites: dict[str, Site] = {}

    def note(name: str, verdict: Verdict, passed: Counter[str]) -> bool:
        case = name if passed is checked.calls else f"{name} gradients"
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
            account.passed(case)
            return True
        checked.skipped[f"{name}: {verdict}"] += 1
        sites.setdefault(case, current_site())
        if verdict in NOT_OWED:
            account.not_owed(case, verdict)
        else:
            account.not_checked(case, "a call could not be judged", _FIX_FOR_NO_GOLDEN, f"{name}: {verdict}")
        return False

    def is_left_out(name: str) -> bool:
        if chosen and name not in chosen:
            account.not_owed(name, "left out by only=")
        return bool(chosen) and name not in chosen

    def handle(call: LiveCall) -> Any:
        if is_left_out(call.name) or call.name in routed:
            return call.run(call.args, call.kwargs)
        check = CallCheck(call, Golden(call, known.get(call.name)), slack)
        result = call.run(call.args, call.kwargs)
        if note(call.name, check.forward(result), checked.calls) and check.has_gradient(result):
            if gradients and not call.in_place:
                note(call.name, check.backward(), checked.gradients)
            else:
                account.not_owed(f"{call.name} gradients", "it works in place" if gradients else "gradients=False")
        return result

    def handle_local(call: LocalCall) -> Any:
        if is_left_out(call.name) or call.name not in (routed if call.of_dtensors else fused):
            return call.run()
        check, result = LocalCheck(call, fused[call.name], slack), call.run()
        note(call.name, check.forward(result), checked.calls)
        account.not_owed(
            f"{call.name} gradients", "the call is checked forward only; `hp-verify precision` checks them"
        )
        return result

    replicas = AfterBackward(lambda name, fault: note(name, fault, checked.gradients)) if gradients else nullcontext()
    with intercepting(handle, handle_local), replicas:
        yield checked
    if failures:  # the program caught it
        raise failures[0]
    skipped = "; ".join(f"{reason} ({count} times)" for reason, count in checked.skipped.items())
    unseen = [name for name, names in asked.items() if not names & set(checked.calls)]
    if unseen or not checked.calls:
        why = f"no distributed call of {' or '.join(unseen) or 'any operator'} could be judged"
        raise UsageError(f"nothing was checked: {why}" + f"; skipped {skipped}" * bool(skipped))
    for name in [name for name, entry in account.entries.items() if entry.reason == ALL_NAN]:
        account.not_checked(name, "no call gave anything but NaN", "find where the program's first NaN arises")
    findings: list[Finding] = []
    account.close("checking", findings)
    if verdict_of(findings) != PASSED:
        raise CheckFailure(findings[0], *sites[next(iter(findings[0].failing))])
    if skipped:
        warnings.warn(f"not checked: {skipped}", stacklevel=3)


def _operators_named(name: str, known: dict[str, OpSpec]) -> set[str]:
    spec = find_spec(name, list(known.values()))
    return {name} if spec is None else {spec.name, _WITH_BATCH_OR_BIAS.get(spec.name, spec.name)}

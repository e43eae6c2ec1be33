"""Turns failed trials into findings: one of each kind, told by its first case and blamed by that case's layers."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import torch

from ....results import Finding
from ....results.account import way_of
from .. import wording
from ..cases import Task
from ..failures import Failures
from ..messages import numbers_of
from ..options import Kernel, PrecisionOptions
from ..saving import save_case
from ..ways import way_of_failure, way_of_mismatch
from .calls import Call
from .cases import ROUTINGS
from .judge import Fault
from .trials import Trial, Trials

_FIXES = {
    **wording.FIXES,
    **dict.fromkeys(ROUTINGS, "any count may be 0, and a rank with no rows must still take part in the exchange"),
    "bias": "add the bias once, after the reduction and outside the scales",
    "long-k": wording.FIXES["accumulation"],
}
_BECAUSE = {
    "computation": "the same case fails on a job of one rank",
    "communication": "it fails with weights that only copy, and not on a job of one rank",
    "fusion": "it passes on a job of one rank, and with weights that only copy",
}


@dataclass
class Lead:
    """The trial that tells a finding."""

    kind: str
    task: Task
    trial: Trial
    blame: str | None
    title: str
    details: dict[str, str | None]
    #: None for what the sanitizer saw.
    fault: Fault | None = None
    #: Whether its case passes alone, so that its command must run all that ran before.
    needs_history: bool = False


class Ledger:
    def __init__(self, kernel: Kernel, options: PrecisionOptions) -> None:
        self._kernel, self._options = kernel, options
        self.leads: dict[Hashable, Lead] = {}
        self._failures: dict[Hashable, Failures] = defaultdict(lambda: Failures(options))

    def record(self, task: Task, trials: Trials) -> Iterator[str]:
        """Yields what went wrong."""
        trial = trials.get(task)
        call = trial.faults[0][1] if trial.faults else trial.parts[0].calls[0]
        story: dict[str, str | None] = {"case": _described(task, call)}
        for hazard in trial.hazards:
            blame = hazard.blame(alone=task.layer == "computation")
            lead = Lead(hazard.kind, task, trial, blame, hazard.title, story | hazard.details)
            self.leads.setdefault((hazard.kind, hazard.key), lead)
            self._failures[hazard.kind, hazard.key].add(task, hazard.way)
            yield hazard.title
        for fault, shown_by in _problems(trial, call):
            yield fault.text
            key = (fault.kind, fault.aspect)
            self._failures[key].add(task, _way(fault, trial))
            if key not in self.leads:
                part = _blame(task, fault.kind, trials)
                details = {**story, "true": fault.text, "pattern": fault.pattern, "because": _BECAUSE.get(part or "")}
                fix = _FIXES.get(fault.aspect) or _FIXES.get(fault.kind) or _FIXES.get(task.case.name)
                details |= {"fix": fix, "saved": self._saved(fault, shown_by)}
                title = wording.title(fault.kind, fault.aspect, part)
                self.leads[key] = Lead(fault.kind, task, trial, part, title, details, fault)

    def findings(self, unasked: int | None) -> list[Finding]:
        return [self._told(lead, self._failures[key], unasked) for key, lead in self.leads.items()]

    def _told(self, lead: Lead, failures: Failures, unasked: int | None) -> Finding:
        task, trial, details = lead.task, lead.trial, lead.details
        words = [f"--dtype={task.dtype}", f"--case={task.layer}/{task.case.name}"]
        if lead.needs_history:
            words, details = self._options.narrowing, details | {"replay": wording.NEEDS_HISTORY}
        command = shlex.join([*self._kernel.command, f"--num-cards={task.size}", *words])
        fix = failures.fix(details.get("fix"), trial, unasked)
        told = {name: text for name, text in (details | {"fix": fix}).items() if text}
        picture = trial.failure.detail if trial.failure and lead.fault else ""
        rest = {"picture": picture, **failures.for_finding()}
        finding = Finding.tell(self._kernel.spec.name, lead.kind, lead.blame, lead.title, told, command, **rest)
        return finding.with_error_maps(lead.fault.error_maps() if lead.fault else {})

    def _saved(self, fault: Fault, call: Call) -> str | None:
        if self._options.save is None or fault.actual is None or fault.golden is None:
            return None
        inputs = {
            f"rank{rank}.{name}": numbers_of(torch.as_tensor(value))
            for rank, own in enumerate(call.given)
            for name, value in own.items()
            if isinstance(value, torch.Tensor | list)
        }
        files = {"inputs": inputs, "actual": {"result": fault.actual}, "golden": {"result": fault.golden}}
        return save_case(self._options.save, self._kernel, fault.aspect or fault.kind, files)


def _described(task: Task, call: Call) -> str:
    shapes = " and ".join(f"{name} {tuple(call.given[0][name].shape)}" for name in call.spec.operands[:2])
    ranks = "1 rank" if task.layer == "computation" else f"{task.size} ranks"
    scheme = f" from {task.case.scheme.name}" if task.case.scheme else ""
    return f"{task.layer}/{task.case.name}; {ranks}; {task.dtype}{scheme}; local {shapes}; {call.label}"


def _problems(trial: Trial, first: Call) -> list[tuple[Fault, Call]]:
    """The first of each kind, with the call that shows it."""
    if trial.failure is not None and not trial.hazards:  # a deadlock is told by the sanitizer
        return [(Fault(trial.failure.kind, trial.failure.summary), first)]
    causes = [(fault, call) for fault, call in reversed(trial.faults) if not fault.follows]
    return list({(fault.kind, fault.aspect): (fault, call) for fault, call in causes}.values())


def _way(first: Fault, trial: Trial) -> str:
    """Of all that is wrong of its kind in the trial, since a known fault must not hide a later one."""
    if trial.failure is not None:
        return way_of_failure(trial.failure)
    ways = set()
    for fault, call in (each for each in trial.faults if each[0].kind == first.kind):
        what = way_of(fault.text) if fault.actual is None else fault.aspect or "values"
        pattern = way_of(fault.pattern or "") if call.exact else ""
        ways.add(f"{way_of_mismatch(what, call.exact, fault.actual, fault.golden)} {pattern}".strip())
    return "; ".join(sorted(ways))


def _blame(task: Task, kind: str, trials: Trials) -> str | None:
    alone = trials.alone(task)
    if alone is not None and alone.shows(kind) and alone.fails_like(trials.get(task)):
        return "computation"
    # Weights that only copy say nothing of a backward, nor clear a computation that never ran alone.
    if task.is_backward or alone is None or alone.failure is not None:
        return None
    bare = trials.get(task._replace(layer="communication"))
    return "communication" if bare.shows(kind) else None if alone.failed or bare.failed else "fusion"

"""Turns failed trials into findings: one of each kind, told by its first case and blamed by that case's layers."""

import shlex
from collections.abc import Hashable, Iterator

import torch

from ...results import Finding
from .. import wording
from ..messages import numbers_of
from ..options import Kernel, PrecisionOptions
from ..saving import save_case
from .calls import Call
from .cases import ROUTINGS
from .judge import Fault
from .trials import Site, Trial, Trials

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


class Ledger:
    def __init__(self, kernel: Kernel, options: PrecisionOptions) -> None:
        self._kernel, self._options = kernel, options
        self.findings: dict[Hashable, Finding] = {}
        #: The layer and the case that tell each finding.
        self.leads: dict[Hashable, tuple[str, Site]] = {}

    def record(self, layer: str, site: Site, trials: Trials) -> Iterator[str]:
        """Yields what went wrong."""
        case, trial, op = site.case, trials.get(layer, site), self._kernel.spec.name
        words = [f"--num-cards={site.size}", f"--dtype={site.dtype}", f"--case={layer}/{case.name}"]
        command = shlex.join([*self._kernel.command, *words])
        call = trial.faults[0][1] if trial.faults else trial.parts[0].calls[0]
        story = {"case": _described(layer, site, call)}
        for hazard in trial.hazards:
            blame = hazard.blame(alone=layer == "computation")
            finding = Finding.tell(op, hazard.kind, blame, hazard.title, story | hazard.details, command)
            self.findings.setdefault((hazard.kind, hazard.key), finding)
            self.leads.setdefault((hazard.kind, hazard.key), (layer, site))
            yield hazard.title
        for fault, shown_by, picture in _problems(trial, call):
            yield fault.text
            key = (fault.kind, fault.aspect)
            if key in self.findings:
                self.findings[key].cases += 1
                continue
            part = _blame(site, fault.kind, trials)
            details = {**story, "true": fault.text, "pattern": fault.pattern, "because": _BECAUSE.get(part or "")}
            details["fix"] = _FIXES.get(fault.aspect) or _FIXES.get(fault.kind) or _FIXES.get(case.name)
            details["saved"] = self._saved(fault, shown_by)
            title = wording.title(fault.kind, fault.aspect, part)
            told = {name: text for name, text in details.items() if text}
            finding = Finding.tell(op, fault.kind, part, title, told, command, picture=picture)
            self.findings[key], self.leads[key] = finding.with_error_maps(fault.error_maps()), (layer, site)

    def needs_history(self, key: Hashable) -> None:
        """Its case passes alone, so its command runs all that ran before."""
        old, (_, site) = self.findings[key], self.leads[key]
        command = shlex.join([*self._kernel.command, f"--num-cards={site.size}", *self._options.narrowing])
        details = {**old.details, "replay": wording.NEEDS_HISTORY}
        rest = {"picture": old.picture, "cases": old.cases, "figure": old.figure}
        self.findings[key] = Finding.tell(old.op, old.kind, old.blame, old.title, details, command, **rest)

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


def _described(layer: str, site: Site, call: Call) -> str:
    shapes = " and ".join(f"{name} {tuple(call.given[0][name].shape)}" for name in call.spec.operands[:2])
    ranks = "1 rank" if layer == "computation" else f"{site.size} ranks"
    scheme = f" from {site.case.scheme.name}" if site.case.scheme else ""
    return f"{layer}/{site.case.name}; {ranks}; {site.dtype}{scheme}; local {shapes}; {call.label}"


def _problems(trial: Trial, first: Call) -> list[tuple[Fault, Call, str]]:
    """The first of each kind, with the call that shows it and what the ranks left behind."""
    if trial.failure is not None and not trial.hazards:  # a deadlock is told by the sanitizer
        return [(Fault(trial.failure.kind, trial.failure.summary), first, trial.failure.detail)]
    return list({(fault.kind, fault.aspect): (fault, call, "") for fault, call in reversed(trial.faults)}.values())


def _blame(site: Site, kind: str, trials: Trials) -> str | None:
    alone = trials.get("computation", site)
    if not alone.skipped and alone.shows(kind):
        return "computation"
    # Weights that only copy say nothing of a backward, nor clear a computation that never ran alone.
    if site.case.name.startswith("backward") or alone.skipped:
        return None
    bare = trials.get("communication", site)
    return "communication" if bare.shows(kind) else None if alone.failed or bare.failed else "fusion"

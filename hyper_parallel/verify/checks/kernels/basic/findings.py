"""Turns failed trials into findings: one of each kind, told by the case that says most about its cause."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ....numerics.bound import outside
from ....numerics.diagnosis import Surroundings, diagnose
from ....numerics.error_map import error_map
from ....results import Finding
from ....results.account import way_of
from ....results.errors import RankFailure
from ....sanitizer.watch import Hazard
from .. import wording
from ..cases import PLAIN_COLLECTIVES, Task
from ..failures import Failures
from ..messages import Packed, numbers_of
from ..options import Kernel, PrecisionOptions, dtype_name
from ..saving import save_case
from ..ways import way_of_failure
from ..wording import FIXES
from .blame import Blame
from .contributions import read_contributions
from .judge import Fault
from .trials import Trial

#: A wrong computation fails every layer, and the fusion is to blame only if both parts are right.
_PRECEDENCE = ("computation", "communication", None, "fusion")

_COUNTS_ONCE = (
    "every rank holds the same result and the same gradient of it, which counts once, as on one device: "
    "do not all-reduce it in backward; or declare BACKWARD = False"
)


@dataclass
class Lead:
    """The trial that tells a finding."""

    kind: str
    task: Task
    trial: Trial
    blame: Blame
    fault: Fault | None = None
    hazard: Hazard | None = None
    #: The cases that the same ranks had run before it, in this dtype.
    after: list[Task] = field(default_factory=list)
    #: What a replay needs before it: none of those, the last, or everything.
    needs: list[Task] | None = field(default_factory=list)
    fix: str | None = None


class Ledger:
    def __init__(self, kernel: Kernel, options: PrecisionOptions) -> None:
        self._kernel, self._options = kernel, options
        self.leads: dict[Hashable, Lead] = {}
        self._failures: dict[Hashable, Failures] = defaultdict(lambda: Failures(options))

    def is_settled(self, kind: str, layer: str) -> bool:
        """Whether no inquiry into one more failure could change the blame that matters."""
        known = self.leads.get(kind)
        firm = ("computation",) if layer == "computation" else ("computation", "communication")
        return known is not None and known.blame.part in firm

    def count(self, key: Hashable, task: Task, way: str) -> None:
        self._failures[key].add(task, way)

    def offer(self, key: Hashable, lead: Lead) -> None:
        known = self.leads.setdefault(key, lead)
        if _rank(lead) < _rank(known):
            self.leads[key] = lead

    def findings(self, unasked: int | None) -> list[Finding]:
        return [self._told(lead, self._failures[key], unasked) for key, lead in self.leads.items()]

    def _told(self, lead: Lead, failures: Failures, unasked: int | None) -> Finding:
        trial, fault = lead.trial, lead.fault
        details = dict(self._details(lead, failures, unasked))
        hazard = lead.hazard
        title = hazard.title if hazard else wording.title(lead.kind, fault.aspect if fault else "", lead.blame.part)
        if trial.case.name == PLAIN_COLLECTIVES:
            title = "torch.distributed's own collectives fail here, so no kernel can be judged"
        words = [*self._kernel.command, "--num-cards", str(lead.task.size)]
        if lead.needs is not None:
            cases = (f"--case={each.layer}/{each.case.name}" for each in (*lead.needs, lead.task))
            words += ["--dtype", lead.task.dtype, *cases]
        else:
            words += self._options.narrowing
        picture = trial.failure.detail if trial.failure and not hazard else ""
        name, rest = self._kernel.spec.name, {"picture": picture, **failures.for_finding()}
        return Finding.tell(
            name, lead.kind, lead.blame.part, title, details, shlex.join(words), **rest
        ).with_error_maps(dict(_error_maps(trial, fault)) if fault and fault.wrong is not None else {})

    def _details(self, lead: Lead, failures: Failures, unasked: int | None) -> Iterator[tuple[str, str]]:
        trial, fault = lead.trial, lead.fault
        call = fault.call if fault else trial.parts[0].calls[0]
        shapes = " and ".join(f"{name} {tuple(own.shape)}" for name, own in zip(call.spec.operands, call.inputs[0]))
        ranks = f"{lead.task.size} ranks" + ", each alone" * lead.task.is_alone
        if trial.case.name.endswith("sub-groups"):
            ranks += f", in groups {' and '.join(str(list(part.members)) for part in trial.parts)}"
        which = f"; call {fault.number + 1} of {len(fault.part.calls)}: {call.label}" if fault else ""
        yield "case", f"{trial.layer}/{trial.case.name}; {ranks}; {dtype_name(trial.dtype)}; local {shapes}{which}"
        if lead.hazard is not None:
            yield from lead.hazard.details.items()
        elif fault is not None:
            yield "true", fault.text
            if pattern := _pattern(fault):
                yield "pattern", pattern
        elif trial.failure is not None:
            yield "true", trial.failure.summary
        if lead.blame.because:
            yield "because", lead.blame.because
        if others := [name for name in failures.case_names if name != trial.case.name]:
            yield "also in", ", ".join(others)
        if lead.needs != []:
            yield "replay", wording.NEEDS_HISTORY
        fix = lead.fix or FIXES.get(fault.aspect if fault else "") or FIXES.get(lead.kind)
        if lead.kind == "crash" and lead.blame.part == "computation" and trial.case.name not in FIXES:
            fix = fix or FIXES["refusal"]
        if fault is not None and fault.aspect == "gradient" and call.spec.replicated and call.spec.matmul:
            fix = fix or _COUNTS_ONCE
        fix = fix or (None if lead.hazard else FIXES.get(trial.case.name))
        if fix := lead.fix or failures.fix(fix, trial, unasked):
            yield "fix", fix
        if fault is not None and self._options.save is not None:
            yield "saved", self._saved(lead, fault)

    def _saved(self, lead: Lead, fault: Fault) -> str:
        assert self._options.save is not None
        call, results = fault.call, {"actual": fault.actual, "golden": fault.golden}
        inputs = {
            f"rank{rank}.{name}": tensor.to(call.dtype)
            for rank, own in zip(fault.part.members, call.inputs)
            for name, tensor in zip(call.spec.operands, own)
        }
        files = {role: {f"rank{fault.rank}": tensor} for role, tensor in results.items() if tensor is not None}
        return save_case(self._options.save, self._kernel, lead.kind, {"inputs": inputs, **files})


def way_of_problem(problem: Fault | RankFailure, layer: str) -> str:
    if isinstance(problem, RankFailure):
        return way_of_failure(problem)
    ways = sorted(problem.ways)
    if problem.call.exact:
        reading = read_contributions(problem) if layer == "communication" else None
        ways += [way_of(text) for text in (_pattern(problem), reading and reading.text) if text]
    return "; ".join(ways)


def _rank(lead: Lead) -> tuple[int, bool]:
    """Of two cases that blame the computation, the one that runs it alone shows it better."""
    return _PRECEDENCE.index(lead.blame.part), lead.blame.part == "computation" and lead.trial.layer != "computation"


def _error_maps(trial: Trial, fault: Fault) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """The tensor at fault, as each rank of the group returned it."""
    call, which = fault.call, fault.output
    for place, rank in enumerate(fault.part.members):
        own = trial.outcomes[rank].returned[fault.number]
        if fault.aspect == "gradient":
            values, golden = list((own.gradients or {}).values()), call.input_gradients[place][which]
            bound = call.gradient_bound(place, which)
        else:
            values, golden = own.outputs, call.goldens[place][which]
            bound = call.bounds[place] if call.bounds and which == 0 else None
        if which < len(values) and isinstance(value := values[which], Packed) and value.shape == golden.shape:
            actual = numbers_of(value.tensor())
            yield rank, error_map(actual, golden, outside(actual, golden, bound))


def _pattern(fault: Fault) -> str | None:
    if fault.actual is None or fault.golden is None or fault.wrong is None:
        return None
    call, before = fault.call, fault.part.calls[fault.number - 1] if fault.number else None
    if fault.aspect == "gradient":
        return diagnose(fault.actual, fault.golden, fault.wrong)
    around = Surroundings(
        fault.place,
        [own[fault.output] for own in call.goldens],
        None if before is None or before.spec != call.spec else before.goldens[fault.place][fault.output],
        call.spec.collective.joins,
        fault.part.members,
    )
    return diagnose(fault.actual, fault.golden, fault.wrong, around)

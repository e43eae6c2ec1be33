"""Turns failed trials into findings: one of each kind, told by the case that says most about its cause."""

import shlex
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from safetensors.torch import save

from ..precision.diagnosis import Surroundings, diagnose
from ..results import Finding
from ..watch import Hazard
from .blame import Blame
from .cases import PLAIN_COLLECTIVES
from .judge import Fault
from .options import Kernel, PrecisionOptions, dtype_name
from .trials import Trial

#: A wrong computation fails every layer, and the fusion is to blame only if both parts are right.
_PRECEDENCE = ("computation", "communication", None, "fusion")

TITLES = {
    "computation": "the computation is wrong, even with no other rank",
    "communication": "the communication is wrong",
    "fusion": "computation and communication are each right alone, but not together",
    None: "the result is wrong, and it cannot be told which part is at fault",
}
OTHER_TITLES = {
    "crash": "a rank crashes",
    "hang": "ranks hang",
    "input-modified": "the kernel changes its input",
    "nondeterministic": "the same inputs give other bits",
    "overwritten": "the kernel returns a buffer that it goes on to reuse",
    "gradient": "a gradient is wrong",
    "replicas": "replicas of the result differ",
}
FIXES = {
    "accumulation": "accumulate the whole local product in fp32, and round once",
    "strides": "honour the strides, or call .contiguous(); or declare CONTIGUOUS = True",
    "sub-groups": "pass the group to every call, and take rank and size from it; or declare SUBGROUPS = False",
    "late-ranks": "wait for each block before reading it, and for every reader before reusing a buffer",
    "very-late-rank": "wait for the data itself, and not for a length of time",
    "repeated-calls": "keep nothing between calls that depends on an input's values or shape",
    "nondeterministic": "fix the order of the sums; a kernel that adds atomically declares DETERMINISTIC = False",
    "overwritten": "return a new tensor from each call",
    "input-modified": "work on a copy",
}


_COUNTS_ONCE = (
    "every rank holds the same result and the same gradient of it, which counts once, as on one device: "
    "do not all-reduce it in backward; or declare BACKWARD = False"
)


@dataclass
class Lead:
    """The trial that tells a finding."""

    kind: str
    trial: Trial
    size: int
    blame: Blame
    fault: Fault | None = None
    hazard: Hazard | None = None
    #: The cases that the same ranks had run before it, in this dtype.
    after: list[str] = field(default_factory=list)
    #: What a replay needs before it: none of those, the last, or everything.
    needs: list[str] | None = field(default_factory=list)
    fix: str | None = None

    @property
    def case_id(self) -> str:
        return f"{self.trial.layer}/{self.trial.case.name}"


class Ledger:
    def __init__(self, kernel: Kernel, options: PrecisionOptions) -> None:
        self._kernel, self._options = kernel, options
        self.leads: dict[Hashable, Lead] = {}
        self._failed: dict[Hashable, list[str]] = {}
        self._layers: dict[Hashable, set[str]] = defaultdict(set)

    def is_settled(self, kind: str, layer: str) -> bool:
        """Whether no inquiry into one more failure could change the blame that matters."""
        known = self.leads.get(kind)
        firm = ("computation",) if layer == "computation" else ("computation", "communication")
        return known is not None and known.blame.part in firm

    def count(self, key: Hashable, trial: Trial) -> None:
        self._failed.setdefault(key, []).append(trial.case.name)
        self._layers[key].add(trial.layer)

    def offer(self, key: Hashable, lead: Lead) -> None:
        self.count(key, lead.trial)
        known = self.leads.setdefault(key, lead)
        if _rank(lead) < _rank(known):
            self.leads[key] = lead

    def findings(self) -> list[Finding]:
        return [self._told(lead, self._failed[key]) for key, lead in self.leads.items()]

    def _told(self, lead: Lead, failed: list[str]) -> Finding:
        trial, fault = lead.trial, lead.fault
        details = dict(self._details(lead, failed))
        hazard = lead.hazard
        title = OTHER_TITLES.get(fault.aspect if fault else "") or OTHER_TITLES.get(lead.kind)
        title = hazard.title if hazard else title or TITLES[lead.blame.part]
        if trial.case.name == PLAIN_COLLECTIVES:
            title = "torch.distributed's own collectives fail here, so no kernel can be judged"
        words = [*self._kernel.command, "--num-cards", str(lead.size)]
        if lead.needs is not None:
            words += ["--dtype", dtype_name(trial.dtype), *(f"--case={name}" for name in (*lead.needs, lead.case_id))]
        else:
            words += [f"--dtype={name}" for name in self._options.dtypes]
            words += [f"--case={name}" for name in self._options.cases]
        picture = trial.failure.detail if trial.failure and not hazard else ""
        name = self._kernel.spec.name
        return Finding.tell(
            name, lead.kind, lead.blame.part, title, details, shlex.join(words), picture=picture, cases=len(failed)
        )

    def _details(self, lead: Lead, failed: list[str]) -> Iterator[tuple[str, str]]:
        trial, fault = lead.trial, lead.fault
        call = fault.call if fault else trial.parts[0].calls[0]
        shapes = " and ".join(f"{name} {tuple(own.shape)}" for name, own in zip(call.spec.operands, call.inputs[0]))
        ranks = f"{lead.size} ranks" + ", each alone" * (trial.layer == "computation" and lead.size > 1)
        if trial.case.name.endswith("sub-groups"):
            ranks += f", in groups {' and '.join(str(list(part.members)) for part in trial.parts)}"
        which = f"; call {fault.number + 1} of {len(fault.part.calls)}: {call.label}" if fault else ""
        yield "case", f"{lead.case_id}; {ranks}; {dtype_name(trial.dtype)}; local {shapes}{which}"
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
        if others := [name for name in dict.fromkeys(failed) if name != trial.case.name]:
            yield "also in", ", ".join(others)
        if lead.needs != []:
            yield "replay", "the case passed when it ran alone, so the fault depends on earlier calls, or on timing"
        fix = lead.fix or FIXES.get(fault.aspect if fault else "") or FIXES.get(lead.kind)
        if lead.kind == "crash" and lead.blame.part == "computation" and trial.case.name not in FIXES:
            fix = fix or "if the kernel is not meant for this shape or dtype, declare MULTIPLE_OF, SHAPES or DTYPES"
        if fault is not None and fault.aspect == "gradient" and call.spec.replicated and call.spec.matmul:
            fix = fix or _COUNTS_ONCE
        if lead.size > 1 and self._layers[lead.kind] == {"computation"} and not self._options.cases:
            fix = "it fails on one rank only; if it is not meant for one, declare ONE_RANK = False"
        if fix := fix or (None if lead.hazard else FIXES.get(trial.case.name)):
            yield "fix", fix
        if fault is not None and self._options.save is not None:
            yield "saved", self._saved(lead, fault)

    def _saved(self, lead: Lead, fault: Fault) -> str:
        assert self._options.save is not None
        call, save_file = fault.call, self._options.save
        stem = f"{self._kernel.source.stem if self._kernel.source else call.spec.name}-{lead.kind}"
        inputs = {
            f"rank{rank}.{name}": tensor.to(call.dtype).contiguous()
            for rank, own in zip(fault.part.members, call.inputs)
            for name, tensor in zip(call.spec.operands, own)
        }
        paths = [save_file(f"{stem}.inputs.safetensors", save(inputs))]
        for name, tensor in (("actual", fault.actual), ("golden", fault.golden)):
            if tensor is not None:
                paths.append(save_file(f"{stem}.{name}.safetensors", save({f"rank{fault.rank}": tensor.contiguous()})))
        return ", ".join(map(str, paths))


def _rank(lead: Lead) -> tuple[int, bool]:
    """Of two cases that blame the computation, the one that runs it alone shows it better."""
    return _PRECEDENCE.index(lead.blame.part), lead.blame.part == "computation" and lead.trial.layer != "computation"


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

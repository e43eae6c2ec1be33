"""Turns failed trials into findings: one for each symptom, told by the case that says most about its cause."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import save

from ...files.writing import write_atomically
from ...numerics.diagnosis import Surroundings
from ...numerics.error_map import error_map
from ...ranks import collective_log
from ...results import Finding
from ...results.account import way_of
from ...sanitizer.watch import Hazard
from ...specs.fusion import Result
from ..options import Options
from . import wording
from .blame import Blame, blame_failure, blame_fault, blame_timing
from .calls import Call
from .cases import PLAIN_COLLECTIVES, USE_THE_GROUP
from .choices import Choices
from .conditions import Facts, facts_of, shared_by
from .contributions import read_contributions
from .failures import Failures
from .judge import Fault
from .layers import Layers
from .plan import Task
from .runner import Kernel, Trial
from .shrinking import shrunk

#: A wrong computation fails every layer, and the fusion is to blame only if both parts are right.
_PRECEDENCE = ("computation", "communication", None, "fusion")
_MOST_CRASHES, _TIMING_TRIES = 8, 3


@dataclass
class Example:
    """The trial that a finding shows."""

    kind: str
    task: Task
    trial: Trial
    blame: Blame
    fault: Fault | None = None
    hazard: Hazard | None = None
    fix: str | None = None
    #: The cases that the same ranks had run before it, in this dtype.
    after: list[Task] = field(default_factory=list)
    #: What a replay needs before it: none of those, the last, or, with None, everything.
    needs: list[Task] | None = field(default_factory=list)
    #: The smallest case that fails in the same way.
    least: Trial | None = None

    @property
    def symptom(self) -> str:
        return _symptom(self.kind, self.fault)

    @property
    def order(self) -> tuple[int, bool]:
        """Of two cases that blame the computation, the one that runs it alone shows it better."""
        return -1 if self.blame.fix else _PRECEDENCE.index(
            self.blame.part
        ), self.blame.part == "computation" != self.trial.layer


class Findings:
    def __init__(self, kernel: Kernel, options: Options) -> None:
        self._kernel, self._options = kernel, options
        self.examples: dict[Hashable, Example] = {}
        self._failures: dict[Hashable, Failures] = defaultdict(lambda: Failures(options))
        self._history: list[Task] = []
        #: By symptom, the calls that showed it; and those that showed none.
        self._failing: dict[Hashable, list[Facts]] = defaultdict(list)
        self._passing: list[Facts] = []
        self._tried_for_timing: Counter[Hashable] = Counter()
        #: By size, the trial that shows a kernel leaving a group of one.
        self._strays: dict[int, Trial] = {}

    def record(self, task: Task, trial: Trial, layers: Layers) -> Iterator[str]:
        """Yields what went wrong."""
        after = [each for each in self._history if each[:2] == task[:2]]
        self._history.append(task)
        self._note(trial)
        if task.is_alone and layers.wrong_group is not None:
            yield self._record_wrong_group(task, layers, *layers.wrong_group)
        for hazard in trial.hazards:
            logs = trial.collectives if hazard.kind == "hang" else []
            because = collective_log.mismatch(logs) or collective_log.absence(logs) or ""
            blame = Blame(hazard.blame(alone=trial.layer == "computation"), because)
            self._offer((hazard.kind, hazard.key), Example(hazard.kind, task, trial, blame, None, hazard, after=after))
            self._failures[hazard.kind, hazard.key].add(task, hazard.way)
            yield hazard.title
        problems: list[tuple[str, str, str, Fault | None]] = [
            (fault.kind, fault.text, _way_of_fault(fault, trial.layer), fault) for fault in trial.faults
        ]
        if (failure := trial.failure) and not trial.hazards:  # a deadlock is told by the sanitizer
            problems.append((failure.kind, failure.summary, wording.way_of_failure(failure), None))
        for kind, text, way, fault in problems:
            key = _symptom(kind, fault)
            if task.case.name == PLAIN_COLLECTIVES.name:
                key = task.case.name
                self._offer(key, Example(kind, task, trial, Blame("communication", ""), fault, after=after))
            elif fault and (early := self._timing(key, trial, fault, layers)):
                self._offer(key, Example(kind, task, trial, early, fault, fix=early.fix, after=after))
            elif trial.layer == "computation" or not self._is_settled(key):
                blame = blame_fault(trial, fault, layers) if fault else blame_failure(trial, layers)
                self._offer(key, Example(kind, task, trial, blame, fault, after=after))
            self._failures[key].add(task, way)
            yield text

    def told(self, extra_size: Sequence[int]) -> list[Finding]:
        return [self._told(key, extra_size) for key in self.examples]

    def shrink(self, key: Hashable, layers: Layers) -> None:
        example, plan, ended = self.examples[key], layers.plan, 0
        task, fault = example.task, example.fault
        call = fault.call if fault else example.trial.parts[0].calls[0]

        def fails(choices: Choices) -> bool:
            nonlocal ended
            if ended >= _MOST_CRASHES or (case := plan.derived(choices)).skipped:
                return False
            trial = layers.together("fused", case, task.dtype)
            ended += trial.failure is not None
            is_alike = key in self._note(trial) and (fault or example.hazard or trial.fails_like(example.trial))
            example.least = trial if is_alike else example.least
            return bool(is_alike)

        # Each crash costs new ranks, and where nothing passes there is nothing to tell apart.
        is_worth_it = example.trial.failure is None or (example.kind == "crash" and self._passing)
        if is_worth_it and (choices := plan.choices_of(task.case, call)) and fails(choices):
            shrunk(choices, call.fusion.domain.lengths, fails)

    def _note(self, trial: Trial) -> list[Hashable]:
        """Returns its symptoms. Only a case of one call tells which call crashed or raced."""
        facts = facts_of(trial)
        failing: dict[Hashable, Facts] = {(each.kind, each.key): facts[-1] for each in trial.hazards}
        failing |= {trial.failure.kind: facts[-1]} if trial.failure and not trial.hazards else {}
        if not failing:
            self._passing += facts[: min((fault.number for fault in trial.faults), default=None)]
        failing |= {_symptom(fault.kind, fault): facts[min(fault.number, len(facts) - 1)] for fault in trial.faults}
        for key, own in failing.items():
            self._failing[key].append(own if trial.faults else own._replace(numbers=_of_any_call(own.numbers)))
        return list(failing)

    def _timing(self, key: Hashable, trial: Trial, fault: Fault, layers: Layers) -> Blame | None:
        self._tried_for_timing[key] += 1
        is_known = key in self.examples and self.examples[key].blame.fix
        return None if is_known or self._tried_for_timing[key] > _TIMING_TRIES else blame_timing(trial, fault, layers)

    def _is_settled(self, key: Hashable) -> bool:
        """Whether no inquiry into one more failure among several ranks could change the blame."""
        return key in self.examples and self.examples[key].blame.part in ("computation", "communication")

    def _offer(self, key: Hashable, example: Example) -> None:
        if example.order < self.examples.setdefault(key, example).order:
            self.examples[key] = example

    def _record_wrong_group(self, task: Task, layers: Layers, first: Trial, evidence: str) -> str:
        """Every case of the layer fails for it. Each still runs on a job of one rank, to show its other faults."""
        if task.size not in self._strays:
            own = layers.in_groups_of_one(task.case, task.dtype)
            self._strays[task.size] = own if own.failure or own.fault("mismatch") else first
        trial = self._strays[task.size]
        kind, blame = trial.failure.kind if trial.failure else "mismatch", Blame("communication", evidence)
        example = Example(kind, task, trial, blame, trial.fault("mismatch"), fix=USE_THE_GROUP)
        self._offer(example.symptom, example)
        self._failures[example.symptom].add(task, "leaves its group")
        return evidence

    def _told(self, key: Hashable, extra_size: Sequence[int]) -> Finding:
        example, failures = self.examples[key], self._failures[key]
        trial, task, hazard = example.trial, example.task, example.hazard
        title = hazard.title if hazard else wording.title(example.symptom, example.blame.part)
        if trial.case.name == PLAIN_COLLECTIVES.name:
            title = "torch.distributed's own collectives fail here, so no kernel can be judged"
        words = [*self._kernel.command, "--num-cards", str(task.size)]
        if example.needs is None:
            words += self._options.flags("dtypes", "cases")
        else:
            words += ["--dtype", task.dtype, *(f"--case={own.layer}/{own.case.name}" for own in (*example.needs, task))]
        details = {name: text for name, text in self._details(key, extra_size) if text}
        rest = {"picture": trial.failure.detail if trial.failure and not hazard else "", **failures.for_finding()}
        name, blame = self._kernel.spec.name, example.blame.part
        finding = Finding.tell(name, example.kind, blame, title, details, shlex.join(words), **rest)
        finding.figure = hazard.figure if hazard else None
        return finding if hazard else finding.with_error_maps(dict(_error_maps(example.fault)) if example.fault else {})

    def _details(self, key: Hashable, extra_size: Sequence[int]) -> Iterator[tuple[str, str | None]]:
        example, failures = self.examples[key], self._failures[key]
        trial, task, fault, case = example.trial, example.task, example.fault, example.trial.case
        call = fault.call if fault else trial.parts[0].calls[0]
        ranks = f"{task.size} ranks" + ", each alone" * task.is_alone
        if case.groups:
            ranks += f", in groups {' and '.join(str(list(part.members)) for part in trial.parts)}"
        dtype = trial.dtype + (f" from {call.scheme.name}" if call.scheme else "")
        which = f"; call {fault.number + 1} of {len(fault.part.calls)}: {call.label}" if fault else ""
        yield "case", f"{trial.layer}/{case.name}; {ranks}; {dtype}; local {_shapes(call)}{which}"
        if example.hazard is not None:
            yield from example.hazard.details.items()
        elif fault:
            yield from (("true", fault.text), ("pattern", _pattern(fault)))
        else:
            yield "true", trial.failure.summary if trial.failure else None
        if trial.failure and not example.hazard and self._kernel.source:
            yield "where", trial.failure.line_in(self._kernel.source)
        yield "because", example.blame.because
        if self._failing[key]:
            yield "only", shared_by(self._failing[key], self._passing, of_sizes=example.least is not None)
        if least := example.least:
            yield "least", f"local {_shapes(least.parts[0].calls[0])}, with --case={least.case.name}"
        yield "also in", ", ".join(name for name in failures.case_names if name != case.name)
        yield "replay", None if example.needs == [] else wording.NEEDS_HISTORY
        fix = wording.FIXES.get(example.symptom)
        if example.kind == "crash" and example.blame.part == "computation" and not case.fix:
            fix = wording.REFUSAL_FIX
        elif example.symptom == "nondeterministic" and "mismatch" in self.examples:
            fix = None  # the cause may be the same, and no declaration excuses that
        elif example.symptom == "gradient" and call.counts_once:
            fix = wording.COUNTS_ONCE_FIX
        yield "fix", example.fix or failures.fix(fix or (None if example.hazard else case.fix), trial, extra_size)
        if fault is not None and self._options.save is not None:
            yield "saved", ", ".join(self._saved(Path(self._options.save), example.symptom, fault))

    def _saved(self, folder: Path, symptom: str, fault: Fault) -> Iterator[str]:
        """The call's tensors, as files that ``hp-verify compare`` reads. Quantised ones are saved as their values."""
        call, kernel = fault.call, self._kernel
        inputs = {
            f"rank{rank}.{name}": torch.as_tensor(value)
            for place, rank in enumerate(fault.part.members)
            for name, value in (call.reference_inputs[place] if call.scheme else call.inputs(place)).items()
            if isinstance(value, torch.Tensor | list)
        }
        sides = {"actual": fault.result.actual, "golden": fault.result.golden}
        files = {role: {f"rank{fault.rank}": tensor} for role, tensor in sides.items() if tensor is not None}
        for role, tensors in {"inputs": inputs, **files}.items():
            path = folder / f"{kernel.source.stem if kernel.source else kernel.spec.name}-{symptom}.{role}.safetensors"
            write_atomically(path, save({name: each.contiguous().clone() for name, each in tensors.items()}))
            yield str(path)


def _shapes(call: Call) -> str:
    return " and ".join(f"{name} {tuple(call.reference_inputs[0][name].shape)}" for name in call.names())


def _of_any_call(numbers: dict[str, int]) -> dict[str, int]:
    return {name: value for name, value in numbers.items() if not name.startswith("call")}


def _symptom(kind: str, fault: Fault | None) -> str:
    return fault.aspect if fault and fault.aspect in wording.BY_SYMPTOM else kind


def _way_of_fault(fault: Fault, layer: str) -> str:
    ways = sorted(fault.ways)
    if fault.call.exact and fault.call.results[fault.output] is not Result.NORM:
        reading = read_contributions(fault) if layer == "communication" else None
        ways += [way_of(text) for text in (_pattern(fault), reading and reading.text) if text]
    return "; ".join(ways)


def _error_maps(fault: Fault) -> Iterator[tuple[int, dict[str, object] | None]]:
    for place, own in fault.compared.items():
        if own.actual is not None and own.golden is not None:
            wrong = torch.zeros(own.actual.shape, dtype=torch.bool) if own.wrong is None else own.wrong
            yield fault.part.members[place], error_map(own.actual, own.golden, wrong)


def _pattern(fault: Fault) -> str | None:
    if fault.operand or fault.result.wrong is None:
        return fault.result.pattern()
    call, before = fault.call, fault.part.calls[fault.number - 1] if fault.number else None
    around = Surroundings(
        fault.place,
        [own[fault.output] for own in call.goldens],
        before.goldens[fault.place][fault.output] if before and before.spec is call.spec else None,
        call.joins(fault.output),
        fault.part.members,
    )
    return fault.result.pattern(around)

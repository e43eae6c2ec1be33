"""From a rule and the options to tasks: which meshes, how much effort, and which named cases."""

from contextlib import suppress
from dataclasses import replace

from ...hosts.host import Host
from ...loading.targets import RuleTarget
from ...numerics.geometry import Layout, Mesh
from ...results.errors import UsageError
from ...specs import moves
from ..options import Options
from .case import Case, Combination
from .owed import AGAIN
from .problems import Problem
from .replay import Subject
from .selection import PlannedCase
from .space import Space
from .task import Task

DEFAULT_MESHES = tuple(map(Mesh, [(2,), (3,), (2, 2), (2, 3), (4, 1), (2, 2, 2), (3, 1, 2)]))
#: A survey's, for the fused operators with many operands, each of whose calls costs far more than another's.
_SURVEY_MESHES = (Mesh((3,)), Mesh((2, 2)))
#: Fixed, so that the cases do not depend on the number of cores.
_TASKS = 2
_LEAST_SHARE, _MOST_SHARE, _COMBINATIONS_AT_FULL_EFFORT = 0.06, 0.45, 1000


def meshes_for(host: Host, options: Options) -> tuple[Mesh, ...]:
    named = options.meshes or host.default_meshes
    meshes = dict.fromkeys(Mesh.parse(each) if isinstance(each, str) else Mesh.of(tuple(each)) for each in named)
    for mesh in meshes:
        host.require_mesh(mesh)
    return tuple(meshes) or DEFAULT_MESHES


def subject_of(target: RuleTarget, options: Options) -> Subject:
    return Subject(target.spec, target.rule, target.host, options.seed, options.timeout, target.prefix)


def tasks_for(target: RuleTarget, options: Options) -> list[Task]:
    """They can run side by side. There is none if cases are named, and all are of another spec."""
    subject, meshes = _with_working_samples(subject_of(target, options)), meshes_for(target.host, options)
    task = Task(subject, options.command_for("layouts", target.words), known=_known_cases(subject, options))
    if options.cases and options.command == "layouts":
        own = [text for text in options.cases if "".join(text.rpartition(":")[:2]) == subject.prefix]
        cases = [Case.decoded(text.removeprefix(subject.prefix), subject.spec) for text in own]
        scope = [word for text in options.cases for word in ("--case", text)]
        return [replace(task, cases=cases, scope=scope)] if cases else []
    scope = [word for mesh in meshes for word in ("--mesh", str(mesh))] if meshes != DEFAULT_MESHES else []
    task = replace(task, scope=scope + ["--effort", str(options.effort)] * (options.effort not in (None, 1)))
    effort, fusion = _effort(subject, options), subject.spec.fusion
    if subject.is_black_box:  # one task, since the costly part is to shrink what both would find
        return [replace(task, meshes=meshes, effort=effort)]
    if options.survey and options.effort is None and fusion and fusion.splits and meshes == DEFAULT_MESHES:
        meshes, effort = _SURVEY_MESHES, effort / 2
    count = min(_TASKS, len(meshes))
    task = replace(task, effort=effort / count, missed=options.missed)
    return [replace(task, meshes=meshes[first::count], is_first=not first) for first in range(count)]


def _effort(subject: Subject, options: Options) -> float:
    spec, effort = subject.spec, options.effort or 1
    if subject.host.has_slow_calls and not subject.is_black_box:
        # A call costs some twenty times as much in a checkout. So a rule gets what its cases on one axis need.
        share = _MOST_SHARE if spec.fusion else Space(spec).count(Mesh((2,))) / _COMBINATIONS_AT_FULL_EFFORT
        return effort * min(max(share, _LEAST_SHARE), _MOST_SHARE)
    if options.effort or not options.survey:
        return effort
    # In a survey of a whole library, most operators get a small effort, by their number of samples.
    if subject.is_black_box:
        return 1 if spec.family == moves.FAMILY else 0.03 * (1 + len(spec.samples))
    return 1 if spec.fusion and spec.fusion.inputs else 0.012 * (1 + len(spec.samples))


def _known_cases(subject: Subject, options: Options) -> list[PlannedCase]:
    known = []
    for name in (options.recheck or {}).get(subject.spec.name, ()):
        with suppress(UsageError):  # it is of another spec, or is no call
            text = name.removeprefix(f"--case {subject.prefix}").removesuffix(AGAIN)
            known.append((Case.decoded(text, subject.spec), name.endswith(AGAIN)))
    return sorted(known, key=lambda planned: planned[1])


def _with_working_samples(subject: Subject) -> Subject:
    """A golden may hold a size of its own, as ``x.reshape(-1, 6)`` does. Its sample is then tried only as written."""
    spec, mesh = subject.spec, Mesh((1,))
    if spec.family != "user" and not any(sample.is_resized for sample in spec.samples):
        return subject
    kept, errors = [], []
    for index, sample in enumerate(spec.samples):
        case = Case(mesh, Combination(index, None, tuple(Layout.whole(len(arg.dims), mesh) for arg in sample.tensors)))
        sizes = (
            (5, 7, 3, 11, *range(2, len(sample.symbols)))[: len(sample.symbols)]
            if sample.is_resized
            else case.sizes(spec)
        )
        if case.is_too_large(sizes, sample.shapes(sizes)):
            kept.append(sample)
            continue
        problem = Problem(spec, index, sizes, mesh, 0, runner=subject.goldens)
        if problem.undefined or not problem.expected:
            errors.append(str(problem.undefined or "no output"))
        if not (sample.is_resized and problem.undefined):
            kept.append(sample)
    # A hang or an exit is no bad input, and gets its finding.
    if len(errors) == len(spec.samples) and not errors[-1].startswith(("Timeout", "SystemExit")):
        raise UsageError(f"the golden of {spec.name} works on none of its samples: {errors[-1]}")
    return replace(subject, spec=replace(spec, samples=kept))

"""From a rule and the options to tasks: which meshes, how much effort, and which named cases."""

from contextlib import suppress
from dataclasses import replace

from ...hosts.host import Host
from ...loading.targets import RuleTarget
from ...numerics.geometry import Layout, Mesh
from ...results.errors import UsageError
from ...specs import OpSpec, moves
from ..branches import UserCode
from ..options import Options
from .calls import derived_calls
from .case import Case, Combination
from .columns import count_combinations
from .goldens import GoldenRunner
from .owed import AGAIN
from .problems import Problem
from .replay import Subject
from .selection import PlannedCase
from .task import Task

#: Meshes of one size follow each other, so that a rule which keeps something from one is found on the next.
DEFAULT_MESHES = tuple(
    map(Mesh.parse, ["2", "3", "4", "8", "2-sub", "3-shuffled", "2x2", "4x1", "2x3", "3x1x2", "2x2x2"])
)
#: A survey's, for the fused operators with many operands, each of whose calls costs far more than another's.
_SURVEY_MESHES = tuple(map(Mesh.parse, ["2", "3", "3-shuffled", "2x2"]))
_LEAST_SHARE, _MOST_SHARE, _COMBINATIONS_AT_FULL_EFFORT = 0.06, 0.3, 1000
#: The longest axis that a constant of a rule may ask for.
_MOST_STEERED_RANKS = 64


def meshes_for(host: Host, options: Options) -> tuple[Mesh, ...]:
    named = options.meshes or host.default_meshes
    meshes = dict.fromkeys(Mesh.parse(each) if isinstance(each, str) else Mesh.of(tuple(each)) for each in named)
    for mesh in meshes:
        host.require_mesh(mesh)
        if mesh.placement and host.name:
            raise UsageError(f"mesh {mesh} is for this project's own layer; with --host, leave out -{mesh.placement}")
    return tuple(meshes or (mesh for mesh in DEFAULT_MESHES if not (mesh.placement and host.name)))


def subject_of(target: RuleTarget, options: Options) -> Subject:
    """With a copy of the spec, to which the derived calls are added."""
    spec, rule = _with_working_samples(target, options), target.rule
    code = UserCode(rule.make(), rule.source, (spec.golden, spec.call)) if rule.make and rule.source else None
    subject = Subject(spec, rule, target.host, options.seed, options.timeout, target.prefix, code=code)
    if rule.source or options.cases or options.recheck:  # cases are then read outside the workers
        derived_calls(subject)
    return subject


def tasks_for(target: RuleTarget, options: Options) -> list[Task]:
    """They can run side by side. There is none if cases are named, and all are of another spec."""
    subject, meshes = subject_of(target, options), meshes_for(target.host, options)
    task = Task(subject, options.command_for("layouts", target.words), known=_known_cases(subject, options))
    if options.cases and options.command == "layouts":
        own = [text for text in options.cases if "".join(text.rpartition(":")[:2]) == subject.prefix]
        cases = [Case.decoded(text.removeprefix(subject.prefix), subject.spec) for text in own]
        scope = [word for text in options.cases for word in ("--case", text)]
        return [replace(task, cases=cases, scope=scope)] if cases else []
    is_default = not options.meshes or meshes == DEFAULT_MESHES
    scope = [word for mesh in meshes for word in ("--mesh", str(mesh))] * (not is_default)
    task = replace(task, scope=scope + ["--effort", str(options.effort)] * (options.effort not in (None, 1)))
    is_survey, fusion = options.survey and options.effort is None, subject.spec.fusion
    if is_survey and fusion and fusion.splits and meshes == DEFAULT_MESHES:
        meshes = _SURVEY_MESHES
    task = replace(
        task,
        all_meshes=meshes,
        effort=_effort(subject, options),
        finishes_one_axis=((options.effort or 1) >= 1 or options.missed)
        and not ((subject.host.name and is_survey) or subject.is_black_box),
        is_survey=is_survey,
        keeps_going=options.keep_going,
        missed=options.missed,
    )
    # One task where there are many, or where the costly part is to shrink what both would find.
    parts = [[mesh for mesh in meshes if (mesh.ndim > 1) == several] for several in (False, True)]
    parts = [[*parts[0], *parts[1]]] if is_survey or subject.is_black_box else [own for own in parts if own]
    return [replace(task, meshes=own, is_first=not place) for place, own in enumerate(parts)]


def steered_task(task: Task) -> Task:
    """For a rule with a branch that never ran: axes as long as its constants, and forms of mesh not yet tried."""
    assert task.subject.code is not None
    lengths = [each for each in task.subject.code.constants if type(each) is int and each <= _MOST_STEERED_RANKS]
    shapes: list[tuple[int, ...]] = [(length + more,) for length in lengths for more in (0, 1)]
    shapes += [(1,), (5,), (6,), (16,), (1, 2), (3, 3), (4, 2), (2, 4), (2, 2, 2, 2)]
    meshes = [mesh for mesh in map(Mesh, dict.fromkeys(shapes)) if mesh not in task.all_meshes]
    return replace(task, meshes=meshes, all_meshes=[*task.all_meshes, *meshes], is_first=False, finishes_one_axis=False)


def _effort(subject: Subject, options: Options) -> float:
    spec, effort = subject.spec, options.effort or 1
    if subject.host.has_slow_calls and not subject.is_black_box:
        # A call costs some twenty times as much in a checkout. So a rule gets what its cases on one axis need.
        share = sum(count_combinations(each, Mesh((2,))) for each in spec.samples) / _COMBINATIONS_AT_FULL_EFFORT
        return effort * (_MOST_SHARE if spec.fusion else min(max(share, _LEAST_SHARE), _MOST_SHARE))
    if options.effort or not options.survey:
        return effort
    # In a survey of a whole library, most operators get a small effort, by their number of samples.
    if subject.is_black_box:
        return 1 if spec.family == moves.FAMILY else 0.03 * (1 + len(spec.samples))
    if spec.fusion:
        return 0.5 if spec.fusion.inputs else 0.03
    return 0.03 + 0.004 * len(spec.samples)


def _known_cases(subject: Subject, options: Options) -> list[PlannedCase]:
    known = []
    for name in (options.recheck or {}).get(subject.spec.name, ()):
        with suppress(UsageError):  # it is of another spec, or is no call
            text = name.removeprefix(f"--case {subject.prefix}").removesuffix(AGAIN)
            known.append((Case.decoded(text, subject.spec), name.endswith(AGAIN)))
    return sorted(known, key=lambda planned: planned[1])


def _with_working_samples(target: RuleTarget, options: Options) -> OpSpec:
    """A golden may hold a size of its own, as ``x.reshape(-1, 6)`` does. Its sample is then tried only as written."""
    spec, mesh = target.spec, Mesh((1,))
    if spec.family != "user" and not any(sample.is_resized for sample in spec.samples):
        return replace(spec)
    runner = GoldenRunner(options.timeout if spec.family == "user" else None)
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
        problem = Problem(spec, index, sizes, mesh, 0, runner=runner)
        if problem.undefined or not problem.expected:
            errors.append(str(problem.undefined or "no output"))
        if not (sample.is_resized and problem.undefined):
            kept.append(sample)
    # A hang or an exit is no bad input, and gets its finding.
    if len(errors) == len(spec.samples) and not errors[-1].startswith(("Timeout", "SystemExit")):
        raise UsageError(f"the golden of {spec.name} works on none of its samples: {errors[-1]}")
    return replace(spec, samples=kept)
